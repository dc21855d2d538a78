"""Replays traces through the server's own cache and scheduler, with no tensors."""
