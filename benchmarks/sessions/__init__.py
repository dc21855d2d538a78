"""Scripted agent sessions, for any OpenAI-compatible server."""
