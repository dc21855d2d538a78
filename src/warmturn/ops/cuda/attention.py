"""Paged attention on a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.cuda.graphs import step_of
from warmturn.ops.cuda.kernels.attention import (
    attend,
    merge_splits,
    write_narrow_pages,
    write_pages,
)
from warmturn.ops.cuda.launch import MIN_TILE, block_size, launch
from warmturn.ops.narrow import is_narrow

# A decode has too few queries to fill a GPU, so its keys are split among this many programs.
SPLITS = 16
_MAX_DECODE_TOKENS = 8  # spans up to this length count as a decode, which may have drafts
_WIDTH_TILE = 256  # of a row of KV that is being written
# Tiles of queries, keys and values have to fit in shared memory together, so each has limits.
_MAX_TILE_KEYS = 64
_MAX_TILE_BYTES = 16384
# With wider heads even the smallest tiles overflow shared memory, so torch's attention is used.
_MAX_HEAD_BYTES = 2048


class _Pool(NamedTuple):
    """Where a layer's keys or values are stored, in the order of the kernels' arguments."""

    column: int  # of the block table
    rows: Tensor  # [token, head, dim]
    stride: int  # between rows


class GpuAttention(Backend):
    """The attention operators of `GpuBackend`."""

    chooser: Chooser

    def attention(
        self,
        batch: Batch,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if _head_bytes(k) > _MAX_HEAD_BYTES:
            return super().attention(batch, layer, q, k, v, scale=scale, window=window, sinks=sinks)
        return _paged_attention(batch, layer, q, {"k": k, "v": v}, scale, window, sinks)

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        if _head_bytes(latent) > _MAX_HEAD_BYTES:
            return super().latent_attention(batch, layer, q, latent, scale=scale)
        return _paged_attention(batch, layer, q, {"latent": latent}, scale, 0, None)


def _paged_attention(
    batch: Batch,
    layer: int,
    q: Tensor,
    new_kv: dict[str, Tensor],
    scale: float,
    window: int,
    sinks: Tensor | None,
) -> Tensor:
    """Write `new_kv` to the layer's pages, and attend over the pages.

    `new_kv` has, by name, the keys and then the values, or one latent that serves as both.
    """
    step = step_of(batch)
    memory = batch.memory
    table = step.window if window else step.full
    table_arguments = (step.spans, table, table.shape[1])
    paging = {"WINDOW": window, "PAGE": memory.page_tokens}
    pools: list[_Pool] = []
    for name, new in new_kv.items():
        rows = memory.tensors[layer, name]
        if rows.dtype == torch.float8_e4m3fn:
            rows = rows.view(torch.uint8)  # Triton has this type only on the newest GPUs
        pool = _Pool(memory.columns[layer, name], rows, rows.stride(0))
        pools.append(pool)
        _, kv_heads, dim = new.shape
        if is_narrow(memory.tensors[layer, name]):
            kernel, row_tiles = write_narrow_pages, kv_heads
            row_shape = {"KV_HEADS": kv_heads, "DIM": dim, "DIM_BLOCK": block_size(dim)}
        else:
            kernel, row_tiles = write_pages, cdiv(kv_heads * dim, _WIDTH_TILE)
            row_shape = {"WIDTH": kv_heads * dim, "WIDTH_BLOCK": _WIDTH_TILE}
        launch(
            kernel,
            (len(step.spans), cdiv(step.longest, MIN_TILE), row_tiles),
            (*table_arguments, *pool, new.contiguous()),
            **paging,
            **row_shape,
            TOKEN_BLOCK=MIN_TILE,
        )

    keys, values = pools[0], pools[-1]
    tokens, heads, k_dim = q.shape
    _, kv_heads, v_dim = values.rows.shape
    group = heads // kv_heads
    is_decode = step.longest <= _MAX_DECODE_TOKENS
    splits = SPLITS if is_decode else 1
    key_block = min(_MAX_TILE_KEYS, max(MIN_TILE, _MAX_TILE_BYTES // _head_bytes(q)))
    query_block = MIN_TILE if is_decode else key_block
    logsumexps = q.new_zeros(tokens, heads, splits, dtype=torch.float32)
    partials = logsumexps.new_zeros(tokens, heads, splits, v_dim)
    shapes = {"HEADS": heads, "SPLITS": splits, "V": v_dim, "V_BLOCK": block_size(v_dim)}
    launch(
        attend,
        (len(step.spans), cdiv(step.longest * group, query_block), kv_heads * splits),
        (*table_arguments, *keys, *values, q.contiguous(), partials, logsumexps, float(scale)),
        **paging,
        **shapes,
        GROUP=group,
        K=k_dim,
        K_BLOCK=block_size(k_dim),
        QUERY_BLOCK=query_block,
        KEY_BLOCK=key_block,
        LATENT=len(new_kv) == 1,
        num_stages=2,
    )
    out = q.new_empty(tokens, heads, v_dim)
    launch(
        merge_splits,
        (cdiv(tokens * heads, MIN_TILE),),
        (partials, logsumexps, sinks, out, tokens * heads),
        **shapes,
        ROW_BLOCK=MIN_TILE,
    )
    return out


def _head_bytes(x: Tensor) -> int:
    """Return the bytes that one head of one token takes in a tile."""
    return block_size(x.shape[-1]) * x.itemsize
