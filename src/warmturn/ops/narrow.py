"""Narrow KV: a code of one byte for each value, and a scale for each head of each token.

A value is its code times its scale, which is exact in float32. A pool's tensor holds the codes, and
in memory each token's scales follow its codes (see `Part.nbytes`). `native/narrow.h` and the Triton
kernels round in the same way, and stored state depends on it.
"""

import torch
from torch import Tensor

from warmturn.core.spec import SCALE_BYTES, scales_offset

# A head's value of the greatest magnitude gets this code.
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
LEAST_SCALE = 2.0**-100  # so that a head of zeros is not divided by zero
# Smaller fp8 codes are subnormal, which makes them slow to read on a CPU. They are written as zero.
LEAST_FP8_CODE = 2.0**-6


def is_narrow(pool: Tensor) -> bool:
    return pool.dtype in LARGEST_CODE


def scales_of(pool: Tensor) -> Tensor:
    """Return a view of the scales, [tokens, heads], of a narrow pool [tokens, heads, dim]."""
    tokens, heads, dim = pool.shape
    start = int(pool.storage_offset()) + scales_offset(heads * dim)
    shape = (tokens, heads * SCALE_BYTES)
    return pool.view(torch.uint8).as_strided(shape, (pool.stride(0), 1), start).view(torch.bfloat16)


def write_rows(pool: Tensor, rows: slice | Tensor, values: Tensor) -> None:
    """Store `values` [tokens, heads, dim] in some rows of a KV pool of any type."""
    if not is_narrow(pool):
        pool[rows] = values.to(pool.dtype)
        return
    codes, scales = _encode(values, pool.dtype)
    # As bytes, since torch cannot index fp8 on every device.
    pool.view(torch.uint8)[rows] = codes.view(torch.uint8)
    scales_of(pool)[rows] = scales


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return, in float32, what a narrow pool of this type gives back for `values`."""
    codes, scales = _encode(values, dtype)
    return codes.float().mul_(scales[..., None])


def _encode(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the codes of `values`, and a scale for each vector along the last dimension."""
    values = values.float()
    scales = (values.abs().amax(-1) / LARGEST_CODE[dtype]).clamp_(LEAST_SCALE).bfloat16()
    # bfloat16 may round a scale down, but by too little for a code to exceed the largest.
    codes = values / scales[..., None]
    if dtype == torch.int8:
        codes.round_()
    else:
        codes.masked_fill_(codes.abs() < LEAST_FP8_CODE, 0)
    return codes.to(dtype), scales


def read_rows(pool: Tensor, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """Return some rows of a KV pool. Narrow ones are widened to `dtype`, which copies them."""
    if not is_narrow(pool):
        return _select(pool, rows)
    values = _select(pool.view(torch.uint8), rows).view(pool.dtype).float()
    return values.mul_(_select(scales_of(pool), rows)[..., None]).to(dtype)


def _select(pool: Tensor, rows: slice | Tensor) -> Tensor:
    return pool[rows] if isinstance(rows, slice) else pool.index_select(0, rows)
