"""Turns conversations into marked prompts, and tokens back into text."""
