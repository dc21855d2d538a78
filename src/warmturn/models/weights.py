"""Gives transformers' model a checkpoint's weights, and checks that it uses each one unchanged."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warmturn.models.checkpoint.conversion import Candidate, Value, as_tensor, convert
from warmturn.models.checkpoint.faults import refuse
from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.config import BUILDING, Config
from warmturn.models.layers import is_experts
from warmturn.ops.weights import Weight

# Parameters of recurrent layers and routers that stay in float32, whatever the model's type.
_FLOAT32_PARAMETERS = (
    "A_log",
    "dt_bias",
    "mixer.D",
    "mamba.D",
    "e_score_correction_bias",
    "expert_bias",
)
_EXPERT_STACKS = ("gate_up_proj", "up_proj", "down_proj")
# Latent attention takes this matrix apart, and multiplies by its pieces in torch.
_USED_AS_A_TENSOR = "kv_b_proj.weight"
# Two weights are compared about this many values at a time.
_COMPARED_ELEMENTS = 1 << 21

# Vision and audio towers with their projections, and multi-token-prediction heads.
_OTHER_NETWORKS = re.compile(
    r"((model|language_model|backbone)\.)*"
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_(embedder|model)|connector"
    r"|(multi_modal|mm|vit_large)_projector|mtp)\."
)
# Older libraries saved these buffers, but they can be computed from the config.
_ROTARY_BUFFERS = re.compile(r"(rotary_emb\w*|pos_emb)\.(\w*inv_freq|cos_cached|sin_cached)$")
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.(.+)")
_KV_WEIGHTS = re.compile(r"self_attn\.[kv]_(proj|norm)\.(weight|bias)")


def is_text_weight(name: str, config: Config) -> bool:
    """Return whether a tensor affects the text model's logits. Checkpoints carry others too."""
    if _OTHER_NETWORKS.match(name) or _ROTARY_BUFFERS.search(name):
        return False
    if found := _IN_LAYER.search(name):
        layer = int(found[1])
        layer_count = config.text.num_hidden_layers
        # Some checkpoints store prediction heads as extra layers, which the config counts apart.
        prediction_layers = getattr(config.text, "num_nextn_predict_layers", 0) or 0
        if layer_count <= layer < layer_count + prediction_layers:
            return False
        # Gemma 4 ships K and V weights even for the last layers, which share earlier layers' KV.
        sharing_layers = getattr(config.text, "num_kv_shared_layers", 0) or 0
        shares_kv = layer_count - sharing_layers <= layer < layer_count
        if shares_kv and _KV_WEIGHTS.fullmatch(found[2]):
            return False
        # A GLM-5 layer that shares an earlier indexer's choice has no use for one of its own.
        indexer_types = getattr(config.text, "indexer_types", None) or []
        if indexer_types[layer : layer + 1] == ["shared"] and ".indexer." in name:
            return False
    return True


def attach_weights(
    hf_model: Any, weights: Weights, config: Config, device: torch.device, path: Path
) -> None:
    """Give a model on the meta device exactly these weights. `path` is only for messages.

    Linear layers, embeddings and experts get a `Weight`, which a back end reads later. All other
    parameters are read now, and put on `device`.
    """
    slots: dict[str, Tensor] = hf_model.state_dict(keep_vars=True)
    values = _match(hf_model, weights, config, slots, path)
    _compute_buffers(hf_model, slots)
    matrices: dict[int, Weight] = {}  # by the id of their value, so that tied weights stay one
    for key, slot in slots.items():
        dtype = torch.float32 if _stays_in_float32(hf_model, key) else slot.dtype
        module, attribute = _owner(hf_model, key)
        value = values[key]
        if _is_matrix(hf_model, key):
            delattr(module, attribute)
            setattr(module, attribute, matrices.setdefault(id(value), Weight.of(value).to(dtype)))
        elif isinstance(slot, nn.Parameter):
            setattr(module, attribute, nn.Parameter(as_tensor(value, dtype), requires_grad=False))
        else:
            setattr(module, attribute, as_tensor(value, dtype))
    hf_model.eval().to(device)


