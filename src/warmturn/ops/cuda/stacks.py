"""How a GPU holds narrow matrices, and the experts' matrices of any format.

All the matrices of a source lie end to end, so that a kernel finds an expert's by its number.
Scales and offsets are as in `Quantized`. Codes are cut into one or two planes of bits: 6 bits into
the low 4 and the high 2, for example. In a plane of w bits, each octet (8 consecutive codes) is one
little-endian integer of w bytes, with the first code lowest. So one thread can widen an octet.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.quantized import Format, Quantized
from warmturn.ops.reference.quantized import PLANES
from warmturn.ops.weights import Source

# Takes a shape and a type. Returns a new tensor twice: where it is written, and where products read
# it. The two differ only for weights that are kept in host memory.
Allocate = Callable[[tuple[int, ...], torch.dtype], tuple[Tensor, Tensor]]

OCTET = 8
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by a plane's width
# The fields of `Quantized` that are held as they come, in the order of the kernels' arguments.
_SCALE_FIELDS = ("scales", "offsets", "super_scales", "super_offsets", "row_scales")


@dataclass(frozen=True, eq=False)
class Stack:
    """One or more matrices of one format. Expert e's row r is the stack's `e * outputs + r`."""

    format: Format | torch.dtype
    experts: int
    outputs: int
    inputs: int
    codes: Tensor  # the float weights, or the words of the low plane
    high_codes: Tensor | None
    scales: dict[str, Tensor]  # those of `_SCALE_FIELDS` that the format has
    columns: Tensor | None  # int64 [experts, inputs], if the format is `reordered`
    level_table: Tensor | None
    # If it has only some of a weight's outputs: int64 [outputs], the one that each row gives.
    places: Tensor | None = None

    @property
    def signature(self) -> Hashable:
        """All that a kernel is compiled for."""
        return self.format, self.experts, self.outputs, self.inputs, self.places is None

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return what `load_weights` reads, in its order."""
        scales = [self.scales.get(name) for name in _SCALE_FIELDS]
        if scales[0] is not None and scales[0].dtype == torch.float8_e4m3fn:
            scales[0] = scales[0].view(torch.uint8)  # Triton has this type only on the newest GPUs
        return self.codes, self.high_codes, *scales

    def floats(self, rows: Tensor | slice) -> Tensor:
        """Return some rows as floats, by way of torch. The columns stay in their stored order."""
        if not isinstance(self.format, Format):
            return self.codes[rows]
        widths = PLANES[self.format.bits]
        codes = _unpack(self.codes[rows], widths[0])
        if self.high_codes is not None:
            codes |= _unpack(self.high_codes[rows], widths[1]) << widths[0]
        scales = {name: tensor[rows] for name, tensor in self.scales.items()}
        return Quantized(self.format, codes[:, : self.inputs], **scales).floats(self.level_table)


def read_stack(source: Source, device: torch.device, allocate: Allocate) -> Stack:
    """Read all of a source's matrices, a few rows at a time."""
    written: dict[str, Tensor] = {}
    held: dict[str, Tensor] = {}

    def keep(name: str, values: Tensor, first: int, rows: int) -> None:
        if name not in held:
            written[name], held[name] = allocate((rows, *values.shape[1:]), values.dtype)
        written[name][first : first + len(values)] = values

    for expert in range(source.experts):
        for first, tile in source.tiles(expert):
            by_name = {"codes": tile} if isinstance(tile, Tensor) else _packed(tile, device)
            for name, values in by_name.items():
                keep(name, values, expert * source.outputs + first, source.experts * source.outputs)
            if first == 0 and isinstance(tile, Quantized) and tile.columns is not None:
                keep("columns", tile.columns[None], expert, source.experts)
    form = source.format
    return Stack(
        format=form,
        experts=source.experts,
        outputs=source.outputs,
        inputs=source.inputs,
        codes=held["codes"],
        high_codes=held.get("high_codes"),
        scales={name: held[name] for name in _SCALE_FIELDS if name in held},
        columns=held.get("columns"),
        level_table=form.level_table(device) if isinstance(form, Format) else None,
    )


def _packed(rows: Quantized, device: torch.device) -> dict[str, Tensor]:
    """Return the rows' tensors by name. The device packs the codes, since it does so faster."""
    codes = F.pad(rows.codes.to(device), (0, -rows.codes.shape[1] % OCTET))
    widths = PLANES[rows.format.bits]
    packed = {"codes": _pack(codes, widths[0])}
    if len(widths) == 2:
        packed["high_codes"] = _pack(codes >> widths[0], widths[1])
    scales = {name: getattr(rows, name) for name in _SCALE_FIELDS}
    return packed | {name: tensor for name, tensor in scales.items() if tensor is not None}


def _pack(codes: Tensor, width: int) -> Tensor:
    """Return the words [rows, octets] that hold the lowest `width` bits of the codes."""
    by_byte = (codes & (2**width - 1)).reshape(len(codes), -1, 8 // width)
    packed: Tensor = by_byte[..., 0].clone(memory_format=torch.contiguous_format)
    for index in range(1, 8 // width):
        packed |= by_byte[..., index] << (index * width)
    return packed.view(_WORDS[width])


def _unpack(words: Tensor, width: int) -> Tensor:
    packed = words.view(torch.uint8)
    pieces = [(packed >> shift) & (2**width - 1) for shift in range(0, 8, width)]
    return torch.stack(pieces, -1).flatten(1)
