"""Ways to multiply by a weight matrix. Each keeps a single copy of it, in its original type."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional as F

# Computes `x @ weight.T + bias`.
Projection = Callable[[Tensor], Tensor]
# Takes (rows, experts), and multiplies each row by its expert's matrix. `experts` is sorted.
Grouped = Callable[[Tensor, Tensor], Tensor]

# Up to this many rows, the time goes to reading the weights, so converting them only adds to it.
_FEW_ROWS = 4
# `widened` converts about this many weights at a time, for a multiple of `_TILE_OUTPUTS` outputs.
_TILE_ELEMENTS = 1 << 20
_TILE_OUTPUTS = 64
# The only row counts that `with_bucketed_rows` passes on.
_ROW_BUCKETS = (0, 1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))
# The batch size for which oneDNN chooses its layout of the weights.
_EXPECTED_ROWS = 256


@runtime_checkable
class EmbeddingTable(Protocol):
    """Returns rows of a matrix. A projection that can do so also serves as a tied embedding."""

    def rows(self, indices: Tensor) -> Tensor: ...


class FloatMatrix:
    """A projection that uses a float weight as it is, and so can also return its rows."""

    def __init__(self, weight: Tensor, project: Projection) -> None:
        self._weight = weight
        self._project = project

    def __call__(self, x: Tensor) -> Tensor:
        return self._project(x)

    def rows(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self._weight)


def side_by_side(projections: Sequence[Projection], outputs: Tensor) -> Projection:
    """Return a projection that joins others. `outputs` says where each of theirs goes, in turn."""
    order = outputs.argsort()
    return lambda x: torch.cat([project(x) for project in projections], -1)[..., order]


def one_by_one(projections: Sequence[Projection]) -> Grouped:
    """Return a grouped product that calls each chosen expert's projection in turn."""

    def run(x: Tensor, experts: Tensor) -> Tensor:
        used, counts = experts.unique_consecutive(return_counts=True)
        pairs = zip(used.tolist(), x.split(counts.tolist()), strict=True)
        return torch.cat([projections[expert](rows) for expert, rows in pairs])

    return run


def direct(weight: Tensor, bias: Tensor | None) -> Projection:
    """Return a projection that calls torch on the weight as it is."""
    return lambda x: F.linear(x, weight, bias)


def packed(weight: Tensor, bias: Tensor | None) -> Projection:
    """Return a projection through oneDNN, for CPUs that can multiply in the weight's type.

    The weight is put in oneDNN's blocked layout once, here.
    """
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _EXPECTED_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x.contiguous(), blocked, bias, "none", [], "")


def with_bucketed_rows(project: Projection) -> Projection:
    """Wrap a projection so that its input is padded or split to one of a few row counts.

    oneDNN builds and keeps a kernel for each shape that it sees. Without buckets, each new prompt
    length would cost that time, and megabytes of memory.
    """

    def run(x: Tensor) -> Tensor:
        count = x.numel() // x.shape[-1]
        if count in _ROW_BUCKETS:
            return project(x)
        rows = x.flatten(0, -2)
        if count > _ROW_BUCKETS[-1]:
            out = torch.cat([run(part) for part in rows.split(_ROW_BUCKETS[-1])])
        else:
            padding = _ROW_BUCKETS[bisect_left(_ROW_BUCKETS, count)] - count
            out = project(F.pad(rows, (0, 0, 0, padding)))[:count]
        return out.view(*x.shape[:-1], -1)

    return run


def widened(weight: Tensor, bias: Tensor | None) -> Projection:
    """Return a projection that multiplies in float32, for CPUs without 16-bit arithmetic.

    It converts one tile of the weight at a time, so no float32 copy is kept.
    """
    weight = weight.contiguous()
    outputs, inputs = weight.shape
    tile_size = max(1, _TILE_ELEMENTS // inputs // _TILE_OUTPUTS) * _TILE_OUTPUTS

    def project(x: Tensor) -> Tensor:
        if x.numel() <= _FEW_ROWS * inputs:
            return F.linear(x, weight, bias)
        out = x.new_empty(*x.shape[:-1], outputs)
        x = x.float()
        for first in range(0, outputs, tile_size):
            tile = slice(first, first + tile_size)
            tile_bias = None if bias is None else bias[tile].float()
            out[..., tile] = F.linear(x, weight[tile].float(), tile_bias)
        return out

    return project
