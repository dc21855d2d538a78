"""Reads safetensors checkpoints that another tool quantised, and keeps their weights narrow."""

from warmturn.models.prequantized.declarations import SCHEME_FILES, read_scheme
from warmturn.models.prequantized.scheme import Scheme
from warmturn.models.prequantized.weights import read_weights

__all__ = ["SCHEME_FILES", "Scheme", "read_scheme", "read_weights"]
