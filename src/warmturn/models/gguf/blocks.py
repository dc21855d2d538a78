"""Unpacks GGUF's block types into `Quantized`, without changing any value.

A row is a run of blocks. Each block holds the codes of 32, 64 or 256 consecutive weights, with
their scales. The layouts are those of ggml's `ggml-common.h`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL
from numpy.typing import NDArray
from torch import Tensor

from warmturn.ops.quantized import DOUBLED_FP4, Format, Quantized

Array = NDArray[Any]
# Maps fields of `Quantized` to arrays with their bits, which have an entry or a row for each block.
Fields = dict[str, Array]


@dataclass(frozen=True)
class BlockType:
    format: Format
    layout: np.dtype[np.void]
    unpack_blocks: Callable[[Array], Fields]

    def unpack(self, data: Tensor) -> Quantized:
        """Return the rows whose bytes are `data`, which is uint8 [rows, bytes of a row]."""
        blocks = data.numpy().reshape(-1).view(self.layout)
        dtypes = {
            "codes": torch.uint8,
            "scales": self.format.scale_dtype,
            "offsets": self.format.scale_dtype,
            "super_scales": torch.float16,
            "super_offsets": torch.float16,
        }
        fields = {}
        for name, values in self.unpack_blocks(blocks).items():
            # A field of a single block counts as contiguous, but keeps the block's stride.
            dense = np.ascontiguousarray(values) if len(blocks) > 1 else values.copy()
            fields[name] = torch.from_numpy(dense).view(dtypes[name]).view(len(data), -1)
        if self.format.has_row_scales:
            fields["row_scales"] = torch.full((len(data),), 0.5)  # since the levels are doubled
        return Quantized(self.format, **fields)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Give a byte of its own to each `bits`-wide number in `packed`, which is [blocks, bytes].

    In each `run` of bytes, the lowest bits of the bytes hold the first `run` numbers, the next
    bits hold the next `run` numbers, and so on.
    """
    # numpy is slow on short rows, so the arithmetic is on flat arrays and a run is one item.
    whole_run = np.dtype(f"V{run}")
    flat = np.ascontiguousarray(packed.view(whole_run)).reshape(-1).view(np.uint8)
    numbers = np.empty((len(flat) // run, 8 // bits), whole_run)
    for index in range(8 // bits):
        shifted = flat >> (index * bits)
        shifted &= 2**bits - 1
        numbers[:, index] = shifted.view(whole_run)
    return numbers.view(np.uint8).reshape(len(packed), -1)


def _joined(low: Array, high: Array, low_bits: int) -> Array:
    """Return the numbers that have these low and high parts. This overwrites both."""
    high *= 2**low_bits
    low |= high
    return low


def _legacy(blocks: Array) -> Fields:
    """Unpack Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL."""
    parts = blocks.dtype.names or ()
    fields = {"codes": _spread(blocks["low"], 4, run=16), "scales": blocks["scale"]}
    if "high" in parts:
        high = np.unpackbits(blocks["high"].reshape(-1), bitorder="little").reshape(-1, 32)
        fields["codes"] = _joined(fields["codes"], high, 4)
    if "minimum" in parts:
        fields["offsets"] = blocks["minimum"]
    return fields


def _q8_0(blocks: Array) -> Fields:
    codes = blocks["signed"].copy()
    codes ^= 0x80  # adds 128 to a signed byte
    return {"codes": codes, "scales": blocks["scale"]}


def _q2_k(blocks: Array) -> Fields:
    return {
        "codes": _spread(blocks["low"], 2, run=32),
        "scales": blocks["scales"] & 0xF,
        "offsets": blocks["scales"] >> 4,
        "super_scales": blocks["scale"],
        "super_offsets": -blocks["minimum"],  # K-quants subtract their minimums
    }


def _q3_k(blocks: Array) -> Fields:
    codes = _joined(_spread(blocks["low"], 2, run=32), _spread(blocks["high"], 1, run=32), 2)
    low_scales = _spread(blocks["low_scales"], 4, run=8)
    scales = _joined(low_scales, _spread(blocks["high_scales"], 2, run=4), 4)
    return {"codes": codes, "scales": scales.view(np.int8) - 32, "super_scales": blocks["scale"]}


def _q4_k_or_q5_k(blocks: Array) -> Fields:
    codes = _spread(blocks["low"], 4, run=32)
    if "high" in (blocks.dtype.names or ()):
        codes = _joined(codes, _spread(blocks["high"], 1, run=32), 4)
    # Three words hold eight scales and eight minimums of six bits. The third word has the low
    # four bits of the last four of each.
    scales, minimums, rest = blocks["scales"].T
    return {
        "codes": codes,
        "scales": _six_bit_numbers(scales, rest),
        "offsets": _six_bit_numbers(minimums, rest >> 4),
        "super_scales": blocks["scale"],
        "super_offsets": -blocks["minimum"],
    }


def _six_bit_numbers(words: Array, nibbles: Array) -> Array:
    first_four = words & 0x3F3F3F3F
    last_four = (nibbles & 0x0F0F0F0F) | ((words >> 2) & 0x30303030)
    return np.stack([first_four, last_four], 1).view(np.uint8)


def _q6_k(blocks: Array) -> Fields:
    codes = _joined(_spread(blocks["low"], 4, run=64), _spread(blocks["high"], 2, run=32), 4)
    return {"codes": codes, "scales": blocks["scales"], "super_scales": blocks["scale"]}


def _iq4_xs(blocks: Array) -> Fields:
    low_scales = _spread(blocks["low_scales"], 4, run=1)
    scales = _joined(low_scales, _spread(blocks["high_scales"], 2, run=1), 4)
    return {
        "codes": _spread(blocks["low"], 4, run=16),
        "scales": scales.view(np.int8) - 32,
        "super_scales": blocks["scale"],
    }


# For each exponent byte, the bits of 2 ** (byte - 127) in bfloat16, halved as levels are doubled.
_MXFP4_SCALES = (2 ** torch.arange(-128.0, 128.0).double()).bfloat16().view(torch.int16).numpy()


def _mxfp4(blocks: Array) -> Fields:
    scales = _MXFP4_SCALES[blocks["exponent"][:, 0]]
    return {"codes": _spread(blocks["low"], 4, run=16), "scales": scales}


def _nvfp4(blocks: Array) -> Fields:
    # The scales are float8 without a sign, and ggml reads that type's NaN as zero.
    scales = blocks["scales"] & 0x7F
    scales[scales == 0x7F] = 0
    return {"codes": _spread(blocks["low"], 4, run=8), "scales": scales}


def _layout(**fields: int | str) -> np.dtype[np.void]:
    """Return the type of a block. Each field is given as a number of bytes, or as a numpy type."""
    return np.dtype(
        [
            (name, ("u1", (kind,)) if isinstance(kind, int) else kind)
            for name, kind in fields.items()
        ]
    )


_HALF = "<f2"
_THREE_WORDS = "3<u4"

BLOCK_TYPES = {
    Type.Q4_0: BlockType(Format(4, 32, torch.float16), _layout(scale=_HALF, low=16), _legacy),
    Type.Q4_1: BlockType(
        Format(4, 32, torch.float16, "minimums"),
        _layout(scale=_HALF, minimum=_HALF, low=16),
        _legacy,
    ),
    Type.Q5_0: BlockType(
        Format(5, 32, torch.float16), _layout(scale=_HALF, high=4, low=16), _legacy
    ),
    Type.Q5_1: BlockType(
        Format(5, 32, torch.float16, "minimums"),
        _layout(scale=_HALF, minimum=_HALF, high=4, low=16),
        _legacy,
    ),
    Type.Q8_0: BlockType(Format(8, 32, torch.float16), _layout(scale=_HALF, signed=32), _q8_0),
    Type.Q2_K: BlockType(
        Format(2, 16, torch.int8, "minimums"),
        _layout(scales=16, low=64, scale=_HALF, minimum=_HALF),
        _q2_k,
    ),
    Type.Q3_K: BlockType(
        Format(3, 16, torch.int8),
        _layout(high=32, low=64, low_scales=8, high_scales=4, scale=_HALF),
        _q3_k,
    ),
    Type.Q4_K: BlockType(
        Format(4, 32, torch.int8, "minimums"),
        _layout(scale=_HALF, minimum=_HALF, scales=_THREE_WORDS, low=128),
        _q4_k_or_q5_k,
    ),
    Type.Q5_K: BlockType(
        Format(5, 32, torch.int8, "minimums"),
        _layout(scale=_HALF, minimum=_HALF, scales=_THREE_WORDS, high=32, low=128),
        _q4_k_or_q5_k,
    ),
    Type.Q6_K: BlockType(
        Format(6, 16, torch.int8), _layout(low=128, high=64, scales=16, scale=_HALF), _q6_k
    ),
    Type.IQ4_NL: BlockType(
        Format(4, 32, torch.float16, levels=IQ4_NL.kvalues), _layout(scale=_HALF, low=16), _legacy
    ),
    Type.IQ4_XS: BlockType(
        Format(4, 32, torch.int8, levels=IQ4_NL.kvalues),
        _layout(scale=_HALF, high_scales=2, low_scales=4, low=128),
        _iq4_xs,
    ),
    Type.MXFP4: BlockType(
        Format(4, 32, torch.bfloat16, levels=DOUBLED_FP4), _layout(exponent=1, low=16), _mxfp4
    ),
    Type.NVFP4: BlockType(
        Format(4, 16, torch.float8_e4m3fn, levels=DOUBLED_FP4, has_row_scales=True),
        _layout(scales=4, low=32),
        _nvfp4,
    ),
}
