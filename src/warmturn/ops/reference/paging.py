"""Turns block tables into the rows of the KV pool that attention writes and reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.core.step import Span
from warmturn.ops.batch import Batch

# The most queries in one kernel call.
QUERY_TILE = 192
# With fewer tokens than this, a run of consecutive pages is cheaper to gather than to read in place
# with a kernel call of its own.
SHORTEST_RUN = 256
# The most keys that are ever copied, or scored outside a fused kernel, at once.
KEY_TILE = 2048

Rows = slice | Tensor  # a slice reads in place, and an index tensor gathers
Positions = NDArray[np.int64]


class AttentionConfig(NamedTuple):
    """All that a layer's reads and writes depend on. Layers with equal configs share one plan."""

    window: int  # 0 for full attention
    columns: tuple[int, int]  # the block table's columns for K and for V
    group: int  # query heads for each KV head
    dtype: torch.dtype  # the type of the masks
    widens: bool = False  # whether KV is narrow, so that reading a piece copies it


class Piece(NamedTuple):
    """The keys and values of one kernel call. Without a mask, every query sees all of them."""

    keys: Rows
    values: Rows
    mask: Tensor | None = None


class Tile(NamedTuple):
    """Consecutive queries of one span, and the pieces that together hold the keys that they see."""

    queries: slice
    pieces: list[Piece]


class Writes(NamedTuple):
    """The rows of the batch whose KV is stored, and their destinations in the K and V pools."""

    source: Rows
    keys: Rows
    values: Rows


@dataclass(frozen=True)
class _Pages:
    """One span's K and V pages in one layer."""

    table: NDArray[np.int64]  # [blocks, 2]: the page of K and the page of V
    first_block: int  # the block that row 0 of the table stands for
    page_tokens: int

    @classmethod
    def of(cls, batch: Batch, span: Span, config: AttentionConfig) -> "_Pages":
        page_tokens = batch.memory.page_tokens
        if config.window:
            first_block = span.window_start // page_tokens
            return cls(span.window[:, config.columns], first_block, page_tokens)
        return cls(span.full[:, config.columns], 0, page_tokens)

    def rows(self, positions: Positions) -> NDArray[np.int64]:
        """Return each position's row in the K pool and in the V pool, as [positions, 2]."""
        blocks, offsets = np.divmod(positions, self.page_tokens)
        page_starts: NDArray[np.int64] = self.table[blocks - self.first_block] * self.page_tokens
        return page_starts + offsets[:, None]

    def runs(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Split the positions [start, end) wherever the pages of K or V stop being consecutive."""
        first = start // self.page_tokens
        last = (end - 1) // self.page_tokens
        table = self.table[first - self.first_block : last - self.first_block + 1]
        breaks = np.flatnonzero((table[1:] - table[:-1] != 1).any(1))
        cuts = ((breaks + first + 1) * self.page_tokens).tolist()
        return zip([start, *cuts], [*cuts, end], strict=True)


def _select(batch: Batch, rows: NDArray[np.int64]) -> Rows:
    """Return a slice if the rows are consecutive, and otherwise an index tensor."""
    if len(rows) and (rows[1:] - rows[:-1] == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return batch.indices(np.ascontiguousarray(rows))


def plan_writes(batch: Batch, config: AttentionConfig) -> Writes:
    """Return where the batch's new KV goes. Full KV that is already cached is not overwritten."""
    sources, targets = [], []
    for row, span in batch:
        first = span.start if config.window else max(span.start, span.full_kept)
        positions = np.arange(first, span.end)
        sources.append(positions + (row - span.start))
        targets.append(_Pages.of(batch, span, config).rows(positions))
    keys, values = np.concatenate(targets).T
    return Writes(
        _select(batch, np.concatenate(sources)), _select(batch, keys), _select(batch, values)
    )


def plan_reads(batch: Batch, config: AttentionConfig) -> list[Tile]:
    """Split each span's queries into tiles of about equal size, and list what each tile reads."""
    tiles = []
    for row, span in batch:
        pages = _Pages.of(batch, span, config)
        oldest = span.window_start if config.window else 0
        tile_count = ceil(len(span.tokens) / QUERY_TILE)
        tile_size = ceil(len(span.tokens) / tile_count)
        for start in range(span.start, span.end, tile_size):
            end = min(start + tile_size, span.end)
            queries = slice(row + start - span.start, row + end - span.start)
            tiles.append(Tile(queries, list(_pieces(batch, pages, config, oldest, start, end))))
    return tiles


def _pieces(
    batch: Batch, pages: _Pages, config: AttentionConfig, oldest: int, start: int, end: int
) -> Iterator[Piece]:
    """Yield pieces that cover the keys which the queries at positions [start, end) see.

    No key before `oldest` is seen. Every query sees at least one key of every piece, since a
    softmax over no keys is NaN.
    """

    def gathered(positions: Positions, mask: Tensor | None = None) -> Piece:
        keys, values = pages.rows(positions).T
        return Piece(_select(batch, keys), _select(batch, values), mask)

    window = config.window or end
    # The first query sees back to `first_seen`. All queries see [common_start, common_end).
    first_seen = max(oldest, start - window + 1)
    common_start = max(oldest, end - window)
    common_end = end
    if end - start > 1:
        # Only some queries see the keys at the window's old edge, or the tile's own keys. Both
        # edges go in one masked piece, in which each query sees at least itself.
        common_start = min(common_start, start)
        common_end = start
        edges = np.r_[first_seen:common_start, start:end]
        mask = batch.shared(
            _edge_mask, start, end, first_seen, common_start, window, config.group, config.dtype
        )
        yield gathered(edges, mask)
    if common_start == common_end:
        return
    copied_runs = []
    for run_start, run_end in pages.runs(common_start, common_end):
        length = run_end - run_start
        if length < SHORTEST_RUN or config.widens:
            copied_runs.append(np.arange(run_start, run_end))
        else:
            key_row, value_row = pages.rows(np.array([run_start]))[0].tolist()
            yield Piece(slice(key_row, key_row + length), slice(value_row, value_row + length))
    if copied_runs:
        positions = np.concatenate(copied_runs)
        for first in range(0, len(positions), KEY_TILE):
            yield gathered(positions[first : first + KEY_TILE])


def _edge_mask(
    batch: Batch,
    start: int,
    end: int,
    first_seen: int,
    common_start: int,
    window: int,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    """Return the additive mask for the edges in `_pieces`, repeated for each head of a group."""
    distance = np.arange(start, end)[:, None] - np.r_[first_seen:common_start, start:end]
    masked = torch.from_numpy((distance < 0) | (distance >= window)).to(batch.device)
    mask = torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)
    return mask.repeat(group, 1)
