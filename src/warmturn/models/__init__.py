"""Finds, loads and runs checkpoints. Nothing outside this package knows a model family.

A model is transformers' own (`hf_model`), with its attention, recurrent layers and matrix products
replaced by calls to a back end from `ops`. Start at `loading.load_model`. `fusing/` makes the
other layers take few launches on a GPU.
"""

from warmturn.models.files import find_model
from warmturn.models.loading import load_model
from warmturn.models.model import Model
from warmturn.models.shape import Cost, read_cost, read_spec

__all__ = ["Cost", "Model", "find_model", "load_model", "read_cost", "read_spec"]
