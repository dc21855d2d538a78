"""The kernels that write KV into pages, and attend over the pages."""

import triton
import triton.language as tl

from warmturn.ops.cuda.kernels.fields import (
    FIELDS,
    FULL_KEPT,
    FULL_ROW,
    ROW,
    START,
    TOKENS,
    WINDOW_ROW,
    WINDOW_START,
)
from warmturn.ops.cuda.kernels.narrow import load_head, store_head

# The running maximum before any key is seen. Minus infinity would give NaN when subtracted from
# itself.
LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def _pool_rows(
    span, table, columns, column, positions, mask, WINDOW: tl.constexpr, PAGE: tl.constexpr
):
    """Look up in the span's block table the pool's rows that hold `positions`."""
    if WINDOW:
        block_zero = tl.load(span + WINDOW_ROW) - tl.load(span + WINDOW_START) // PAGE
    else:
        block_zero = tl.load(span + FULL_ROW)
    blocks = block_zero + positions // PAGE
    pages = tl.load(table + blocks * columns + column, mask=mask, other=0)
    return pages * PAGE + positions % PAGE


@triton.jit
def _new_rows(
    span, table, columns, column, WINDOW: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr
):
    """Return a tile of tokens' rows in the batch and in the pool, and which of them to write."""
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    positions = tl.load(span + START) + tokens
    valid = tokens < tl.load(span + TOKENS)
    if not WINDOW:
        valid &= positions >= tl.load(span + FULL_KEPT)
    rows = _pool_rows(span, table, columns, column, positions, valid, WINDOW, PAGE)
    return tl.load(span + ROW) + tokens, rows, valid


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
    """Copy the step's new keys or values from `source` to their pages in `pool`.

    The grid is spans, tiles of tokens, and tiles of a row.
    """
    span = spans + tl.program_id(0) * FIELDS
    tokens, rows, valid = _new_rows(span, table, columns, column, WINDOW, PAGE, TOKEN_BLOCK)
    elements = tl.program_id(2) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)[None, :]
    mask = valid[:, None] & (elements < WIDTH)
    data = tl.load(source + tokens[:, None] * WIDTH + elements, mask=mask)
    tl.store(pool + rows[:, None] * stride + elements, data, mask=mask)


