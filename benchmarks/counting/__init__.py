"""Counts a step's launches and syncs on torch's meta device, for `benchmarks/launches.py`."""
