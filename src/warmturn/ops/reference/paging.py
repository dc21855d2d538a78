"""Turns page tables into the pool rows that attention writes and reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.core.step import Span
from warmturn.ops.batch import Batch

QUERY_TILE = 192
# A shorter run of consecutive pages is cheaper to gather than to give a kernel call of its own.
SHORTEST_RUN = 256
# The most keys that are ever copied, or scored outside a fused kernel, at once.
KEY_TILE = 2048

Rows = slice | Tensor  # a slice reads in place, and an index tensor gathers
Positions = NDArray[np.int64]


class Layout(NamedTuple):
    """Layers with equal layouts share their metadata."""

    window: int  # 0 for full attention
    columns: tuple[int, int]  # of K and of V
    group: int  # query heads for each KV head
    dtype: torch.dtype  # of masks


class Piece(NamedTuple):
    """Some of the keys and values of a tile. Without a mask, every query sees all of them."""

    keys: Rows
    values: Rows
    mask: Tensor | None = None


class Tile(NamedTuple):
    queries: slice
    pieces: list[Piece]


class Writes(NamedTuple):
    source: Rows
    keys: Rows
    values: Rows


@dataclass(frozen=True)
class _Pages:
    """One span's K and V pages in one layer."""

    table: NDArray[np.int64]
    first_block: int
    size: int

    @classmethod
    def of(cls, batch: Batch, span: Span, layout: Layout) -> "_Pages":
        size = batch.memory.page_tokens
        table, first = (span.window, span.window_start) if layout.window else (span.full, 0)
        return cls(table[:, layout.columns], first // size, size)

    def rows(self, positions: Positions) -> NDArray[np.int64]:
        blocks, offsets = np.divmod(positions, self.size)
        rows: NDArray[np.int64] = self.table[blocks - self.first_block] * self.size
        return rows + offsets[:, None]

    def runs(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Cut a range of positions wherever the pages of K or V stop being consecutive."""
        first, last = start // self.size, (end - 1) // self.size
        table = self.table[first - self.first_block : last - self.first_block + 1]
        breaks = np.flatnonzero((table[1:] - table[:-1] != 1).any(1))
        cuts = ((breaks + first + 1) * self.size).tolist()
        return zip([start, *cuts], [*cuts, end], strict=True)


def _select(batch: Batch, rows: NDArray[np.int64]) -> Rows:
    if len(rows) and (rows[1:] - rows[:-1] == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return batch.indices(np.ascontiguousarray(rows))


def plan_writes(batch: Batch, layout: Layout) -> Writes:
    sources, targets = [], []
    for row, span in batch:
        first = span.start if layout.window else max(span.start, span.full_kept)
        positions = np.arange(first, span.end)
        sources.append(positions + (row - span.start))
        targets.append(_Pages.of(batch, span, layout).rows(positions))
    keys, values = np.concatenate(targets).T
    return Writes(*(_select(batch, rows) for rows in (np.concatenate(sources), keys, values)))


def plan_reads(batch: Batch, layout: Layout) -> list[Tile]:
    tiles = []
    for row, span in batch:
        pages = _Pages.of(batch, span, layout)
        count = -(-len(span.tokens) // QUERY_TILE)
        size = -(-len(span.tokens) // count)
        for start in range(span.start, span.end, size):
            end = min(start + size, span.end)
            oldest = span.window_start if layout.window else 0
            queries = slice(row + start - span.start, row + end - span.start)
            tiles.append(Tile(queries, list(_pieces(batch, pages, layout, oldest, start, end))))
    return tiles


def _pieces(
    batch: Batch, pages: _Pages, layout: Layout, oldest: int, start: int, end: int
) -> Iterator[Piece]:
    """Cover what the queries at [start, end) see. Each of them sees something of every piece."""

    def piece(positions: Positions, mask: Tensor | None = None) -> Piece:
        keys, values = pages.rows(positions).T
        return Piece(_select(batch, keys), _select(batch, values), mask)

    window = layout.window or end
    # The first query sees back to `low`, and the last one to `common`.
    low, common = max(oldest, start - window + 1), max(oldest, end - window)
    if end - start > 1:
        # Both ragged edges go in one piece, in which each query sees at least itself.
        common = min(common, start)
        edges = np.r_[low:common, start:end]
        mask = batch.shared(_edge_mask, start, end, low, common, window, layout.group, layout.dtype)
        yield piece(edges, mask)
        end = start
    if common == end:
        return
    short = []
    for first, last in pages.runs(common, end):
        if last - first < SHORTEST_RUN:
            short.append(np.arange(first, last))
        else:
            rows = pages.rows(np.array([first]))[0].tolist()
            keys, values = (slice(row, row + last - first) for row in rows)
            yield Piece(keys, values)
    if short:
        positions = np.concatenate(short)
        for first in range(0, len(positions), KEY_TILE):
            yield piece(positions[first : first + KEY_TILE])


def _edge_mask(
    batch: Batch,
    start: int,
    end: int,
    low: int,
    common: int,
    window: int,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    distance = np.arange(start, end)[:, None] - np.r_[low:common, start:end]
    hidden = torch.from_numpy((distance < 0) | (distance >= window)).to(batch.device)
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
    return mask.repeat(group, 1)
