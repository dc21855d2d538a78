"""Launches our Triton kernels for sparse attention. Nothing here waits for the device."""

import math

import torch
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.attention_call import Call, Pool, readable
from warmturn.ops.cuda.attention_triton import (
    head_tiles,
    merge,
    pool_arguments,
    tiles_for,
    write_kv,
)
from warmturn.ops.cuda.chip import chip_of
from warmturn.ops.cuda.kernels.sparse import attend_chosen, choose_best, score_index
from warmturn.ops.cuda.launch import MIN_TILE, block_size, launch
from warmturn.ops.memory import PartKey
from warmturn.ops.metadata import SpanRow
from warmturn.ops.reference.sparse import Attended

_PROGRAMS = 8  # to aim at for each processor
_MOST_RANKS = 1 << 26  # that are held at once, unless one query has more
_INDEX_TILE_BYTES = 16 * 1024
_CHOICE_BLOCK = 512
_LEAST_SPLIT_KEYS = 64


def store_rows(batch: Batch, part: PartKey, rows: Tensor, in_window: bool) -> None:
    layer, name = part
    write_kv(Call(batch, layer, rows, {name: readable(rows)}, 0, int(in_window)))


def choose_positions(
    batch: Batch, part: PartKey, q: Tensor, weights: Tensor, count: int, stride: int
) -> Tensor:
    tokens, heads, dim = q.shape
    q, weights = readable(q), weights.contiguous()
    queries = batch.shared(_queries, False)
    table = batch.metadata.full
    keys = pool_arguments(Pool(batch.memory.tensors[part], batch.memory.columns[part]))
    pitch = max(1, _longest_history(batch) // stride)
    key_block = max(MIN_TILE, min(64, _INDEX_TILE_BYTES // (block_size(dim) * q.itemsize)))
    at_once = min(tokens, max(1, _MOST_RANKS // pitch))
    ranks = q.new_empty(at_once, pitch, dtype=torch.int32)
    chosen = q.new_empty(tokens, count, dtype=torch.int32)
    inputs = (queries, table, table.shape[1], *keys, q, q.stride(0), q.stride(1), weights)
    for first in range(0, tokens, at_once):
        rows = min(at_once, tokens - first)
        launch(
            score_index,
            (rows, _splits(q.device, rows, ceil_div(pitch, key_block))),
            (*inputs, ranks, first, pitch, count),
            PAGE=batch.memory.page_tokens,
            STRIDE=stride,
            HEADS=heads,
            DIM=dim,
            HEAD_BLOCK=block_size(heads),
            DIM_BLOCK=block_size(dim),
            KEY_BLOCK=key_block,
            num_stages=2,
        )
        launch(
            choose_best,
            (rows,),
            (queries, ranks, chosen, first, pitch, count),
            STRIDE=stride,
            BLOCK=_CHOICE_BLOCK,
            num_warps=8,
        )
    return chosen


def sparse_attention(
    batch: Batch,
    keys: PartKey,
    values: PartKey,
    q: Tensor,
    chosen: Tensor,
    scale: float,
    in_window: bool,
) -> Attended:
    call = call_like(batch, (keys, values), readable(q), in_window)
    q, chosen = call.q, chosen.int().contiguous()
    tokens, heads, dim = q.shape
    width = chosen.shape[1]
    key_pool, value_pool = call.pools()
    kv_heads = key_pool.rows.shape[1]
    tiles = tiles_for(call, chip_of(q.device), is_decode=True)
    tiles_of_heads = ceil_div(heads // kv_heads, tiles.queries)
    programs = tokens * tiles_of_heads * kv_heads
    splits = _splits(q.device, programs, ceil_div(width, _LEAST_SPLIT_KEYS))
    partials = q.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
    logsumexps = q.new_empty(tokens, heads, splits, dtype=torch.float32)
    table = batch.metadata.window if in_window else batch.metadata.full
    pools = (table, table.shape[1], *pool_arguments(key_pool), *pool_arguments(value_pool))
    inputs = (batch.shared(_queries, in_window), *pools, q, q.stride(0), q.stride(1), chosen, width)
    dim_block, rest_block = head_tiles(dim)
    launch(
        attend_chosen,
        (tokens, tiles_of_heads, splits * kv_heads),
        (*inputs, partials, logsumexps, splits, float(scale)),
        PAGE=batch.memory.page_tokens,
        LATENT=call.is_latent,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        DIM_BLOCK=dim_block,
        REST_BLOCK=rest_block,
        HEAD_BLOCK=tiles.queries,
        KEY_BLOCK=tiles.keys,
        num_warps=tiles.warps,
        num_stages=min(tiles.stages, 3),
    )
    out = partials[:, :, 0]
    if splits > 1:
        out = partials.new_empty(tokens, heads, dim)
        merge(partials.flatten(0, 1), logsumexps, out, first_row=0)
    return Attended(out, (logsumexps * math.log(2)).logsumexp(2))


def call_like(batch: Batch, parts: tuple[PartKey, ...], q: Tensor, in_window: bool) -> Call:
    """Describe one layer's parts as a call of dense attention, for code that needs its shapes."""
    layer = parts[0][0]
    no_rows = {name: batch.memory.tensors[layer, name][:0] for _, name in parts}
    return Call(batch, layer, q, no_rows, 0, int(in_window))


def _queries(batch: Batch, in_window: bool) -> Tensor:
    """Return the table `queries` of kernels/sparse.py. Call it through `batch.shared`."""
    spans = batch.metadata.spans
    rows = torch.arange(len(batch.positions), device=spans.device)
    first_rows = spans[:, SpanRow._fields.index("row")].contiguous()
    by_row = spans[torch.searchsorted(first_rows, rows, right=True) - 1]
    span = dict(zip(SpanRow._fields, by_row.T, strict=True))
    ends = (batch.positions + 1) * (span["tokens"] > 0)
    block_zero = span["full_row"]
    if in_window:
        block_zero = span["window_row"] - span["window_start"] // batch.memory.page_tokens
    return torch.stack([ends, block_zero], 1)


def _longest_history(batch: Batch) -> int:
    """Return a length that no sequence passes. In a graph, that is what a block table holds."""
    if batch.host_plans is None:
        return max(span.end for span in batch.spans)
    step = batch.metadata
    return len(step.full) // len(step.spans) * batch.memory.page_tokens


def _splits(device: torch.device, programs: int, most: int) -> int:
    """Return among how many programs to divide each query's keys, so that the GPU is busy."""
    return max(1, min(most, _PROGRAMS * chip_of(device).processors // programs))
