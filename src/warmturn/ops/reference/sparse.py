"""Sparse attention in torch: an index chooses each query's positions, and it attends to those."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.step import Span
from warmturn.ops import narrow
from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.reference.paging import KEY_TILE, AttentionConfig, plan_writes

# In a query's chosen positions, this stands for none.
NO_POSITION = -1
# Queries are taken in tiles, so that no temporary tensor has many more elements than this.
_TILE_ELEMENTS = 1 << 24


class Attended(NamedTuple):
    """Attention over some positions, in float32. `lse` lets a caller merge it with more of it."""

    out: Tensor  # [tokens, heads, dim]: zeros for a query with no position
    lse: Tensor  # [tokens, heads]: the logsumexp of the scores, or -inf with no position


def store_rows(batch: Batch, part: PartKey, rows: Tensor, in_window: bool) -> None:
    """Implement `Backend.store_rows`."""
    column = batch.memory.columns[part]
    # A plan of writes asks only whether there is a window, and nothing about the queries.
    config = AttentionConfig(int(in_window), (column, column), 1, torch.float32)
    writes = batch.shared(plan_writes, config)
    narrow.write_rows(batch.memory.tensors[part], writes.keys, rows[writes.source])


def choose_positions(
    batch: Batch, part: PartKey, q: Tensor, weights: Tensor, count: int, stride: int
) -> Tensor:
    """Implement `Backend.choose_positions`."""
    chosen = q.new_full((len(q), count), NO_POSITION, dtype=torch.int32)
    for row, span in batch:
        candidates = torch.arange(1, span.end // stride + 1, device=q.device) * stride - 1
        if not len(candidates):
            continue
        keys = read_positions(batch, span, part, candidates)[:, 0]
        for queries in _tiles(row, span, max(len(keys), KEY_TILE * q.shape[1])):
            scores = index_scores(q[queries], weights[queries], keys)
            best = top_columns(scores, (batch.positions[queries] + 1) // stride, count)
            chosen[queries] = torch.where(best < 0, best, (best + 1) * stride - 1)
    return chosen


def index_scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Return each query's score for each of the index keys [keys, dim], in float32."""
    q = q.float()
    weights = weights.float()[:, None]
    tiles = [weights @ (q @ tile.float().T).relu_() for tile in keys.split(KEY_TILE)]
    return torch.cat(tiles, 2)[:, 0]


def top_columns(scores: Tensor, seen: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` best scores, among its first `seen` columns.

    Of equal scores the earlier one wins. The columns ascend, and NO_POSITION pads them.
    """
    columns = torch.arange(scores.shape[1], device=scores.device)
    # topk breaks ties in no fixed way. So it gets distinct integers, which have a score's order in
    # their high half, and the column's in their low half. Adding 0 turns -0 into 0.
    bits = (scores + 0).view(torch.int32).long()
    ranks = (torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32) + (len(columns) - columns)
    ranks.masked_fill_(columns >= seen[:, None], torch.iinfo(torch.int64).min)
    best = ranks.topk(min(count, len(columns)), sorted=False).indices.sort().values
    best.masked_fill_(best >= seen[:, None], NO_POSITION)
    return F.pad(best.int(), (0, count - best.shape[1]), value=NO_POSITION)


def sparse_attention(
    batch: Batch,
    keys: PartKey,
    values: PartKey,
    q: Tensor,
    chosen: Tensor,
    scale: float,
    in_window: bool,
) -> Attended:
    """Implement `Backend.sparse_attention`."""
    tokens, heads, dim = q.shape
    kv_heads = batch.memory.tensors[keys].shape[1]
    out = q.new_empty(q.shape, dtype=torch.float32)
    lse = out.new_empty(tokens, heads)
    for row, span in batch:
        width = min(chosen.shape[1], span.end)
        for queries in _tiles(row, span, width * max(kv_heads * dim, heads)):
            positions = chosen[queries]
            if width < chosen.shape[1]:  # in a short history, the rest can only be padding
                positions = positions.topk(width).values
            # Both are [queries, positions, KV heads, dim].
            k = read_positions(batch, span, keys, positions, in_window)
            v = k if values == keys else read_positions(batch, span, values, positions, in_window)
            grouped = q[queries].float().unflatten(1, (kv_heads, -1))
            scores = (grouped * scale) @ k.permute(0, 2, 3, 1)
            is_padding = (positions < 0)[:, None, None]
            scores.masked_fill_(is_padding, -torch.inf)
            weights = scores.softmax(-1).masked_fill_(is_padding, 0)  # NaN if all is padding
            out[queries] = (weights @ v.transpose(1, 2)).flatten(1, 2)
            lse[queries] = scores.logsumexp(-1).flatten(1)
    return Attended(out, lse)


def read_positions(
    batch: Batch, span: Span, part: PartKey, positions: Tensor, in_window: bool = False
) -> Tensor:
    """Return a part's rows at some of a span's positions, in float32. NO_POSITION gives zeros."""
    page_tokens = batch.memory.page_tokens
    table, first = (span.window, span.window_start) if in_window else (span.full, 0)
    pages = batch.indices(table[:, batch.memory.columns[part]])
    flat = positions.flatten().long()
    inside = flat.clamp(min=first)
    rows = pages[inside // page_tokens - first // page_tokens] * page_tokens + inside % page_tokens
    found = narrow.read_rows(batch.memory.tensors[part], rows, torch.float32).float()
    found.masked_fill_((flat < 0)[:, None, None], 0)
    return found.view(*positions.shape, *found.shape[1:])


def _tiles(row: int, span: Span, elements_for_each: int) -> Iterator[slice]:
    """Yield the batch's rows of a span, a few at a time."""
    size = max(1, _TILE_ELEMENTS // elements_for_each)
    end = row + len(span.tokens)
    for first in range(row, end, size):
        yield slice(first, min(first + size, end))
