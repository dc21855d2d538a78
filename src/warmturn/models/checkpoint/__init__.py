"""Finds a checkpoint's files, and reads its tensors without changing their values."""
