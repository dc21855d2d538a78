"""The kernels that write KV into pages, and attend over the pages.

Scores and logsumexps are in base 2, which saves a multiplication for each exponential. A head whose
width is no power of two is read as two tiles, so 576 takes 512 and 64 and not 1,024.
"""

import math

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
LOG2_E = tl.constexpr(math.log2(math.e))
# A shorter split would cost more to store and merge than it saves.
LEAST_SPLIT_KEYS = tl.constexpr(256)


@triton.jit
def _table_of(span, table, columns, HAS_WINDOW: tl.constexpr, PAGE: tl.constexpr):
    """Return where the span's block table would have the block of position 0."""
    if HAS_WINDOW:
        block_zero = tl.load(span + WINDOW_ROW) - tl.load(span + WINDOW_START) // PAGE
    else:
        block_zero = tl.load(span + FULL_ROW)
    return table + block_zero * columns


@triton.jit
def _pool_rows(blocks, columns, positions, mask, PAGE: tl.constexpr):
    """Look up in one column of a block table the pool's rows that hold `positions`, as int64."""
    pages = tl.load(blocks + positions // PAGE * columns, mask=mask, other=0)
    return pages * PAGE + positions % PAGE


@triton.jit
def _write_head(
    sources,
    pool,
    offsets,
    valid,
    head,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    mask = valid[:, None] & (dims < DIM)
    data = tl.load(sources[:, None] + dims, mask=mask, other=0.0)
    if pool.dtype.element_ty.is_floating():
        tl.store(pool + offsets[:, None] + head * DIM + dims, data, mask=mask)
    else:
        store_head(pool, offsets, valid, head, dims, data.to(tl.float32), KV_HEADS, DIM)


@triton.jit(do_not_specialize=["columns", "key_column", "value_column"])
def write_pages(
    spans,
    table,
    columns,
    keys,
    key_stride,
    key_column,
    values,
    value_stride,
    value_column,
    new_keys,
    new_key_stride,
    new_key_head_stride,
    new_values,
    new_value_stride,
    new_value_head_stride,
    HAS_WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
):
    """Copy the step's new keys and values to their pages, and round them if the pools are narrow.

    The grid is tiles of tokens, spans, and KV heads. With LATENT there are only keys.
    """
    span = spans + tl.program_id(1) * FIELDS
    first = tl.program_id(0) * TOKEN_BLOCK
    count = tl.load(span + TOKENS)
    if first >= count:
        return
    head = tl.program_id(2).to(tl.int64)
    tokens = first + tl.arange(0, TOKEN_BLOCK)
    rows = tl.load(span + ROW) + tokens
    positions = tl.load(span + START) + tokens
    valid = tokens < count
    if not HAS_WINDOW:
        valid &= positions >= tl.load(span + FULL_KEPT)
    blocks = _table_of(span, table, columns, HAS_WINDOW, PAGE)

    sources = new_keys + rows * new_key_stride + head * new_key_head_stride
    offsets = _pool_rows(blocks + key_column, columns, positions, valid, PAGE) * key_stride
    _write_head(sources, keys, offsets, valid, head, KV_HEADS, K, K_BLOCK)
    if not LATENT:
        sources = new_values + rows * new_value_stride + head * new_value_head_stride
        offsets = _pool_rows(blocks + value_column, columns, positions, valid, PAGE) * value_stride
        _write_head(sources, values, offsets, valid, head, KV_HEADS, V, V_BLOCK)


@triton.jit
def _store_rows(target, rows, valid, dims, tile, DIM: tl.constexpr):
    tl.store(target + rows[:, None] * DIM + dims, tile, mask=valid[:, None] & (dims < DIM))


@triton.jit(
    do_not_specialize=["columns", "key_column", "value_column", "first_span", "window", "splits"]
)
def attend(
    spans,
    table,
    columns,
    keys,
    key_stride,
    key_column,
    values,
    value_stride,
    value_column,
    queries,
    query_stride,
    query_head_stride,
    sinks,
    out,
    partials,
    logsumexps,
    first_span,
    window,
    splits,
    scale,
    HAS_WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GROUP: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    K_REST_BLOCK: tl.constexpr,
    V_REST_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SAME_OFFSETS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
):
    """Attend over one split of the keys, for the spans from `first_span` on.

    With one split the result goes to `out`. Otherwise it goes to `partials` and `logsumexps`, whose
    rows begin at that of `first_span`.

    The grid is tiles of queries, spans, and splits times KV heads. The GROUP query heads that share
    a KV head are folded into the queries, so that the KV head is read once for all of them. With
    LATENT, the keys are the values too. With SAME_OFFSETS, the two pools have one column and one
    stride. With SKIPS_MASKS, the keys that all of a tile's queries see have a loop of their own.
    """
    span = spans + (first_span + tl.program_id(1)) * FIELDS
    start = tl.load(span + START).to(tl.int32)
    count = tl.load(span + TOKENS).to(tl.int32)
    # The last tiles have the most keys, so they start first.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERY_BLOCK
    if first >= count * GROUP:
        return
    head = tl.program_id(2) % KV_HEADS
    split = tl.program_id(2) // KV_HEADS
    folded = first + tl.arange(0, QUERY_BLOCK)
    valid = folded < count * GROUP
    query_positions = (start + folded // GROUP)[:, None]
    query_rows = tl.load(span + ROW) + folded // GROUP
    query_heads = (head * GROUP + folded % GROUP).to(tl.int64)
    query_starts = (queries + query_rows * query_stride + query_heads * query_head_stride)[:, None]
    k_dims = tl.arange(0, K_BLOCK)[None, :]
    v_dims = tl.arange(0, V_BLOCK)[None, :]
    q = tl.load(query_starts + k_dims, mask=valid[:, None] & (k_dims < K), other=0.0)
    if K_REST_BLOCK:
        k_rest_dims = K_BLOCK + tl.arange(0, K_REST_BLOCK)[None, :]
        rest_mask = valid[:, None] & (k_rest_dims < K)
        q_rest = tl.load(query_starts + k_rest_dims, mask=rest_mask, other=0.0)

    # The tile's queries see the positions from `low` to `high`, of which this split takes a part.
    first_position = start + first // GROUP
    high = start + tl.minimum(count, (first + QUERY_BLOCK - 1) // GROUP + 1)
    low = 0
    if HAS_WINDOW:
        low = tl.maximum(tl.load(span + WINDOW_START).to(tl.int32), first_position - window + 1)
    split_keys = tl.maximum(tl.cdiv(high - low, splits * KEY_BLOCK) * KEY_BLOCK, LEAST_SPLIT_KEYS)
    low += split * split_keys
    high = tl.minimum(high, low + split_keys)
    masked_from = low
    if SKIPS_MASKS:
        seen_by_all = (first_position + 1) // KEY_BLOCK * KEY_BLOCK
        masked_from = tl.maximum(low, tl.minimum(high, seen_by_all))

    # An online softmax: `total` and `sums` are scaled by 2 ** -max_score.
    max_score = tl.full([QUERY_BLOCK], LOWEST_SCORE, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    if sinks is not None:
        # A sink is one more key of the first split, whose value is zero.
        sink = tl.load(sinks + query_heads).to(tl.float32) * LOG2_E
        max_score = tl.where(split == 0, tl.maximum(sink, max_score), max_score)
        total = tl.where(split == 0, total + 1, total)
    sums = tl.zeros([QUERY_BLOCK, V_BLOCK], tl.float32)
    if V_REST_BLOCK:
        v_rest_dims = V_BLOCK + tl.arange(0, V_REST_BLOCK)[None, :]
        rest_sums = tl.zeros([QUERY_BLOCK, V_REST_BLOCK], tl.float32)
    blocks = _table_of(span, table, columns, HAS_WINDOW, PAGE)
    for is_masked in tl.static_range(0 if SKIPS_MASKS else 1, 2):
        loop_start = masked_from if is_masked else low
        loop_end = high if is_masked else masked_from
        for tile_start in range(loop_start, loop_end, KEY_BLOCK):
            positions = tile_start + tl.arange(0, KEY_BLOCK)
            stored = positions < high if is_masked else tl.full([KEY_BLOCK], 1, tl.int1)
            k_at = _pool_rows(blocks + key_column, columns, positions, stored, PAGE) * key_stride
            k = load_head(keys, k_at, stored, head, k_dims, KV_HEADS, K).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if K_REST_BLOCK:
                k_rest = load_head(keys, k_at, stored, head, k_rest_dims, KV_HEADS, K).to(q.dtype)
                scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
            scores *= scale * LOG2_E
            if is_masked:
                visible = stored[None, :] & (positions[None, :] <= query_positions)
                if HAS_WINDOW:
                    visible &= positions[None, :] > query_positions - window
                scores = tl.where(visible, scores, float("-inf"))

            new_max = tl.maximum(max_score, tl.max(scores, 1))
            rescale = tl.exp2(max_score - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            total = total * rescale + tl.sum(weights, 1)
            max_score = new_max

            weights = weights.to(q.dtype)
            if LATENT:
                v = k
            else:
                if SAME_OFFSETS:
                    v_at = k_at
                else:
                    v_rows = _pool_rows(blocks + value_column, columns, positions, stored, PAGE)
                    v_at = v_rows * value_stride
                v = load_head(values, v_at, stored, head, v_dims, KV_HEADS, V).to(q.dtype)
            sums = tl.dot(weights, v, sums * rescale[:, None], input_precision="ieee")
            if V_REST_BLOCK:
                if LATENT:
                    v_rest = k_rest
                else:
                    v_rest = load_head(values, v_at, stored, head, v_rest_dims, KV_HEADS, V)
                rest_sums *= rescale[:, None]
                rest_sums = tl.dot(weights, v_rest.to(q.dtype), rest_sums, input_precision="ieee")

    has_keys = total != 0  # a query may see no key of this split
    total = tl.where(has_keys, total, 1.0)
    sums *= (1 / total)[:, None]
    if V_REST_BLOCK:
        rest_sums *= (1 / total)[:, None]
    if splits == 1:
        rows = query_rows * (KV_HEADS * GROUP) + query_heads
        _store_rows(out, rows, valid, v_dims, sums, V)
        if V_REST_BLOCK:
            _store_rows(out, rows, valid, v_rest_dims, rest_sums, V)
    else:
        first_row = tl.load(spans + first_span * FIELDS + ROW)
        rows = ((query_rows - first_row) * (KV_HEADS * GROUP) + query_heads) * splits + split
        logsumexp = tl.where(has_keys, max_score + tl.log2(total), float("-inf"))
        tl.store(logsumexps + rows, logsumexp, mask=valid)
        _store_rows(partials, rows, valid & has_keys, v_dims, sums, V)
        if V_REST_BLOCK:
            _store_rows(partials, rows, valid & has_keys, v_rest_dims, rest_sums, V)


@triton.jit(do_not_specialize=["first_row", "count", "splits"])
def merge_splits(
    partials,
    logsumexps,
    out,
    first_row,
    count,
    splits,
    V: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Combine the splits' outputs into `out`, from `first_row` on, weighted by their logsumexps.

    The grid is tiles of rows and tiles of dims, where a row is one head of one token. A split
    without keys has a logsumexp of minus infinity, and has not written its output.
    """
    rows = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    dims = tl.program_id(1) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    valid = rows < count
    max_score = tl.full([ROW_BLOCK], LOWEST_SCORE, tl.float32)
    total = tl.zeros([ROW_BLOCK], tl.float32)
    merged = tl.zeros([ROW_BLOCK, DIM_BLOCK], tl.float32)
    for first_split in range(0, splits, SPLIT_BLOCK):
        indices = first_split + tl.arange(0, SPLIT_BLOCK)[None, :]
        split_rows = rows[:, None] * splits + indices
        exists = valid[:, None] & (indices < splits)
        logsumexp = tl.load(logsumexps + split_rows, mask=exists, other=float("-inf"))
        mask = (logsumexp != float("-inf"))[:, :, None] & (dims < V)[None, None, :]
        pointers = partials + split_rows[:, :, None] * V + dims[None, None, :]
        partial = tl.load(pointers, mask=mask, other=0.0)
        new_max = tl.maximum(max_score, tl.max(logsumexp, 1))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(logsumexp - new_max[:, None])
        total = total * rescale + tl.sum(weights, 1)
        merged = merged * rescale[:, None] + tl.sum(partial * weights[:, :, None], 1)
        max_score = new_max
    total = tl.where(total == 0, 1.0, total)
    _store_rows(out, first_row + rows, valid, dims[None, :], merged / total[:, None], V)


@triton.jit(do_not_specialize=["columns", "column", "first_span"])
def list_pages(
    spans, table, columns, column, first_span, pages, PAGE: tl.constexpr, BLOCK: tl.constexpr
):
    """Write to `pages`, end to end, the pages of full KV that each span from `first_span` on sees.

    The grid is those spans. A padding span sees none.
    """
    spans += first_span * FIELDS
    own = tl.program_id(0)
    before = tl.zeros([BLOCK], tl.int64)
    for first in range(0, own, BLOCK):
        earlier = first + tl.arange(0, BLOCK)
        counts = tl.load(spans + earlier * FIELDS + TOKENS, mask=earlier < own, other=0)
        starts = tl.load(spans + earlier * FIELDS + START, mask=counts > 0, other=0)
        before += tl.cdiv(starts + counts, PAGE)
    pages += tl.sum(before)

    span = spans + own * FIELDS
    count = tl.load(span + TOKENS)
    used = tl.where(count > 0, tl.cdiv(tl.load(span + START) + count, PAGE), 0).to(tl.int32)
    blocks = _table_of(span, table, columns, False, PAGE) + column
    for first_block in range(0, used, BLOCK):
        indices = first_block + tl.arange(0, BLOCK)
        found = tl.load(blocks + indices * columns, mask=indices < used)
        tl.store(pages + indices, found.to(tl.int32), mask=indices < used)


@triton.jit(do_not_specialize=["count"])
def apply_sinks(
    out, logsumexps, sinks, count, HEADS: tl.constexpr, V: tl.constexpr, ROW_BLOCK: tl.constexpr
):
    """Scale attention's output by the share of the softmax that each head's sink leaves the keys.

    The grid is tiles of rows, as in `merge_splits`. V is a power of two.
    """
    rows = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    valid = rows < count
    sink = tl.load(sinks + rows % HEADS).to(tl.float32) * LOG2_E
    share = 1 / (1 + tl.exp2(sink - tl.load(logsumexps + rows, mask=valid, other=0.0)))
    pointers = out + rows[:, None] * V + tl.arange(0, V)[None, :]
    attended = tl.load(pointers, mask=valid[:, None], other=0.0).to(tl.float32)
    tl.store(pointers, attended * share[:, None], mask=valid[:, None])
