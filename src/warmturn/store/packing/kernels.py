"""Unpacks a block of the `exponents` codec with Triton, in one pass over its numbers.

`exponents.unpack_block` is the reference. Its torch operations move several times as many bytes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.store.packing import exponents as reference
from warmturn.store.packing.exponents import Block

_TILE = 1024
_ALIGN = 16  # Triton compiles a kernel anew for each mix of arguments that this does not divide


@triton.jit
def _field(array, columns, valid, eighth, index, WIDTH: tl.constexpr):
    """Return one field of the codes at `columns` of the block's eighth number `index`."""
    stored = tl.load(array + index % WIDTH * eighth + columns, mask=valid).to(tl.int32)
    return (stored >> (index // WIDTH * WIDTH)) & ((1 << WIDTH) - 1)


@triton.jit(do_not_specialize=["run_numbers", "channels"], do_not_specialize_on_alignment=["bases"])
def unpack_numbers(
    numbers,
    signs_and_mantissas,
    low_bytes,
    high_field,
    low_field,
    bases,
    count,
    eighth,
    run_numbers,
    channels,
    BITS: tl.constexpr,
    FLOAT32: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write each number as if it had not escaped.

    A byte of a field holds codes from several eighths of the block. So a program takes the same
    tile of every eighth, and no other program needs its bytes.
    """
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    for index in range(8):
        at = index * eighth + columns
        valid = (columns < eighth) & (at < count)
        if BITS == 4:
            codes = _field(high_field, columns, valid, eighth, index, 4)
        else:
            codes = _field(high_field, columns, valid, eighth, index, 2) * 2
            codes += _field(low_field, columns, valid, eighth, index, 1)
        base = tl.load(bases + at // run_numbers * channels + at % channels, mask=valid)
        exponents = (codes + base.to(tl.int32)) & 0xFF
        rest = tl.load(signs_and_mantissas + at, mask=valid).to(tl.int32)
        value = ((rest & 0x80) << 8) | (exponents << 7) | (rest & 0x7F)
        if FLOAT32:
            value = (value << 8) | tl.load(low_bytes + 2 * at + 1, mask=valid).to(tl.int32)
            value = (value << 8) | tl.load(low_bytes + 2 * at, mask=valid).to(tl.int32)
        tl.store(numbers + at, value.to(numbers.dtype.element_ty), mask=valid)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["exponents"])
def restore_escapes(halves, positions, exponents, count, HALVES: tl.constexpr, TILE: tl.constexpr):
    """Put each escaped exponent into the top half of its number, which has `HALVES` halves."""
    escapes = tl.program_id(0) * TILE + tl.arange(0, TILE)
    valid = escapes < count
    top_halves = halves + tl.load(positions + escapes, mask=valid, other=0) * HALVES + HALVES - 1
    value = tl.load(top_halves, mask=valid).to(tl.int32) & 0x807F
    value |= tl.load(exponents + escapes, mask=valid).to(tl.int32) << 7
    tl.store(top_halves, value.to(tl.int16), mask=valid)


def unpack_block(arrays: Sequence[Tensor], block: Block, into: Tensor) -> None:
    signs_and_mantissas, low_bytes, *fields, bases, gaps, escaped_exponents, _ = arrays
    run = block.runs[0]
    is_float32 = run.dtype is torch.float32
    count = len(signs_and_mantissas)
    eighth = ceil_div(count, 8)
    if count % (8 * _ALIGN) or signs_and_mantissas.data_ptr() % _ALIGN or into.data_ptr() % _ALIGN:
        # Only unusual shapes get here. They must not make a request wait for the compiler.
        reference.unpack_block(arrays, block, into)
        return
    with torch.cuda.device_of(into):
        unpack_numbers[(ceil_div(eighth, _TILE),)](
            into.view(torch.int32 if is_float32 else torch.int16),
            signs_and_mantissas,
            low_bytes if is_float32 else None,
            fields[0],
            fields[-1],
            bases,
            count,
            eighth,
            run.lines * run.channels,
            run.channels,
            BITS=block.bits,
            FLOAT32=is_float32,
            TILE=_TILE,
        )
        restore_escapes[(ceil_div(len(gaps), _TILE),)](
            into.view(torch.int16),
            gaps.cumsum(0, dtype=torch.int64),
            escaped_exponents,
            len(gaps),
            HALVES=run.dtype.itemsize // 2,
            TILE=_TILE,
        )
