"""A packed weight matrix, as the structures of linear.h, and the calls that multiply by it."""

import ctypes
from ctypes import POINTER, c_int, c_int8, c_int64, c_void_p

import torch
from torch import Tensor

from warmturn.ops.native.arena import PackedMemory
from warmturn.ops.native.library import DTYPES
from warmturn.ops.native.packing import Packing, Target, stored_format
from warmturn.ops.quantized import Format
from warmturn.ops.weights import Part, Source, Weight

# The constants of linear.h and common.h.
_FLOAT8 = 3
_INTEGERS = {2: 4, 3: 5, 4: 6, 5: 7, 6: 8, 8: 9}  # by their bits
_TABLE = 10
_WIDE_TABLE = 11
_SCALE_TYPES = DTYPES | {torch.float8_e4m3fn: 3, torch.int8: 4}
_OFFSETS = {None: 0, "minimums": 1, "zero points": 2}
_NO_MEMORY = 1
_MOST_NARROW_LEVEL = 16


class _Part(ctypes.Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("row_scales", c_void_p),
        ("columns", c_void_p),
        ("targets", c_void_p),
        ("outputs", c_int64),
        ("panel_bytes", c_int64),
        ("encoding", c_int64),
        ("group", c_int64),
        ("scale_type", c_int64),
        ("offsets", c_int64),
        ("zero", c_int64),
        ("keeps_inputs", c_int64),
        ("levels", c_int8 * 16),
    )


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("parts", POINTER(_Part)),
        ("bias", c_void_p),
        ("part_count", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("experts", c_int64),
    )


class PackedMatrix:
    """A projection that owns a weight matrix, or a stack of experts' matrices, in packed form.

    A stack's `bias` is [experts, outputs]. `address` points to the C `Matrix`, for kernels that
    call `multiply` themselves. Integer weights multiply activations that are rounded to int8,
    unless it `keeps_inputs`, which is several times slower. With `only_rows` it cannot multiply,
    and saves the 8 bytes for each row that say where a product's outputs go.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        memory: PackedMemory,
        weight: Weight,
        bias: Tensor | None,
        *,
        keeps_inputs: bool = False,
        only_rows: bool = False,
    ) -> None:
        self._only_rows = only_rows
        self.outputs, self.inputs = weight.shape[-2:]
        self._experts = weight.sources[0].experts
        self._target = Target(library.wt_linear_panel(), bool(library.wt_linear_takes_unsigned()))
        self._tensors: list[Tensor] = []  # keeps alive what the structures point to
        parts = [self._pack(part, memory) for part in weight.parts()]
        for part in parts:
            part.keeps_inputs = keeps_inputs
        self._bias = None if bias is None else bias.float().contiguous()
        self._matrix = _Matrix(
            parts=(_Part * len(parts))(*parts),
            bias=None if self._bias is None else self._bias.data_ptr(),
            part_count=len(parts),
            inputs=self.inputs,
            outputs=self.outputs,
            experts=self._experts,
        )
        self.address = ctypes.addressof(self._matrix)
        self._wt_linear = library.wt_linear
        self._wt_linear.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int, c_void_p)
        self._wt_linear_rows = library.wt_linear_rows
        self._wt_linear_rows.argtypes = (c_void_p, c_void_p, c_void_p, c_int64)

    def __call__(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias` in x's type."""
        return self._multiply(x, None)

    def grouped(self, x: Tensor, experts: Tensor) -> Tensor:
        """Multiply each row of x by its expert's matrix. Rows sorted by expert go fastest."""
        experts = experts.long().contiguous()
        if experts.shape != x.shape[:-1]:
            raise ValueError(f"{len(experts)} experts were chosen for rows {tuple(x.shape)}")
        return self._multiply(x, experts.data_ptr())

    def rows(self, indices: Tensor) -> Tensor:
        """Return rows of the weight as float32. All its rows must have one format."""
        assert self._matrix.part_count == 1
        indices = indices.long().contiguous()
        out = torch.empty(*indices.shape, self.inputs, dtype=torch.float32)
        if self._wt_linear_rows(self.address, indices.data_ptr(), out.data_ptr(), indices.numel()):
            raise IndexError(f"an index is outside the embedding's {self.outputs} rows")
        return out

    def _pack(self, part: Part, memory: PackedMemory) -> _Part:
        packing = Packing(part.source, self._target)
        packed = memory.obtain(packing.key, packing.nbytes, packing.write)
        self._tensors.append(packed)
        struct = _Part(
            weights=packed.data_ptr(),
            outputs=part.source.outputs,
            panel_bytes=packing.panel_bytes,
        )
        if not self._only_rows:
            targets = part.outputs.contiguous()
            self._tensors.append(targets)
            struct.targets = targets.data_ptr()
        if packing.row_scales_at is not None:
            struct.row_scales = packed.data_ptr() + packing.row_scales_at
        if packing.columns_at is not None:
            struct.columns = packed.data_ptr() + packing.columns_at
        _describe_format(struct, part.source, self._target)
        return struct

    def _multiply(self, x: Tensor, experts_address: int | None) -> Tensor:
        assert not self._only_rows
        if x.dtype is torch.float16:  # the kernel takes only float32 and bfloat16 activations
            return self._multiply(x.float(), experts_address).half()
        *leading, inputs = x.shape
        if inputs != self.inputs:
            raise ValueError(f"the matrix takes {self.inputs} inputs, not {inputs}")
        x = x.contiguous()
        rows = x.numel() // inputs
        out = torch.empty(*leading, self.outputs, dtype=x.dtype)
        status = self._wt_linear(
            self.address, x.data_ptr(), out.data_ptr(), rows, DTYPES[x.dtype], experts_address
        )
        if status == _NO_MEMORY:
            raise MemoryError(f"no memory for the product of {rows} rows")
        if status:
            raise IndexError(f"an index is outside the stack's {self._experts} experts")
        return out


def _describe_format(struct: _Part, source: Source, target: Target) -> None:
    """Fill in the fields of `struct` that say how its weights are encoded."""
    form = source.format
    if not isinstance(form, Format):
        struct.encoding = DTYPES[form]
        return
    struct.group = stored_format(source).group
    struct.scale_type = _SCALE_TYPES[form.scale_dtype]
    struct.offsets = _OFFSETS[form.offsets]
    struct.zero = _zero_of(form, target)
    if form.float8:
        struct.encoding = _FLOAT8
    elif form.levels is None:
        struct.encoding = _INTEGERS[form.bits]
    else:
        struct.encoding = _WIDE_TABLE if _is_wide(form) else _TABLE
        struct.levels[:] = [level + struct.zero for level in form.levels]


def _is_wide(form: Format) -> bool:
    """Return whether the levels need all eight bits of a byte. See `dot_bytes` in simd.h."""
    if form.levels is None:
        return form.bits == 8
    return max(map(abs, form.levels)) > _MOST_NARROW_LEVEL


def _zero_of(form: Format, target: Target) -> int:
    if _is_wide(form):
        return 128 if target.takes_unsigned else 0
    if form.levels is not None:
        return _MOST_NARROW_LEVEL
    if form.offsets and form.bits <= 4:
        return 0  # as in `centre_of` in linear_scales.h
    return int(2 ** (form.bits - 1))
