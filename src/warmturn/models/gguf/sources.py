"""Reads the values of a GGUF tensor, in the form in which the file has them."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from math import prod

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from warmturn.models.advice import unsupported
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.gguf.blocks import BLOCK_TYPES
from warmturn.models.gguf.header import GgufTensor
from warmturn.ops.quantized import Quantized
from warmturn.ops.weights import Rows, Source, as_floats

logger = logging.getLogger(__name__)

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def source_of(tensor: GgufTensor) -> Source:
    """Return a matrix or a stack of them. A type that `Format` cannot describe gives floats."""
    if tensor.type in FLOAT_TYPES:
        dtype = FLOAT_TYPES[tensor.type]
        return FileTensor(tensor.name, tensor.path, tensor.offset, tensor.shape, dtype).as_source()
    byte_shape = (*tensor.shape[:-1], tensor.row_bytes)
    stored = FileTensor(tensor.name, tensor.path, tensor.offset, byte_shape, torch.uint8)
    block_type = BLOCK_TYPES.get(tensor.type)

    def read(expert: int, rows: Tensor) -> Rows:
        data = stored.read_rows(expert, rows)
        if block_type:
            return block_type.unpack(data)
        return torch.from_numpy(gguf.quants.dequantize(data.numpy(), tensor.type))

    if not block_type and not _can_dequantise(tensor.type):
        raise unsupported(
            f"{tensor.path} stores {tensor.name} as {tensor.type.name}, which is not supported"
        )
    return Source(
        tensor.name, tensor.shape, block_type.format if block_type else torch.float32, read
    )


def read_floats(tensor: GgufTensor) -> Tensor:
    """Return the whole of a small tensor of any shape, as float32."""
    row_count = prod(tensor.shape[:-1])
    matrix = source_of(replace(tensor, shape=(row_count, tensor.shape[-1])))
    return as_floats(matrix.read(0, torch.arange(row_count))).view(tensor.shape)


def with_scales(source: Source, scales: Tensor) -> Source:
    """Return a source that has row scales, with each expert's matrix multiplied by its scale."""
    by_expert = scales.flatten().expand(source.experts)

    def read(expert: int, rows: Tensor) -> Rows:
        unscaled = source.read(expert, rows)
        assert isinstance(unscaled, Quantized) and unscaled.row_scales is not None
        return replace(unscaled, row_scales=unscaled.row_scales * by_expert[expert])

    return replace(source, read=read)


def report_widened(tensors: Iterable[GgufTensor]) -> None:
    """Log what it costs in memory to hold as floats the tensors that cannot stay narrow."""
    widened = [t for t in tensors if t.type not in FLOAT_TYPES and t.type not in BLOCK_TYPES]
    if not widened:
        return
    types = ", ".join(sorted({tensor.type.name for tensor in widened}))
    stored_mib = sum(tensor.nbytes for tensor in widened) / 2**20
    float_mib = sum(2 * prod(tensor.shape) for tensor in widened) / 2**20
    _warn_once(
        f"{widened[0].path.name} has {len(widened)} tensors of types without kernels ({types}). "
        f"They load as floats, which at 16 bits take {float_mib:,.1f} MiB "
        f"in place of the file's {stored_mib:,.1f} MiB"
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


@cache
def _can_dequantise(kind: Type) -> bool:
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.quants.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
