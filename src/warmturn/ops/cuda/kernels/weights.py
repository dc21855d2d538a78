"""Reads a tile of a weight matrix in any format. `ops/cuda/stacks.py` defines the layout.

Widening takes more of a GPU's time than reading does, unless each weight needs only a few
instructions. So a code is never converted to a float, which is slow: its bits are put into one.
"""

import triton
import triton.language as tl

from warmturn.ops import quantized

SUPER_GROUP = tl.constexpr(quantized.SUPER_GROUP)


@triton.jit
def _float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _small_float(word, LOWEST: tl.constexpr, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr):
    """Return the value of the FP8 or FP4 code at a word's bit `LOWEST`.

    Its exponent and mantissa go where a float32 has them. That is right but for the exponent's
    bias, even for a subnormal code.
    """
    GAP: tl.constexpr = 8 - EXPONENT_BITS
    MAGNITUDE: tl.constexpr = ((1 << (BITS - 1)) - 1) << (32 - BITS - GAP)
    # The right shift copies the sign, so it stays in the top bit.
    bits = ((word << (32 - BITS - LOWEST)) >> GAP) & (MAGNITUDE - (1 << 31))
    return _float_of(bits) * 2.0 ** (128 - 2 ** (EXPONENT_BITS - 1))


@triton.jit
def _looked_up(code, TABLE: tl.constexpr):
    """Return the levels of 4-bit codes. Byte i of `TABLE` is the level of code i, plus 128."""
    ALL: tl.constexpr = (1 << 32) - 1
    first = tl.full(code.shape, TABLE & ALL, tl.uint32)
    second = tl.full(code.shape, (TABLE >> 32) & ALL, tl.uint32)
    third = tl.full(code.shape, (TABLE >> 64) & ALL, tl.uint32)
    fourth = tl.full(code.shape, TABLE >> 96, tl.uint32)
    is_odd = (code & 4) != 0
    lower, upper = tl.where(is_odd, second, first), tl.where(is_odd, fourth, third)
    word = tl.where((code & 8) != 0, upper, lower)
    level = (word >> ((code & 3) * 8).to(tl.uint32)) & 0xFF
    return _float_of(level | (150 << 23)) - (2.0**23 + 128)


@triton.jit
def _weight(
    low,
    high,
    zero,
    scale,
    minimum,
    INDEX: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    TABLE: tl.constexpr,
):
    """Return weight `INDEX` of each octet, as float32. `low` and `high` are its planes' words."""
    WIDTH: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    # The code is in the low half of `word`, from the bit `PLACE` up.
    PLACE: tl.constexpr = INDEX * WIDTH % 16
    word = (low >> (INDEX * WIDTH - PLACE)).to(tl.int32)
    if LEVELS == "fp8":
        level = _small_float(word, PLACE, 8, 4)
    elif LEVELS == "fp4":
        level = _small_float(word, PLACE, 4, 2)
    elif LEVELS == "table":
        level = _looked_up(word >> PLACE, TABLE)
    else:
        code = word & (((1 << WIDTH) - 1) << PLACE)
        if BITS > WIDTH:
            high_bits = (high >> (INDEX * (BITS - WIDTH))) & ((1 << (BITS - WIDTH)) - 1)
            code |= high_bits << (PLACE + WIDTH)
        # In the float32 2 ** (23 - PLACE), the mantissa's bit `PLACE` is worth 1.
        # No grid has a third axis, so the factor is 1. It keeps the exponent in a register: as a
        # constant, it would be loaded again for each weight.
        exponent = ((150 - PLACE) << 23) * tl.num_programs(2)
        level = _float_of(code | exponent) - (zero + 2.0 ** (23 - PLACE))
    weight = level * scale
    if minimum is not None:
        weight += minimum
    return weight