@triton.jit(do_not_specialize=["column"])
def write_narrow_pages(
    spans,
    table,
    columns,
    column,
    pool,
    stride,
    source,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """As `write_pages`, for a narrow pool. The grid is spans, tiles of tokens, and heads."""
    span = spans + tl.program_id(0) * FIELDS
    tokens, rows, valid = _new_rows(span, table, columns, column, WINDOW, PAGE, TOKEN_BLOCK)
    head = tl.program_id(2)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    pointers = source + (tokens[:, None] * KV_HEADS + head) * DIM + dims
    data = tl.load(pointers, mask=valid[:, None] & (dims < DIM), other=0.0)
    store_head(pool, rows * stride, valid, head, dims, data.to(tl.float32), KV_HEADS, DIM)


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
    partials,
    logsumexps,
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
    """Attend over one split of the keys, and store the result in `partials` and `logsumexps`.

    The grid is spans, tiles of queries, and KV heads times splits. The GROUP query heads that share
    a KV head are folded into the queries, so that the KV head is read once for all of them. With
    LATENT, the keys are the values too.
    """
    span = spans + tl.program_id(0) * FIELDS
    start = tl.load(span + START)
    count = tl.load(span + TOKENS)
    first = tl.program_id(1) * QUERY_BLOCK
    if first >= count * GROUP:
        return
    head = tl.program_id(2) // SPLITS
    split = tl.program_id(2) % SPLITS
    folded = first + tl.arange(0, QUERY_BLOCK)
    valid = folded < count * GROUP
    query_positions = (start + folded // GROUP)[:, None]
    rows = (tl.load(span + ROW) + folded // GROUP) * HEADS + head * GROUP + folded % GROUP
    k_dims = tl.arange(0, K_BLOCK)[None, :]
    v_dims = tl.arange(0, V_BLOCK)[None, :]
    q = tl.load(queries + rows[:, None] * K + k_dims, mask=valid[:, None] & (k_dims < K), other=0.0)

    # The tile's queries see the positions from `low` to `high`, of which this split takes a part.
    high = start + tl.minimum(count, (first + QUERY_BLOCK - 1) // GROUP + 1)
    low = start * 0  # a zero of the positions' type
    if WINDOW:
        low = tl.maximum(tl.load(span + WINDOW_START), start + first // GROUP - WINDOW + 1)
    split_keys = tl.cdiv(high - low, SPLITS * KEY_BLOCK) * KEY_BLOCK
    low += split * split_keys
    high = tl.minimum(high, low + split_keys)

    # An online softmax: `total` and `out` are scaled by exp(-max_score).
    max_score = tl.full([QUERY_BLOCK], LOWEST_SCORE, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    out = tl.zeros([QUERY_BLOCK, V_BLOCK], tl.float32)
    for tile_start in range(low, high, KEY_BLOCK):
        positions = tile_start + tl.arange(0, KEY_BLOCK)
        in_split = positions < high
        k_rows = _pool_rows(span, table, columns, key_column, positions, in_split, WINDOW, PAGE)
        k = load_head(keys, k_rows * key_stride, in_split, head, k_dims, HEADS // GROUP, K)
        k = k.to(q.dtype)
        if LATENT:
            v = k
        else:
            v_rows = _pool_rows(
                span, table, columns, value_column, positions, in_split, WINDOW, PAGE
            )
            v = load_head(values, v_rows * value_stride, in_split, head, v_dims, HEADS // GROUP, V)
            v = v.to(q.dtype)
        visible = in_split[None, :] & (positions[None, :] <= query_positions)
        if WINDOW:
            visible &= positions[None, :] > query_positions - WINDOW
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp(max_score - new_max)
        weights = tl.exp(scores - new_max[:, None])
        total = total * rescale + tl.sum(weights, 1)
        out = out * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        max_score = new_max

    total = tl.where(total == 0, 1.0, total)  # a query may see no key of this split
    split_rows = rows * SPLITS + split
    tl.store(logsumexps + split_rows, max_score + tl.log(total), mask=valid)
    mask = valid[:, None] & (v_dims < V)
    tl.store(partials + split_rows[:, None] * V + v_dims, out / total[:, None], mask=mask)


@triton.jit(do_not_specialize=["count"])
def merge_splits(
    partials,
    logsumexps,
    sinks,
    out,
    count,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    V: tl.constexpr,
    V_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
):
    """Combine the splits' outputs into `out`, weighting each by its logsumexp.

    The grid is tiles of rows, where a row is one head of one token. An attention sink counts as one
    more split, whose output is zero.
    """
    rows = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    dims = tl.arange(0, V_BLOCK)[None, :]
    valid = rows < count
    mask = valid[:, None] & (dims < V)
    max_score = tl.full([ROW_BLOCK], LOWEST_SCORE, tl.float32)
    if sinks is not None:
        max_score = tl.maximum(max_score, tl.load(sinks + rows % HEADS).to(tl.float32))
    total = tl.full([ROW_BLOCK], 1.0, tl.float32)
    merged = tl.zeros([ROW_BLOCK, V_BLOCK], tl.float32)
    for split in range(SPLITS):
        split_rows = rows * SPLITS + split
        logsumexp = tl.load(logsumexps + split_rows, mask=valid, other=0.0)
        partial = tl.load(partials + split_rows[:, None] * V + dims, mask=mask, other=0.0)
        new_max = tl.maximum(max_score, logsumexp)
        rescale = tl.exp(max_score - new_max)
        weight = tl.exp(logsumexp - new_max)
        total = total * rescale + weight
        merged = merged * rescale[:, None] + partial * weight[:, None]
        max_score = new_max
    tl.store(out + rows[:, None] * V + dims, merged / total[:, None], mask=mask)
