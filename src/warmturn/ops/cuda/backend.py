"""The back end that launches the Triton kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmturn.ops.backend import Backend, Network
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.graphs import DecodeGraphs, step_of
from warmturn.ops.cuda.kernels.attention import (
    attend,
    merge_splits,
    write_narrow_pages,
    write_pages,
)
from warmturn.ops.cuda.kernels.recurrent import convolve, linear_scan
from warmturn.ops.narrow import is_narrow
from warmturn.ops.reference.recurrent import Gates

# A decode has too few queries to fill a GPU, so its keys are split among this many programs.
SPLITS = 16
_MAX_DECODE_TOKENS = 8  # spans up to this length count as a decode, which may have drafts
_TILE = 16  # the smallest size that `tl.dot` takes
_CHANNEL_TILE = 128  # of the convolution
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


class TritonBackend(Backend):
    """Runs attention, convolutions and scans in Triton, and owns one model's decode graphs.

    The kernels' outputs start as zeros, since no kernel writes the padding rows of a graph.
    """

    name = "triton"

    def __init__(self, graphs: DecodeGraphs | None = None) -> None:
        super().__init__()
        self._graphs = graphs or DecodeGraphs()

    def step(self, batch: Batch, network: Network) -> Tensor:
        logits = self._graphs.run(batch, network) if self.may_capture else None
        return network(batch) if logits is None else logits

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

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        step = step_of(batch)
        width, channels = taps.shape
        out = x.new_zeros(x.shape, dtype=torch.float32)
        inputs = (x.contiguous(), taps.contiguous(), bias)
        _launch(
            convolve,
            (len(step.spans), cdiv(channels, _CHANNEL_TILE)),
            (step.spans, step.stops, states, states.stride(0), *inputs, out),
            CHANNELS=channels,
            HISTORY=width - 1,
            HISTORY_BLOCK=next_power_of_2(width),
            TOKEN_BLOCK=_TILE,
            CHANNEL_BLOCK=_CHANNEL_TILE,
        )
        return out

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        step = step_of(batch)
        _, heads, k_dim, v_dim = states.shape
        out = v.new_zeros(v.shape)
        inputs = [None if x is None else x.contiguous() for x in (q, k, v, *gates)]
        _launch(
            linear_scan,
            (len(step.spans), heads, cdiv(v_dim, _TILE)),
            (step.spans, step.stops, states, states.stride(0), *inputs, out),
            HEADS=heads,
            GROUP=heads // k.shape[1],
            DECAY_BY_KEY=gates.by_channel,
            K=k_dim,
            V=v_dim,
            K_BLOCK=_block_size(k_dim),
            V_BLOCK=_TILE,
        )
        return out

    channel_scan = scan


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
            row_shape = {"KV_HEADS": kv_heads, "DIM": dim, "DIM_BLOCK": _block_size(dim)}
        else:
            kernel, row_tiles = write_pages, cdiv(kv_heads * dim, _WIDTH_TILE)
            row_shape = {"WIDTH": kv_heads * dim, "WIDTH_BLOCK": _WIDTH_TILE}
        _launch(
            kernel,
            (len(step.spans), cdiv(step.longest, _TILE), row_tiles),
            (*table_arguments, *pool, new.contiguous()),
            **paging,
            **row_shape,
            TOKEN_BLOCK=_TILE,
        )

    keys, values = pools[0], pools[-1]
    tokens, heads, k_dim = q.shape
    _, kv_heads, v_dim = values.rows.shape
    group = heads // kv_heads
    is_decode = step.longest <= _MAX_DECODE_TOKENS
    splits = SPLITS if is_decode else 1
    key_block = min(_MAX_TILE_KEYS, max(_TILE, _MAX_TILE_BYTES // _head_bytes(q)))
    query_block = _TILE if is_decode else key_block
    logsumexps = q.new_zeros(tokens, heads, splits, dtype=torch.float32)
    partials = logsumexps.new_zeros(tokens, heads, splits, v_dim)
    shapes = {"HEADS": heads, "SPLITS": splits, "V": v_dim, "V_BLOCK": _block_size(v_dim)}
    _launch(
        attend,
        (len(step.spans), cdiv(step.longest * group, query_block), kv_heads * splits),
        (*table_arguments, *keys, *values, q.contiguous(), partials, logsumexps, float(scale)),
        **paging,
        **shapes,
        GROUP=group,
        K=k_dim,
        K_BLOCK=_block_size(k_dim),
        QUERY_BLOCK=query_block,
        KEY_BLOCK=key_block,
        LATENT=len(new_kv) == 1,
        num_stages=2,
    )
    out = q.new_empty(tokens, heads, v_dim)
    _launch(
        merge_splits,
        (cdiv(tokens * heads, _TILE),),
        (partials, logsumexps, sinks, out, tokens * heads),
        **shapes,
        ROW_BLOCK=_TILE,
    )
    return out


def _head_bytes(x: Tensor) -> int:
    """Return the bytes that one head of one token takes in a tile."""
    return _block_size(x.shape[-1]) * x.itemsize


def _block_size(size: int) -> int:
    """Return the size of the smallest tile that holds `size` elements."""
    return max(_TILE, int(next_power_of_2(size)))


def _launch(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], **shapes: int) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **shapes)
