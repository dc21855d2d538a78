"""Attention over pages: a kernel runs on each piece of the history, and logsumexps merge them."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.reference import paging
from warmturn.ops.reference.paging import Layout, Rows

# The output over some keys [1, heads, queries, dim], and the logsumexp of their scores.
Partial = tuple[Tensor, Tensor]
# Takes q, k and v as [1, heads, tokens, dim], an additive mask and the scale.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Partial]


def flash_cpu(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Partial:
    out, weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        q, k, v, attn_mask=mask, scale=scale
    )
    return out, weight


def plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Partial:
    """Runs on any device. It builds its scores, so give it one tile of keys at a time."""
    scores = (q * scale) @ k.mT
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def in_float32_tiles(kernel: Kernel) -> Kernel:
    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Partial:
        q = q.float()
        if mask is not None:  # a masked piece is small, and part of it could hide every key
            return kernel(q, k.float(), v.float(), mask.float(), scale)

        def tile(first: int) -> Partial:
            keys = slice(first, first + paging.KEY_TILE)
            return kernel(q, k[:, :, keys].float(), v[:, :, keys].float(), None, scale)

        return reduce(_merge, map(tile, range(0, k.shape[2], paging.KEY_TILE)))

    return run


def _merge(a: Partial, b: Partial) -> Partial:
    share = torch.sigmoid(b[1] - a[1])[..., None]
    return a[0].float().lerp_(b[0].float(), share), torch.logaddexp(a[1], b[1])


def _read(pool: Tensor, rows: Rows) -> Tensor:
    tokens = pool[rows] if isinstance(rows, slice) else pool.index_select(0, rows)
    return tokens.transpose(0, 1)[None]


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
    memory = batch.memory
    keys, values = memory.tensors[layer, "k"], memory.tensors[layer, "v"]
    columns = (memory.columns[layer, "k"], memory.columns[layer, "v"])
    layout = Layout(window, columns, q.shape[1] // k.shape[1], q.dtype)
    writes = batch.shared(paging.plan_writes, layout)
    keys[writes.keys] = k[writes.source]
    values[writes.values] = v[writes.source]
    return _attend(kernel, batch, layout, q, keys, values, scale, sinks)


def latent_attention(
    kernel: Kernel, batch: Batch, layer: int, q: Tensor, latent: Tensor, scale: float
) -> Tensor:
    pool, column = batch.memory.tensors[layer, "latent"], batch.memory.columns[layer, "latent"]
    layout = Layout(0, (column, column), q.shape[1], q.dtype)
    writes = batch.shared(paging.plan_writes, layout)
    pool[writes.keys] = latent[writes.source]
    return _attend(kernel, batch, layout, q, pool, pool, scale, None)


def _attend(
    kernel: Kernel,
    batch: Batch,
    layout: Layout,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    tokens, heads, dim = q.shape
    kv_heads, group = keys.shape[1], layout.group
    out = q.new_empty(tokens, heads, dim)
    for tile in batch.shared(paging.plan_reads, layout):
        # The heads of a group become more queries of their one KV head, which is then read once.
        folded = q[tile.queries].transpose(0, 1).contiguous().view(1, kv_heads, -1, dim)
        partials = (
            kernel(folded, _read(keys, piece.keys), _read(values, piece.values), piece.mask, scale)
            for piece in tile.pieces
        )
        result, weight = reduce(_merge, partials)
        result = result[0].unflatten(1, (group, -1))
        if sinks is not None:
            weight = weight[0].unflatten(1, (group, -1))
            result = result * torch.sigmoid(weight - sinks.view(kv_heads, group, 1))[..., None]
        out[tile.queries].unflatten(1, (kv_heads, group)).copy_(result.permute(2, 0, 1, 3))
    return out
