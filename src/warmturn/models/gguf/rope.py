"""Translates GGUF's settings of rotary embeddings to transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from warmturn.models.gguf.description import Description
from warmturn.models.gguf.sources import read_floats

# This tensor divides each frequency. It is all that a file keeps of some kinds of scaling.
DIVISORS = "rope_freqs.weight"
DEFAULT_THETA = 10000.0
# What every Llama 3 has, apart from its factor.
_LLAMA3: dict[str, Any] = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# Gemma 4 divides by 1e30 the frequencies of the channels that it does not rotate.
_STOPPED = 1e29
# llama.cpp has room for a fourth axis, which no served family uses.
_AXES = 3


def rope_parameters(file: Description, head_dim: int) -> dict[str, Any]:
    """Return the parameters of a family that rotates the whole of each head."""
    file.require("rope.dimension_count", head_dim)
    return _frequencies(file, head_dim)


def partial_rope_parameters(file: Description, head_dim: int) -> dict[str, Any]:
    """Return the parameters of a family that may rotate only the first channels of each head."""
    channels = file.integer("rope.dimension_count", head_dim)
    return _frequencies(file, channels) | {"partial_rotary_factor": _fraction(channels, head_dim)}


def axis_sections(file: Description) -> list[int]:
    """Return how many frequencies turn with an image's time, with its rows and with its columns."""
    sections = file.value("rope.dimension_sections")
    if not isinstance(sections, list) or len(sections) < _AXES or any(sections[_AXES:]):
        raise file.unsupported(f"its rotary positions have the sections {sections!r:.80}")
    return sections[:_AXES]


def _frequencies(file: Description, channels: int) -> dict[str, Any]:
    theta = file.real("rope.freq_base", DEFAULT_THETA)
    scaling = _scaling(file)
    if DIVISORS in file.model.tensors:
        divisors = read_floats(file.model.tensors[DIVISORS])
        if scaling["rope_type"] != "default":
            raise file.unsupported(f"it has {DIVISORS} as well as {scaling['rope_type']} scaling")
        if divisors.shape != (channels // 2,) or not (divisors > 0).all():
            raise file.unsupported(f"its {DIVISORS} is not {channels // 2} positive numbers")
        scaling = _from_divisors(divisors, theta, file.integer("context_length"))
    return {"rope_theta": theta} | scaling


def _scaling(file: Description) -> dict[str, Any]:
    # The oldest files have only `rope.scale_linear`. A factor of 0 means that there is none.
    kind = file.value("rope.scaling.type", "linear")
    factor = file.real("rope.scaling.factor", file.real("rope.scale_linear", 0)) or 1.0
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise file.unsupported(f"its rotary embeddings have {kind!r} scaling")
    trained_length = file.integer(
        "rope.scaling.original_context_length", file.integer("context_length")
    )
    yarn: dict[str, Any] = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": trained_length,
        "beta_fast": file.real("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.real("rope.scaling.yarn_beta_slow", 1),
    }
    if "rope.scaling.yarn_truncate" in file:
        yarn["truncate"] = bool(file.value("rope.scaling.yarn_truncate"))
    if all_dimensions := file.real("rope.scaling.yarn_log_multiplier", 0):
        yarn |= {"mscale": 1.0, "mscale_all_dim": all_dimensions}
    if "rope.scaling.yarn_attn_factor" in file:
        # The converter writes here either `attention_factor`, which is at least 1 in practice, or
        # `attn_factor`, a multiplier of it that some programs apply and others do not.
        yarn["attention_factor"] = file.real("rope.scaling.yarn_attn_factor")
        if yarn["attention_factor"] < 1:
            raise file.unsupported("its yarn_attn_factor is below 1, and has two possible meanings")
    return yarn


def _from_divisors(divisors: Tensor, theta: float, context_length: int) -> dict[str, Any]:
    """Return the kind of scaling that divides each frequency by its divisor."""
    pairs = len(divisors)
    rotated = int((divisors == 1).sum())
    if (divisors[rotated:] > _STOPPED).all():
        return {"rope_type": "proportional", "partial_rotary_factor": _fraction(rotated, pairs)}
    factor = float(divisors.max())
    if torch.allclose(divisors, _llama3_divisors(pairs, theta, factor), rtol=1e-5):
        return _LLAMA3 | {"factor": factor}
    # LongRoPE takes any divisors. It would change to its long ones only beyond the context.
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "original_max_position_embeddings": context_length,
        "factor": 1.0,
        "attention_factor": 1.0,
    }


def _llama3_divisors(pairs: int, theta: float, factor: float) -> Tensor:
    """Llama 3 keeps high frequencies, divides low ones by `factor`, and blends those between."""
    frequencies = theta ** (-torch.arange(pairs).double() / pairs)
    turns = frequencies * _LLAMA3["original_max_position_embeddings"] / math.tau
    low, high = _LLAMA3["low_freq_factor"], _LLAMA3["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    divisors: Tensor = 1 / (kept + (1 - kept) / factor)
    return divisors.float()


def _fraction(part: int, whole: int) -> float:
    """Return `part / whole`, such that transformers gets `part` back when it rounds down."""
    fraction = part / whole
    return fraction if int(fraction * whole) == part else math.nextafter(fraction, 1)
