"""Paged attention in torch.

A dense kernel runs on each piece of the history. The partial results are then merged by their
logsumexps (`lse`), as in flash decoding. `paging.py` chooses the pieces.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.narrow import is_narrow, read_rows, write_rows
from warmturn.ops.reference import paging
from warmturn.ops.reference.paging import AttentionConfig, Rows

# Attention over some of the keys: the output [1, heads, queries, dim], and the scores' logsumexp.
Partial = tuple[Tensor, Tensor]
# Takes q, k and v as [1, heads, tokens, dim], an additive mask and the scale.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Partial]


def flash_cpu(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Partial:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        q, k, v, attn_mask=mask, scale=scale
    )
    return out, lse


def plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Partial:
    """Attend on any device. This builds the whole score matrix, so pass one tile of keys."""
    scores = (q * scale) @ k.mT
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def in_float32_tiles(kernel: Kernel) -> Kernel:
    """Wrap a kernel so that it computes in float32, converting one tile of keys at a time."""

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Partial:
        q = q.float()
        # A masked piece is small and stays whole: in one tile of it, a query might see no key.
        if mask is not None:
            return kernel(q, k.float(), v.float(), mask.float(), scale)

        def tile(first: int) -> Partial:
            keys = slice(first, first + paging.KEY_TILE)
            return kernel(q, k[:, :, keys].float(), v[:, :, keys].float(), None, scale)

        return reduce(_merge, map(tile, range(0, k.shape[2], paging.KEY_TILE)))

    return run


def _merge(a: Partial, b: Partial) -> Partial:
    """Combine attention over two disjoint sets of keys. This may overwrite the output in `a`."""
    out_a, lse_a = a
    out_b, lse_b = b
    weight_of_b = torch.sigmoid(lse_b - lse_a)[..., None]
    return out_a.float().lerp_(out_b.float(), weight_of_b), torch.logaddexp(lse_a, lse_b)


def _read(pool: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
    """Return some rows of a KV pool as [1, heads, tokens, dim]."""
    return read_rows(pool, rows, dtype).transpose(0, 1)[None]


def paged_attention(
    kernel: Kernel,
    batch: Batch,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int,
    sinks: Tensor | None,
) -> Tensor:
    """Implement `Backend.attention` with the given dense kernel."""
    memory = batch.memory
    keys, values = memory.tensors[layer, "k"], memory.tensors[layer, "v"]
    columns = (memory.columns[layer, "k"], memory.columns[layer, "v"])
    config = AttentionConfig(window, columns, q.shape[1] // k.shape[1], q.dtype, is_narrow(keys))
    writes = batch.shared(paging.plan_writes, config)
    write_rows(keys, writes.keys, k[writes.source])
    write_rows(values, writes.values, v[writes.source])
    return _attend(kernel, batch, config, q, keys, values, scale, sinks)


def latent_attention(
    kernel: Kernel, batch: Batch, layer: int, q: Tensor, latent: Tensor, scale: float
) -> Tensor:
    """Implement `Backend.latent_attention` with the given dense kernel."""
    pool = batch.memory.tensors[layer, "latent"]
    column = batch.memory.columns[layer, "latent"]
    config = AttentionConfig(
        window=0, columns=(column, column), group=q.shape[1], dtype=q.dtype, widens=is_narrow(pool)
    )
    writes = batch.shared(paging.plan_writes, config)
    write_rows(pool, writes.keys, latent[writes.source])
    return _attend(kernel, batch, config, q, pool, pool, scale, None)


def _attend(
    kernel: Kernel,
    batch: Batch,
    config: AttentionConfig,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """Return attention over the pools `keys` and `values`, which already hold this step's KV."""
    tokens, heads, dim = q.shape
    kv_heads = keys.shape[1]
    group = config.group
    out = q.new_empty(tokens, heads, values.shape[2])
    for tile in batch.shared(paging.plan_reads, config):
        # Treat a group's query heads as more queries of their KV head, so that it is read once.
        folded = q[tile.queries].transpose(0, 1).contiguous().view(1, kv_heads, -1, dim)
        partials = (
            kernel(
                folded,
                _read(keys, piece.keys, q.dtype),
                _read(values, piece.values, q.dtype),
                piece.mask,
                scale,
            )
            for piece in tile.pieces
        )
        result, lse = reduce(_merge, partials)
        result = result[0].unflatten(1, (group, -1))
        if sinks is not None:
            # A sink takes part of the softmax, so scale by the part that is left for the keys.
            lse = lse[0].unflatten(1, (group, -1))
            result = result * torch.sigmoid(lse - sinks.view(kv_heads, group, 1))[..., None]
        out[tile.queries].unflatten(1, (kv_heads, group)).copy_(result.permute(2, 0, 1, 3))
    return out
