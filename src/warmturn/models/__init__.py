"""Finds, loads and runs checkpoints. Nothing outside this package knows a model family."""

from warmturn.models.files import find_model
from warmturn.models.loading import load_model
from warmturn.models.model import Model
from warmturn.models.shape import Cost, read_cost, read_spec

__all__ = ["Cost", "Model", "find_model", "load_model", "read_cost", "read_spec"]
