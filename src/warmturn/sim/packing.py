"""What packing gains and costs in a simulated tier. docs/benchmarks.md has the measurements."""

from collections.abc import Mapping
from typing import NamedTuple

from warmturn.core.spec import Part, StateClass, StateSpec

# Packed over raw size, by the type of the state: for KV, and for recurrent state.
_Ratios = Mapping[str, tuple[float, float]]
_CPU_RATIOS: _Ratios = {
    "bfloat16": (0.68, 0.71),
    "float16": (0.86, 0.86),
    "float32": (0.84, 0.85),
    "float8_e4m3fn": (0.83, 0.83),
}
_GPU_RATIOS: _Ratios = {"bfloat16": (0.71, 0.76), "float32": (0.85, 0.88)}
_PACK_OVER_UNPACK = 1.7  # with either codec, packing takes about this many times as long


class Codec(NamedTuple):
    ratios: Mapping[StateClass, float]
    unpack_rate: float  # raw bytes a second

    def seconds(self, raw_bytes: int, is_packing: bool) -> float:
        return raw_bytes / self.unpack_rate * (_PACK_OVER_UNPACK if is_packing else 1)


def codec_for(spec: StateSpec, on_cpu: bool, unpack_rate: float, ratio: float | None) -> Codec:
    """Return a codec with the measured ratio for each class of a model's state, or with `ratio`."""
    measured = _CPU_RATIOS if on_cpu else _GPU_RATIOS
    ratios = {}
    for kind in StateClass:
        if parts := [part.in_snapshot for part in spec.of(kind)]:
            packed = sum(part.nbytes * _ratio_of(part, measured) for part in parts)
            ratios[kind] = ratio or packed / sum(part.nbytes for part in parts)
    return Codec(ratios, unpack_rate)


def _ratio_of(part: Part, measured: _Ratios) -> float:
    of_kv, of_recurrent = measured.get(part.dtype, (1.0, 1.0))
    return of_recurrent if part.kind is StateClass.RECURRENT else of_kv
