"""Loads a model from its config alone onto the meta device, by warmturn's own loading code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from warmturn.models import Model, loading
from warmturn.models.config import Config, meta_model
from warmturn.models.layers import is_experts
from warmturn.ops import weights
from warmturn.ops.cuda import backend as gpu_backend
from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.select import choose_backend
from warmturn.ops.weights import Source, Weight

META = torch.device("meta")


class _EmptyCheckpoint:
    """A `Checkpoint` whose matrices have no values, and whose other weights are ones."""

    is_quantised = False

    def __init__(self, config: Config) -> None:
        self.path = Path(config.text.model_type)
        self.config = config
        self.decoding: list[str] = []

    def files(self) -> list[Path]:
        return []

    def weights(self, wanted: Callable[[str], object]) -> dict[str, Weight | Tensor]:
        hf_model = meta_model(self.config, torch.bfloat16)
        values: dict[str, Weight | Tensor] = {}
        for name, slot in hf_model.state_dict().items():
            if name in hf_model.all_tied_weights_keys:
                continue
            owner = hf_model.get_submodule(name.rpartition(".")[0])
            is_layer = isinstance(owner, nn.Linear | nn.Embedding) and "kv_b_proj" not in name
            if is_layer and slot.ndim == 2:
                values[name] = _empty_weight(slot)
            elif is_experts(owner) and slot.ndim == 3:
                values[name] = _empty_weight(slot.mT if owner.is_transposed else slot)
            else:
                values[name] = torch.ones(slot.shape, dtype=slot.dtype)
        return values


def _empty_weight(like: Tensor) -> Weight:
    def read(expert: int, rows: Tensor) -> Tensor:
        return like.new_empty(len(rows), like.shape[-1])

    return Weight.of(Source(None, tuple(like.shape), like.dtype, read))


def load_on_meta(config: Config, kernels: str, quantization: str | None = None) -> Model:
    """Return the model in bfloat16, on the back end that a GPU gets with `--kernels`."""
    # No kernel can be checked without values, so the first choice for each operator is taken.
    with patch.object(gpu_backend, "Chooser", lambda libraries, checks: Chooser(libraries, False)):
        backend = choose_backend(torch.device("cuda"), torch.bfloat16, kernels=kernels)
    backend.device = META
    checkpoint = _EmptyCheckpoint(config)
    stand_ins: dict[str, Any] = {
        "open_checkpoint": lambda path, projector: checkpoint,
        "resolve_device": lambda name: META,
        "choose_backend": lambda *options: backend,
    }
    # Matrices are read whole, since tiles would only take time.
    with patch.multiple(loading, **stand_ins), patch.object(weights, "_TILE_ELEMENTS", 1 << 40):
        unread = loading.UnreadModel(checkpoint.path, "meta", "bfloat16", quantization=quantization)
        return unread.read()
