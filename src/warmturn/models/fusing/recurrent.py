"""Joins the projections of the delta nets. Their other work already goes through `Elementwise`."""

from typing import Any

from torch import Tensor

from warmturn.models.fused import deinterleaved_rows
from warmturn.models.fusing.joining import Joined
from warmturn.models.glm5_next import BoundedDelta
from warmturn.models.kimi import KimiDelta
from warmturn.models.mixers import DeltaNet, InterleavedDeltaNet
from warmturn.ops.backend import Backend
from warmturn.ops.elementwise import Decay, ScanArguments


def fuse_recurrent(module: Any, backend: Backend) -> None:
    kind = type(module)
    if kind is DeltaNet:
        names = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]
        module.project = Joined(module.hf_layer, names, backend)
    elif kind is InterleavedDeltaNet:
        _fuse_interleaved(module, backend)
    elif kind is KimiDelta:
        _fuse_kimi(module, backend)
    elif kind is BoundedDelta:
        names = ["q_proj", "k_proj", "v_proj"]
        module.project = Joined(module.hf_layer, names, backend).side_by_side


def _fuse_interleaved(module: Any, backend: Backend) -> None:
    """Sort the rows of the matrices once, so that no step has to sort their outputs."""
    hf_layer = module.hf_layer
    names = ["in_proj_qkvz", "in_proj_ba"]
    for name, order in zip(names, deinterleaved_rows(hf_layer), strict=True):
        linear = getattr(hf_layer, name)
        linear.weight = linear.weight.take(order)
    joined = Joined(hf_layer, names, backend)
    channels = module.taps.shape[1]

    def project(x: Tensor) -> tuple[Tensor, ...]:
        qkvz, ba = joined(x)
        return qkvz[:, :channels], qkvz[:, channels:], *ba.chunk(2, 1)

    module.project = project


def _fuse_kimi(module: Any, backend: Backend) -> None:
    hf_layer = module.hf_layer
    forget_gate = hf_layer.forget_gate
    key_shape = (hf_layer.num_heads, hf_layer.head_dim)
    rate = -forget_gate.A_log.float().exp().flatten()
    decay = Decay(rate, forget_gate.dt_bias.view(key_shape))
    ops = backend.elementwise

    def scan_arguments(x: Tensor, mixed: Tensor) -> ScanArguments:
        decay_logits = forget_gate.f_b_proj(forget_gate.f_a_proj(x)).unflatten(1, key_shape)
        return ops.delta_inputs(mixed, hf_layer.b_proj(x), decay_logits, decay, key_shape)

    module.project = Joined(hf_layer, ["q_proj", "k_proj", "v_proj"], backend).side_by_side
    module.scan_arguments = scan_arguments
