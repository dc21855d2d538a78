"""Multiplies by weight matrices where they lie: one matrix, or each row by its expert's."""

import triton
import triton.language as tl

from warmturn.ops.cuda.kernels.weights import load_weights

# This many tiles of tokens take each tile of weights in turn, while it is in the L2 cache.
BAND = tl.constexpr(8)


@triton.jit
def _expert_tile(ends, tile, EXPERTS: tl.constexpr, TOKEN_BLOCK: tl.constexpr):
    """Return a tile's expert, its first row, and the end of that expert's rows.

    Each expert's rows begin a new tile. A tile beyond the last expert's has no rows.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    stops = tl.load(ends + experts, mask=experts < EXPERTS, other=0)
    starts = tl.load(ends + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    tiles = (stops - starts + TOKEN_BLOCK - 1) // TOKEN_BLOCK
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    owns = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(owns, experts, 0))
    first = tl.sum(tl.where(owns, starts + within * TOKEN_BLOCK, 0))
    return expert, first, tl.sum(tl.where(owns, stops, 0))


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    x,
    x_rows,
    ends,
    out,
    out_columns,
    bias,
    tokens,
    outputs,
    out_stride,
    codes,
    high_codes,
    scales,
    offsets,
    super_scales,
    super_offsets,
    row_scales,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    TABLE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
):
    """Write `x @ weight.T + bias` to `out` [splits, tokens, out_stride].

    The grid is (tiles of tokens x tiles of outputs, splits), and each split sums a share of the
    inputs. These may be None:

    - `x_rows` has the row of x for each row of the product.
    - `ends` has the end of each expert's rows. The weights are then a stack.
    - `out_columns` has the column of `out` for each row of a matrix.
    """
    output_tiles = tl.cdiv(outputs, OUTPUT_BLOCK)
    band = tl.program_id(0) // (BAND * output_tiles)
    in_band = tl.program_id(0) % (BAND * output_tiles)
    band_tiles = tl.minimum(BAND, tl.num_programs(0) // output_tiles - band * BAND)
    tile = band * BAND + in_band % band_tiles
    if ends is None:
        expert = 0
        first = tile * TOKEN_BLOCK
        stop = tokens
    else:
        expert, first, stop = _expert_tile(ends, tile, EXPERTS, TOKEN_BLOCK)
    if first >= stop:
        return

    rows = (first + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)
    is_row = rows < stop
    sources = rows
    if x_rows is not None:
        sources = tl.load(x_rows + rows, mask=is_row, other=0).to(tl.int64)
    own = in_band // band_tiles * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    is_own = own < outputs
    # A tile that sticks out repeats the last row, so that the loop needs no mask for it.
    weight_rows = (expert * outputs + tl.minimum(own, outputs - 1)).to(tl.int64)

    STEPS: tl.constexpr = (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK
    split, splits = tl.program_id(1), tl.num_programs(1)
    # The weights are the left operand, since tensor cores take that one in tall tiles.
    total = tl.zeros((OUTPUT_BLOCK, TOKEN_BLOCK), tl.float32)
    for step in range(split * STEPS // splits, (split + 1) * STEPS // splits):
        start = step * INPUT_BLOCK
        columns = start + tl.arange(0, INPUT_BLOCK)
        mask = is_row & ((columns < INPUTS) | (INPUTS % INPUT_BLOCK == 0))[:, None]
        inputs = tl.load(x + sources * INPUTS + columns[:, None], mask=mask, other=0.0)
        weights = load_weights(
            *(codes, high_codes, scales, offsets, super_scales, super_offsets, row_scales),
            *(weight_rows, start, INPUTS, BITS, GROUP, LEVELS, TABLE, INPUT_BLOCK),
        )
        total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")

    if out_columns is not None:
        own = tl.load(out_columns + own, mask=is_own, other=0)
    if bias is not None:
        total += tl.load(bias + expert * out_stride + own, mask=is_own).to(tl.float32)[:, None]
    places = (split * tokens + rows) * out_stride + own[:, None]
    tl.store(out + places, total.to(out.dtype.element_ty), mask=is_row & is_own[:, None])


@triton.jit(do_not_specialize=["tokens", "splits"])
def add_splits(partials, bias, out, tokens, splits, outputs, OUTPUT_BLOCK: tl.constexpr):
    """Add up `partials` [splits, tokens, outputs] in order, so that a run repeats its bits."""
    token = tl.program_id(0)
    own = tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    is_own = own < outputs
    total = tl.zeros((OUTPUT_BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(partials + (split * tokens + token) * outputs + own, mask=is_own)
    if bias is not None:
        total += tl.load(bias + own, mask=is_own).to(tl.float32)
    tl.store(out + token * outputs + own, total.to(out.dtype.element_ty), mask=is_own)


@triton.jit(
    do_not_specialize=["first", "count", "outputs"], do_not_specialize_on_alignment=["indices"]
)
def widen(
    out,
    indices,
    first,
    count,
    outputs,
    codes,
    high_codes,
    scales,
    offsets,
    super_scales,
    super_offsets,
    row_scales,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    TABLE: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
):
    """Write `count` rows of a matrix to `out`: those at `indices`, or else those from `first`."""
    own = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)
    rows = first + tl.minimum(own, count - 1)
    if indices is not None:
        rows = tl.minimum(tl.maximum(tl.load(indices + rows), 0), outputs - 1).to(tl.int64)
    start = tl.program_id(1) * INPUT_BLOCK
    weights = load_weights(
        *(codes, high_codes, scales, offsets, super_scales, super_offsets, row_scales),
        *(rows, start, INPUTS, BITS, GROUP, LEVELS, TABLE, INPUT_BLOCK),
    )
    columns = start + tl.arange(0, INPUT_BLOCK)
    mask = (own < count)[:, None] & (columns < INPUTS)
    tl.store(out + own[:, None] * INPUTS + columns, weights.to(out.dtype.element_ty), mask=mask)
