"""Launches our Triton kernels for the convolution and the scan. Each operator is one launch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmturn.ops.batch import Batch
from warmturn.ops.cuda.kernels.recurrent import convolve, flush_buffers, linear_scan
from warmturn.ops.cuda.launch import block_size, launch
from warmturn.ops.memory import ScanBuffer
from warmturn.ops.reference.recurrent import Gates

# The convolution's tiles of channels, for one token and for several.
_DECODE_CHANNELS = 512
_PREFILL_CHANNELS = 128
# The columns of a head's state that one program holds. In float32 they fill a line of the cache.
_COLUMN_TILE = 32
_NO_BUFFER = (None,) * (len(ScanBuffer._fields) - 1)


def conv(batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    """Implement `Backend.conv`."""
    step = batch.metadata
    width, channels = taps.shape
    if step.longest == 1:
        token_block, channel_block, tiles = 1, _DECODE_CHANNELS, None
    else:
        token_block, channel_block = block_size(width), _PREFILL_CHANNELS
        tiles = batch.shared(_token_tiles, token_block)
    x = _with_whole_rows(x)
    out = x.new_empty(x.shape, dtype=torch.float32)
    state_arguments = (step.spans, step.stops, tiles, states, states.stride(0))
    launch(
        convolve,
        (len(step.spans if tiles is None else tiles), cdiv(channels, channel_block)),
        (*state_arguments, x, x.stride(0), taps.contiguous(), bias, out),
        CHANNELS=channels,
        HISTORY=width - 1,
        HISTORY_BLOCK=next_power_of_2(width),
        TOKEN_BLOCK=token_block,
        CHANNEL_BLOCK=channel_block,
    )
    return out


def _token_tiles(batch: Batch, size: int) -> Tensor:
    """Return a span's index and a first token for each tile of `size` tokens."""
    spans = enumerate(batch.spans)
    return batch.indices(
        [(index, first) for index, span in spans for first in range(0, len(span.tokens), size)]
    )


def scan(batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """Implement `Backend.scan` and `Backend.channel_scan`."""
    step = batch.metadata
    out = v.new_empty(v.shape, dtype=torch.float32)
    buffer = batch.memory.scan_buffers.get(states)
    scan_spans(step.spans, step.stops, states, buffer, q, k, v, gates, out)
    return out


def scan_spans(
    spans: Tensor,
    stops: Tensor,
    states: Tensor,
    buffer: ScanBuffer | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Gates,
    out: Tensor,
) -> None:
    """Fill the rows of `out` that these tables cover. They are as in `StepMetadata`."""
    inputs = [None if x is None else _with_whole_rows(x.float()) for x in (q, k, v, *gates)]
    strides = [0 if x is None else x.stride(0) for x in inputs]
    state_parts = buffer or (states, *_NO_BUFFER)
    launch(
        linear_scan,
        (_state_tiles(states), len(spans)),
        (spans, stops, states.stride(0), *state_parts, *inputs, *strides, out),
        HEADS=states.shape[1],
        **_scan_constants(states, k.shape[1], gates.by_channel),
    )


def flush_scan(buffer: ScanBuffer, slots: Tensor) -> None:
    """Implement `Backend.flush_scan`."""
    states = buffer.states
    launch(
        flush_buffers,
        (_state_tiles(states), len(slots)),
        (slots, states.stride(0), *buffer),
        **_scan_constants(states, buffer.keys.shape[1], buffer.by_channel),
    )


def _scan_constants(states: Tensor, key_heads: int, by_channel: bool) -> dict[str, int]:
    _, heads, key_dim, value_dim = states.shape
    return {
        "GROUP": heads // key_heads,
        "DECAY_BY_KEY": by_channel,
        "K": key_dim,
        "V": value_dim,
        "K_BLOCK": block_size(key_dim),
        "V_BLOCK": _COLUMN_TILE,
    }


def _state_tiles(states: Tensor) -> int:
    _, heads, _, value_dim = states.shape
    return heads * int(cdiv(value_dim, _COLUMN_TILE))


def _with_whole_rows(x: Tensor) -> Tensor:
    """Return x, or a copy if it has gaps within a token's values. Gaps between tokens are fine."""
    return x if x[0].is_contiguous() else x.contiguous()
