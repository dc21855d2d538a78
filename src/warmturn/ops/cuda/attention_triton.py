"""Launches our Triton kernels for attention, with tiles and splits that suit the GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.attention_call import Call, Pool, Run
from warmturn.ops.cuda.chip import Chip
from warmturn.ops.cuda.kernels.attention import (
    LEAST_SPLIT_KEYS,
    apply_sinks,
    attend,
    list_pages,
    merge_splits,
    write_pages,
)
from warmturn.ops.cuda.launch import MIN_TILE, block_size, launch
from warmturn.ops.narrow import is_narrow

_MAX_SPLITS = 64
# The programs to aim at for each processor. A decode gets many more than can run at once, so that
# one long sequence among short ones is still spread over the whole GPU.
_DECODE_PROGRAMS = 16
_PREFILL_PROGRAMS = 2
_WRITTEN_VALUES = 4096  # in one tile of `write_pages`
_LISTED_PAGES = 1024  # in one tile of `list_pages`
_MERGE_TILE = {"ROW_BLOCK": 8, "SPLIT_BLOCK": 16, "DIM_BLOCK": 64}
_DECODE_TILE_BYTES = 40 * 1024  # of keys and values, so that several programs share a processor


class Tiles(NamedTuple):
    """The sizes with which `attend` is compiled."""

    queries: int
    keys: int
    warps: int
    # Of Triton's pipeline. Each load follows a lookup of its page, so on NVIDIA's GPUs it takes
    # three stages to load one tile ahead, and five to load two.
    stages: int


# For a chip or a release of Triton on which the usual tiles turn out not to fit.
SMALLEST_TILES = Tiles(queries=MIN_TILE, keys=MIN_TILE, warps=4, stages=1)


def tiles_for(call: Call, chip: Chip, is_decode: bool) -> Tiles:
    """Return the largest tiles that fit the chip's registers and shared memory."""
    keys, values = call.pools()
    k_width = sum(head_tiles(keys.rows.shape[2]))
    v_width = sum(head_tiles(values.rows.shape[2]))
    if call.q.dtype == torch.float32:
        # These products do not run on tensor cores, and large ones take long to compile.
        width = max(k_width, v_width)
        side = 64 if width <= 32 else 32 if width <= 128 else MIN_TILE
        return Tiles(MIN_TILE if is_decode else side, side, warps=4, stages=1)

    query_bytes = k_width * call.q.itemsize
    key_bytes = query_bytes if call.is_latent else (k_width + v_width) * call.q.itemsize
    # Shared memory holds the queries, and up to two tiles of keys and values.
    query_room = key_room = chip.shared_memory // 3
    most_queries = 128 if v_width <= 256 else 32
    most_keys = 32 if is_narrow(keys.rows) else 64  # these are widened in registers
    if is_decode:
        group = call.q.shape[1] // keys.rows.shape[1]
        most_queries = min(most_queries, block_size(group))
        key_room = min(chip.shared_memory // 2, _DECODE_TILE_BYTES)
    queries = _largest_tile(query_room // query_bytes, most_queries)
    key_count = _largest_tile(key_room // key_bytes, most_keys)
    # A warp takes 16 queries, or a part of a head too wide for its registers.
    warps = 8 if queries == 128 or (v_width > 256 and queries > MIN_TILE) else 4
    if chip.capability is None:
        stages = 2
    elif is_decode and 2 * (queries * query_bytes + 2 * key_count * key_bytes) < chip.shared_memory:
        stages = 5  # two programs still fit on a processor
    else:
        stages = 3
    return Tiles(queries, key_count, warps, stages)


def _largest_tile(fitting: int, most: int) -> int:
    return min(most, 1 << (max(fitting, MIN_TILE).bit_length() - 1))


@cache
def head_tiles(dim: int) -> tuple[int, int]:
    """Return the widths of the two tiles that hold a head. The second is 0 if one is as good."""
    whole = block_size(dim)
    first = whole // 2
    rest = block_size(dim - first)
    return (first, rest) if rest < first else (whole, 0)


def write_kv(call: Call) -> None:
    """Store the call's new keys and values in their pages, in one launch."""
    step = call.batch.metadata
    arguments, shapes = _paging(call)
    new = list(call.new_kv.values())
    for source in (new[0], new[-1]):
        arguments += (source, source.stride(0), source.stride(1))
    k_block = block_size(shapes["K"])
    v_block = block_size(shapes["V"])
    tokens = max(1, min(64, _WRITTEN_VALUES // max(k_block, v_block)))
    launch(
        write_pages,
        (ceil_div(step.longest, tokens), len(step.spans), shapes["KV_HEADS"]),
        arguments,
        **shapes,
        K_BLOCK=k_block,
        V_BLOCK=v_block,
        TOKEN_BLOCK=tokens,
    )


class TritonReader:
    """A `Reader` for any shape and type. It takes one launch, and a second to merge splits."""

    def __init__(self, chip: Chip, tiles: Tiles, is_decode: bool) -> None:
        self._chip = chip
        self._tiles = tiles
        self._is_decode = is_decode

    def __call__(self, call: Call, run: Run, out: Tensor) -> None:
        arguments, shapes = _paging(call)
        q = call.q
        keys, values = call.pools()
        _, heads, v_dim = out.shape
        kv_heads = shapes["KV_HEADS"]
        group = heads // kv_heads
        query_tiles = ceil_div(run.longest * group, self._tiles.queries)
        busy_tiles = max(run.spans, ceil_div(run.rows * group, self._tiles.queries))
        splits = self._splits(busy_tiles * kv_heads, min(run.context, call.window or run.context))
        rows = run.rows * heads if splits > 1 else 1
        partials = q.new_empty(rows, splits, v_dim, dtype=torch.float32)
        logsumexps = q.new_empty(rows, splits, dtype=torch.float32)
        arguments += (q, q.stride(0), q.stride(1), call.sinks, out, partials, logsumexps)
        k_block, k_rest_block = head_tiles(shapes["K"])
        v_block, v_rest_block = head_tiles(v_dim)
        launch(
            attend,
            (query_tiles, run.spans, splits * kv_heads),
            (*arguments, run.first_span, call.window, splits, float(call.scale)),
            **shapes,
            GROUP=group,
            K_BLOCK=k_block,
            V_BLOCK=v_block,
            K_REST_BLOCK=k_rest_block,
            V_REST_BLOCK=v_rest_block,
            QUERY_BLOCK=self._tiles.queries,
            KEY_BLOCK=self._tiles.keys,
            SAME_OFFSETS=keys.has_offsets_of(values),
            SKIPS_MASKS=not (self._is_decode or call.window),
            num_warps=self._tiles.warps,
            num_stages=self._tiles.stages,
        )
        if splits > 1:
            merge(partials, logsumexps, out, run.first_row * heads)

    def _splits(self, programs: int, keys: int) -> int:
        """Return among how many programs to divide each query's keys, so that the GPU is busy.

        It is a run-time value of the kernels. They leave unused what a short sequence does not
        need, so a graph's one value serves every context.
        """
        most = min(_MAX_SPLITS, ceil_div(keys, LEAST_SPLIT_KEYS.value))
        if self._is_decode:
            # Always split, so that a decode makes the same launches at every size.
            return max(2, min(most, ceil_div(_DECODE_PROGRAMS * self._chip.processors, programs)))
        return max(1, min(most, _PREFILL_PROGRAMS * self._chip.processors // programs))


def merge(partials: Tensor, logsumexps: Tensor, out: Tensor, first_row: int) -> None:
    """Combine `partials` [rows, splits, dim] into `out`. A row is one head of one token."""
    rows, splits, dim = partials.shape
    launch(
        merge_splits,
        (ceil_div(rows, _MERGE_TILE["ROW_BLOCK"]), ceil_div(dim, _MERGE_TILE["DIM_BLOCK"])),
        (partials, logsumexps, out, first_row, rows, splits),
        V=dim,
        **_MERGE_TILE,
    )


def write_page_list(batch: Batch, run: Run, column: int, pages: Tensor) -> None:
    """Fill the int32 `pages` with the pages of full KV of each of the run's spans in turn."""
    step = batch.metadata
    launch(
        list_pages,
        (run.spans,),
        (step.spans, step.full, step.full.shape[1], column, run.first_span, pages),
        PAGE=batch.memory.page_tokens,
        BLOCK=_LISTED_PAGES,
    )


def add_sinks(out: Tensor, logsumexps: Tensor, sinks: Tensor) -> None:
    """Correct in place an output that was computed without sinks. Its logsumexps are in base 2."""
    tokens, heads, dim = out.shape
    launch(
        apply_sinks,
        (ceil_div(tokens * heads, MIN_TILE),),
        (out, logsumexps, sinks, tokens * heads),
        HEADS=heads,
        V=dim,
        ROW_BLOCK=MIN_TILE,
    )


def _paging(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the first arguments of `write_pages` and `attend`, and the constants of both."""
    step = call.batch.metadata
    table = step.window if call.window else step.full
    keys, values = call.pools()
    shapes = {
        "HAS_WINDOW": call.window > 0,
        "PAGE": call.batch.memory.page_tokens,
        "LATENT": call.is_latent,
        "KV_HEADS": keys.rows.shape[1],
        "K": keys.rows.shape[2],
        "V": values.rows.shape[2],
    }
    return (
        step.spans,
        table,
        table.shape[1],
        *pool_arguments(keys),
        *pool_arguments(values),
    ), shapes


def pool_arguments(pool: Pool) -> tuple[Tensor, int, int]:
    """Return a pool as the kernels take it: its rows, their stride and its column."""
    rows = pool.rows
    if rows.dtype == torch.float8_e4m3fn:
        rows = rows.view(torch.uint8)  # Triton has this type only on the newest GPUs
    return rows, rows.stride(0), pool.column
