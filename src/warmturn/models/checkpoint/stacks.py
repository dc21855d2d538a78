"""Puts experts' matrices together and transposes them, without reading any."""

import hashlib
import logging
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.ops.weights import Rows, Source, Weight, as_floats

_log = logging.getLogger(__name__)


def stack(matrices: Sequence[Weight], name: str) -> Weight:
    """Return [experts, outputs, inputs] from matrices of one shape. `name` is only for messages."""
    sources = [_as_one_source(matrix) for matrix in matrices]
    if len({source.format for source in sources}) > 1:
        # A kernel takes one format for all of a layer's experts. Every value fits in a float.
        _log.warning("The experts of %s differ in format, so they are kept as floats.", name)
        sources = [source.converted(torch.float32, as_floats) for source in sources]
    names = [source.name for source in sources]
    stack_name = f"stack {hashlib.sha256(repr(names).encode()).hexdigest()}" if all(names) else None
    first = sources[0]
    shape = (len(sources), *first.shape)
    return Weight.of(
        Source(stack_name, shape, first.format, lambda expert, rows: sources[expert].read(0, rows))
    )


def transposed(tensor: FileTensor) -> Weight:
    """Return [experts, outputs, inputs] from a float stack that has its inputs first."""
    return transposed_source(tensor.as_source())


def transposed_source(source: Source) -> Weight:
    """As `transposed`, for a stack that is already a source of rows."""
    experts, inputs, outputs = source.shape

    # Each output's weights are spread over the whole matrix, so it is kept between reads.
    @lru_cache(maxsize=1)
    def matrix(expert: int) -> Tensor:
        rows = source.read(expert, torch.arange(inputs))
        assert isinstance(rows, Tensor)
        return rows.T

    def read(expert: int, rows: Tensor) -> Tensor:
        return matrix(expert)[rows].contiguous()

    name = source.name and f"{source.name} transposed"
    return Weight.of(Source(name, (experts, outputs, inputs), source.format, read))


def _as_one_source(matrix: Weight) -> Source:
    first, *others = matrix.sources
    if not others and matrix.is_in_order:
        return first
    part, *other_parts = matrix.parts()
    if not other_parts:
        return part.source

    def read(expert: int, rows: Tensor) -> Rows:
        return matrix.take(rows).floats()

    return Source(None, matrix.shape, torch.float32, read)
