"""Reads the layouts that store a matrix row by row: FP8, FP4 and compressed-tensors' integers."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.prequantized.module import FLOAT_SCALES, Module, Shape, count_blocks
from warmturn.models.prequantized.scheme import Encoding
from warmturn.models.prequantized.unpacking import unpack
from warmturn.ops.quantized import DOUBLED_FP4, Format, Quantized
from warmturn.ops.weights import Source

# An E8M0 scale is a byte that holds the exponent of a power of two. Files give it either type.
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
# Its values, all of which bfloat16 holds exactly, even when halved. The last stands for NaN.
_POWERS = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan]).bfloat16()


def fp8_source(module: Module) -> Source:
    module.allow_only("weight", "weight_scale", "weight_scale_inv", "weight_zero_point")
    codes = _codes(module, "weight", dtypes=(torch.float8_e4m3fn,))
    # Despite its name, weight_scale_inv multiplies too.
    scales = module.part("weight_scale", "weight_scale_inv", dtypes=FLOAT_SCALES + _EXPONENTS)
    encoding = module.encoding("FP8", 8, codes.shape, scales.shape)
    scale_dtype = _POWERS.dtype if scales.dtype in _EXPONENTS else scales.dtype
    form = Format(8, encoding.block[1], scale_dtype, float8=True)

    def read(expert: int, rows: Tensor) -> Quantized:
        # Older releases of compressed-tensors store zero points even where they are all zero.
        zeros = module.parts.get("weight_zero_point")
        if zeros and zeros.read().float().any():
            raise module.error("FP8 weights cannot have zero points")
        row_scales = _read_blocks(scales, encoding, codes.shape, expert, rows)
        if scales.dtype in _EXPONENTS:
            row_scales = _powers(row_scales)
        row_codes = codes.read_rows(expert, rows).view(torch.uint8)
        return Quantized(form, row_codes, module.finite(row_scales))

    return Source(module.source_name(encoding), codes.shape, form, read)


def nvfp4_source(module: Module) -> Source:
    global_names = ("weight_global_scale", "weight_scale_2")
    module.allow_only("weight", "weight_packed", "weight_scale", *global_names)
    codes = _codes(module, "weight", "weight_packed", dtypes=(torch.uint8,))
    *stack, outputs, row_bytes = codes.shape
    shape = (*stack, outputs, 2 * row_bytes)
    scales = module.part("weight_scale", dtypes=(torch.float8_e4m3fn,))
    global_scale = module.part(*global_names, dtypes=FLOAT_SCALES)
    module.check_shape(global_scale, (*stack,), (*stack, 1))
    encoding = module.encoding("NVFP4", 4, shape, scales.shape)
    form = Format(4, encoding.block[1], scales.dtype, levels=DOUBLED_FP4, has_row_scales=True)

    def read(expert: int, rows: Tensor) -> Quantized:
        factor = global_scale.read().flatten()[expert].float()
        # compressed-tensors divides by its global scale, and ModelOpt multiplies.
        if "weight_global_scale" in module.parts:
            factor = 1 / factor
        return Quantized(
            form,
            unpack(codes.read_rows(expert, rows), 4, shape[-1]),
            module.finite(_read_blocks(scales, encoding, shape, expert, rows)),
            # Each row has the factor, so that matrices with different ones can be fused.
            row_scales=module.finite(factor / 2).repeat(len(rows)),
        )

    return Source(module.source_name(encoding), shape, form, read)


def mxfp4_source(module: Module) -> Source:
    scale_names = ("weight_scale", "weight_scale_inv", "scales")
    module.allow_only("weight", "weight_packed", "blocks", *scale_names)
    if "blocks" in module.parts:
        # gpt-oss gives the 16 bytes of each group a dimension of their own.
        codes = module.part("blocks", "weight", dtypes=(torch.uint8,))
        if len(codes.shape) != 4 or codes.shape[3] != 16 or 0 in codes.shape:
            raise module.error(f"{codes.name} must be [experts, outputs, groups, 16]")
        codes = replace(codes, shape=(*codes.shape[:2], prod(codes.shape[2:])))
    else:
        codes = _codes(module, "weight", "weight_packed", dtypes=(torch.uint8, torch.int8))
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scales = module.part(*scale_names, dtypes=_EXPONENTS)
    encoding = module.encoding("MXFP4", 4, shape, scales.shape)
    form = Format(4, encoding.block[1], _POWERS.dtype, levels=DOUBLED_FP4)

    def read(expert: int, rows: Tensor) -> Quantized:
        row_codes = unpack(codes.read_rows(expert, rows), 4, shape[-1])
        powers = _powers(_read_blocks(scales, encoding, shape, expert, rows))
        return Quantized(form, row_codes, module.finite(powers) / 2)

    return Source(module.source_name(encoding), shape, form, read)


def integer_source(module: Module) -> Source:
    """Return the source of signed integers, which are either packed into int32s or one a byte."""
    others = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
    module.allow_only("weight", "weight_packed", *others)
    is_packed = "weight_packed" in module.parts
    codes = _codes(
        module, "weight", "weight_packed", dtypes=(torch.int32 if is_packed else torch.int8,)
    )
    shape, bits = _unpacked_shape(module, codes) if is_packed else (codes.shape, 8)
    inputs = shape[-1]
    scales = module.part("weight_scale", dtypes=FLOAT_SCALES)
    encoding = module.encoding("INT" if is_packed else "INT8", bits, shape, scales.shape)
    group = encoding.block[1]
    zeros = _zero_points(module, encoding, shape, scales)
    order = None
    if "weight_g_idx" in module.parts:
        order = module.part("weight_g_idx", dtypes=(torch.int32, torch.int64))
        module.check_shape(order, (inputs,))
    form = Format(
        bits, group, scales.dtype, "zero points" if zeros else None, reordered=order is not None
    )

    def read(expert: int, rows: Tensor) -> Quantized:
        stored = codes.read_rows(expert, rows)
        row_codes = unpack(stored, bits, inputs) if is_packed else _unsigned(stored, 8)
        columns = None
        if order:
            columns = module.columns(order.read(), group)
            row_codes = row_codes.gather(1, columns.expand_as(row_codes))
        row_zeros = None
        if zeros and zeros.dtype == torch.int32:
            row_zeros = _read_packed_zeros(zeros, bits, expert, rows)
        elif zeros:
            row_zeros = _unsigned(_read_blocks(zeros, encoding, shape, expert, rows), bits)
        row_scales = module.finite(_read_blocks(scales, encoding, shape, expert, rows))
        return Quantized(form, row_codes, row_scales, row_zeros, columns=columns)

    return Source(module.source_name(encoding), shape, form, read)


def _codes(module: Module, *names: str, dtypes: tuple[torch.dtype, ...]) -> FileTensor:
    codes = module.part(*names, dtypes=dtypes)
    if len(codes.shape) not in (2, 3) or 0 in codes.shape:
        raise module.error(f"{codes.name} is neither a matrix nor a stack of them")
    return codes


def _unpacked_shape(module: Module, codes: FileTensor) -> tuple[Shape, int]:
    """Return the shape of the matrix whose codes are packed into int32s, and a code's bits."""
    stored_shape = module.part("weight_shape", dtypes=(torch.int64, torch.int32))
    module.check_shape(stored_shape, (len(codes.shape),))
    shape = tuple(stored_shape.read().tolist())
    widths = {
        encoding.bits
        for encoding in module.scheme.encodings
        if codes.shape == (*shape[:-1], count_blocks(shape[-1] * encoding.bits, 32))
    }
    if len(widths) != 1:
        raise module.error(f"its codes do not make a {list(shape)} matrix of {module.scheme}")
    return shape, widths.pop()


