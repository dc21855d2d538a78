"""Parses the header of one GGUF file: its metadata, and where its tensors are.

The `gguf` package's own reader makes several arrays for every token of the vocabulary, which takes
many seconds and hundreds of megabytes. Here a value stays as bytes until it is asked for.
"""

import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
)

from warmturn.models.advice import damaged, unsupported
from warmturn.models.checkpoint.faults import refuse_placeholder

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # they differ only in that the third allows big-endian files
_MAX_DIMENSIONS = 4
# A header with a large vocabulary takes about 16 MiB.
_FIRST_READ_BYTES = 1 << 20
_MAX_STREAMED_BYTES = 1 << 28
_UINT32 = struct.Struct("<I")
_UINT64 = struct.Struct("<Q")
_NUMBER_TYPES = {
    kind.value: np.dtype(number) for kind, number in GGUFReader.gguf_scalar_to_np.items()
}


@dataclass(frozen=True)
class GgufTensor:
    """Says where a tensor is, and how it is stored."""

    name: str
    path: Path
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: GGMLQuantizationType

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes


class Metadata(Mapping[str, Any]):
    """Maps each key to a number, a boolean, a string or a list of them.

    Every lookup decodes the value again, so that a vocabulary's strings are not kept in memory.
    """

    def __init__(self, path: Path, encoded: dict[str, bytes]) -> None:
        self._path = path
        self._encoded = encoded

    def __getitem__(self, key: str) -> Any:
        try:
            return _Cursor(self._encoded[key]).value()
        except UnicodeDecodeError as error:
            raise damaged(f"{self._path} is damaged: its {key} is not UTF-8") from error

    def __contains__(self, key: object) -> bool:
        return key in self._encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)


def read_header(path: Path) -> tuple[Metadata, list[GgufTensor]]:
    """Return a file's metadata and tensors, having checked that the file holds all their bytes."""
    refuse_placeholder(path)
    with path.open("rb") as stream:
        _check_signature(path, stream.read(8))
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                metadata, tensors = _parse(path, _Cursor(data, position=8))
            except EOFError as error:
                raise damaged(f"{path} is truncated: it ends within its header") from error
            except ValueError as error:
                raise damaged(f"{path} is damaged: {error}") from error
            size = len(data)
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if size < needed:
        raise damaged(f"{path} is truncated: it has {size:,} of {needed:,} bytes")
    return metadata, tensors


def read_streamed_header(path: Path, stream: BinaryIO) -> tuple[Metadata, list[GgufTensor]]:
    """Return the header of a file that is not on this machine. `path` is only for messages."""
    data = stream.read(_FIRST_READ_BYTES)
    _check_signature(path, data[:8])
    while True:
        try:
            return _parse(path, _Cursor(data, position=8))
        except EOFError as error:
            more = stream.read(len(data)) if len(data) < _MAX_STREAMED_BYTES else b""
            if not more:
                raise damaged(f"{path} is damaged: its header does not end") from error
            data += more
        except ValueError as error:
            raise damaged(f"{path} is damaged: {error}") from error


def _check_signature(path: Path, start: bytes) -> None:
    if not start.startswith(_MAGIC):
        raise damaged(f"{path} is not a GGUF file: it starts with {start!r}")
    if len(start) < 8:
        raise damaged(f"{path} is truncated: it ends within its header")
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        raise unsupported(f"{path} is big-endian, which is not supported")
    version = int.from_bytes(start[4:], "little")
    if version not in _VERSIONS:
        raise unsupported(f"{path} is GGUF version {version}, and only 2 and 3 are supported")


def _parse(path: Path, cursor: "_Cursor") -> tuple[Metadata, list[GgufTensor]]:
    tensor_count = cursor.uint64()
    key_count = cursor.uint64()
    encoded = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in encoded:
            raise ValueError(f"it has the key {key!r} twice")
        encoded[key] = cursor.encoded_value()
    metadata = Metadata(path, encoded)

    entries = [_tensor_entry(path, cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    data_start = cursor.position + -cursor.position % alignment
    tensors = [
        GgufTensor(name, path, data_start + offset, shape, kind)
        for name, offset, shape, kind in entries
    ]
    return metadata, tensors


def _tensor_entry(
    path: Path, cursor: "_Cursor"
) -> tuple[str, int, tuple[int, ...], GGMLQuantizationType]:
    """Return a tensor's name, its offset from the start of the data, its shape and its type."""
    name = cursor.string()
    dimensions = cursor.uint32()
    if dimensions > _MAX_DIMENSIONS:
        raise ValueError(f"{name!r} has {dimensions} dimensions")
    shape = tuple(reversed([cursor.uint64() for _ in range(dimensions)])) or (1,)
    number = cursor.uint32()
    if number not in GGML_QUANT_SIZES:
        raise unsupported(
            f"{path} stores {name} as type number {number}, which the gguf package does not know"
        )
    kind = GGMLQuantizationType(number)
    block_size, _ = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block_size:
        raise ValueError(f"{name!r} has the shape {shape}, which {kind.name} cannot hold")
    return name, cursor.uint64(), shape, kind


class _Cursor:
    """Reads GGUF's little-endian values in turn. It raises EOFError where the data ends."""

    def __init__(self, data: bytes | mmap.mmap, position: int = 0) -> None:
        self._data = data
        self.position = position

    def uint32(self) -> int:
        return int.from_bytes(self._take(_UINT32.size), "little")

    def uint64(self) -> int:
        return int.from_bytes(self._take(_UINT64.size), "little")

    def string(self) -> str:
        return self._take(self.uint64()).decode()

    def value(self) -> Any:
        """Read a type and a value of it."""
        is_array, kind, count = self._value_type()
        if kind == GGUFValueType.STRING:
            items = [self._data[start:end].decode() for start, end in self._string_spans(count)]
        else:
            number = _NUMBER_TYPES[kind]
            items = np.frombuffer(self._take(count * number.itemsize), number).tolist()
        return items if is_array else items[0]

    def encoded_value(self) -> bytes:
        """Pass over a type and a value of it, and return their bytes."""
        start = self.position
        _, kind, count = self._value_type()
        if kind == GGUFValueType.STRING:
            for _ in self._string_spans(count):
                pass
        else:
            self._take(count * _NUMBER_TYPES[kind].itemsize)
        return self._data[start : self.position]

    def _value_type(self) -> tuple[bool, int, int]:
        """Return whether the value is an array, the type of its items, and how many there are."""
        kind = self.uint32()
        count = 1
        if is_array := kind == GGUFValueType.ARRAY:
            kind = self.uint32()
            count = self.uint64()
        if kind != GGUFValueType.STRING and kind not in _NUMBER_TYPES:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return is_array, kind, count

    def _string_spans(self, count: int) -> Iterator[tuple[int, int]]:
        # This runs for every token and merge, so it calls no other method.
        data = self._data
        size = len(data)
        end = self.position
        for _ in range(count):
            start = end + _UINT64.size
            if start > size:
                raise EOFError
            end = start + _UINT64.unpack_from(data, end)[0]
            if end > size:
                raise EOFError
            yield start, end
        self.position = end

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self._data):
            raise EOFError
        return self._data[start : self.position]
