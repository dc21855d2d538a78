"""Writes weights in the layout that the C kernels read. linear.h and linear_codes.h describe it."""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil, gcd

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.quantized import SUPER_GROUP, Format, Quantized
from warmturn.ops.weights import Source

# Increase this when the layout changes, so that weights which were packed earlier are not used.
LAYOUT_VERSION = 1

_BLOCK = 32
_CHUNK = SUPER_GROUP
_STEPS = 8  # of a block, each with four inputs
_CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    """What the layout depends on in the instruction set."""

    panel: int  # the outputs in a panel
    takes_unsigned: bool  # whether weights that need all eight bits are unsigned bytes


class Packing:
    """The places of one source's weights in a buffer, and the means to write them there.

    The buffer has the panels, and then the row scales and the columns if the format has any.
    """

    def __init__(self, source: Source, target: Target) -> None:
        self._source = source
        self._target = target
        self._padded_inputs = ceil(source.inputs / _BLOCK) * _BLOCK
        self._panels = ceil(source.outputs / target.panel)
        self.panel_bytes = target.panel * self._row_bytes()
        self.row_scales_at: int | None = None
        self.columns_at: int | None = None
        self.nbytes = _aligned(source.experts * self._panels * self.panel_bytes)
        if isinstance(source.format, Format) and source.format.has_row_scales:
            self.row_scales_at = self.nbytes
            self.nbytes += _aligned(4 * source.experts * source.outputs)
        if isinstance(source.format, Format) and source.format.reordered:
            self.columns_at = self.nbytes
            self.nbytes += _aligned(4 * source.experts * source.inputs)

    @property
    def key(self) -> str | None:
        """A name for the packed bytes, which no other bytes of this checkpoint have."""
        source = self._source
        if source.name is None:
            return None
        return f"{LAYOUT_VERSION} {self._target} {source.format} {source.shape} {source.name}"

    def write(self, buffer: Tensor) -> None:
        """Read the source a tile at a time, and pack it into `buffer`, which is zeroed bytes."""
        source = self._source
        panel = self._target.panel
        panels = _section(buffer, 0, torch.uint8, source.experts, self._panels, self.panel_bytes)
        for expert in range(source.experts):
            for first, rows in source.tiles(expert, multiple=panel):
                if isinstance(rows, Tensor):
                    self._write_floats(rows, panels[expert, first // panel :])
                else:
                    self._write_chunks(rows, panels[expert, first // panel :])
                    self._write_extras(rows, buffer, expert, first)

    def _row_bytes(self) -> int:
        form = self._source.format
        if isinstance(form, Format):
            return stored_format(self._source).nbytes(1, self._padded_inputs)
        return self._padded_inputs * form.itemsize

    def _write_floats(self, rows: Tensor, panels: Tensor) -> None:
        rows = _padded(rows, self._padded_inputs).contiguous()
        # What one lane loads moves as one integer: a float32, two bfloat16 or one float16.
        lanes = self._by_panel(
            rows.view(torch.int16 if rows.dtype == torch.float16 else torch.int32)
        )
        panels[: len(lanes)].view(lanes.dtype).view(lanes.shape).copy_(lanes)

    def _write_extras(self, rows: Quantized, buffer: Tensor, expert: int, first: int) -> None:
        source = self._source
        if self.row_scales_at is not None:
            assert rows.row_scales is not None
            shape = (source.experts, source.outputs)
            row_scales = _section(buffer, self.row_scales_at, torch.float32, *shape)
            row_scales[expert, first : first + len(rows.row_scales)] = rows.row_scales
        if self.columns_at is not None:
            assert rows.columns is not None
            columns = _section(buffer, self.columns_at, torch.int32, source.experts, source.inputs)
            columns[expert] = rows.columns

    def _write_chunks(self, rows: Quantized, panels: Tensor) -> None:
        # Each field is [panels, entries, outputs], and comes with the inputs that an entry covers.
        fields: list[tuple[Tensor, Fraction | int]] = []
        for by_chunk in (rows.super_scales, rows.super_offsets):
            if by_chunk is not None:
                fields.append((self._by_panel(by_chunk), _CHUNK))
        group = stored_format(self._source).group
        for by_group in (rows.scales, rows.offsets):
            if by_group is not None:
                fields.append((self._by_panel(self._regrouped(by_group, rows.format)), group))
        codes = _padded(rows.codes, self._padded_inputs).contiguous()
        if rows.format.float8:
            fields.append((self._by_panel(codes), 1))
        else:
            words = self._planes(codes, rows.format.bits)
            fields.append((self._by_panel(words), Fraction(_BLOCK, rows.format.bits)))

        # All the whole chunks are written at once, and then the shorter last one.
        whole, rest = divmod(self._padded_inputs, _CHUNK)
        panels = panels[: len(fields[0][0])]
        for first, count, inputs in ((0, whole, _CHUNK), (whole * _CHUNK, 1, rest)):
            if count and inputs:
                pieces = [_chunks_of(*field, first, count, inputs) for field in fields]
                size = count * sum(piece.shape[2] for piece in pieces)
                panels[:, :size] = torch.cat(pieces, 2).flatten(1)
                panels = panels[:, size:]

    def _regrouped(self, by_group: Tensor, form: Format) -> Tensor:
        """Return the scales or offsets for the groups of `stored_format`, which may be shorter."""
        group = stored_format(self._source).group
        starts = torch.arange(0, self._padded_inputs, group)
        if group == form.group and len(starts) == by_group.shape[1]:
            return by_group
        return by_group[:, (starts // form.group).clamp_(max=by_group.shape[1] - 1)]

    def _planes(self, codes: Tensor, bits: int) -> Tensor:
        """Return the 32-bit words that hold each row's codes, which is `bits` words for a block."""
        if bits == 8:
            signed_or_not = codes if self._target.takes_unsigned else codes ^ 0x80
            return signed_or_not.view(torch.int32)
        steps = codes.view(torch.int32).unflatten(1, (-1, _STEPS))
        if bits == 6:
            return _six_bit_words(steps).flatten(1)
        low = 4 if bits >= 4 else 2
        if bits == low:
            return _plane(steps, low).flatten(1)
        low_bits = steps & _in_each_byte(2**low - 1)
        high_bits = (steps >> low) & _in_each_byte(2 ** (bits - low) - 1)
        return torch.cat([_plane(low_bits, low), _plane(high_bits, bits - low)], 2).flatten(1)

    def _by_panel(self, rows: Tensor) -> Tensor:
        """Return [rows, entries] as [panels, entries, outputs]. Zeros fill the last panel."""
        if missing := -len(rows) % self._target.panel:
            rows = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])
        return rows.reshape(-1, self._target.panel, rows.shape[1]).mT


def stored_format(source: Source) -> Format:
    """Return the format of a quantised source's chunks, whose groups must divide a chunk."""
    form = source.format
    assert isinstance(form, Format)
    group = _CHUNK if form.group >= source.inputs else gcd(form.group, _CHUNK)
    if form.bits == 6:
        group = 16  # or AVX2's 16-bit sums could overflow
    if group < 16:
        raise ValueError(f"groups of {form.group} weights are not supported")
    return Format(form.bits, group, form.scale_dtype, form.offsets)


def _plane(steps: Tensor, width: int) -> Tensor:
    """Return words [rows, blocks, `width`], whose bytes join the codes of several steps."""
    sharing = steps.unflatten(2, (width, -1)).unbind(3)
    plane: Tensor = sharing[0]
    for index in range(1, len(sharing)):
        plane = plane | sharing[index] << (index * width)
    return plane


def _six_bit_words(steps: Tensor) -> Tensor:
    """Return words [rows, blocks, 2, 3], as `six_bits` in linear_codes.h reads them."""
    first, second, third, fourth = steps.unflatten(2, (2, 4)).unbind(3)
    fourth = fourth ^ first >> 2 ^ second >> 4 ^ third >> 6
    high_bits = ~_in_each_byte(0x3F)
    words = [
        first | fourth << 2 & high_bits,
        second | fourth << 4 & high_bits,
        third | fourth << 6 & high_bits,
    ]
    return torch.stack(words, 3)


def _chunks_of(field: Tensor, span: Fraction | int, first: int, count: int, inputs: int) -> Tensor:
    """Return a field's bytes as [panels, count, bytes], for chunks that start at input `first`."""
    start = first // span
    entries = field[:, start : start + count * ceil(inputs / span)]
    return entries.contiguous().view(-1).view(torch.uint8).view(len(field), count, -1)


def _in_each_byte(value: int) -> int:
    return value * 0x01010101


def _padded(rows: Tensor, inputs: int) -> Tensor:
    return rows if rows.shape[1] == inputs else F.pad(rows, (0, inputs - rows.shape[1]))


def _aligned(size: int) -> int:
    return ceil(size / _CACHE_LINE) * _CACHE_LINE


def _section(buffer: Tensor, start: int, dtype: torch.dtype, *shape: int) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return buffer[start : start + size].view(dtype).view(shape)
