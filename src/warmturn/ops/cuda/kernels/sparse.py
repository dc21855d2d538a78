"""The kernels of sparse attention. Each program works for one query.

They read a query's place from `queries`, which has a `QUERY_FIELDS` row for each: the positions up
to its own, or 0 for padding, and the row that its block table would have for position 0.
"""

import triton
import triton.language as tl

from warmturn.ops.cuda.kernels.attention import LOG2_E, LOWEST_SCORE
from warmturn.ops.cuda.kernels.narrow import load_head

QUERY_FIELDS = tl.constexpr(2)
DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(1 << DIGIT_BITS.value)


@triton.jit
def _offsets(query, table, columns, positions, mask, stride, PAGE: tl.constexpr):
    """Return where the positions lie in a pool. `table` points at the pool's column."""
    blocks = tl.load(query + 1) + positions // PAGE
    pages = tl.load(table + blocks * columns, mask=mask, other=0)
    return (pages * PAGE + positions % PAGE) * stride


@triton.jit(do_not_specialize=["columns", "column", "first_row", "pitch", "count"])
def score_index(
    queries,
    table,
    columns,
    keys,
    key_stride,
    column,
    q,
    q_stride,
    q_head_stride,
    weights,
    ranks,
    first_row,
    pitch,
    count,
    PAGE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Write to `ranks` [queries, pitch] unsigned integers that have the order of the scores.

    The grid is the queries from `first_row` on, and programs that take turns at tiles of keys.
    """
    row = first_row + tl.program_id(0).to(tl.int64)
    query = queries + row * QUERY_FIELDS
    candidates = (tl.load(query) // STRIDE).to(tl.int32)
    if candidates <= count:  # all of them are chosen
        return
    heads = tl.arange(0, HEAD_BLOCK)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    q_mask = (heads < HEADS)[:, None] & (dims < DIM)
    q_pointers = q + row * q_stride + heads[:, None] * q_head_stride + dims
    by_head = tl.load(q_pointers, mask=q_mask, other=0.0)
    factors = tl.load(weights + row * HEADS + heads, mask=heads < HEADS, other=0.0).to(tl.float32)
    own_ranks = ranks + tl.program_id(0).to(tl.int64) * pitch
    for first in range(tl.program_id(1) * KEY_BLOCK, candidates, tl.num_programs(1) * KEY_BLOCK):
        indices = first + tl.arange(0, KEY_BLOCK)
        seen = indices < candidates
        positions = (indices + 1) * STRIDE - 1
        at = _offsets(query, table + column, columns, positions, seen, key_stride, PAGE)
        k = load_head(keys, at, seen, 0, dims, 1, DIM).to(by_head.dtype)
        products = tl.dot(by_head, tl.trans(k), input_precision="ieee")
        scores = tl.sum(tl.maximum(products, 0.0) * factors[:, None], 0)
        bits = scores.to(tl.int32, bitcast=True)
        sizes = bits & 0x7FFFFFFF  # so that both zeros get one rank
        # The sign is flipped, since the ranks are compared as unsigned.
        tl.store(own_ranks + indices, tl.where(bits < 0, -sizes, sizes) ^ -0x80000000, mask=seen)


@triton.jit
def _load_ranks(ranks, indices, candidates):
    loaded = tl.load(ranks + indices, mask=indices < candidates, other=0)
    return loaded.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit(do_not_specialize=["first_row", "pitch", "count"])
def choose_best(
    queries, ranks, chosen, first_row, pitch, count, STRIDE: tl.constexpr, BLOCK: tl.constexpr
):
    """Write to `chosen` the positions of each query's `count` highest ranks, in their own order.

    The grid is the queries from `first_row` on. Of equal ranks the earlier wins.
    """
    row = first_row + tl.program_id(0).to(tl.int64)
    candidates = (tl.load(queries + row * QUERY_FIELDS) // STRIDE).to(tl.int32)
    chosen += row * count
    if candidates <= count:
        for first in range(0, count, BLOCK):
            indices = first + tl.arange(0, BLOCK)
            positions = tl.where(indices < candidates, (indices + 1) * STRIDE - 1, -1)
            tl.store(chosen + indices, positions, mask=indices < count)
        return

    # Find the lowest rank that is chosen, one digit at a time. `wanted` ends as the number of
    # ranks to choose among those that equal it.
    ranks += tl.program_id(0).to(tl.int64) * pitch
    digits = tl.arange(0, DIGITS)
    cut = tl.zeros([], tl.int64)
    wanted = count
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        tally = tl.zeros([DIGITS, BLOCK], tl.int32)
        for first in range(0, candidates, BLOCK):
            indices = first + tl.arange(0, BLOCK)
            leading = _load_ranks(ranks, indices, candidates) >> shift
            leading = tl.where(indices < candidates, leading, -1)
            tally += (leading[None, :] == cut * DIGITS + digits[:, None]).to(tl.int32)
        totals = tl.sum(tally, 1)
        is_above = tl.sum(totals) - tl.cumsum(totals, 0) + totals < wanted
        cut = cut * DIGITS + (DIGITS - 1 - tl.sum(is_above.to(tl.int32)))
        wanted -= tl.sum(tl.where(is_above, totals, 0))

    written = 0
    for first in range(0, candidates, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        own = _load_ranks(ranks, indices, candidates)
        ties = ((own == cut) & (indices < candidates)).to(tl.int32)
        is_taken = (own > cut) | ((ties > 0) & (tl.cumsum(ties, 0) <= wanted))
        places = written + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        tl.store(chosen + places, (indices + 1) * STRIDE - 1, mask=is_taken)
        written += tl.sum(is_taken.to(tl.int32))
        wanted -= tl.sum(ties)


@triton.jit(do_not_specialize=["columns", "key_column", "value_column", "width", "splits"])
def attend_chosen(
    queries,
    table,
    columns,
    keys,
    key_stride,
    key_column,
    values,
    value_stride,
    value_column,
    q,
    q_stride,
    q_head_stride,
    chosen,
    width,
    partials,
    logsumexps,
    splits,
    scale,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Attend over one split of each query's row of `chosen` [queries, width].

    The grid is the queries, tiles of a group's heads, and splits times KV heads. It writes
    `partials` [queries, heads, splits, DIM], and their logsumexps in base 2. A head is read as two
    tiles, as in attention.py.
    """
    row = tl.program_id(0).to(tl.int64)
    query = queries + row * QUERY_FIELDS
    kv_head = tl.program_id(2) % KV_HEADS
    split = tl.program_id(2) // KV_HEADS
    in_group = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    valid = (in_group < GROUP)[:, None]
    heads = kv_head * GROUP + in_group
    q_starts = q + row * q_stride + heads[:, None] * q_head_stride
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    q_first = tl.load(q_starts + dims, mask=valid & (dims < DIM), other=0.0)
    sums = tl.zeros([HEAD_BLOCK, DIM_BLOCK], tl.float32)
    if REST_BLOCK:
        rest_dims = DIM_BLOCK + tl.arange(0, REST_BLOCK)[None, :]
        q_rest = tl.load(q_starts + rest_dims, mask=valid & (rest_dims < DIM), other=0.0)
        rest_sums = tl.zeros([HEAD_BLOCK, REST_BLOCK], tl.float32)

    # An online softmax: `total` and the sums are scaled by 2 ** -max_score.
    max_score = tl.full([HEAD_BLOCK], LOWEST_SCORE, tl.float32)
    total = tl.zeros([HEAD_BLOCK], tl.float32)
    end = tl.where(tl.load(query) > 0, width, 0)  # padding has no block table
    for first in range(split * KEY_BLOCK, end, splits * KEY_BLOCK):
        indices = first + tl.arange(0, KEY_BLOCK)
        positions = tl.load(chosen + row * width + indices, mask=indices < width, other=-1)
        seen = positions >= 0
        at = _offsets(query, table + key_column, columns, positions, seen, key_stride, PAGE)
        k = load_head(keys, at, seen, kv_head, dims, KV_HEADS, DIM).to(q_first.dtype)
        scores = tl.dot(q_first, tl.trans(k), input_precision="ieee")
        if REST_BLOCK:
            k_rest = load_head(keys, at, seen, kv_head, rest_dims, KV_HEADS, DIM).to(k.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores = tl.where(seen[None, :], scores * (scale * LOG2_E), float("-inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        total = total * rescale + tl.sum(weights, 1)
        max_score = new_max

        weights = weights.to(k.dtype)
        if LATENT:
            v = k
        else:
            at = _offsets(query, table + value_column, columns, positions, seen, value_stride, PAGE)
            v = load_head(values, at, seen, kv_head, dims, KV_HEADS, DIM).to(k.dtype)
        sums = tl.dot(weights, v, sums * rescale[:, None], input_precision="ieee")
        if REST_BLOCK:
            if LATENT:
                v_rest = k_rest
            else:
                v_rest = load_head(values, at, seen, kv_head, rest_dims, KV_HEADS, DIM).to(k.dtype)
            rest_sums *= rescale[:, None]
            rest_sums = tl.dot(weights, v_rest, rest_sums, input_precision="ieee")

    has_keys = total != 0
    total = tl.where(has_keys, total, 1.0)
    rows = (row * (KV_HEADS * GROUP) + heads) * splits + split
    logsumexp = tl.where(has_keys, max_score + tl.log2(total), float("-inf"))
    tl.store(logsumexps + rows, logsumexp, mask=in_group < GROUP)
    starts = partials + rows[:, None] * DIM
    tl.store(starts + dims, sums / total[:, None], mask=valid & (dims < DIM))
    if REST_BLOCK:
        tl.store(starts + rest_dims, rest_sums / total[:, None], mask=valid & (rest_dims < DIM))
