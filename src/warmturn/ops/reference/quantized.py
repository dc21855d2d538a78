"""Weights in 8 or 4 bits, and products with them in plain torch, for any device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

BITS = {"int8": 8, "int4": 4}
# Consecutive inputs that share a scale.
GROUP = 32

# Small enough that a CPU works on them in its cache.
_CPU_TILE_ELEMENTS = 1 << 18
_TILE_ELEMENTS = 1 << 24
# The codes to try for a 4-bit group's largest weight. Clipping it a little often pays.
_PEAKS = (-7.0, -7.5, -8.0, -8.5, -9.0)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight is `(code - 2 ** (bits - 1)) * scale`.

    Of eight 4-bit codes, the first four are the low halves of four bytes, and the rest the high.
    """

    codes: Tensor  # uint8 [outputs, groups, GROUP * bits / 8]
    scales: Tensor  # bfloat16 [outputs, groups]
    bits: int
    # Of the original.
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def floats(self, rows: Tensor | slice = slice(None)) -> Tensor:
        codes = self.codes[rows]
        if self.bits == 4:
            fours = codes.unflatten(-1, (-1, 4))
            codes = torch.cat([fours & 15, fours >> 4], -1).flatten(-2)
        values = codes.float().sub_(1 << self.bits - 1).mul_(self.scales[rows][..., None])
        return values.flatten(-2)[..., : self.shape[1]]


def quantize(weight: Tensor, bits: int) -> Quantized:
    outputs, inputs = weight.shape
    groups = -(-inputs // GROUP)
    codes = weight.new_empty(outputs, groups, GROUP * bits // 8, dtype=torch.uint8)
    scales = weight.new_empty(outputs, groups, dtype=torch.bfloat16)
    for tile in _tiles(weight.shape, weight.device):
        values = F.pad(weight[tile].float(), (0, -inputs % GROUP)).reshape(-1, groups, GROUP)
        codes[tile], scales[tile] = _in_8_bits(values) if bits == 8 else _in_4_bits(values)
    return Quantized(codes, scales, bits, weight.shape, weight.dtype)


def _in_8_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    # The margin keeps the largest weight in range when the scale is rounded down.
    scales = (values.abs().amax(-1) / 126.6).bfloat16()
    return _nearest(values, scales, -127, 127).add_(128).byte(), scales


def _in_4_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Scales are signed, so that the largest weight gets the side that has eight codes."""
    low, high = values.amin(-1), values.amax(-1)
    largest = torch.where(high > -low, high, low)
    scales, best = torch.zeros_like(largest), torch.zeros_like(largest)
    for peak in _PEAKS:
        codes = _nearest(values, largest / peak, -8, 7)
        overlap = (codes * values).sum(-1)
        # The least-squares scale for these codes, and the squared error that it removes.
        fitted = overlap / codes.square_().sum(-1).clamp_(min=1)
        gain = fitted * overlap
        scales, best = torch.where(gain > best, fitted, scales), torch.maximum(gain, best)
    scales = scales.bfloat16()
    first, second = _nearest(values, scales, -8, 7).add_(8).unflatten(-1, (-1, 2, 4)).unbind(-2)
    return first.add(second, alpha=16).flatten(-2).byte(), scales


def _nearest(values: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    divisors = torch.where(scales == 0, 1, scales.float())
    return (values / divisors[..., None]).round_().clamp_(low, high)


def _tiles(shape: torch.Size, device: torch.device) -> list[slice]:
    step = max(1, (_CPU_TILE_ELEMENTS if device.type == "cpu" else _TILE_ELEMENTS) // shape[1])
    return [slice(first, first + step) for first in range(0, shape[0], step)]


class QuantizedMatrix:
    """Expands a tile of the weights at a time. It saves memory, and costs time."""

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._tiles = _tiles(weight.shape, weight.codes.device)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], self._weight.shape[0])
        wide = x.float() if x.is_cpu else x
        for tile in self._tiles:
            shift = None if self._bias is None else self._bias[tile].to(wide.dtype)
            out[..., tile] = F.linear(wide, self._weight.floats(tile).to(wide.dtype), shift)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight.floats(indices).to(self._weight.dtype)
