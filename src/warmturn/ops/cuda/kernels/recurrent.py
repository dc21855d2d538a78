"""The kernels for recurrent state: the causal convolution and the linear scan.

Both write a span's state out at each of its stops: at the snapshots inside it, and at its end.
"""

import triton
import triton.language as tl

from warmturn.ops.cuda.kernels.fields import END_STOP, FIELDS, FIRST_STOP, ROW, SLOT, TOKENS


@triton.jit
def _conv_inputs(x, state, tokens, mask, CHANNELS: tl.constexpr, HISTORY: tl.constexpr):
    """Load the inputs at `tokens`. Negative ones precede the span, and come from its state."""
    new = tl.load(x + tokens * CHANNELS, mask=mask & (tokens >= 0), other=0.0)
    old = tl.load(state + (tokens + HISTORY) * CHANNELS, mask=mask & (tokens < 0), other=0.0)
    return new.to(tl.float32) + old


@triton.jit
def convolve(
    spans,
    stops,
    states,
    stride,
    x,
    taps,
    bias,
    out,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    HISTORY_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Convolve each span's inputs into `out`, and keep the last HISTORY of them as its state.

    The grid is spans and tiles of channels, so that each piece of state has one writer.
    """
    span = spans + tl.program_id(0) * FIELDS
    count = tl.load(span + TOKENS)
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    in_range = channels < CHANNELS
    origin = tl.load(span + ROW) * CHANNELS + channels
    state = states + tl.load(span + SLOT) * stride + channels
    for first in range(0, count, TOKEN_BLOCK):
        tokens = first + tl.arange(0, TOKEN_BLOCK)[:, None]
        valid = in_range & (tokens < count)
        result = tl.zeros([TOKEN_BLOCK, CHANNEL_BLOCK], tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            inputs = _conv_inputs(
                x + origin, state, tokens + tap - HISTORY, valid, CHANNELS, HISTORY
            )
            result += inputs * tl.load(taps + tap * CHANNELS + channels, mask=in_range, other=0.0)
        if bias is not None:
            result += tl.load(bias + channels, mask=in_range, other=0.0)
        tl.store(out + origin + tokens * CHANNELS, result, mask=valid)
    history_rows = tl.arange(0, HISTORY_BLOCK)[:, None]
    mask = in_range & (history_rows < HISTORY)
    for stop in range(tl.load(span + FIRST_STOP), tl.load(span + END_STOP)):
        done = tl.load(stops + 2 * stop)
        slot = tl.load(stops + 2 * stop + 1)
        latest = _conv_inputs(
            x + origin, state, done - HISTORY + history_rows, mask, CHANNELS, HISTORY
        )
        tl.debug_barrier()  # every thread has read the old state before any replaces it
        tl.store(states + slot * stride + history_rows * CHANNELS + channels, latest, mask=mask)


@triton.jit
def linear_scan(
    spans,
    stops,
    states,
    stride,
    queries,
    keys,
    values,
    log_decay,
    beta,
    out,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DECAY_BY_KEY: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
):
    """Run the recurrence of `Backend.scan` over each span, one token at a time.

    The grid is spans, heads, and tiles of the value dimension. A tile's state stays in registers.
    """
    span = spans + tl.program_id(0) * FIELDS
    head = tl.program_id(1)
    row = tl.load(span + ROW)
    k_dims = tl.arange(0, K_BLOCK)
    v_dims = tl.program_id(2) * V_BLOCK + tl.arange(0, V_BLOCK)
    in_k = k_dims < K
    in_v = v_dims < V
    tile = states + (head * K + k_dims[:, None]) * V + v_dims[None, :]
    mask = in_k[:, None] & in_v[None, :]
    state = tl.load(tile + tl.load(span + SLOT) * stride, mask=mask, other=0.0)
    first = row
    for stop in range(tl.load(span + FIRST_STOP), tl.load(span + END_STOP)):
        end = row + tl.load(stops + 2 * stop)
        for token in range(first, end):
            head_row = token * HEADS + head
            q = tl.load(queries + head_row // GROUP * K + k_dims, mask=in_k, other=0.0)[:, None]
            k = tl.load(keys + head_row // GROUP * K + k_dims, mask=in_k, other=0.0)[:, None]
            update = tl.load(values + head_row * V + v_dims, mask=in_v, other=0.0)
            if DECAY_BY_KEY:
                by_key = tl.load(log_decay + head_row * K + k_dims, mask=in_k, other=0.0)
                state *= tl.exp(by_key)[:, None]
            else:
                state *= tl.exp(tl.load(log_decay + head_row))
            if beta is not None:
                update = (update - tl.sum(k * state, 0)) * tl.load(beta + head_row)
            state += k * update[None, :]
            tl.store(out + head_row * V + v_dims, tl.sum(q * state, 0), mask=in_v)
        tl.debug_barrier()  # every thread has read the old state before any replaces it
        tl.store(tile + tl.load(stops + 2 * stop + 1) * stride, state, mask=mask)
        first = end