@triton.jit
def _of_groups(values, rows, columns, mask, INPUTS: tl.constexpr, GROUP: tl.constexpr):
    """Return what `values` [rows, groups] has for the groups of these columns."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    return tl.load(values + rows[:, None] * GROUPS + columns // GROUP, mask=mask, other=0)


@triton.jit
def _spread(values, COUNT: tl.constexpr):
    """Repeat each column, so that there are `COUNT`."""
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    repeated = tl.broadcast_to(values[:, :, None], (ROWS, RUNS, COUNT // RUNS))
    return tl.reshape(repeated, (ROWS, COUNT))


@triton.jit
def load_weights(
    codes,
    high_codes,
    scales,
    offsets,
    super_scales,
    super_offsets,
    row_scales,
    rows,
    start,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    TABLE: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
):
    """Return these int64 rows' weights from the column `start`, in floats [rows, INPUT_BLOCK].

    Past the last input they are some finite numbers.
    """
    IS_WHOLE: tl.constexpr = INPUTS % INPUT_BLOCK == 0
    if scales is None:
        columns = start + tl.arange(0, INPUT_BLOCK)
        mask = ((columns < INPUTS) | IS_WHOLE)[None, :]
        weights = tl.load(codes + rows[:, None] * INPUTS + columns, mask=mask, other=0.0)
    else:
        OCTETS: tl.constexpr = (INPUTS + 7) // 8
        octets = tl.multiple_of(start // 8, INPUT_BLOCK // 8) + tl.arange(0, INPUT_BLOCK // 8)
        mask = ((octets < OCTETS) | IS_WHOLE)[None, :]
        words = rows[:, None] * OCTETS + octets
        low = tl.load(codes + words, mask=mask, other=0)
        high = None
        if high_codes is not None:
            high = tl.load(high_codes + words, mask=mask, other=0).to(tl.int32)

        # Scales are worked out once for each run of columns that cannot span two groups.
        RUN: tl.constexpr = min(GROUP & -GROUP, INPUT_BLOCK)
        runs = start + tl.arange(0, INPUT_BLOCK // RUN) * RUN
        mask = ((runs < INPUTS) | IS_WHOLE)[None, :]
        scale = _of_groups(scales, rows, runs, mask, INPUTS, GROUP)
        if scale.dtype.is_uint8():  # FP8, a type that only the newest GPUs have
            scale = _small_float(scale.to(tl.int32), 0, 8, 4)
        scale = scale.to(tl.float32)
        if super_scales is not None:
            scale *= _of_groups(super_scales, rows, runs, mask, INPUTS, SUPER_GROUP)
        if LEVELS == "fp4":
            scale *= 2  # its levels are doubled
        if row_scales is not None:
            scale *= tl.load(row_scales + rows)[:, None]
        scale = _spread(scale, INPUT_BLOCK // 8)

        zero = 2.0 ** (BITS - 1)
        minimum = None
        if LEVELS == "zero points":
            zero = _of_groups(offsets, rows, runs, mask, INPUTS, GROUP).to(tl.float32)
            zero = _spread(zero, INPUT_BLOCK // 8)
        elif LEVELS == "minimums":
            zero = 0.0
            minimum = _of_groups(offsets, rows, runs, mask, INPUTS, GROUP).to(tl.float32)
            if super_offsets is not None:
                minimum *= _of_groups(super_offsets, rows, runs, mask, INPUTS, SUPER_GROUP)
            if row_scales is not None:
                minimum *= tl.load(row_scales + rows)[:, None]
            minimum = _spread(minimum, INPUT_BLOCK // 8)

        # Joining keeps an octet in the registers of the thread that loaded it.
        w0 = _weight(low, high, zero, scale, minimum, 0, BITS, LEVELS, TABLE)
        w1 = _weight(low, high, zero, scale, minimum, 1, BITS, LEVELS, TABLE)
        w2 = _weight(low, high, zero, scale, minimum, 2, BITS, LEVELS, TABLE)
        w3 = _weight(low, high, zero, scale, minimum, 3, BITS, LEVELS, TABLE)
        w4 = _weight(low, high, zero, scale, minimum, 4, BITS, LEVELS, TABLE)
        w5 = _weight(low, high, zero, scale, minimum, 5, BITS, LEVELS, TABLE)
        w6 = _weight(low, high, zero, scale, minimum, 6, BITS, LEVELS, TABLE)
        w7 = _weight(low, high, zero, scale, minimum, 7, BITS, LEVELS, TABLE)
        even = tl.join(tl.join(w0, w4), tl.join(w2, w6))
        odd = tl.join(tl.join(w1, w5), tl.join(w3, w7))
        weights = tl.reshape(tl.join(even, odd), (rows.shape[0], INPUT_BLOCK))
    return weights
