"""Cuts unread weights along their inputs, without rounding anything.

Quantised weights share scales along a row, so they are cut only between blocks of stored columns.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm

import torch
from torch import Tensor

from warmturn.ops.quantized import SUPER_GROUP, Format, Quantized
from warmturn.ops.weights import Rows, Source, Weight

# The native kernels round this many activations together. With cuts between such blocks, they are
# rounded just as they are for the whole matrix.
_LEAST_BLOCK = 32


def column_block(source: Source) -> int:
    """Return how many consecutive stored columns must stay together."""
    form = source.format
    if not isinstance(form, Format):
        return 1
    if form.is_two_level:
        return SUPER_GROUP
    if form.group >= source.inputs:
        return _LEAST_BLOCK  # each piece gets the row's one scale
    return lcm(form.group, _LEAST_BLOCK)


def is_reordered(weight: Weight) -> bool:
    """Return whether its columns are stored in another order than that of its inputs."""
    formats = (source.format for source in weight.sources)
    return any(isinstance(form, Format) and form.reordered for form in formats)


def stored_order(weight: Weight, expert: int = 0) -> Tensor:
    """Return the input that each stored column multiplies. This may read one row."""
    if not is_reordered(weight):
        return torch.arange(weight.shape[-1])
    (source,) = weight.sources  # a second one could have another order
    row = source.read(expert, torch.arange(1))
    assert isinstance(row, Quantized) and row.columns is not None
    return row.columns


def take_blocks(weight: Weight, block: int, blocks: Sequence[int]) -> Weight:
    """Return a weight with only these blocks of stored columns, which are in rising order.

    Its inputs are in the stored order. `block` must be a multiple of each source's `column_block`.
    """
    runs: list[range] = []
    for index in blocks:
        start = index * block
        stop = min(start + block, weight.shape[-1])
        if runs and runs[-1].stop == start:
            start = runs.pop().start
        runs.append(range(start, stop))
    return replace(weight, sources=tuple(_cut(source, runs) for source in weight.sources))


def _cut(source: Source, runs: Sequence[range]) -> Source:
    inputs = sum(map(len, runs))
    form = source.format
    has_one_group = isinstance(form, Format) and form.group >= source.inputs
    if isinstance(form, Format):
        form = replace(form, group=inputs if has_one_group else form.group, reordered=False)

    def read(expert: int, wanted: Tensor) -> Rows:
        rows = source.read(expert, wanted)
        if isinstance(rows, Tensor):
            return _entries(rows, runs, 1)
        assert isinstance(form, Format)
        # The number of columns that each entry of a field stands for.
        spans = {"codes": 1, "super_scales": SUPER_GROUP, "super_offsets": SUPER_GROUP}
        if not has_one_group:
            spans |= {"scales": form.group, "offsets": form.group}
        fields = {
            name: _entries(getattr(rows, name), runs, span)
            for name, span in spans.items()
            if getattr(rows, name) is not None
        }
        return replace(rows, format=form, columns=None, **fields)

    name = source.name and f"columns {runs} of {source.name} as {source.format}"
    return Source(name, (*source.shape[:-1], inputs), form, read)


def _entries(field: Tensor, runs: Sequence[range], span: int) -> Tensor:
    """Return the entries for these runs of columns, where each entry stands for `span` of them."""
    return torch.cat([field[:, run.start // span : -(-run.stop // span)] for run in runs], 1)
