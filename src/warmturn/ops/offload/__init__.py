"""Keeps weights in host memory, from where a GPU reads them in place or copies them ahead."""
