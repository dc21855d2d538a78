"""Quantises weights to 8 or 4 bits, and multiplies by them in plain torch on any device."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

BITS = {"int8": 8, "int4": 4}
# This many consecutive weights of a row share one scale.
GROUP = 32

# Weights are converted a tile at a time. A CPU's tile is small enough to stay in its cache.
_CPU_TILE_ELEMENTS = 1 << 18
_TILE_ELEMENTS = 1 << 24
# The code of an 8-bit group's largest weight. Being a little under 127 keeps that weight in range
# when the scale is rounded down to bfloat16.
_INT8_PEAK = 126.6
# The codes to try for a 4-bit group's largest weight. Clipping it a little often lowers the error.
_INT4_PEAKS = (-7.0, -7.5, -8.0, -8.5, -9.0)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantised matrix, in which a weight is `(code - 2 ** (bits - 1)) * scale`.

    Eight 4-bit codes take four bytes: the first four codes are in the low nibbles, and the other
    four in the high nibbles.
    """

    codes: Tensor  # uint8 [outputs, groups, GROUP * bits / 8]
    scales: Tensor  # bfloat16 [outputs, groups]
    bits: int
    # The shape and type of the matrix before it was quantised.
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def floats(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the given rows, dequantised to float32."""
        codes = self.codes[rows]
        if self.bits == 4:
            quads = codes.unflatten(-1, (-1, 4))
            codes = torch.cat([quads & 0xF, quads >> 4], -1).flatten(-2)
        zero_point = 2 ** (self.bits - 1)
        values = codes.float().sub_(zero_point).mul_(self.scales[rows][..., None])
        return values.flatten(-2)[..., : self.shape[1]]


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Return `weight` [outputs, inputs] in 8 or 4 bits. Zeros pad each row to whole groups."""
    outputs, inputs = weight.shape
    groups = ceil(inputs / GROUP)
    padding = groups * GROUP - inputs
    codes = weight.new_empty(outputs, groups, GROUP * bits // 8, dtype=torch.uint8)
    scales = weight.new_empty(outputs, groups, dtype=torch.bfloat16)
    for tile in _row_tiles(weight.shape, weight.device):
        values = F.pad(weight[tile].float(), (0, padding)).reshape(-1, groups, GROUP)
        codes[tile], scales[tile] = _to_int8(values) if bits == 8 else _to_int4(values)
    return Quantized(codes, scales, bits, weight.shape, weight.dtype)


def _to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 8-bit codes and the scales of values [rows, groups, GROUP]."""
    scales = (values.abs().amax(-1) / _INT8_PEAK).bfloat16()
    return _nearest_codes(values, scales, -127, 127).add_(128).byte(), scales


def _to_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed 4-bit codes and the scales of values [rows, groups, GROUP].

    Codes run from -8 to 7. A scale may be negative, so that the weight of the largest magnitude
    always falls on the side that has eight codes.
    """
    low, high = values.amin(-1), values.amax(-1)
    largest = torch.where(high > -low, high, low)
    scales = torch.zeros_like(largest)
    best_gain = torch.zeros_like(largest)
    for peak in _INT4_PEAKS:
        codes = _nearest_codes(values, largest / peak, -8, 7)
        overlap = (codes * values).sum(-1)
        # The least-squares scale for these codes, and the squared error that it removes.
        fitted = overlap / codes.square_().sum(-1).clamp_(min=1)
        gain = fitted * overlap
        scales = torch.where(gain > best_gain, fitted, scales)
        best_gain = torch.maximum(gain, best_gain)
    scales = scales.bfloat16()
    codes = _nearest_codes(values, scales, -8, 7).add_(8)
    low_nibbles, high_nibbles = codes.unflatten(-1, (-1, 2, 4)).unbind(-2)
    return low_nibbles.add(high_nibbles, alpha=16).flatten(-2).byte(), scales


def _nearest_codes(values: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    divisors = torch.where(scales == 0, 1, scales.float())
    return (values / divisors[..., None]).round_().clamp_(low, high)


def _row_tiles(shape: torch.Size, device: torch.device) -> list[slice]:
    elements = _CPU_TILE_ELEMENTS if device.type == "cpu" else _TILE_ELEMENTS
    rows = max(1, elements // shape[1])
    return [slice(first, first + rows) for first in range(0, shape[0], rows)]


class QuantizedMatrix:
    """A projection that owns a quantised weight, and dequantises one tile of it at a time.

    It saves memory, and costs time.
    """

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._tiles = _row_tiles(weight.shape, weight.codes.device)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], self._weight.shape[0])
        if x.is_cpu:
            x = x.float()
        for tile in self._tiles:
            tile_bias = None if self._bias is None else self._bias[tile].to(x.dtype)
            out[..., tile] = F.linear(x, self._weight.floats(tile).to(x.dtype), tile_bias)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        """Return rows of the weight in its original type, as an embedding lookup does."""
        return self._weight.floats(indices).to(self._weight.dtype)
