"""The two codecs behind one interface, and the choice between them."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from warmturn.core.commands import Record
from warmturn.errors import describe
from warmturn.store import format
from warmturn.store.extents import CPU, Extents, empty_bytes, joined_on
from warmturn.store.packing import byte_planes, exponents
from warmturn.store.packing.runs import Run

log = logging.getLogger(__name__)


class Packed(NamedTuple):
    """An object's state in packed form."""

    codec: "Codec"
    data: Tensor | Extents
    blocks: Sequence[exponents.Block] = ()  # what `ExponentCodec` needs to read the data

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


# An object's state, raw or packed, as it passes between tiers.
State = Tensor | Extents | Packed


class Codec(Hashable, Protocol):
    """Packs and unpacks state. It is thread-safe, and moves its input to `device` if need be."""

    device: torch.device  # where it works, and where its results lie

    def pack(self, raw: Tensor | Extents, runs: Sequence[Run]) -> Packed | None:
        """Return the packed state, or None unless that is smaller than the raw state."""

    def unpack(self, packed: Packed, nbytes: int) -> Tensor:
        """Return the `nbytes` of raw state, or raise `format.DamagedError`."""


class ZstdCodec:
    """Implements `Codec` with `byte_planes`, on one core."""

    device = CPU

    def pack(self, raw: Tensor | Extents, runs: Sequence[Run]) -> Packed | None:
        spans = [(run.nbytes, run.dtype.itemsize) for run in runs]
        data = byte_planes.pack(joined_on(CPU, raw).numpy(), spans)
        return None if data is None else Packed(self, torch.from_numpy(data))

    def unpack(self, packed: Packed, nbytes: int) -> Tensor:
        raw = empty_bytes(nbytes)
        byte_planes.unpack(joined_on(CPU, packed.data).numpy(), raw.numpy())
        return raw


class ExponentCodec:
    """Implements `Codec` with `exponents`, on the calling thread's current stream."""

    def __init__(
        self, device: torch.device, unpacker: exponents.BlockUnpacker = exponents.unpack_block
    ) -> None:
        self.device = device
        self._unpacker = unpacker

    def pack(self, raw: Tensor | Extents, runs: Sequence[Run]) -> Packed | None:
        result = exponents.pack(joined_on(self.device, raw), runs)
        return None if result is None else Packed(self, *result)

    def unpack(self, packed: Packed, nbytes: int) -> Tensor:
        raw = empty_bytes(nbytes, self.device)
        exponents.unpack(joined_on(self.device, packed.data), packed.blocks, raw, self._unpacker)
        return raw


# The disk and remote tiers always use this one.
ZSTD = ZstdCodec()


@cache  # tiers pass packed bytes through only if they have the same codec
def memory_codec(device: torch.device) -> Codec:
    """Return the codec of the packed tier and the host tier, for a model on `device`.

    A CPU unpacks far more slowly than a GPU's link carries raw bytes, so a GPU does its own.
    """
    if device.type == "cpu":
        return ZSTD
    if device.type == "cuda" and find_spec("triton"):
        return triton_codec(device)
    return ExponentCodec(device)


def triton_codec(device: torch.device) -> ExponentCodec:
    """Return a codec that unpacks with Triton's kernels, if they pass a trial on this machine."""
    try:
        from warmturn.store.packing import kernels

        codec = ExponentCodec(device, kernels.unpack_block)
        if all(_round_trips(codec, raw, run) for raw, run in _trials(device)):
            return codec
        problem = "the result is wrong"
    except Exception as error:  # Triton needs a C compiler, and fails in many ways without one
        problem = describe(error)
    log.warning("unpacking with torch, which is slower, since Triton failed: %s", problem)
    return ExponentCodec(device)


def _trials(device: torch.device) -> Iterator[tuple[Tensor, Run]]:
    """Yield state for each type and each width of code, so that all the kernels are compiled."""
    normal, spread = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.bfloat16, torch.float32):
        for numbers in (normal, normal * (2 * spread).exp()):
            yield numbers.to(device, dtype).view(torch.uint8).view(-1), Run(0, dtype, 64, 128)


def _round_trips(codec: Codec, raw: Tensor, run: Run) -> bool:
    packed = codec.pack(raw, [run])
    return packed is not None and torch.equal(codec.unpack(packed, len(raw)), raw)


def to_stored(state: State) -> format.Bytes:
    """Return the bytes that follow the header in an object of the disk or the remote tier."""
    if isinstance(state, Packed):
        assert state.codec is ZSTD
        state = state.data
    return joined_on(CPU, state).numpy()


def from_stored(record: Record, stored: format.Bytes) -> State:
    """Return the state that `to_stored` gave these bytes for."""
    data = torch.from_numpy(stored)
    return Packed(ZSTD, data) if format.version_of(record, stored) == format.PACKED else data
