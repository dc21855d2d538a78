"""Lays out the tables from which the C and Triton kernels read a step's lengths and addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.core.step import Span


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


def metadata_arrays(spans: Sequence[Span]) -> list[ArrayLike]:
    """Return the values of the tensors of `StepMetadata`, in the order of its fields."""
    entries: list[SpanRow] = []
    stops: list[tuple[int, int]] = []
    row = full_row = window_row = 0
    for span in spans:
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
        row += tokens
        full_row += len(span.full)
        window_row += len(span.window)
    full = np.concatenate([span.full for span in spans])
    window = np.concatenate([span.window for span in spans])
    return [entries, stops, full, window]
