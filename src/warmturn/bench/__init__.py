"""Replays a trace against a live OpenAI-compatible server."""
