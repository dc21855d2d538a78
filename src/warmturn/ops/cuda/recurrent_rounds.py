"""Plans a batch's scan for a library that goes through whole sequences in chunks.

Such a library gives only a sequence's final state. So each span is cut into *segments* at its
captures, and round n has the nth segment of every span. Short segments, decodes among them, are
left to our own kernel, which takes one token at a time.
"""

from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.metadata import SpanRow
from warmturn.ops.uploads import upload

CHUNK = 64  # tokens. A shorter segment is not worth the library's dozen launches.


class _Segment(NamedTuple):
    row: int
    start: int
    tokens: int
    slot: int
    capture_slot: int | None  # which gets a copy of the state at its end


class Stepped(NamedTuple):
    """A round's short segments, as the tables of `StepMetadata`."""

    spans: Tensor
    stops: Tensor


class Chunked(NamedTuple):
    """A round's long segments. The library gets their tokens packed end to end."""

    rows: slice | Tensor  # of those tokens in the batch
    slots: Tensor
    capture_slots: Tensor  # of the first so many segments
    touched_slots: Tensor  # both of those
    # The packed token, and the chunk, at which each segment begins, and at last their totals.
    token_offsets: Tensor
    chunk_offsets: Tensor
    chunks: Tensor  # for each chunk: its segment, and its number within that


class Round(NamedTuple):
    stepped: Stepped | None
    chunked: Chunked | None


def plan_rounds(batch: Batch) -> list[Round]:
    """Return the batch's rounds. Call it through `batch.shared`, so that all layers share them."""
    rounds = []
    for row_of_segments in zip_longest(*(_segments(row, span) for row, span in batch)):
        segments = [segment for segment in row_of_segments if segment is not None]
        short = [segment for segment in segments if segment.tokens < CHUNK]
        long = [segment for segment in segments if segment.tokens >= CHUNK]
        stepped = _stepped(short, batch.device) if short else None
        chunked = _chunked(long, batch.device) if long else None
        rounds.append(Round(stepped, chunked))
    return rounds


def _segments(row: int, span: Span) -> list[_Segment]:
    segments = []
    start = span.start
    for end, capture_slot in (*span.captures, (span.end, None)):
        first_row = row + start - span.start
        segments.append(_Segment(first_row, start, end - start, span.slot, capture_slot))
        start = end
    return segments


def _stepped(segments: list[_Segment], device: torch.device) -> Stepped:
    blank = SpanRow._make([0] * len(SpanRow._fields))  # a scan reads no field about pages
    spans = []
    stops: list[tuple[int, int]] = []
    for row, start, tokens, slot, capture_slot in segments:
        first_stop = len(stops)
        if capture_slot is not None:
            stops.append((tokens, capture_slot))
        stops.append((tokens, slot))
        span = blank._replace(row=row, start=start, tokens=tokens, slot=slot)
        spans.append(span._replace(first_stop=first_stop, end_stop=len(stops)))
    return Stepped(*upload([spans, stops], device))


def _chunked(segments: list[_Segment], device: torch.device) -> Chunked:
    segments = sorted(segments, key=lambda segment: segment.capture_slot is None)
    rows = np.concatenate([segment.row + np.arange(segment.tokens) for segment in segments])
    slots = [segment.slot for segment in segments]
    capture_slots = [slot for *_, slot in segments if slot is not None]
    token_counts = [segment.tokens for segment in segments]
    chunk_counts = [-(-tokens // CHUNK) for tokens in token_counts]
    arrays: list[ArrayLike] = [
        rows,
        slots,
        capture_slots,
        slots + capture_slots,
        list(accumulate(token_counts, initial=0)),
        list(accumulate(chunk_counts, initial=0)),
        [(index, chunk) for index, count in enumerate(chunk_counts) for chunk in range(count)],
    ]
    # fla remembers what it derives from the offsets, which spares each later layer some launches.
    # It does so only for a tensor that counts its changes, and in inference mode none does.
    with torch.inference_mode(False):
        row_indices, *tables = upload(arrays, device)
    if (np.diff(rows) == 1).all():
        return Chunked(slice(int(rows[0]), int(rows[-1]) + 1), *tables)
    return Chunked(row_indices, *tables)
