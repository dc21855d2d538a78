"""Turns a reply's tokens into text, reasoning and tool calls."""
