"""What state a model keeps, described without tensors or family names."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
DType = Literal["float32", "bfloat16", "float16"]


class StateClass(StrEnum):
    FULL = "full"
    WINDOW = "window"
    RECURRENT = "recurrent"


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
