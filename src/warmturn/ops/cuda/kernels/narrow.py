"""Reads and writes one head of a tile of tokens. `ops/narrow.py` defines the narrow formats.

A pool of int8 holds int8 codes, and a pool of uint8 holds fp8 codes. Those and the scales are
converted with integer operations, which every GPU has. `offsets` are those of the tokens' rows.
"""

import torch
import triton
import triton.language as tl

from warmturn.core import spec
from warmturn.ops import narrow

ROW_ALIGN = tl.constexpr(spec.NARROW_ALIGN)
LARGEST_INT8 = tl.constexpr(narrow.LARGEST_CODE[torch.int8])
LARGEST_FP8 = tl.constexpr(narrow.LARGEST_CODE[torch.float8_e4m3fn])
LEAST_SCALE = tl.constexpr(narrow.LEAST_SCALE)
LEAST_FP8_CODE = tl.constexpr(narrow.LEAST_FP8_CODE)
BFLOAT16_NAN = tl.constexpr(0x7FC0)
# Adding this rounds a small float32 to a whole number, which is then in the lowest bits.
ROUNDING_SHIFT = tl.constexpr(1.5 * 2**23)


@triton.jit
def _scale_pointers(pool, offsets, head, HEADS: tl.constexpr, DIM: tl.constexpr):
    first = pool + offsets + (HEADS * DIM + HEADS * DIM % 2)
    return first.to(tl.pointer_type(tl.int16)) + head


@triton.jit
def _float_of(bfloat16_bits):
    return (bfloat16_bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _without_low_bits(bits, COUNT: tl.constexpr):
    """Shift the bits of a positive float32 right, rounding to the nearest, with ties to even."""
    return (bits + ((1 << (COUNT - 1)) - 1) + ((bits >> COUNT) & 1)) >> COUNT


@triton.jit
def load_head(pool, offsets, valid, head, dims, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Return a head's values from a pool of any type. Narrow ones are widened to float32."""
    mask = valid[:, None] & (dims < DIM)
    if pool.dtype.element_ty.is_floating():
        values = tl.load(pool + offsets[:, None] + head * DIM + dims, mask=mask, other=0.0)
    else:
        aligned = offsets // ROW_ALIGN * ROW_ALIGN  # as they were, but now the compiler knows it
        codes = tl.load(pool + aligned[:, None] + head * DIM + dims, mask=mask, other=0)
        scales = tl.load(_scale_pointers(pool, offsets, head, HEADS, DIM), mask=valid, other=0)
        if pool.dtype.element_ty.is_int8():
            widened = codes.to(tl.float32)
        else:
            # As a float16, whose exponent's bias is greater by 8, a code is 256 times too small.
            halves = ((codes.to(tl.uint16) & 0x80) << 8) | ((codes.to(tl.uint16) & 0x7F) << 7)
            widened = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
        values = widened * _float_of(scales)[:, None]
    return values


@triton.jit
def store_head(pool, offsets, valid, head, dims, values, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Round a head's float32 values, and write them to a narrow pool."""
    IS_INT8: tl.constexpr = pool.dtype.element_ty.is_int8()
    # Compared as integers, so that a NaN is the largest of all.
    largest = tl.max(tl.abs(values).to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)
    wanted = tl.div_rn(largest, LARGEST_INT8 if IS_INT8 else LARGEST_FP8)
    scales = _without_low_bits(tl.maximum(wanted, LEAST_SCALE).to(tl.int32, bitcast=True), 16)
    scales = tl.where(wanted == wanted, scales, BFLOAT16_NAN)
    tl.store(_scale_pointers(pool, offsets, head, HEADS, DIM), scales.to(tl.int16), mask=valid)

    scaled = tl.div_rn(values, _float_of(scales)[:, None])
    if IS_INT8:
        codes = (scaled + ROUNDING_SHIFT).to(tl.int32, bitcast=True)
    else:
        # The exponent's bias falls from 127 to 7, and 3 bits of the mantissa are left.
        sizes = _without_low_bits(tl.abs(scaled).to(tl.int32, bitcast=True), 20) - (120 << 3)
        codes = tl.where(scaled < 0, sizes | 0x80, sizes)
        codes = tl.where(tl.abs(scaled) < LEAST_FP8_CODE, 0, codes)
    pointers = pool + offsets[:, None] + head * DIM + dims
    tl.store(pointers, codes.to(pool.dtype.element_ty), mask=valid[:, None] & (dims < DIM))
