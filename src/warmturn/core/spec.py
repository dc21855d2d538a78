"""What state a model keeps, described without tensors or family names."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
# A block table: page ids, one row for each block of `page_tokens` positions. Position p lies at
# offset `p % page_tokens` of its block's page. A class with more parts than one page can hold takes
# several columns.
PageTable = NDArray[np.int64]
DType = Literal["float32", "bfloat16", "float16"]


class StateClass(StrEnum):
    """The three classes of state. Stored keys depend on these values."""

    FULL = "full"  # KV that every later token attends to
    WINDOW = "window"  # KV of sliding-window layers, which only the next few tokens need
    RECURRENT = "recurrent"  # a state of fixed size, which each token updates in place


@dataclass(frozen=True)
class Part:
    """One tensor of one layer's state. `shape` is per token for KV, per sequence otherwise."""

    layer: int
    name: str
    kind: StateClass
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * (4 if self.dtype == "float32" else 2)


@dataclass(frozen=True)
class StateSpec:
    """All of a model's state. A window layer sees `window` tokens, its own included."""

    parts: tuple[Part, ...]
    window: int = 0

    def of(self, kind: StateClass) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.kind is kind)

    def nbytes(self, kind: StateClass) -> int:
        """Bytes per token for the KV classes, and per snapshot for recurrent state."""
        return sum(part.nbytes for part in self.of(kind))
