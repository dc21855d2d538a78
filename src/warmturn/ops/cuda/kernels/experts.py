"""What goes around the experts' two products: the sort, the activation and the weighted sum.

A pair is a token and one of the experts that it chose. The products' rows are the pairs, sorted by
expert. No kernel here mixes two tokens, so NaN in a graph's padding rows stays in them.
"""

import triton
import triton.language as tl


@triton.jit
def _choices(chosen, own, pairs, EXPERTS: tl.constexpr):
    """Return these pairs' experts, or EXPERTS where there is no such pair."""
    experts = tl.load(chosen + own, mask=own < pairs, other=0).to(tl.int32)
    # Each pair must get a row, or a later kernel would index with whatever was in memory.
    experts = tl.minimum(tl.maximum(experts, 0), EXPERTS - 1)
    return tl.where(own < pairs, experts, EXPERTS)


@triton.jit(do_not_specialize=["pairs"])
def sort_by_expert(
    chosen,
    ends,
    row_tokens,
    row_experts,
    pair_rows,
    pairs,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
):
    """A stable counting sort, with a program for each expert and nothing shared between them."""
    expert = tl.program_id(0)
    earlier = tl.zeros((PAIR_BLOCK,), tl.int32)
    for first in range(0, pairs, PAIR_BLOCK):
        own = first + tl.arange(0, PAIR_BLOCK)
        earlier += (_choices(chosen, own, pairs, EXPERTS) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, pairs, PAIR_BLOCK):
        own = first + tl.arange(0, PAIR_BLOCK)
        is_mine = _choices(chosen, own, pairs, EXPERTS) == expert
        rows = end + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(row_tokens + rows, own // TOP_K, mask=is_mine)
        tl.store(row_experts + rows, expert, mask=is_mine)
        tl.store(pair_rows + own, rows, mask=is_mine)
        end += tl.sum(is_mine.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def reorder_inputs(
    x, x_rows, row_experts, columns, out, INPUTS: tl.constexpr, INPUT_BLOCK: tl.constexpr
):
    """Put each row's inputs in the order of its expert's stored columns. `x_rows` may be None."""
    row = tl.program_id(0).to(tl.int64)
    source = row
    if x_rows is not None:
        source = tl.load(x_rows + row).to(tl.int64)
    own = tl.program_id(1) * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)
    is_own = own < INPUTS
    wanted = tl.load(columns + tl.load(row_experts + row) * INPUTS + own, mask=is_own, other=0)
    tl.store(out + row * INPUTS + own, tl.load(x + source * INPUTS + wanted), mask=is_own)


@triton.jit(do_not_specialize=["count"])
def activate(
    x,
    out,
    count,
    alpha,
    limit,
    WIDTH: tl.constexpr,
    FORMULA: tl.constexpr,
    IS_GATED: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    """Write the activation of x [count, WIDTH], or of x [count, 2 * WIDTH] if it has gates."""
    rows = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)[:, None]
    first = tl.program_id(1) * WIDTH_BLOCK
    own = first + tl.arange(0, WIDTH_BLOCK)
    mask = (rows < count) & (own < WIDTH)
    starts = x + rows * (2 * WIDTH if IS_GATED else WIDTH)
    if FORMULA == "clamped swiglu":
        both = 2 * first + tl.arange(0, 2 * WIDTH_BLOCK)
        mixed = tl.load(starts + both, mask=(rows < count) & (both < 2 * WIDTH), other=0.0)
        gate, up = tl.split(tl.reshape(mixed.to(tl.float32), (ROW_BLOCK, WIDTH_BLOCK, 2)))
        # Unlike a minimum, a comparison lets NaN through, as torch does.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        result = gate * tl.sigmoid(gate * alpha) * (up + 1)
    else:
        gate = tl.load(starts + own, mask=mask, other=0.0).to(tl.float32)
        if FORMULA == "silu":
            result = gate * tl.sigmoid(gate)
        elif FORMULA == "gelu tanh":
            # (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 sqrt(2 / pi).
            result = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
        else:
            tl.static_assert(FORMULA == "relu squared")
            result = tl.where(gate < 0, 0.0, gate * gate)
        if IS_GATED:
            result *= tl.load(starts + WIDTH + own, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + own, result.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"])
def add_experts(
    x,
    pair_rows,
    weights,
    out,
    count,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    """Write the weighted sum of each token's rows of x, added in the router's order."""
    tokens = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)[:, None]
    own = tl.program_id(1) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)
    is_token = tokens < count
    mask = is_token & (own < WIDTH)
    total = tl.zeros((ROW_BLOCK, WIDTH_BLOCK), tl.float32)
    for index in tl.static_range(TOP_K):
        pairs = tokens * TOP_K + index
        rows = tl.load(pair_rows + pairs, mask=is_token, other=0).to(tl.int64)
        weight = tl.load(weights + pairs, mask=is_token, other=0.0).to(tl.float32)
        total += weight * tl.load(x + rows * WIDTH + own, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + tokens * WIDTH + own, total.to(out.dtype.element_ty), mask=mask)
