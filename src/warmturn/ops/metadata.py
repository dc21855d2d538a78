"""Builds the tensors from which the C and Triton kernels read a step's lengths and addresses."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from warmturn.core.spec import PageTable
from warmturn.ops.batch import Batch


class SpanRow(NamedTuple):
    """One row of `StepMetadata.spans`. Kernels read the fields by index, so their order matters.

    `start`, `slot`, `full_kept` and `window_start` are those of the `Span`.
    """

    row: int  # of the span's first token in the packed batch
    start: int
    tokens: int  # 0 in a padding row, which then writes no state
    slot: int
    full_kept: int
    window_start: int
    # The rows of the metadata's `full` and `window` at which the span's block tables begin.
    full_row: int
    window_row: int
    # The span's rows of `StepMetadata.stops` are [first_stop, end_stop).
    first_stop: int
    end_stop: int


class StepMetadata(NamedTuple):
    """The metadata of one step, as int64 tensors on the batch's device."""

    spans: Tensor  # an `SpanRow` in each row
    # Rows of (tokens, slot): after that many of a span's tokens, its recurrent state is written to
    # that slot. A span has a stop for each capture, and a last one for its end and its own slot.
    stops: Tensor
    # The spans' block tables, concatenated: those of full attention, and of the sliding window.
    full: Tensor
    window: Tensor
    longest: int  # the most tokens in any span, used only to size the launch grid


def build_metadata(batch: Batch) -> StepMetadata:
    """Return the batch's metadata. Call it through `batch.shared`, so that it is built once."""
    entries: list[SpanRow] = []
    stops: list[tuple[int, int]] = []
    full_row = window_row = 0
    for row, span in batch:
        first_stop = len(stops)
        tokens = len(span.tokens)
        stops += [(position - span.start, slot) for position, slot in span.captures]
        stops.append((tokens, span.slot))
        entries.append(
            SpanRow(
                row,
                span.start,
                tokens,
                span.slot,
                span.full_kept,
                span.window_start,
                full_row,
                window_row,
                first_stop,
                len(stops),
            )
        )
        full_row += len(span.full)
        window_row += len(span.window)

    def concatenated(tables: list[PageTable]) -> Tensor:
        return batch.indices(np.concatenate(tables)).contiguous()

    return StepMetadata(
        spans=batch.indices(entries),
        stops=batch.indices(stops),
        full=concatenated([span.full for span in batch.spans]),
        window=concatenated([span.window for span in batch.spans]),
        longest=max(entry.tokens for entry in entries),
    )
