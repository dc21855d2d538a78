"""Reads AWQ and GPTQ, which store a matrix transposed: an output is a column in the file.

A few outputs are thus spread over the whole tensor. So that neither the tensor nor many tiny pieces
of it are read for each few, a wide band of outputs is read at once and kept for the next reads.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from warmturn.models.advice import damaged
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.prequantized.module import FLOAT_SCALES, Module, count_blocks
from warmturn.models.prequantized.scheme import Encoding, Layout
from warmturn.models.prequantized.unpacking import unpack, unpack_awq
from warmturn.ops.quantized import Format, Quantized
from warmturn.ops.weights import Source

_BAND_WEIGHTS = 1 << 25
# For each width of code, the int32 in which every code is 1.
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Band:
    """Some consecutive outputs of a matrix. The codes are still packed."""

    words: Tensor  # int32. GPTQ: [outputs, words]. AWQ: [outputs / 8, inputs].
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None
    columns: Tensor | None


class TransposedMatrix:
    """An AWQ or GPTQ module whose tensors have been checked."""

    def __init__(self, module: Module) -> None:
        module.allow_only("qweight", "qzeros", "scales", "g_idx")
        self._module = module
        self._codes = module.part("qweight", dtypes=(torch.int32,))
        self._zeros = module.part("qzeros", dtypes=(torch.int32,))
        self._scales = module.part("scales", dtypes=FLOAT_SCALES)
        for tensor in (self._codes, self._zeros, self._scales):
            if len(tensor.shape) != 2 or 0 in tensor.shape:
                raise module.error(f"{tensor.name} is not a matrix")
        groups, self._outputs = self._scales.shape
        self._is_awq = any(encoding.layout == "AWQ" for encoding in module.scheme.encodings)
        self._inputs, self._encoding = self._match(groups)
        self._order = None
        if "g_idx" in module.parts:
            self._order = module.part("g_idx", dtypes=(torch.int32, torch.int64))
            module.check_shape(self._order, (self._inputs,))
        self._format = Format(
            self._encoding.bits,
            self._encoding.block[1],
            self._scales.dtype,
            None if self._encoding.symmetric else "zero points",
            reordered=self._encoding.reordered and self._order is not None,
        )
        # A multiple of 32 outputs starts on a whole word, at every width of code.
        self._band_outputs = max(1, _BAND_WEIGHTS // self._inputs // 32) * 32

    def source(self, read_band: Callable[["TransposedMatrix", int], Band]) -> Source:
        """Return the matrix as a source. `read_band` is `TransposedMatrix.band` behind a cache."""

        def read(expert: int, rows: Tensor) -> Quantized:
            bands = rows // self._band_outputs
            used = bands.unique().tolist()
            pieces = [
                self._unpacked(read_band(self, band), rows[bands == band] % self._band_outputs)
                for band in used
            ]
            if len(pieces) == 1:
                return pieces[0]
            return Quantized.concatenate(pieces)[bands.argsort(stable=True).argsort()]

        name = self._module.source_name(self._encoding)
        return Source(name, (self._outputs, self._inputs), self._format, read)

    def band(self, number: int) -> Band:
        bits = self._encoding.bits
        first = number * self._band_outputs
        end = min(first + self._band_outputs, self._outputs)
        outputs = range(first, end)
        output_words = range(first * bits // 32, end * bits // 32)
        words = _read_transposed(self._codes, output_words if self._is_awq else outputs)
        scales = self._module.finite(_read_transposed(self._scales, outputs))
        zeros = self._zero_points(_read_transposed(self._zeros, output_words), len(outputs))
        if self._encoding.symmetric and not bool((zeros == 2 ** (bits - 1)).all()):
            raise self._module.error(
                "it is declared symmetric, and its zero points are not in the middle. "
                "The config may name the wrong one of the formats gptq and gptq_v2"
            )
        return Band(words, scales, None if self._encoding.symmetric else zeros, self._columns())

    def _match(self, groups: int) -> tuple[int, Encoding]:
        """Return the number of inputs and the encoding, both of which the shapes imply."""
        module = self._module
        bits = max(1, 32 * self._zeros.shape[1] // self._outputs)
        inputs = self._codes.shape[0] if self._is_awq else 32 * self._codes.shape[0] // bits
        layout: Layout = "AWQ" if self._is_awq else "GPTQ"
        shape = (self._outputs, inputs)
        if self._outputs * bits % 32 or inputs == 0:
            raise module.error("its outputs do not fill whole words")
        encoding = module.encoding(layout, bits, shape, (self._outputs, groups))
        output_words = self._outputs * bits // 32
        module.check_shape(self._zeros, (groups, output_words))
        if self._is_awq:
            module.check_shape(self._codes, (inputs, output_words))
        else:
            module.check_shape(self._codes, (count_blocks(inputs * bits, 32), self._outputs))
        return inputs, encoding

    def _zero_points(self, words: Tensor, outputs: int) -> Tensor:
        """Return uint8 [outputs, groups] from int32 [words, groups]."""
        bits = self._encoding.bits
        if self._is_awq:
            return unpack_awq(words)
        if self._encoding.zero_shift == "word":
            words = words + _ONES[bits]
        zeros = unpack(words.T, bits, outputs).T.contiguous()
        if self._encoding.zero_shift == "each":
            zeros = (zeros + 1) & (2**bits - 1)
        return zeros

    def _columns(self) -> Tensor | None:
        if self._order is None:
            return None
        columns = self._module.columns(self._order.read(), self._format.group)
        if self._format.reordered:
            return columns
        if not columns.equal(torch.arange(self._inputs)):
            raise self._module.error("its g_idx reorders the inputs, but desc_act is not declared")
        return None

    def _unpacked(self, band: Band, rows: Tensor) -> Quantized:
        if self._is_awq:
            word_rows, places = (rows // 8).unique(return_inverse=True)
            codes = unpack_awq(band.words.index_select(0, word_rows))
            codes = codes.index_select(0, 8 * places + rows % 8)
        else:
            codes = unpack(band.words.index_select(0, rows), self._encoding.bits, self._inputs)
        if band.columns is not None:
            codes = codes.gather(1, band.columns.expand_as(codes))
        zeros = None if band.zeros is None else band.zeros[rows]
        return Quantized(self._format, codes, band.scales[rows], zeros, columns=band.columns)


def _read_transposed(tensor: FileTensor, columns: range) -> Tensor:
    """Return some columns of a matrix, as rows."""
    height, width = tensor.shape
    if len(columns) == width:
        return tensor.read().T.contiguous()
    size = tensor.dtype.itemsize
    data = torch.empty(height, len(columns) * size, dtype=torch.uint8)
    with tensor.path.open("rb") as stream:
        for row, into in enumerate(data.numpy()):
            offset = tensor.offset + (row * width + columns.start) * size
            if os.preadv(stream.fileno(), [into], offset) < len(into):
                raise damaged(f"{tensor.path} is truncated: it ends within {tensor.name}")
    return data.view(tensor.dtype).T.contiguous()