def _stays_in_float32(hf_model: Any, key: str) -> bool:
    names = (*_FLOAT32_PARAMETERS, *(hf_model._keep_in_fp32_modules_strict or ()))
    # Some families' norms would overflow in float16. Others list matrices here, but torch can
    # multiply those only in the type of their inputs.
    if hf_model.config.dtype == torch.float16 and not _is_matrix(hf_model, key):
        names += tuple(hf_model.base_model._keep_in_fp32_modules)
    return any(name in key for name in names)


def _match(
    hf_model: Any, weights: Weights, config: Config, slots: Mapping[str, Tensor], path: Path
) -> dict[str, Value]:
    """Return the value of each parameter. Raise unless the tensors and the parameters pair off."""
    chosen: dict[str, Candidate] = {}
    values: dict[str, Value] = {}
    misshapen: set[str] = set()
    unused: set[str] = set()
    conflicts: set[str] = set()
    for candidate in convert(weights, hf_model, config.family.renames, config.family.other_layout):
        key, value = candidate.key, candidate.value
        if key not in slots:
            # AutoGPTQ gives every layer a bias, which is zero if the model has none.
            if not (key.endswith(".bias") and isinstance(value, Tensor) and not value.any()):
                unused.update(candidate.names)
        elif value is None or tuple(value.shape) != _shape(hf_model, key, slots[key]):
            misshapen.add(key)
        elif key not in values:
            chosen[key] = candidate
            values[key] = value
        elif not _are_equal(values[key], value, torch.float32):
            conflicts.update(chosen[key].names, candidate.names)
    _tie(values, hf_model.all_tied_weights_keys, slots)
    refuse(path, "missing", slots.keys() - values.keys() - misshapen)
    refuse(path, "not of the shape that the config gives", misshapen)
    refuse(path, "not used by the model that the config describes", unused)
    refuse(path, "stored twice with different values", conflicts)
    return values


def _tie(values: dict[str, Value], tied: Mapping[str, str], slots: Mapping[str, Tensor]) -> None:
    """Make tied weights one. As in transformers, two that are stored and differ stay apart."""
    for head, embedding in tied.items():
        stored = [values[key] for key in (embedding, head) if key in values]
        if len(stored) == 1 or (stored and _are_equal(stored[0], stored[1], slots[head].dtype)):
            values[head] = values[embedding] = stored[0]


def _compute_buffers(hf_model: Any, slots: Mapping[str, Tensor]) -> None:
    """Compute the buffers that no checkpoint holds, such as rotary frequencies."""
    for key, buffer in list(hf_model.named_non_persistent_buffers()):
        setattr(*_owner(hf_model, key), torch.empty_like(buffer, device="cpu"))
    for slot in slots.values():
        slot._is_hf_initialized = True  # type: ignore[attr-defined]
    with BUILDING:
        hf_model.initialize_weights()


def _owner(hf_model: Any, key: str) -> tuple[Any, str]:
    """Return the module that has a parameter, and the parameter's name within it."""
    module_name, _, attribute = key.rpartition(".")
    return hf_model.get_submodule(module_name), attribute


def _is_matrix(hf_model: Any, key: str) -> bool:
    """Return whether a back end takes over this parameter."""
    module, attribute = _owner(hf_model, key)
    if is_experts(module):
        return attribute in _EXPERT_STACKS
    is_layer = isinstance(module, nn.Linear | nn.Embedding)
    return is_layer and attribute == "weight" and not key.endswith(_USED_AS_A_TENSOR)


def _shape(hf_model: Any, key: str, slot: Tensor) -> tuple[int, ...]:
    """Return the shape that a parameter's value must have. A stack always has its inputs last."""
    module, _ = _owner(hf_model, key)
    if is_experts(module) and _is_matrix(hf_model, key) and module.is_transposed:
        experts, inputs, outputs = slot.shape
        return experts, outputs, inputs
    return tuple(slot.shape)


def _are_equal(first: Value, second: Value, dtype: torch.dtype) -> bool:
    """Return whether two values of one shape are equal once they are rounded to `dtype`."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return as_tensor(first, dtype).equal(as_tensor(second, dtype))
    *_, outputs, inputs = first.shape
    tiles = torch.arange(outputs).split(max(1, _COMPARED_ELEMENTS // inputs))
    return all(first.take(t).floats(dtype).equal(second.take(t).floats(dtype)) for t in tiles)
