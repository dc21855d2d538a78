"""The kernels for recurrent state: the causal convolution and the linear scan.

Both write a span's state out at each of its stops: at the snapshots inside it, and at its end. A
span without stops is a graph's padding, for which they write nothing. Rows and slots come from
int64 tables, so every offset that grows with them has 64 bits.
"""

import triton
import triton.language as tl

from warmturn.core import scan_buffers
from warmturn.ops.cuda.kernels.fields import END_STOP, FIELDS, FIRST_STOP, ROW, SLOT, START, TOKENS

PERIOD = tl.constexpr(scan_buffers.PERIOD)
ENTRIES = tl.constexpr(scan_buffers.ENTRIES)
COLUMNS_PER_COUNT = tl.constexpr(scan_buffers.COLUMNS_PER_COUNT)


@triton.jit
def _conv_inputs(x, x_stride, state, tokens, mask, CHANNELS: tl.constexpr, HISTORY: tl.constexpr):
    """Load the inputs at `tokens`. Negative ones precede the span, and come from its state."""
    new = tl.load(x + tokens.to(tl.int64) * x_stride, mask=mask & (tokens >= 0), other=0.0)
    old = tl.load(state + (tokens + HISTORY) * CHANNELS, mask=mask & (tokens < 0), other=0.0)
    return new.to(tl.float32) + old


