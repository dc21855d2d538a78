"""Measures what packing saves and what it costs. `__main__` says how to run it."""
