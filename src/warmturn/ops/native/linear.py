"""Packs weight matrices for linear.c, and multiplies by them. linear.h gives the layout."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.native.arena import Arena
from warmturn.ops.native.library import DTYPES
from warmturn.ops.reference.quantized import GROUP, Quantized

_FORMAT_OF_BITS = {8: 3, 4: 4}  # FORMAT_INT8 and FORMAT_INT4 in linear.h
_NO_MEMORY = 1  # as in common.h
_SCALE_BYTES = 2  # a bfloat16


class _Matrix(ctypes.Structure):
    """`Matrix` in linear.h."""

    _fields_ = (
        ("weights", c_void_p),
        ("bias", c_void_p),
        ("format", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("experts", c_int64),
    )


class PackedMatrix:
    """A projection that owns a weight matrix, or a stack of experts' matrices, in packed form.

    A stack's `bias` is [experts, outputs]. `address` points to the C `Matrix`, for kernels that
    call `wt_linear` themselves.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        arena: Arena,
        weights: Sequence[Tensor | Quantized],
        bias: Tensor | None,
    ) -> None:
        first = weights[0]
        self.outputs, self.inputs = first.shape
        self.dtype = first.dtype
        self._experts = len(weights)
        panel_size = library.wt_linear_panel()
        panels = ceil(self.outputs / panel_size)
        blocks = ceil(self.inputs / GROUP)
        if isinstance(first, Quantized):
            weight_format = _FORMAT_OF_BITS[first.bits]
            block_bytes = panel_size * (GROUP * first.bits // 8 + _SCALE_BYTES)
        else:
            weight_format = DTYPES[first.dtype]
            block_bytes = panel_size * GROUP * first.itemsize
        shape = torch.Size((self._experts, panels, blocks, block_bytes))
        self._packed = arena.take(shape.numel()).view(shape)
        for weight, packed in zip(weights, self._packed, strict=True):
            if isinstance(weight, Quantized):
                _pack_quantized(weight, packed, panel_size)
            else:
                _pack_floats(weight, packed, panel_size)
        self._bias = None if bias is None else bias.float().contiguous()
        self._matrix = _Matrix(
            weights=self._packed.data_ptr(),
            bias=None if self._bias is None else self._bias.data_ptr(),
            format=weight_format,
            inputs=self.inputs,
            outputs=self.outputs,
            experts=self._experts,
        )
        self.address = ctypes.addressof(self._matrix)
        self._wt_linear = library.wt_linear
        self._wt_linear.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int, c_void_p)
        self._wt_linear_rows = library.wt_linear_rows
        self._wt_linear_rows.argtypes = (c_void_p, c_void_p, c_void_p, c_int64)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias` in x's type. `out` must be contiguous and not overlap x."""
        return self._multiply(x, out, None)

    def grouped(self, x: Tensor, experts: Tensor) -> Tensor:
        """Multiply each row of x by its expert's matrix. Rows sorted by expert go fastest."""
        experts = experts.long().contiguous()
        if experts.shape != x.shape[:-1]:
            raise ValueError(f"{len(experts)} experts were chosen for rows {tuple(x.shape)}")
        return self._multiply(x, None, experts.data_ptr())

    def rows(self, indices: Tensor) -> Tensor:
        """Return rows of the weight in its original type, as an embedding lookup does."""
        indices = indices.long().contiguous()
        out = torch.empty(*indices.shape, self.inputs, dtype=torch.float32)
        if self._wt_linear_rows(self.address, indices.data_ptr(), out.data_ptr(), indices.numel()):
            raise IndexError(f"an index is outside the embedding's {self.outputs} rows")
        return out.to(self.dtype)

    def _multiply(self, x: Tensor, out: Tensor | None, experts_address: int | None) -> Tensor:
        dtype = x.dtype
        if dtype is torch.float16:  # the kernel takes only float32 and bfloat16 activations
            result = self._multiply(x.float(), None, experts_address)
            return result.half() if out is None else out.copy_(result.view_as(out))
        *leading, inputs = x.shape
        if inputs != self.inputs:
            raise ValueError(f"the matrix takes {self.inputs} inputs, not {inputs}")
        x = x.contiguous()
        rows = x.numel() // inputs
        if out is None:
            out = torch.empty(*leading, self.outputs, dtype=dtype)
        elif (
            out.dtype is not dtype or out.numel() != rows * self.outputs or not out.is_contiguous()
        ):
            raise ValueError(f"out must be a contiguous {dtype} [{rows}, {self.outputs}]")
        status = self._wt_linear(
            self.address, x.data_ptr(), out.data_ptr(), rows, DTYPES[dtype], experts_address
        )
        if status == _NO_MEMORY:
            raise MemoryError(f"no memory for the product of {rows} rows")
        if status:
            raise IndexError(f"an index is outside the stack's {self._experts} experts")
        return out


def _pack_floats(weight: Tensor, packed: Tensor, panel_size: int) -> None:
    """Write a float matrix into `packed`, which is bytes [panels, blocks, block bytes]."""
    panels, blocks, _ = packed.shape
    weight = _padded(weight, panels * panel_size, blocks * GROUP).contiguous()
    # What one SIMD lane loads moves as one integer: a float32, two bfloat16 or one float16.
    lanes = weight.view(torch.int16 if weight.dtype == torch.float16 else torch.int32)
    target = packed.view(lanes.dtype).view(panels, -1, panel_size)
    target.copy_(lanes.view(panels, panel_size, -1).mT)


def _pack_quantized(weight: Quantized, packed: Tensor, panel_size: int) -> None:
    """Write a quantised matrix into `packed`. Each block gets its codes, and then its scales."""
    panels, blocks, _ = packed.shape
    outputs = panels * panel_size
    scale_bytes = _SCALE_BYTES * panel_size
    lanes = weight.codes.flatten(1).view(torch.int32)
    lanes = _padded(lanes, outputs, lanes.shape[1]).view(panels, panel_size, blocks, -1)
    codes = packed[..., :-scale_bytes].view(torch.int32).unflatten(2, (-1, panel_size))
    codes.copy_(lanes.permute(0, 2, 3, 1))
    # A panel is two SIMD vectors of outputs. Each lane's 32 bits hold two scales: that of its
    # output in the first vector, then that of its output in the second.
    by_vector = _padded(weight.scales, outputs, blocks).view(panels, 2, -1, blocks)
    scales = packed[..., -scale_bytes:].view(torch.bfloat16).unflatten(2, (-1, 2))
    scales.copy_(by_vector.permute(0, 3, 2, 1))


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the matrix, padded with zeros to [rows, columns]."""
    padding = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    return F.pad(matrix, padding) if any(padding) else matrix
