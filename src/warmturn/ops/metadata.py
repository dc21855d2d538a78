"""A step's metadata, as the tensors from which kernels read every length and address."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from warmturn.core.step import PageTable
from warmturn.ops.batch import Batch


class Entry(NamedTuple):
    """One row of `Step.spans`. The kernels read these fields by their place."""

    row: int  # of its first token, among the packed ones
    start: int
    tokens: int  # none in a padding row, which then writes no state
    slot: int
    full_kept: int
    window_start: int
    full_row: int  # where its rows of each page table begin
    window_row: int
    first_stop: int
    end_stop: int


class Step(NamedTuple):
    spans: Tensor
    # Pairs: after so many of a span's tokens, recurrent state goes to this slot. A span's captures
    # come first, and then its own end.
    stops: Tensor
    # The spans' page tables, one below the other.
    full: Tensor
    window: Tensor
    longest: int  # the most tokens in a span, which only sizes the grid


def plan_step(batch: Batch) -> Step:
    entries: list[Entry] = []
    stops: list[tuple[int, int]] = []
    full_row = window_row = 0
    for row, span in batch:
        first_stop, count = len(stops), len(span.tokens)
        stops += [(position - span.start, slot) for position, slot in span.captures]
        stops.append((count, span.slot))
        places = (span.full_kept, span.window_start, full_row, window_row)
        entries.append(Entry(row, span.start, count, span.slot, *places, first_stop, len(stops)))
        full_row += len(span.full)
        window_row += len(span.window)

    def stacked(tables: list[PageTable]) -> Tensor:
        return batch.indices(np.concatenate(tables)).contiguous()

    return Step(
        batch.indices(entries),
        batch.indices(stops),
        stacked([span.full for span in batch.spans]),
        stacked([span.window for span in batch.spans]),
        max(entry.tokens for entry in entries),
    )
