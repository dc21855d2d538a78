"""A tensor in a file, which is read only when it is needed, and only as far."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from warmturn.models.advice import damaged
from warmturn.ops.weights import Source, Weight

# A checkpoint's tensors, by the names that they have in safetensors files of that model. Matrices
# and stacks of them are a `Weight`. Small tensors may be given as they are.
Weights = Mapping[str, Weight | Tensor]


@dataclass(frozen=True)
class FileTensor:
    """Says where a contiguous tensor is. Reads copy, since mapped pages would stay resident."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        """Whether it is a float of 16 bits or more, whose values need no scales."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def read(self) -> Tensor:
        return self._read_bytes(0, self.nbytes).view(self.dtype).view(self.shape)

    def read_rows(self, expert: int, rows: Tensor) -> Tensor:
        """Return some rows of one matrix of [..., rows, columns], as `Source.read` does."""
        *_, outputs, columns = self.shape
        row_bytes = columns * self.dtype.itemsize
        first = int(rows.min())
        count = int(rows.max()) + 1 - first
        data = self._read_bytes((expert * outputs + first) * row_bytes, count * row_bytes)
        data = data.view(count, row_bytes)
        if not rows.equal(torch.arange(first, first + count)):
            data = data[rows - first]
        return data.view(self.dtype)

    def as_source(self) -> Source:
        """Return a float matrix, or a stack of them, as a source of rows."""
        return Source(self.name, self.shape, self.dtype, self.read_rows)

    def as_value(self) -> Weight | Tensor:
        """Return a float tensor as `Weights` holds it. Only a small one is read."""
        # A depthwise convolution, [channels, 1, width], is not a stack of matrices.
        is_matrix = len(self.shape) == 2 or (len(self.shape) == 3 and self.shape[1] > 1)
        return Weight.of(self.as_source()) if is_matrix and self.nbytes else self.read()

    def _read_bytes(self, start: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        with self.path.open("rb") as stream:
            stream.seek(self.offset + start)
            if stream.readinto(data.numpy().data) < size:
                raise damaged(f"{self.path} is truncated: it ends within {self.name}")
        return data
