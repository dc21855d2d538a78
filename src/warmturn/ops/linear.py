"""Ways to multiply by a weight matrix. Each keeps one copy of it, at the width that it came in."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Projection = Callable[[Tensor], Tensor]

# Up to this many rows, reading the weights is the cost, and widening them would only add to it.
_FEW_ROWS = 4
_TILE_ELEMENTS = 1 << 20


def direct(weight: Tensor, bias: Tensor | None) -> Projection:
    return lambda x: F.linear(x, weight, bias)


def packed(weight: Tensor, bias: Tensor | None) -> Projection:
    """For CPUs with 16-bit arithmetic: oneDNN's blocked layout is made once, not on each call."""
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x.contiguous(), blocked, bias, "none", [], "")


def widened(weight: Tensor, bias: Tensor | None) -> Projection:
    """For CPUs without 16-bit arithmetic: multiply in float32, a tile of the weights at a time."""
    weight = weight.contiguous()
    outputs, inputs = weight.shape
    step = max(64, _TILE_ELEMENTS // inputs // 64 * 64)

    def project(x: Tensor) -> Tensor:
        if x.numel() <= _FEW_ROWS * inputs:
            return F.linear(x, weight, bias)
        out, wide = x.new_empty(*x.shape[:-1], outputs), x.float()
        for first in range(0, outputs, step):
            tile = slice(first, first + step)
            shift = None if bias is None else bias[tile].float()
            out[..., tile] = F.linear(wide, weight[tile].float(), shift)
        return out

    return project
