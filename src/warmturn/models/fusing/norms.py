"""Fuses transformers' RMS norms."""

from functools import partial
from typing import Any

from torch import Tensor

from warmturn.models.families import FAMILIES
from warmturn.ops.backend import Backend
from warmturn.ops.elementwise import Elementwise, GateFunction, Norm

# By class: what a norm adds to its weight.
_OFFSETS = {
    f"{family.prefix}RMSNorm": family.norm_offset
    for family in FAMILIES.values()
    if family.norm_offset is not None
} | {
    "DeepseekV32RMSNorm": 0,
    "DeepseekV3RMSNorm": 0,
    "DeepseekV4RMSNorm": 0,
    "DeepseekV4UnweightedRMSNorm": 0,
    "FalconH1RMSNorm": 0,
    "Gemma3RMSNorm": 1,
    "Gemma4RMSNorm": 0,
    "Gemma4UnifiedRMSNorm": 0,
    "Glm5NextTextRMSNorm": 0,
    "Glm5NextTextUnweightedRMSNorm": 0,
    "GlmMoeDsaRMSNorm": 0,
    "GptOssRMSNorm": 0,
    "GraniteMoeHybridRMSNorm": 0,
    "KimiLinearRMSNorm": 0,
    "LaraMiniRMSNorm": 0,
    "Lfm2MoeRMSNorm": 0,
    "Lfm2RMSNorm": 0,
    "Ministral3RMSNorm": 0,
    "NemotronHRMSNorm": 0,
    "Qwen3VLMoeTextRMSNorm": 0,
    "Qwen3VLTextRMSNorm": 0,
    "Qwen4ExpTextRMSNorm": 1,
    "Step3p7RMSNorm": 1,
}
# Mamba-2's norms, which gate first and then norm each group of channels.
_GROUPED = ("GraniteMoeHybridRMSNormGated", "NemotronHRMSNormGated", "Zamba2RMSNormGated")
# Those of Kimi's delta attention, which norm each head and then gate it.
_AFTER_DELTA = ("Glm5NextTextRMSNormGated", "KimiLinearRMSNormGated")


def norm_of(module: Any) -> Norm | None:
    """Return what a module computes, if it is an RMS norm of a known class."""
    offset = _OFFSETS.get(type(module).__name__)
    if offset is None:
        return None
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    if not getattr(module, "with_scale", True) or not hasattr(module, "weight"):
        return Norm(None, epsilon)
    weight = module.weight.float() + offset
    group_size = getattr(module, "group_size", None)  # qwen4_exp norms each stream by itself
    return Norm(weight.view(-1, group_size) if group_size else weight, epsilon)


def known_norm(module: Any) -> Norm:
    norm = norm_of(module)
    assert norm is not None, type(module)
    return norm


def fuse_norm(module: Any, backend: Backend) -> None:
    if norm := norm_of(module):
        module.forward = partial(_run_norm, backend.elementwise, norm)


def _run_norm(ops: Elementwise, norm: Norm, x: Tensor) -> Tensor:
    if norm.weight is not None and norm.weight.ndim == 2:
        return ops.norm(x.reshape(-1, *norm.weight.shape), norm).view(x.shape)
    if x.ndim == 4:  # [1, tokens, heads, dim]
        return ops.norm(x[0], norm)[None]
    return ops.norm(x.reshape(-1, 1, x.shape[-1]), norm).view(x.shape)


def fuse_gated_norm(module: Any, backend: Backend) -> None:
    name = type(module).__name__
    function: GateFunction = "silu"
    if name in _GROUPED:
        weight = module.weight.view(-1, module.group_size)
        gate_first = True
    elif name == "FalconH1RMSNormGated":
        weight = module.weight.view(module.n_groups, -1)
        gate_first = not module.norm_before_gate
    elif name in _AFTER_DELTA and module.activation in ("silu", "sigmoid"):
        weight = module.weight
        function = module.activation
        gate_first = False
    else:
        return
    norm = Norm(weight.float(), module.variance_epsilon)
    ops = backend.elementwise

    def forward(x: Tensor, gate: Tensor) -> Tensor:
        shape = (len(x), -1, weight.shape[-1])
        out = ops.gated_norm(
            x.reshape(shape), gate.reshape(shape), function, norm, gate_first=gate_first
        )
        return out.view(x.shape)

    module.forward = forward
