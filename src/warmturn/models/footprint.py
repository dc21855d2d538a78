"""Works out how much memory a model's weights will take, before any of them is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warmturn.models.layers import is_experts
from warmturn.ops.backend import AT_LEAST_INT8, UNQUANTIZED
from warmturn.ops.quantized import Format
from warmturn.ops.rounding import BITS, rounded_format
from warmturn.ops.weights import Weight

# A file also holds what is not loaded, such as a vision tower. At least this much of it is.
_LOADED_FRACTION = 0.9


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes, for each value of `--quantization`. They err on the low side."""

    name: str  # of the model, for messages
    total: Mapping[str | None, int]
    # The part of `total` that is in experts. It is None if only the files' sizes are known.
    experts: Mapping[str | None, int] | None
    is_quantised: bool  # whether the checkpoint itself is
    # Other names under which the same model can be had, each with its size.
    alternatives: Mapping[str, int] = field(default_factory=dict)

    def times(self, ranks: int) -> "Footprint":
        """Return the footprint of this many ranks together, if this is that of one."""
        total = {choice: size * ranks for choice, size in self.total.items()}
        experts = self.experts and {choice: size * ranks for choice, size in self.experts.items()}
        return replace(self, total=total, experts=experts)


class _Matrix(NamedTuple):
    value: Weight | Tensor
    least_bits: int  # as for `Backend.projection`
    is_experts: bool


def footprint_of_files(
    name: str,
    narrow_bytes: int,
    float_count: int = 0,
    alternatives: Mapping[str, int] | None = None,
) -> Footprint:
    """Return the footprint of files that have `narrow_bytes` of quantised weights, and floats."""
    narrow = int(narrow_bytes * _LOADED_FRACTION)
    count = int(float_count * _LOADED_FRACTION)
    total: dict[str | None, int] = {None: narrow + count * 2}  # they may run in a 16-bit type
    for choice, bits in BITS.items():
        total[choice] = narrow + rounded_format(bits).nbytes(1, count)
    others = {other: int(size * _LOADED_FRACTION) for other, size in (alternatives or {}).items()}
    return Footprint(name, total, None, is_quantised=narrow_bytes > 0, alternatives=others)


def footprint_of(name: str, hf_model: Any) -> Footprint:
    """Return the footprint of transformers' model, with or without its weights attached."""
    matrices = list(_matrices(hf_model))
    counted = {id(matrix.value) for matrix in matrices}
    rest = sum(weight.nbytes for weight in hf_model.parameters() if id(weight) not in counted)
    total: dict[str | None, int] = {}
    experts: dict[str | None, int] = {}
    for quantization, bits in ({None: UNQUANTIZED} | BITS).items():
        sizes = [(matrix, _size(matrix, bits)) for matrix in matrices]
        total[quantization] = rest + sum(size for _, size in sizes)
        experts[quantization] = sum(size for matrix, size in sizes if matrix.is_experts)
    weights = [matrix.value for matrix in matrices if isinstance(matrix.value, Weight)]
    formats = {source.format for weight in weights for source in weight.sources}
    is_quantised = any(isinstance(format, Format) for format in formats)
    return Footprint(name, total, experts, is_quantised)


def _matrices(hf_model: Any) -> Iterator[_Matrix]:
    head = hf_model.lm_head
    for module in hf_model.modules():
        if is_experts(module):
            for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
                yield _Matrix(getattr(module, name), 0, is_experts=True)
        elif isinstance(module, nn.Linear):
            yield _Matrix(module.weight, AT_LEAST_INT8 if module is head else 0, is_experts=False)
        elif isinstance(module, nn.Embedding) and module.weight is not head.weight:
            yield _Matrix(module.weight, UNQUANTIZED, is_experts=False)


def _size(matrix: _Matrix, bits: int) -> int:
    """Return a matrix's size once its float rows are quantised to `bits`."""
    bits = max(bits, matrix.least_bits)
    if isinstance(matrix.value, Tensor):
        return _float_size(tuple(matrix.value.shape), matrix.value.dtype, bits)
    size = 0
    for part in matrix.value.parts():
        source = part.source
        is_float = isinstance(source.format, torch.dtype)
        size += _float_size(source.shape, source.format, bits) if is_float else source.nbytes
    return size


def _float_size(shape: tuple[int, ...], dtype: Any, bits: int) -> int:
    if bits == UNQUANTIZED:
        return prod(shape) * int(dtype.itemsize)
    return rounded_format(bits).nbytes(prod(shape[:-1]), shape[-1])
