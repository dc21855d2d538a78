"""The bytes of a stored object, as the disk and remote tiers both keep it.

An object is its header followed by its state. The header is the fixed fields, then the tokens as
int32, then a checksum of both. The state's checksum is one of the fixed fields. Checksums are
XXH3-128, and numbers are little-endian.

In format 1 the state is raw. In format 2 it is packed by `packing.byte_planes`, and its packed size
is one more fixed field. A raw object is always written in format 1, which every release can read.

One rank's part of an object has the same bytes, but for the seed of its header's checksum.
"""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from warmturn.core.commands import Record
from warmturn.core.spec import StateClass
from warmturn.store.parts import WHOLE, Part

RAW = 1
PACKED = 2
VERSIONS = (RAW, PACKED)
# The folder, in a cache folder, that holds the objects of both formats.
ROOT = "v1"
_MAGIC = b"warmturn"
# A class is stored as its index here, so the order must not change.
_KINDS = (StateClass.FULL, StateClass.WINDOW, StateClass.RECURRENT)
# Magic, version, class, start, end, token count, state bytes, key, root, parent, state checksum.
_FIELDS = struct.Struct("<8sHHIIIQ32s32s32s16s")
_PACKED_SIZE = struct.Struct("<Q")
_TOKEN_BYTES = 4
_CHECKSUM_BYTES = 16
_POSITION_LIMIT = 2**31  # positions must fit an int32
_MAX_TOKENS = 2**24  # in one object, which is far more than any model's context

Bytes = NDArray[np.uint8]


class DamagedError(Exception):
    """A stored object is not what was written."""


class Header(NamedTuple):
    record: Record
    state_checksum: bytes  # of the state as it is stored
    packed_bytes: int | None  # None in format 1


def version_of(record: Record, state: Bytes) -> int:
    """Return the format for `state`, which is packed if it is shorter than the record says."""
    return PACKED if len(state) < record.nbytes else RAW


def encode_header(record: Record, state: Bytes, part: Part = WHOLE) -> bytes:
    """Return all the bytes that precede `state`, raw or packed, in its stored object."""
    version = version_of(record, state)
    fields = _FIELDS.pack(
        _MAGIC,
        version,
        _KINDS.index(record.kind),
        record.start,
        record.end,
        len(record.tokens),
        record.nbytes,
        record.key,
        record.root,
        record.parent,
        xxh3_128_digest(state.data),
    )
    if version == PACKED:
        fields += _PACKED_SIZE.pack(len(state))
    content = fields + record.tokens.astype("<i4").tobytes()
    return content + xxh3_128_digest(content, part.seed)


def read_header(
    file: BinaryIO, size: int, expected_version: int = RAW, part: Part = WHOLE
) -> Header:
    """Read and check the header of an object of `size` bytes, leaving `file` at the state."""
    fields_size = _FIELDS.size + (_PACKED_SIZE.size if expected_version == PACKED else 0)
    fields = file.read(fields_size)
    if len(fields) < fields_size:
        raise DamagedError("the header is cut short")
    magic, version, kind, start, end, token_count, nbytes, key, root, parent, state_checksum = (
        _FIELDS.unpack_from(fields)
    )
    if magic != _MAGIC or version != expected_version:
        raise DamagedError(f"not an object of format {expected_version}")
    packed_bytes = None
    stored_bytes = nbytes
    if version == PACKED:
        [packed_bytes] = _PACKED_SIZE.unpack_from(fields, _FIELDS.size)
        stored_bytes = packed_bytes
    if size != fields_size + _TOKEN_BYTES * token_count + _CHECKSUM_BYTES + stored_bytes:
        raise DamagedError("its length is not what its header says")
    # A checksum shows only that a header is as it was written, and not that it makes sense.
    if (
        kind >= len(_KINDS)
        or not start <= end < _POSITION_LIMIT
        or token_count > min(end - start, _MAX_TOKENS)
        or (version == PACKED and not 0 < stored_bytes < nbytes)
    ):
        raise DamagedError("its header describes no possible object")
    token_bytes = file.read(_TOKEN_BYTES * token_count)
    if file.read(_CHECKSUM_BYTES) != xxh3_128_digest(fields + token_bytes, part.seed):
        raise DamagedError("the header fails its checksum")
    tokens = np.frombuffer(token_bytes, "<i4").astype(np.int32)
    record = Record(key, root, parent, _KINDS[kind], start, end, tokens, nbytes)
    return Header(record, state_checksum, packed_bytes)


def read_state(file: BinaryIO, size: int, expected: Record, into: Bytes) -> None:
    """Read a raw object's state, checking that it is intact and is the one that was asked for."""
    _read_checked(file, read_header(file, size), expected, into)


def read_stored(
    file: BinaryIO, size: int, expected: Record, version: int, part: Part = WHOLE
) -> Bytes:
    """Return an object's state as it is stored, raw or packed, with the checks of `read_state`."""
    header = read_header(file, size, version, part)
    # The header is not trusted with the size of an allocation.
    stored = np.empty(min(header.packed_bytes or expected.nbytes, expected.nbytes), np.uint8)
    _read_checked(file, header, expected, stored)
    return stored


def _read_checked(file: BinaryIO, header: Header, expected: Record, into: Bytes) -> None:
    if header.record.key != expected.key or header.record.nbytes != expected.nbytes:
        raise DamagedError("it is another object")
    bytes_read = file.readinto(into.data)  # type: ignore[attr-defined]
    if bytes_read != len(into) or xxh3_128_digest(into.data) != header.state_checksum:
        raise DamagedError("the state fails its checksum")
