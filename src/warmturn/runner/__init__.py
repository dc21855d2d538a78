"""Runs the model. This package owns everything on the device."""
