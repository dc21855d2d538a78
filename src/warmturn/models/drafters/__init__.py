"""Trained drafters in the format of the `speculators` package: EAGLE-3, DFlash and DSpark.

They read the hidden states of some of the target's layers, which `models/taps.py` hands out.
"""
