"""Keeps a quantised matrix narrow, and multiplies by it in plain torch on any device."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.quantized import Quantized
from warmturn.ops.weights import Source

# Weights are converted a tile at a time. A CPU's tile is small enough to stay in its cache.
_CPU_TILE_ELEMENTS = 1 << 18
_TILE_ELEMENTS = 1 << 24
# By a code's bits: the widths of the planes that hold them, each of which divides a byte.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def row_tiles(outputs: int, inputs: int, device: torch.device) -> list[slice]:
    elements = _CPU_TILE_ELEMENTS if device.type == "cpu" else _TILE_ELEMENTS
    rows = max(1, elements // inputs)
    return [slice(first, first + rows) for first in range(0, outputs, rows)]


def read_narrow(source: Source, expert: int, device: torch.device) -> Quantized:
    """Return one matrix of a quantised source on `device`. Its `codes` are packed into bits."""
    pieces = []
    for _, rows in source.tiles(expert):
        assert isinstance(rows, Quantized)
        pieces.append(replace(rows, codes=_pack_bits(rows.codes, rows.format.bits)))
    whole = Quantized.concatenate(pieces).map_rows(lambda tensor: tensor.to(device))
    return replace(whole, columns=None if whole.columns is None else whole.columns.to(device))


class QuantizedMatrix:
    """A projection that owns a matrix from `read_narrow`, and dequantises one tile at a time.

    It saves memory, and costs time.
    """

    def __init__(self, narrow: Quantized, inputs: int, bias: Tensor | None) -> None:
        self._narrow = narrow
        self._outputs = len(narrow.codes)
        self._inputs = inputs
        self._bias = bias
        self._tiles = row_tiles(self._outputs, inputs, narrow.codes.device)
        # Copying this to a GPU in each step would make the host wait, and rule out CUDA graphs.
        self._level_table = narrow.format.level_table(narrow.codes.device)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], self._outputs)
        if x.is_cpu:
            x = x.float()
        for tile in self._tiles:
            tile_bias = None if self._bias is None else self._bias[tile].to(x.dtype)
            out[..., tile] = F.linear(x, self._floats(tile).to(x.dtype), tile_bias)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        """Return rows of the weight as float32."""
        return self._floats(indices.flatten()).view(*indices.shape, self._inputs)

    def _floats(self, rows: Tensor | slice) -> Tensor:
        narrow = self._narrow[rows]
        codes = _unpack_bits(narrow.codes, narrow.format.bits)[:, : self._inputs]
        return replace(narrow, codes=codes).floats(self._level_table)


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Return codes [rows, inputs] as planes of their bits, side by side, the lowest bits first.

    In a plane of `width` bits, the row is cut into `8 / width` pieces that share their bytes.
    """
    codes = F.pad(codes, (0, -codes.shape[1] % 8))
    planes = []
    for width in PLANES[bits]:
        pieces = (codes & (2**width - 1)).chunk(8 // width, 1)
        plane = torch.zeros_like(pieces[0])
        for index, piece in enumerate(pieces):
            plane |= piece << (index * width)
        planes.append(plane)
        codes = codes >> width
    return torch.cat(planes, 1)


def _unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    widths = PLANES[bits]
    planes = packed.split([packed.shape[1] // bits * width for width in widths], 1)
    parts = []
    for plane, width in zip(planes, widths, strict=True):
        pieces = [(plane >> shift) & (2**width - 1) for shift in range(0, 8, width)]
        parts.append(torch.cat(pieces, 1))
    return parts[0] if len(parts) == 1 else parts[0] | parts[1] << widths[0]
