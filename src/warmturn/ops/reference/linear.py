"""Ways to multiply by a weight matrix. Each keeps one copy of it, at its own width."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional as F

Projection = Callable[[Tensor], Tensor]
# Takes rows and, in ascending order, the expert of each.
Grouped = Callable[[Tensor, Tensor], Tensor]

# Up to this many rows, reading the weights is the cost, and widening them would only add to it.
_FEW_ROWS = 4
_TILE_ELEMENTS = 1 << 20
_ROW_COUNTS = (0, 1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))


@runtime_checkable
class Table(Protocol):
    """A projection that can give back rows of its weights, and so stand in for a tied embedding."""

    def rows(self, indices: Tensor) -> Tensor: ...


def one_by_one(projections: Sequence[Projection]) -> Grouped:
    def run(x: Tensor, experts: Tensor) -> Tensor:
        used, counts = experts.unique_consecutive(return_counts=True)
        pairs = zip(used.tolist(), x.split(counts.tolist()), strict=True)
        return torch.cat([projections[expert](rows) for expert, rows in pairs])

    return run


def direct(weight: Tensor, bias: Tensor | None) -> Projection:
    return lambda x: F.linear(x, weight, bias)


def packed(weight: Tensor, bias: Tensor | None) -> Projection:
    """For CPUs that multiply in the weights' type. oneDNN's blocked layout is made only once."""
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x.contiguous(), blocked, bias, "none", [], "")


def in_few_shapes(project: Projection) -> Projection:
    """oneDNN builds and keeps a kernel for each shape that it meets, which costs time, and
    megabytes for each new length of prompt. Pad or split the rows so that it meets few."""

    def run(x: Tensor) -> Tensor:
        count = x.numel() // x.shape[-1]
        if count in _ROW_COUNTS:
            return project(x)
        rows = x.flatten(0, -2)
        if count > _ROW_COUNTS[-1]:
            out = torch.cat([run(part) for part in rows.split(_ROW_COUNTS[-1])])
        else:
            padding = _ROW_COUNTS[bisect_left(_ROW_COUNTS, count)] - count
            out = project(F.pad(rows, (0, 0, 0, padding)))[:count]
        return out.view(*x.shape[:-1], -1)

    return run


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
