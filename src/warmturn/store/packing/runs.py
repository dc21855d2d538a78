"""Says which bytes of a stored object hold which type of number.

A codec takes this as a hint. Whatever the bytes really are, they come back unchanged.
"""

from typing import NamedTuple

import torch

from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass


class Run(NamedTuple):
    """Consecutive bytes of an object that hold a matrix of one type, such as one layer's keys."""

    offset: int
    dtype: torch.dtype
    lines: int  # for KV, the tokens
    channels: int  # the numbers in a line

    @property
    def nbytes(self) -> int:
        return self.lines * self.channels * self.dtype.itemsize


def runs_of(layout: Layout, record: Record) -> list[Run]:
    """Return runs that cover the whole of an object, in order."""
    if record.kind is StateClass.RECURRENT:
        return _snapshot_runs(layout)
    return kv_runs(layout, record.kind, record.end - record.start)


def kv_runs(layout: Layout, kind: StateClass, tokens: int) -> list[Run]:
    """Return a run for each row. A row that several parts share has the type of the widest."""
    row_types = {}
    for part, place in layout.places.items():
        if part.kind is kind and place.offset == 0:
            row_types[place.row] = getattr(torch, part.dtype)
    runs = []
    for row, dtype in sorted(row_types.items()):
        if layout.row_bytes % dtype.itemsize:
            dtype = torch.uint8
        offset = row * tokens * layout.row_bytes
        runs.append(Run(offset, dtype, tokens, layout.row_bytes // dtype.itemsize))
    return runs


def _snapshot_runs(layout: Layout) -> list[Run]:
    """Return a run for each part, and one of plain bytes for whatever lies between parts."""
    runs = []
    end = 0
    for part, offset in layout.state_offsets.items():
        if offset > end:
            runs.append(Run(end, torch.uint8, 1, offset - end))
        dtype = getattr(torch, part.dtype)
        channels = part.shape[-1]
        runs.append(Run(offset, dtype, part.nbytes // dtype.itemsize // channels, channels))
        end = offset + runs[-1].nbytes
    if layout.state_bytes > end:
        runs.append(Run(end, torch.uint8, 1, layout.state_bytes - end))
    return runs
