"""Version 1 of a stored object: a fixed header, the tokens, then the state's bytes.

Numbers are little-endian. One XXH3-128 sum covers the header and tokens, and another the state.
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
_KINDS = (StateClass.FULL, StateClass.WINDOW, StateClass.RECURRENT)
# Magic, version, class, start, end, token count, state bytes, key, root, parent, the state's sum.
_FIELDS = struct.Struct("<8sHHIIIQ32s32s32s16s")
_SUM_BYTES = 16
_MOST_TOKENS = 2**24  # in one object, which is far past any model's context

Bytes = NDArray[np.uint8]


class DamagedError(Exception):
    """An object is not what was written."""


class Header(NamedTuple):
    record: Record
    state_sum: bytes


def encode_header(record: Record, state: Bytes) -> bytes:
    head = _FIELDS.pack(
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
    head += record.tokens.astype("<i4").tobytes()
    return head + xxh3_128_digest(head)


def read_header(file: BinaryIO, size: int) -> Header:
    """Read and check the header of an object of `size` bytes."""
    head = file.read(_FIELDS.size)
    if len(head) < _FIELDS.size:
        raise DamagedError("the header is cut short")
    magic, version, kind, start, end, count, nbytes, key, root, parent, state_sum = _FIELDS.unpack(
        head
    )
    if (magic, version) != (_MAGIC, VERSION):
        raise DamagedError(f"not an object of format {VERSION}")
    if size != _FIELDS.size + 4 * count + _SUM_BYTES + nbytes:
        raise DamagedError("its length is not what its header says")
    # A checksum shows only that a header is as it was written, and not that it makes sense.
    if kind >= len(_KINDS) or not start <= end < 2**31 or count > min(end - start, _MOST_TOKENS):
        raise DamagedError("its header describes no possible object")
    tokens = file.read(4 * count)
    if file.read(_SUM_BYTES) != xxh3_128(head + tokens).digest():
        raise DamagedError("the header fails its checksum")
    ids = np.frombuffer(tokens, "<i4").astype(np.int32)
    return Header(Record(key, root, parent, _KINDS[kind], start, end, ids, nbytes), state_sum)


def read_state(file: BinaryIO, size: int, expected: Record, into: Bytes) -> None:
    """Read an object's state, checking that it is whole and is the object that was asked for."""
    record, state_sum = read_header(file, size)
    if (record.key, record.nbytes) != (expected.key, expected.nbytes):
        raise DamagedError("it is another object")
    count = file.readinto(into.data)  # type: ignore[attr-defined]
    if count != record.nbytes or xxh3_128_digest(into.data) != state_sum:
        raise DamagedError("the state fails its checksum")
