"""Rounds float weights to 8 or 4 bits, for `--quantization`.

Stored state depends on the exact result, and the model's fingerprint would not show a change.
"""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.quantized import Format, Quantized
from warmturn.ops.reference.quantized import row_tiles

BITS = {"int8": 8, "int4": 4}
# This many consecutive weights of a row share one scale.
GROUP = 32

# The code of an 8-bit group's largest weight. Being a little under 127 keeps that weight in range
# when the scale is rounded down to bfloat16.
_INT8_PEAK = 126.6
# The codes to try for a 4-bit group's largest weight. Clipping it a little often lowers the error.
_INT4_PEAKS = (-7.0, -7.5, -8.0, -8.5, -9.0)


def rounded_format(bits: int) -> Format:
    return Format(bits, GROUP, torch.bfloat16)


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Return `weight` [outputs, inputs] in 8 or 4 bits."""
    outputs, inputs = weight.shape
    groups = ceil(inputs / GROUP)
    padding = groups * GROUP - inputs
    codes = weight.new_empty(outputs, groups, GROUP, dtype=torch.uint8)
    scales = weight.new_empty(outputs, groups, dtype=torch.bfloat16)
    for tile in row_tiles(outputs, inputs, weight.device):
        values = F.pad(weight[tile].float(), (0, padding)).reshape(-1, groups, GROUP)
        codes[tile], scales[tile] = _to_int8(values) if bits == 8 else _to_int4(values)
    return Quantized(rounded_format(bits), codes.flatten(1)[:, :inputs], scales)


def _to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 8-bit codes and the scales of values [rows, groups, GROUP]."""
    scales = (values.abs().amax(-1) / _INT8_PEAK).bfloat16()
    return _nearest_codes(values, scales, -127, 127).add_(128).byte(), scales


def _to_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 4-bit codes and the scales of values [rows, groups, GROUP].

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
    return _nearest_codes(values, scales, -8, 7).add_(8).byte(), scales


def _nearest_codes(values: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    divisors = torch.where(scales == 0, 1, scales.float())
    return (values / divisors[..., None]).round_().clamp_(low, high)
