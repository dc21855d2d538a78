"""Tool calls and their schemas."""
