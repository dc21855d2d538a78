"""The benchmarks behind docs/benchmarks.md.

Run each from the clone's root, as `python -m benchmarks.NAME`.
"""
