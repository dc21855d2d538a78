"""Packs weight matrices for linear.c, and multiplies by them. linear.h gives the layout."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.native.library import DTYPES
from warmturn.ops.reference.quantized import GROUP, Quantized

_FORMAT_OF_BITS = {8: 3, 4: 4}
_NO_MEMORY = 1
_HUGE_PAGE = 2 << 20
_REGION = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Memory for weights, in huge pages. Decode reads it all, and would miss the TLB otherwise."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """Zeroed bytes. A region is unmapped when nothing that was taken from it is left."""
        if size > len(self._free):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            region = mmap.mmap(-1, max(size, _REGION) + 2 * _HUGE_PAGE, flags)
            with suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(region, dtype=torch.uint8)
            self._free = whole[-whole.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("bias", c_void_p),
        ("format", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("experts", c_int64),
    )


class PackedMatrix:
    """One matrix, or a stack of experts' matrices with `bias` [experts, outputs].

    `address` is that of its `Matrix`, for kernels that call `wt_linear` themselves.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        arena: Arena,
        weights: Sequence[Tensor | Quantized],
        bias: Tensor | None,
    ) -> None:
        first, panel = weights[0], library.wt_linear_panel()
        self.outputs, self.inputs = first.shape
        self.dtype = first.dtype
        self._count = len(weights)
        panels, blocks = -(-self.outputs // panel), -(-self.inputs // GROUP)
        if isinstance(first, Quantized):
            kind, block_bytes = _FORMAT_OF_BITS[first.bits], panel * (GROUP * first.bits // 8 + 2)
        else:
            kind, block_bytes = DTYPES[first.dtype], panel * GROUP * first.itemsize
        shape = torch.Size((self._count, panels, blocks, block_bytes))
        self._packed = arena.take(shape.numel()).view(shape)
        for weight, place in zip(weights, self._packed, strict=True):
            if isinstance(weight, Quantized):
                _pack_quantized(weight, place, panel)
            else:
                _pack_floats(weight, place, panel)
        self._bias = None if bias is None else bias.float().contiguous()
        shift = None if self._bias is None else self._bias.data_ptr()
        self._matrix = _Matrix(
            self._packed.data_ptr(), shift, kind, self.inputs, self.outputs, self._count
        )
        self.address = ctypes.addressof(self._matrix)
        self._linear, self._rows = library.wt_linear, library.wt_linear_rows
        self._linear.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int, c_void_p)
        self._rows.argtypes = (c_void_p, c_void_p, c_void_p, c_int64)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, in x's type. `out` is contiguous, and apart from x."""
        return self._multiply(x, out, None)

    def grouped(self, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of x by the matrix that `experts` names for it. Sorted rows go fastest."""
        experts = experts.long().contiguous()
        if experts.shape != x.shape[:-1]:
            raise ValueError(f"{len(experts)} experts were chosen for rows {tuple(x.shape)}")
        return self._multiply(x, None, experts.data_ptr())

    def rows(self, indices: Tensor) -> Tensor:
        indices = indices.long().contiguous()
        out = torch.empty(*indices.shape, self.inputs, dtype=torch.float32)
        if self._rows(self.address, indices.data_ptr(), out.data_ptr(), indices.numel()):
            raise IndexError(f"an index is outside the embedding's {self.outputs} rows")
        return out.to(self.dtype)

    def _multiply(self, x: Tensor, out: Tensor | None, experts: int | None) -> Tensor:
        dtype = x.dtype
        if dtype is torch.float16:
            wide = self._multiply(x.float(), None, experts)
            return wide.half() if out is None else out.copy_(wide.view_as(out))
        *leading, inputs = x.shape
        if inputs != self.inputs:
            raise ValueError(f"the matrix takes {self.inputs} inputs, not {inputs}")
        x, rows = x.contiguous(), x.numel() // inputs
        if out is None:
            out = torch.empty(*leading, self.outputs, dtype=dtype)
        elif (
            out.dtype is not dtype or out.numel() != rows * self.outputs or not out.is_contiguous()
        ):
            raise ValueError(f"out must be a contiguous {dtype} [{rows}, {self.outputs}]")
        status = self._linear(
            self.address, x.data_ptr(), out.data_ptr(), rows, DTYPES[dtype], experts
        )
        if status == _NO_MEMORY:
            raise MemoryError(f"no memory for the product of {rows} rows")
        if status:
            raise IndexError(f"an index is outside the stack's {self._count} experts")
        return out


def _pack_floats(weight: Tensor, place: Tensor, panel: int) -> None:
    panels, blocks, _ = place.shape
    weight = _padded(weight, panels * panel, blocks * GROUP).contiguous()
    lanes = weight.view(torch.int16 if weight.dtype == torch.float16 else torch.int32)
    place.view(lanes.dtype).view(panels, -1, panel).copy_(lanes.view(panels, panel, -1).mT)


def _pack_quantized(weight: Quantized, place: Tensor, panel: int) -> None:
    panels, blocks, _ = place.shape
    lanes = weight.codes.flatten(1).view(torch.int32)
    lanes = _padded(lanes, panels * panel, lanes.shape[1]).view(panels, panel, blocks, -1)
    codes = place[..., : -2 * panel].view(torch.int32).unflatten(2, (-1, panel))
    codes.copy_(lanes.permute(0, 2, 3, 1))
    # A lane's word holds its scale in the panel's first vector, then that in the second.
    halves = _padded(weight.scales, panels * panel, blocks).view(panels, 2, -1, blocks)
    scales = place[..., -2 * panel :].view(torch.bfloat16).unflatten(2, (-1, 2))
    scales.copy_(halves.permute(0, 3, 2, 1))


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    missing = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    return F.pad(matrix, missing) if any(missing) else matrix
