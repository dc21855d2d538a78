"""Cuts recurrent layers by their heads, and with that their state.

A fused projection is cut section by section, since its sections differ in heads and in width.
"""

from typing import Any

import torch
from torch.nn import functional as F

from warmturn.models.sharding.matrices import keep, keep_channels, keep_inputs, keep_outputs
from warmturn.models.sharding.modules import GatedNormAcrossRanks, NormAcrossRanks
from warmturn.models.sharding.share import Share


def cut_short_conv(layer: Any, share: Share) -> None:
    width = layer.out_proj.in_features
    section = (width, 1)
    keep_outputs(layer.in_proj, share.fused_channels(section, section, section))
    keep_channels(layer.conv, share.channels(width))
    keep_inputs(layer, "out_proj", share.channels(width), share)


def cut_delta_net(layer: Any, share: Share) -> None:
    keys = (layer.num_k_heads, layer.head_k_dim)
    values = (layer.num_v_heads, layer.head_v_dim)
    heads = share.channels(layer.num_v_heads)
    qkv = share.fused_channels(keys, keys, values)
    if hasattr(layer, "in_proj_qkvz"):
        _cut_interleaved(layer, share)
    else:
        keep_outputs(layer.in_proj_qkv, qkv)
        keep_outputs(layer.in_proj_z, share.channels(*values))
        keep_outputs(layer.in_proj_b, heads)
        keep_outputs(layer.in_proj_a, heads)
    keep_channels(layer.conv1d, qkv)
    keep(layer, "A_log", heads)
    keep(layer, "dt_bias", heads)
    keep_inputs(layer, "out_proj", share.channels(*values), share)
    layer.num_k_heads = len(share.heads(layer.num_k_heads))
    layer.num_v_heads = len(heads)
    layer.key_dim = layer.num_k_heads * layer.head_k_dim
    layer.value_dim = layer.num_v_heads * layer.head_v_dim
    layer.conv_dim = len(qkv)


def _cut_interleaved(layer: Any, share: Share) -> None:
    """Cut Qwen3-Next's two projections, whose rows are grouped by key head."""
    linears = (layer.in_proj_qkvz, layer.in_proj_ba)
    # transformers sorts their outputs by head, so it can sort the rows' numbers too.
    numbers = [torch.arange(linear.out_features)[None, None] for linear in linears]
    by_head = [rows[0, 0] for rows in layer.fix_query_key_value_ordering(*numbers)]
    q, k, v, z, b, a = (rows[share.channels(len(rows))].flatten() for rows in by_head)
    keep_outputs(layer.in_proj_qkvz, torch.cat([q, k, v, z]).sort().values)
    keep_outputs(layer.in_proj_ba, torch.cat([b, a]).sort().values)


def cut_kimi_delta(layer: Any, share: Share) -> None:
    """The first halves of its two low-rank gates serve all heads, and stay whole."""
    section = (layer.num_heads, layer.head_dim)
    heads = share.channels(layer.num_heads)
    channels = share.channels(*section)
    forget_gate = layer.forget_gate
    for linear in (layer.q_proj, layer.k_proj, layer.v_proj, layer.g_b_proj, forget_gate.f_b_proj):
        keep_outputs(linear, channels)
    keep_outputs(layer.b_proj, heads)
    keep_channels(layer.conv1d, share.fused_channels(section, section, section))
    keep(forget_gate, "dt_bias", channels)
    keep(forget_gate, "A_log", heads, dim=0 if forget_gate.A_log.ndim == 1 else 2)
    forget_gate.num_heads = len(heads)
    keep_inputs(layer, "o_proj", channels, share)
    layer.num_heads = len(heads)
    layer.qkv_dim = len(channels)
    layer.conv_dim = 3 * len(channels)


def cut_mamba2(layer: Any, share: Share) -> None:
    """Keep some heads, and B and C of the groups that they belong to."""
    values = (layer.num_heads, layer.head_dim)
    groups = (layer.n_groups, layer.ssm_state_size)
    heads = share.channels(layer.num_heads)
    channels = share.channels(*values)
    convolved = share.fused_channels(values, groups, groups)
    projected = share.fused_channels(values, values, groups, groups, (layer.num_heads, 1))
    keep_outputs(layer.in_proj, projected)
    keep(layer, "mup_vector", projected, dim=2)  # Falcon-H1's scales for those outputs
    keep_channels(layer.conv1d, convolved)
    for name in ("A_log", "dt_bias", "D"):
        keep(layer, name, heads)
    if getattr(layer, "mamba_rms_norm", True):
        keep(layer.norm, "weight", channels)
        layer.norm = _mamba_norm(layer.norm, layer.n_groups, share)
    keep_inputs(layer, "out_proj", channels, share)
    layer.num_heads = len(heads)
    layer.n_groups = len(share.heads(layer.n_groups))
    layer.intermediate_size = len(channels)
    layer.conv_dim = len(convolved)


def _mamba_norm(norm: Any, groups: int, share: Share) -> Any:
    """Return the norm for a rank's channels. Each group of heads is normalised as one."""
    if groups >= share.group.size:
        if hasattr(norm, "n_groups"):  # the others go by the size of a group, which is unchanged
            norm.n_groups = groups // share.group.size
        return norm
    across = NormAcrossRanks(norm.weight, norm.variance_epsilon, share.group, groups)
    silu = share.backend.batch_invariant(F.silu)
    return GatedNormAcrossRanks(across, silu, getattr(norm, "norm_before_gate", False))
