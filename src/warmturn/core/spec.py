"""What state a model keeps, described without tensors or family names."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import prod
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
# A block table: page ids, one row for each block of `page_tokens` positions. Position p lies at
# offset `p % page_tokens` of its block's page. A class with more parts than one page can hold takes
# several columns.
PageTable = NDArray[np.int64]
DType = Literal["float32", "bfloat16", "float16"]
# Narrow state has a code of one byte for each value, and scales. These are torch's names.
NarrowDType = Literal["int8", "float8_e4m3fn"]
# Bytes in another engine's format, which is only simulated. Any scales are counted in the shape.
OpaqueDType = Literal["uint8"]
CountDType = Literal["int32"]

# A narrow tensor's codes are followed by its scales, one bfloat16 for each vector along its last
# dimension. Its whole size is a multiple of this.
NARROW_ALIGN = 8
SCALE_BYTES = 2

_NARROW_DTYPES = get_args(NarrowDType)
_WIDE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int32": 4}
# The types for the values of `Settings.kv_cache_dtype`.
_KV_DTYPES: dict[str, NarrowDType] = {"fp8": "float8_e4m3fn", "int8": "int8"}


def scales_offset(codes: int) -> int:
    """Return the byte at which the scales begin, in a narrow tensor with this many codes."""
    return codes + codes % SCALE_BYTES


class StateClass(StrEnum):
    """The three classes of state. Stored keys depend on these values."""

    FULL = "full"  # KV that every later token attends to
    WINDOW = "window"  # KV of sliding-window layers, which only the next few tokens need
    RECURRENT = "recurrent"  # a state of fixed size, which each token updates in place


class ScanInputs(NamedTuple):
    """What the shape of a scan's state does not tell about its inputs."""

    key_heads: int  # several heads may share a key
    by_channel: bool = False  # whether each channel of a key has a decay of its own


@dataclass(frozen=True)
class Part:
    """One tensor of one layer's state. `shape` is per token for KV, per sequence otherwise."""

    layer: int
    name: str
    kind: StateClass
    shape: tuple[int, ...]
    dtype: DType | NarrowDType | OpaqueDType | CountDType
    # The type of a recurrent part in a snapshot, if that is narrower than in a slot.
    snapshot_dtype: NarrowDType | None = None
    # Only for the state of a scan. It sizes the scan's buffer, and is no property of stored state.
    scan_inputs: ScanInputs | None = field(default=None, compare=False, repr=False)
    # With `--layer-split`, each rank keeps another layer here. This is how many layers that makes.
    # It is 0 for a drafter's window KV that adds nothing to a replay.
    layers: int = 1

    @property
    def is_narrow(self) -> bool:
        return self.dtype in _NARROW_DTYPES

    @property
    def value_bytes(self) -> int:
        """Its size without any scales."""
        return prod(self.shape) * _WIDE_BYTES.get(self.dtype, 1)

    @property
    def nbytes(self) -> int:
        if not self.is_narrow:
            return self.value_bytes
        end = scales_offset(self.value_bytes) + prod(self.shape[:-1]) * SCALE_BYTES
        return end + -end % NARROW_ALIGN

    @property
    def in_snapshot(self) -> "Part":
        """This recurrent part as a snapshot holds it."""
        return replace(self, dtype=self.snapshot_dtype) if self.snapshot_dtype else self


@dataclass(frozen=True)
class StateSpec:
    """All of a model's state. A window layer sees `window` tokens, its own included."""

    parts: tuple[Part, ...]
    window: int = 0

    def of(self, kind: StateClass) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.kind is kind)

    def nbytes(self, kind: StateClass) -> int:
        """Bytes per token for the KV classes, and per sequence for recurrent state."""
        return sum(part.nbytes for part in self.of(kind))

    def narrowed(self, kv_cache_dtype: str = "auto", snapshot_dtype: str = "auto") -> "StateSpec":
        """Return the same state, kept as these two fields of `Settings` ask.

        A snapshot rounds only the scans' matrices. Its other parts are the last few inputs of
        convolutions, which are small, and which the next tokens depend on most.
        """
        parts = []
        for part in self.parts:
            if part.kind is not StateClass.RECURRENT and kv_cache_dtype != "auto":
                parts.append(replace(part, dtype=_KV_DTYPES[kv_cache_dtype]))
            elif part.name == "scan" and snapshot_dtype == "int8":
                parts.append(replace(part, snapshot_dtype="int8"))
            else:
                parts.append(part)
        return replace(self, parts=tuple(parts))

    @property
    def approximations(self) -> tuple[str, ...]:
        """A name for each way in which this state is rounded. Replies and stored keys have them."""
        dtypes = {part.dtype for part in self.parts}
        names = [f"kv_cache_{name}" for name, dtype in _KV_DTYPES.items() if dtype in dtypes]
        if any(part.snapshot_dtype for part in self.parts):
            names.append("snapshot_int8")
        return tuple(names)
