"""Writes KV into pages, and attends over them."""

import triton
import triton.language as tl

from warmturn.ops.cuda.kernels.fields import (
    FIELDS,
    FULL_ROW,
    KEPT,
    OLDEST,
    ROW,
    START,
    TOKENS,
    WINDOW_ROW,
)

# The score of nothing. Unlike minus infinity, it can be taken from itself.
NOTHING = tl.constexpr(-1e30)


@triton.jit
def _pool_rows(
    span, table, columns, column, positions, mask, WINDOW: tl.constexpr, PAGE: tl.constexpr
):
    if WINDOW:
        first = tl.load(span + WINDOW_ROW) - tl.load(span + OLDEST) // PAGE
    else:
        first = tl.load(span + FULL_ROW)
    pages = tl.load(table + (first + positions // PAGE) * columns + column, mask=mask, other=0)
    return pages * PAGE + positions % PAGE


@triton.jit(do_not_specialize=["column"])
def write_pages(
    spans,
    table,
    columns,
    column,
    pool,
    stride,
    source,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    """The grid is spans, tiles of tokens, and tiles of a row."""
    span = spans + tl.program_id(0) * FIELDS
    tokens = tl.program_id(1) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)
    across = tl.program_id(2) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)[None, :]
    positions = tl.load(span + START) + tokens
    live = tokens < tl.load(span + TOKENS)
    if not WINDOW:
        live &= positions >= tl.load(span + KEPT)
    rows = _pool_rows(span, table, columns, column, positions, live, WINDOW, PAGE)
    mask = live[:, None] & (across < WIDTH)
    data = tl.load(source + (tl.load(span + ROW) + tokens)[:, None] * WIDTH + across, mask=mask)
    tl.store(pool + rows[:, None] * stride + across, data, mask=mask)


@triton.jit(do_not_specialize=["key_column", "value_column"])
def attend(
    spans,
    table,
    columns,
    key_column,
    keys,
    key_stride,
    value_column,
    values,
    value_stride,
    queries,
    parts,
    weights,
    scale,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    LATENT: tl.constexpr,
):
    """Leave the output over one split of the keys in `parts`, and its logsumexp in `weights`.

    The grid is spans, tiles of queries, and KV heads times splits. The heads of a group become more
    queries of their one KV head, which is then read once. With LATENT, keys are the values too.
    """
    span = spans + tl.program_id(0) * FIELDS
    start, count = tl.load(span + START), tl.load(span + TOKENS)
    first = tl.program_id(1) * QUERY_BLOCK
    if first >= count * GROUP:
        return
    head, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    folded = first + tl.arange(0, QUERY_BLOCK)
    live = folded < count * GROUP
    own = (start + folded // GROUP)[:, None]
    rows = (tl.load(span + ROW) + folded // GROUP) * HEADS + head * GROUP + folded % GROUP
    k_dims, v_dims = tl.arange(0, K_BLOCK)[None, :], tl.arange(0, V_BLOCK)[None, :]
    q = tl.load(queries + rows[:, None] * K + k_dims, mask=live[:, None] & (k_dims < K), other=0.0)

    high = start + tl.minimum(count, (first + QUERY_BLOCK - 1) // GROUP + 1)
    low = start * 0
    if WINDOW:
        low = tl.maximum(tl.load(span + OLDEST), start + first // GROUP - WINDOW + 1)
    share = tl.cdiv(high - low, SPLITS * KEY_BLOCK) * KEY_BLOCK
    low += split * share
    high = tl.minimum(high, low + share)

    best = tl.full([QUERY_BLOCK], NOTHING, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    out = tl.zeros([QUERY_BLOCK, V_BLOCK], tl.float32)
    for at in range(low, high, KEY_BLOCK):
        positions = at + tl.arange(0, KEY_BLOCK)
        there = positions < high
        k_rows = _pool_rows(span, table, columns, key_column, positions, there, WINDOW, PAGE)
        k_at = keys + k_rows[:, None] * key_stride + head * K + k_dims
        k = tl.load(k_at, mask=there[:, None] & (k_dims < K), other=0.0)
        if LATENT:
            v = k
        else:
            v_rows = _pool_rows(span, table, columns, value_column, positions, there, WINDOW, PAGE)
            v_at = values + v_rows[:, None] * value_stride + head * V + v_dims
            v = tl.load(v_at, mask=there[:, None] & (v_dims < V), other=0.0)
        seen = there[None, :] & (positions[None, :] <= own)
        if WINDOW:
            seen &= positions[None, :] > own - WINDOW
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        fade, shares = tl.exp(best - higher), tl.exp(scores - higher[:, None])
        total = total * fade + tl.sum(shares, 1)
        out = out * fade[:, None] + tl.dot(shares.to(v.dtype), v, input_precision="ieee")
        best = higher

    total = tl.where(total == 0, 1.0, total)
    places = rows * SPLITS + split
    tl.store(weights + places, best + tl.log(total), mask=live)
    mask = live[:, None] & (v_dims < V)
    tl.store(parts + places[:, None] * V + v_dims, out / total[:, None], mask=mask)


@triton.jit(do_not_specialize=["count"])
def merge_splits(
    parts,
    weights,
    sinks,
    out,
    count,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    V: tl.constexpr,
    V_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
):
    """A row is one head of one token. A sink is one more split, whose output is zero."""
    rows = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    dims = tl.arange(0, V_BLOCK)[None, :]
    live = rows < count
    mask = live[:, None] & (dims < V)
    best = tl.full([ROW_BLOCK], NOTHING, tl.float32)
    if sinks is not None:
        best = tl.maximum(best, tl.load(sinks + rows % HEADS).to(tl.float32))
    total = tl.full([ROW_BLOCK], 1.0, tl.float32)
    merged = tl.zeros([ROW_BLOCK, V_BLOCK], tl.float32)
    for split in range(SPLITS):
        places = rows * SPLITS + split
        weight = tl.load(weights + places, mask=live, other=0.0)
        part = tl.load(parts + places[:, None] * V + dims, mask=mask, other=0.0)
        higher = tl.maximum(best, weight)
        fade, share = tl.exp(best - higher), tl.exp(weight - higher)
        total = total * fade + share
        merged = merged * fade[:, None] + part * share[:, None]
        best = higher
    tl.store(out + rows[:, None] * V + dims, merged / total[:, None], mask=mask)
