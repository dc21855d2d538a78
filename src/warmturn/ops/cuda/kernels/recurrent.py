"""The causal convolution and the linear scan."""

import triton
import triton.language as tl

from warmturn.ops.cuda.kernels.fields import END_STOP, FIELDS, FIRST_STOP, ROW, SLOT, TOKENS


@triton.jit
def _conv_inputs(x, state, tokens, mask, CHANNELS: tl.constexpr, HISTORY: tl.constexpr):
    """The inputs at `tokens`, where those before the span's first come from its state."""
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
    """The grid is spans and tiles of channels, so that each piece of state has one writer."""
    span = spans + tl.program_id(0) * FIELDS
    count = tl.load(span + TOKENS)
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    there = channels < CHANNELS
    origin = tl.load(span + ROW) * CHANNELS + channels
    state = states + tl.load(span + SLOT) * stride + channels
    for first in range(0, count, TOKEN_BLOCK):
        tokens = first + tl.arange(0, TOKEN_BLOCK)[:, None]
        live = there & (tokens < count)
        result = tl.zeros([TOKEN_BLOCK, CHANNEL_BLOCK], tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            given = _conv_inputs(x + origin, state, tokens + tap - HISTORY, live, CHANNELS, HISTORY)
            result += given * tl.load(taps + tap * CHANNELS + channels, mask=there, other=0.0)
        if bias is not None:
            result += tl.load(bias + channels, mask=there, other=0.0)
        tl.store(out + origin + tokens * CHANNELS, result, mask=live)
    back = tl.arange(0, HISTORY_BLOCK)[:, None]
    mask = there & (back < HISTORY)
    for stop in range(tl.load(span + FIRST_STOP), tl.load(span + END_STOP)):
        done, slot = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1)
        latest = _conv_inputs(x + origin, state, done - HISTORY + back, mask, CHANNELS, HISTORY)
        tl.debug_barrier()  # every thread has read the old state before any replaces it
        tl.store(states + slot * stride + back * CHANNELS + channels, latest, mask=mask)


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
    """The grid is spans, heads and tiles of the value dimension, whose state stays in registers."""
    span = spans + tl.program_id(0) * FIELDS
    head, row = tl.program_id(1), tl.load(span + ROW)
    k_dims = tl.arange(0, K_BLOCK)
    v_dims = tl.program_id(2) * V_BLOCK + tl.arange(0, V_BLOCK)
    in_k, in_v = k_dims < K, v_dims < V
    tile = states + (head * K + k_dims[:, None]) * V + v_dims[None, :]
    mask = in_k[:, None] & in_v[None, :]
    state = tl.load(tile + tl.load(span + SLOT) * stride, mask=mask, other=0.0)
    first = row
    for stop in range(tl.load(span + FIRST_STOP), tl.load(span + END_STOP)):
        end = row + tl.load(stops + 2 * stop)
        for token in range(first, end):
            at = token * HEADS + head
            q = tl.load(queries + at // GROUP * K + k_dims, mask=in_k, other=0.0)[:, None]
            k = tl.load(keys + at // GROUP * K + k_dims, mask=in_k, other=0.0)[:, None]
            update = tl.load(values + at * V + v_dims, mask=in_v, other=0.0)
            if DECAY_BY_KEY:
                state *= tl.exp(tl.load(log_decay + at * K + k_dims, mask=in_k, other=0.0))[:, None]
            else:
                state *= tl.exp(tl.load(log_decay + at))
            if beta is not None:
                update = (update - tl.sum(k * state, 0)) * tl.load(beta + at)
            state += k * update[None, :]
            tl.store(out + at * V + v_dims, tl.sum(q * state, 0), mask=in_v)
        tl.debug_barrier()  # every thread has read the old state before any replaces it
        tl.store(tile + tl.load(stops + 2 * stop + 1) * stride, state, mask=mask)
        first = end
