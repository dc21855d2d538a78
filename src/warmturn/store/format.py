"""The bytes of a stored object, version 1. The disk and remote tiers both use this format.

An object is its header followed by its state. The header is the fixed fields, then the tokens as
int32, then a checksum of both. The state's checksum is one of the fixed fields. Checksums are
XXH3-128, and numbers are little-endian.
"""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

from warmturn.core.commands import Record
from warmturn.core.spec import StateClass

VERSION = 1
_MAGIC = b"warmturn"
# A class is stored as its index here, so the order must not change.
_KINDS = (StateClass.FULL, StateClass.WINDOW, StateClass.RECURRENT)
# Magic, version, class, start, end, token count, state bytes, key, root, parent, state checksum.
_FIELDS = struct.Struct("<8sHHIIIQ32s32s32s16s")
_TOKEN_BYTES = 4
_CHECKSUM_BYTES = 16
_POSITION_LIMIT = 2**31  # positions must fit an int32
_MAX_TOKENS = 2**24  # in one object, which is far more than any model's context

Bytes = NDArray[np.uint8]


class DamagedError(Exception):
    """A stored object is not what was written."""


class Header(NamedTuple):
    record: Record
    state_checksum: bytes


def encode_header(record: Record, state: Bytes) -> bytes:
    """Return all the bytes that precede `state` in its stored object."""
    fields = _FIELDS.pack(
        _MAGIC,
        VERSION,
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
    content = fields + record.tokens.astype("<i4").tobytes()
    return content + xxh3_128_digest(content)


def read_header(file: BinaryIO, size: int) -> Header:
    """Read and check the header of an object of `size` bytes, leaving `file` at the state."""
    fields = file.read(_FIELDS.size)
    if len(fields) < _FIELDS.size:
        raise DamagedError("the header is cut short")
    magic, version, kind, start, end, token_count, nbytes, key, root, parent, state_checksum = (
        _FIELDS.unpack(fields)
    )
    if magic != _MAGIC or version != VERSION:
        raise DamagedError(f"not an object of format {VERSION}")
    if size != _FIELDS.size + _TOKEN_BYTES * token_count + _CHECKSUM_BYTES + nbytes:
        raise DamagedError("its length is not what its header says")
    # A checksum shows only that a header is as it was written, and not that it makes sense.
    if (
        kind >= len(_KINDS)
        or not start <= end < _POSITION_LIMIT
        or token_count > min(end - start, _MAX_TOKENS)
    ):
        raise DamagedError("its header describes no possible object")
    token_bytes = file.read(_TOKEN_BYTES * token_count)
    if file.read(_CHECKSUM_BYTES) != xxh3_128(fields + token_bytes).digest():
        raise DamagedError("the header fails its checksum")
    tokens = np.frombuffer(token_bytes, "<i4").astype(np.int32)
    record = Record(key, root, parent, _KINDS[kind], start, end, tokens, nbytes)
    return Header(record, state_checksum)


def read_state(file: BinaryIO, size: int, expected: Record, into: Bytes) -> None:
    """Read an object's state, checking that it is intact and is the object that was asked for."""
    record, state_checksum = read_header(file, size)
    if record.key != expected.key or record.nbytes != expected.nbytes:
        raise DamagedError("it is another object")
    bytes_read = file.readinto(into.data)  # type: ignore[attr-defined]
    if bytes_read != record.nbytes or xxh3_128_digest(into.data) != state_checksum:
        raise DamagedError("the state fails its checksum")