def _zero_points(
    module: Module, encoding: Encoding, shape: Shape, scales: FileTensor
) -> FileTensor | None:
    if "weight_zero_point" not in module.parts:
        return None
    zeros = module.part("weight_zero_point", dtypes=(torch.int8, torch.int32))
    if zeros.dtype == torch.int8:
        module.check_shape(zeros, scales.shape)
    elif encoding.block[0] == 1:
        *stack, outputs, inputs = shape
        words = count_blocks(outputs * encoding.bits, 32)
        module.check_shape(zeros, (*stack, words, count_blocks(inputs, encoding.block[1])))
    else:
        raise module.error(f"{zeros.name} must be int8")
    return zeros


def _read_packed_zeros(zeros: FileTensor, bits: int, expert: int, rows: Tensor) -> Tensor:
    """Return these rows' zero points, which are packed down the columns."""
    # The zero points of 32 rows fill a whole number of words.
    first_run = int(rows.min()) // 32
    end_run = int(rows.max()) // 32 + 1
    word_rows = torch.arange(first_run * bits, min(end_run * bits, zeros.shape[-2]))
    words = zeros.read_rows(expert, word_rows)
    return unpack(words.T, bits, 32 * (end_run - first_run)).T[rows - 32 * first_run]


def _read_blocks(
    tensor: FileTensor, encoding: Encoding, shape: Shape, expert: int, rows: Tensor
) -> Tensor:
    """Return [rows, groups] from a tensor that has an entry for each block of a matrix."""
    *stack, outputs, inputs = shape
    height, width = encoding.block
    grid = (*stack, count_blocks(outputs, height), count_blocks(inputs, width))
    return replace(tensor, shape=grid).read_rows(expert, rows // height)


def _powers(exponents: Tensor) -> Tensor:
    indices = exponents.view(torch.uint8).flatten().int()
    return _POWERS.index_select(0, indices).view(exponents.shape)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8).add(2 ** (bits - 1))  # wraps around