@triton.jit
def convolve(
    spans,
    stops,
    tiles,
    states,
    stride,
    x,
    x_stride,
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

    The grid is tiles of tokens and tiles of channels. A row of `tiles` is a span's index and the
    tile's first token in it. Without `tiles`, each span is one tile. Only a span's first tile
    reaches back into the old state, so that is also the one to write the new.
    """
    if tiles is None:
        span = spans + tl.program_id(0) * FIELDS
        first = 0
    else:
        span = spans + tl.load(tiles + 2 * tl.program_id(0)) * FIELDS
        first = tl.load(tiles + 2 * tl.program_id(0) + 1)
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    in_range = channels < CHANNELS
    row = tl.load(span + ROW)
    inputs = x + row * x_stride + channels
    state = states + tl.load(span + SLOT) * stride + channels

    tokens = first + tl.arange(0, TOKEN_BLOCK)[:, None]
    valid = in_range & (tokens < tl.load(span + TOKENS))
    result = tl.zeros([TOKEN_BLOCK, CHANNEL_BLOCK], tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        tapped = tokens + tap - HISTORY
        values = _conv_inputs(inputs, x_stride, state, tapped, valid, CHANNELS, HISTORY)
        result += values * tl.load(taps + tap * CHANNELS + channels, mask=in_range, other=0.0)
    if bias is not None:
        result += tl.load(bias + channels, mask=in_range, other=0.0)
    tl.store(out + (row + tokens) * CHANNELS + channels, result, mask=valid)

    if first == 0:
        history = tl.arange(0, HISTORY_BLOCK)[:, None]
        mask = in_range & (history < HISTORY)
        for stop in range(tl.load(span + FIRST_STOP), tl.load(span + END_STOP)):
            kept = tl.load(stops + 2 * stop) - HISTORY + history
            latest = _conv_inputs(inputs, x_stride, state, kept, mask, CHANNELS, HISTORY)
            target = states + tl.load(stops + 2 * stop + 1) * stride
            tl.debug_barrier()  # every thread has read the old state before any replaces it
            tl.store(target + history * CHANNELS + channels, latest, mask=mask)


@triton.jit
def _head_and_columns(V: tl.constexpr, V_BLOCK: tl.constexpr):
    """Return this program's head and its first column. Neighbours read neighbouring memory."""
    tiles = (V + V_BLOCK - 1) // V_BLOCK
    return tl.program_id(0) // tiles, tl.program_id(0) % tiles * V_BLOCK


@triton.jit
def _count_offset(head, column, V: tl.constexpr):
    return head * ((V + COLUMNS_PER_COUNT - 1) // COLUMNS_PER_COUNT) + column // COLUMNS_PER_COUNT


@triton.jit
def _load_count(counts, head, column, V: tl.constexpr):
    """Return the entries in use. A slot that was never filled may hold any number."""
    count = tl.load(counts + _count_offset(head, column, V))
    return tl.minimum(tl.maximum(count, 0), ENTRIES)


@triton.jit
def _store_count(counts, count, head, v_dims, V: tl.constexpr):
    mask = (v_dims < V) & (v_dims % COLUMNS_PER_COUNT == 0)
    tl.store(counts + _count_offset(head, v_dims, V), count, mask=mask)


@triton.jit
def _buffered_terms(
    keys,
    updates,
    decays,
    count,
    k_dims,
    v_dims,
    K: tl.constexpr,
    V: tl.constexpr,
    DECAY_BY_KEY: tl.constexpr,
):
    """Return (d, k, u) for one head's buffer, such that its true state is `d * S + k.T @ u`."""
    entries = tl.arange(0, PERIOD)[:, None]
    in_k = (entries < count) & (k_dims[None, :] < K)
    in_v = (entries < count) & (v_dims[None, :] < V)
    k = tl.load(keys + entries * K + k_dims[None, :], mask=in_k, other=0.0)
    u = tl.load(updates + entries * V + v_dims[None, :], mask=in_v, other=0.0)
    DECAYS: tl.constexpr = K if DECAY_BY_KEY else 1
    decay_dims = k_dims if DECAY_BY_KEY else tl.arange(0, 1)
    since_start = tl.full(decay_dims.shape, 1.0, tl.float32)
    until_now = tl.full([PERIOD, decay_dims.shape[0]], 1.0, tl.float32)
    # Triton 3.6 cannot compile a `tl.cumprod` of so small a tile. Unrolled, the loads overlap.
    for entry in tl.static_range(ENTRIES):
        offsets = entry * DECAYS + decay_dims
        in_use = (offsets < count * DECAYS) & (decay_dims < DECAYS)
        decay = tl.load(decays + offsets, mask=in_use, other=1.0)
        since_start *= decay
        until_now *= tl.where(entries < entry, decay[None, :], 1.0)
    return since_start, k * until_now, u


@triton.jit
def _true_state(
    state,
    keys,
    updates,
    decays,
    count,
    k_dims,
    v_dims,
    K: tl.constexpr,
    V: tl.constexpr,
    DECAY_BY_KEY: tl.constexpr,
):
    """Apply a buffer's entries one by one. A `tl.dot` would take twice the registers."""
    in_k = k_dims < K
    for entry in range(count):
        if DECAY_BY_KEY:
            state *= tl.load(decays + entry * K + k_dims, mask=in_k, other=0.0)[:, None]
        else:
            state *= tl.load(decays + entry)
        key = tl.load(keys + entry * K + k_dims, mask=in_k, other=0.0)
        update = tl.load(updates + entry * V + v_dims, mask=v_dims < V, other=0.0)
        state += key[:, None] * update[None, :]
    return state


@triton.jit
def _read_true_state(x, state, since_start, keys, updates):
    """Return the product of x and the true state, from the results of `_buffered_terms`."""
    weights = tl.sum(keys * x[None, :], 1)
    return tl.sum((x * since_start)[:, None] * state, 0) + tl.sum(weights[:, None] * updates, 0)


@triton.jit
def _load_decay(log_decay, head, k_dims, K: tl.constexpr, DECAY_BY_KEY: tl.constexpr):
    """Return one token's decay of each row of a head's state, or one value for all of them."""
    if DECAY_BY_KEY:
        logs = tl.load(log_decay + head * K + k_dims, mask=k_dims < K, other=0.0)
    else:
        logs = tl.load(log_decay + head + tl.arange(0, 1))
    return tl.exp(logs)


# A token's inputs are a few short vectors. Their strides and alignment depend on the caller, and
# are not worth a second compilation.
_SCAN_INPUTS = ["queries", "keys", "values", "log_decay", "beta"]


@triton.jit(
    do_not_specialize=["q_stride", "k_stride", "v_stride", "decay_stride", "beta_stride"],
    do_not_specialize_on_alignment=_SCAN_INPUTS,
)
def linear_scan(
    spans,
    stops,
    stride,
    states,
    buffered_keys,
    buffered_updates,
    buffered_decays,
    counts,
    queries,
    keys,
    values,
    log_decay,
    beta,
    q_stride,
    k_stride,
    v_stride,
    decay_stride,
    beta_stride,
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

    The grid is the heads' tiles of columns, and spans. A tile's state stays in registers. The four
    arguments after `states` are the rest of a `ScanBuffer`, or None.
    """
    span = spans + tl.program_id(1) * FIELDS
    first_stop = tl.load(span + FIRST_STOP)
    end_stop = tl.load(span + END_STOP)
    if first_stop == end_stop:
        return
    head, column = _head_and_columns(V, V_BLOCK)
    row = tl.load(span + ROW)
    slot_offset = tl.load(span + SLOT) * stride
    k_dims = tl.arange(0, K_BLOCK)
    v_dims = column + tl.arange(0, V_BLOCK)
    in_k = k_dims < K
    in_v = v_dims < V
    key_offsets = head // GROUP * K + k_dims
    value_offsets = head * V + v_dims
    tile = states + (head * K + k_dims[:, None]) * V + v_dims[None, :]
    mask = in_k[:, None] & in_v[None, :]
    state = tl.load(tile + slot_offset, mask=mask, other=0.0)

    if counts is not None:
        DECAYS: tl.constexpr = K if DECAY_BY_KEY else 1
        own_keys = buffered_keys + slot_offset + head // GROUP * ENTRIES * K
        own_updates = buffered_updates + slot_offset + head * ENTRIES * V
        own_decays = buffered_decays + slot_offset + head * ENTRIES * DECAYS
        count = _load_count(counts + slot_offset, head, column, V)
        is_decode = (tl.load(span + TOKENS) == 1) & (end_stop - first_stop == 1)
        if is_decode & ((tl.load(span + START) + 1) % PERIOD != 0) & (count < ENTRIES):
            since_start, old_keys, old_updates = _buffered_terms(
                own_keys, own_updates, own_decays, count, k_dims, v_dims, K, V, DECAY_BY_KEY
            )
            query = tl.load(queries + row * q_stride + key_offsets, mask=in_k, other=0.0)
            key = tl.load(keys + row * k_stride + key_offsets, mask=in_k, other=0.0)
            entry = tl.load(values + row * v_stride + value_offsets, mask=in_v, other=0.0)
            factor = _load_decay(log_decay + row * decay_stride, head, k_dims, K, DECAY_BY_KEY)
            if beta is not None:
                recalled = _read_true_state(key * factor, state, since_start, old_keys, old_updates)
                entry = (entry - recalled) * tl.load(beta + row * beta_stride + head)
            read = _read_true_state(query * factor, state, since_start, old_keys, old_updates)
            read += tl.sum(query * key, 0) * entry
            tl.store(out + row * HEADS * V + value_offsets, read, mask=in_v)

            # Other programs share the key and the decay, but read only the entries before this one.
            tl.store(own_updates + count * V + v_dims, entry, mask=in_v)
            if column == 0:
                if DECAY_BY_KEY:
                    tl.store(own_decays + count * K + k_dims, factor, mask=in_k)
                else:
                    tl.store(own_decays + count + tl.arange(0, 1), factor)
                if head % GROUP == 0:
                    tl.store(own_keys + count * K + k_dims, key, mask=in_k)
            tl.debug_barrier()  # every thread has read the old count before any replaces it
            _store_count(counts + slot_offset, count + 1, head, v_dims, V)
            return
        state = _true_state(
            state, own_keys, own_updates, own_decays, count, k_dims, v_dims, K, V, DECAY_BY_KEY
        )

    first = row
    for stop in range(first_stop, end_stop):
        end = row + tl.load(stops + 2 * stop)
        for token in range(first, end):
            q = tl.load(queries + token * q_stride + key_offsets, mask=in_k, other=0.0)[:, None]
            k = tl.load(keys + token * k_stride + key_offsets, mask=in_k, other=0.0)[:, None]
            update = tl.load(values + token * v_stride + value_offsets, mask=in_v, other=0.0)
            decay = _load_decay(log_decay + token * decay_stride, head, k_dims, K, DECAY_BY_KEY)
            state *= decay[:, None]
            if beta is not None:
                strength = tl.load(beta + token * beta_stride + head)
                update = (update - tl.sum(k * state, 0)) * strength
            state += k * update[None, :]
            tl.store(out + token * HEADS * V + value_offsets, tl.sum(q * state, 0), mask=in_v)
        target_offset = tl.load(stops + 2 * stop + 1) * stride
        tl.debug_barrier()  # every thread has read the old state before any replaces it
        tl.store(tile + target_offset, state, mask=mask)
        if counts is not None:
            _store_count(counts + target_offset, 0, head, v_dims, V)
        first = end


@triton.jit
def flush_buffers(
    slots,
    stride,
    states,
    keys,
    updates,
    decays,
    counts,
    GROUP: tl.constexpr,
    DECAY_BY_KEY: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
):
    """Run `Backend.flush_scan`. The grid is the heads' tiles of columns, and slots."""
    head, column = _head_and_columns(V, V_BLOCK)
    slot_offset = tl.load(slots + tl.program_id(1)) * stride
    k_dims = tl.arange(0, K_BLOCK)
    v_dims = column + tl.arange(0, V_BLOCK)
    count = _load_count(counts + slot_offset, head, column, V)
    if count > 0:
        DECAYS: tl.constexpr = K if DECAY_BY_KEY else 1
        own_keys = keys + slot_offset + head // GROUP * ENTRIES * K
        own_updates = updates + slot_offset + head * ENTRIES * V
        own_decays = decays + slot_offset + head * ENTRIES * DECAYS
        tile = states + slot_offset + (head * K + k_dims[:, None]) * V + v_dims[None, :]
        mask = (k_dims < K)[:, None] & (v_dims < V)[None, :]
        state = tl.load(tile, mask=mask, other=0.0)
        state = _true_state(
            state, own_keys, own_updates, own_decays, count, k_dims, v_dims, K, V, DECAY_BY_KEY
        )
        tl.debug_barrier()  # every thread has read the old state before any replaces it
        tl.store(tile, state, mask=mask)
    tl.debug_barrier()  # and the old count
    _store_count(counts + slot_offset, 0, head, v_dims, V)
