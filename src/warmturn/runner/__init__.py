"""Runs the model. This package owns everything on the device. Start at `model_runner.py`."""
