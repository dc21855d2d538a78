"""The back end that launches the Triton kernels."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmturn.ops.backend import Backend, Network
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.graphs import DecodeGraphs, step_of
from warmturn.ops.cuda.kernels.attention import attend, merge_splits, write_pages
from warmturn.ops.cuda.kernels.recurrent import convolve, linear_scan
from warmturn.ops.reference.recurrent import Gates

# A few queries cannot fill a GPU, so this many programs share each one's keys.
SPLITS = 16
_FEW_TOKENS = 8  # a decode, with or without drafts
_TILE = 16  # the least that `tl.dot` takes
# In bytes. The smallest tiles of wider heads overflow shared memory, so torch attends to those.
_WIDEST_ROW = 2048


class TritonBackend(Backend):
    """Outputs start as zeros, since no kernel writes the padding rows of a graph."""

    name = "triton"

    def __init__(self, graphs: DecodeGraphs | None = None) -> None:
        super().__init__()
        self._graphs = graphs or DecodeGraphs()

    def step(self, batch: Batch, network: Network) -> Tensor:
        logits = self._graphs.run(batch, network)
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
        if _row_bytes(k) > _WIDEST_ROW:
            return super().attention(batch, layer, q, k, v, scale=scale, window=window, sinks=sinks)
        return _paged_attention(batch, layer, q, {"k": k, "v": v}, scale, window, sinks)

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        if _row_bytes(latent) > _WIDEST_ROW:
            return super().latent_attention(batch, layer, q, latent, scale=scale)
        return _paged_attention(batch, layer, q, {"latent": latent}, scale, 0, None)

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        step, (width, channels) = step_of(batch), taps.shape
        out = x.new_zeros(x.shape, dtype=torch.float32)
        inputs = (x.contiguous(), taps.contiguous(), bias)
        _launch(
            convolve,
            (len(step.spans), cdiv(channels, 128)),
            (step.spans, step.stops, states, states.stride(0), *inputs, out),
            CHANNELS=channels,
            HISTORY=width - 1,
            HISTORY_BLOCK=next_power_of_2(width),
            TOKEN_BLOCK=_TILE,
            CHANNEL_BLOCK=128,
        )
        return out

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        step, (_, heads, k_dim, v_dim) = step_of(batch), states.shape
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
            K_BLOCK=_block(k_dim),
            V_BLOCK=_TILE,
        )
        return out

    channel_scan = scan


def _paged_attention(
    batch: Batch,
    layer: int,
    q: Tensor,
    stored: dict[str, Tensor],
    scale: float,
    window: int,
    sinks: Tensor | None,
) -> Tensor:
    """`stored` has the new keys and then the new values, or one part that is both."""
    step, memory = step_of(batch), batch.memory
    table = step.window if window else step.full
    pages = (step.spans, table, table.shape[1])
    paging = {"WINDOW": window, "PAGE": memory.page_tokens}
    pools: list[tuple[int, Tensor, int]] = []
    for name, new in stored.items():
        pool, width = memory.tensors[layer, name], new.shape[1:].numel()
        place = (memory.columns[layer, name], pool, pool.stride(0))
        pools.append(place)
        _launch(
            write_pages,
            (len(step.spans), cdiv(step.longest, _TILE), cdiv(width, 256)),
            (*pages, *place, new.contiguous()),
            **paging,
            WIDTH=width,
            TOKEN_BLOCK=_TILE,
            WIDTH_BLOCK=256,
        )

    (tokens, heads, k_dim), (_, kv_heads, v_dim) = q.shape, pools[-1][1].shape
    group = heads // kv_heads
    few = step.longest <= _FEW_TOKENS
    splits = SPLITS if few else 1
    # Tiles of queries, keys and values have to fit in shared memory together.
    key_block = min(64, max(_TILE, 16384 // _row_bytes(q)))
    query_block = _TILE if few else key_block
    weights = q.new_zeros(tokens, heads, splits, dtype=torch.float32)
    parts = weights.new_zeros(tokens, heads, splits, v_dim)
    shapes = {"HEADS": heads, "SPLITS": splits, "V": v_dim, "V_BLOCK": _block(v_dim)}
    _launch(
        attend,
        (len(step.spans), cdiv(step.longest * group, query_block), kv_heads * splits),
        (*pages, *pools[0], *pools[-1], q.contiguous(), parts, weights, float(scale)),
        **paging,
        **shapes,
        GROUP=group,
        K=k_dim,
        K_BLOCK=_block(k_dim),
        QUERY_BLOCK=query_block,
        KEY_BLOCK=key_block,
        LATENT=len(stored) == 1,
        num_stages=2,
    )
    out = q.new_empty(tokens, heads, v_dim)
    _launch(
        merge_splits,
        (cdiv(tokens * heads, _TILE),),
        (parts, weights, sinks, out, tokens * heads),
        **shapes,
        ROW_BLOCK=_TILE,
    )
    return out


def _row_bytes(x: Tensor) -> int:
    """Of one head, in a tile."""
    return _block(x.shape[-1]) * x.itemsize


def _block(size: int) -> int:
    return max(_TILE, int(next_power_of_2(size)))


def _launch(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], **shapes: int) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **shapes)
