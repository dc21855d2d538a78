"""What blending needs of a model: its rotary frequencies, and its first layers' KV."""

from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.core.blend import MAX_VOCABULARY
from warmturn.core.spec import StateClass
from warmturn.models.fused import FusedDecoder
from warmturn.models.layer_split import SplitModel
from warmturn.models.model import Model
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.narrow import read_rows

# In every layer of these, the last thing done to a key is one and the same rotation: channel i of
# its first n turns with channel i + n / 2. No context is served at which the angles would depend on
# the length. Add a family only with a test against transformers, in tests/engine/test_blending.py.
_FAMILIES = frozenset(
    [
        "glm4_moe",
        "llama",
        "minimax_m2",
        "ministral",
        "ministral3",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "qwen3_vl_moe_text",
        "qwen3_vl_text",
    ]
)


class _StopPass(Exception):
    """Ends a forward pass of transformers' model part of the way."""


def blend_refusal(model: Model) -> str | None:
    """Return why this model cannot blend, or None if it can."""
    network: Any = model.network
    if model.spec.of(StateClass.RECURRENT):
        return "the model has recurrent layers, whose state cannot be moved to another position"
    if model.spec.of(StateClass.WINDOW):
        return "the model has sliding-window layers, which do not keep a whole chunk's KV"
    if any(part.name in ("latent", "index") for part in model.spec.parts):
        return "the model has latent or sparse attention, and only plain keys can be moved"
    if network.config.model_type not in _FAMILIES or model.vocab_size > MAX_VOCABULARY:
        return f"it is not supported for this {network.config.model_type} model"
    return None


def rotary_frequencies(model: Model) -> NDArray[np.float32]:
    """Return the angle by which each pair of a key's channels turns for each position."""
    network: Any = model.network
    frequencies: NDArray[np.float32] = network.base_model.rotary_emb.inv_freq.float().cpu().numpy()
    return frequencies


def attention_layers(model: Model) -> list[int]:
    """Return the numbers of all the layers that keep KV, on any rank."""
    if isinstance(model, SplitModel):
        return sorted(model.split.homes)
    return sorted({part.layer for part in model.spec.parts})


def read_values(model: Model, memory: Memory, layer: int, rows: Tensor) -> Tensor:
    """Return some rows of a layer's values, [rows, channels], from the rank that keeps them."""
    owner, kept_as = model.split.homes[layer] if isinstance(model, SplitModel) else (0, layer)
    values = read_rows(memory.tensors[kept_as, "v"], rows, torch.float32).flatten(1)
    return model.ranks.layers.broadcast(values, owner)


@torch.inference_mode()
def store_kv_through(model: Model, batch: Batch, layer: int) -> None:
    """Compute and store a batch's KV in the layers up to and including `layer`."""
    network: Any = model.network
    torch.get_num_threads()  # see `Model.forward`
    fused = getattr(network, "fused_decoder", None)
    if isinstance(fused, FusedDecoder):
        fused.store_kv_through(batch, network.get_input_embeddings()(batch.tokens), layer)
        return

    def stop(*_: object) -> NoReturn:
        raise _StopPass

    attention = network.base_model.layers[layer].self_attn
    with attention.register_forward_hook(stop), suppress(_StopPass):
        model.run(batch)
