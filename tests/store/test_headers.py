"""A stored object whose header has a right checksum and wrong fields is a miss."""

import struct

import pytest
from rig import Rig, words
from xxhash import xxh3_128_digest

from warmturn.core.commands import Fault

# Where each field is in a header of format 1, and its type.
FIELDS = {"class": (10, "<H"), "start": (12, "<I"), "end": (16, "<I"), "bytes": (24, "<Q")}


def rewrite(path, field, value):
    data = bytearray(path.read_bytes())
    at, kind = FIELDS[field]
    struct.pack_into(kind, data, at, value)
    count, state_bytes = struct.unpack_from("<IQ", data, 20)
    header_bytes = 144 + 4 * count
    state = data[header_bytes + 16 :][:state_bytes]
    data[128:144] = xxh3_128_digest(state)
    path.write_bytes(data[:header_bytes] + xxh3_128_digest(data[:header_bytes]) + state)


@pytest.mark.parametrize(("field", "value"), [("class", 3), ("start", 31), ("end", 2**32 - 1)])
def test_an_impossible_header_is_a_counted_miss(field, value, tmp_path):
    rig, prompt = Rig(folder=tmp_path), words(30, 1)
    rig.ask(prompt, new=1)
    rig.restart()
    for path in rig.files():
        rewrite(path, field, value)
    rig.restart(flush=False)
    assert rig.ask(prompt, new=1).cached == 0
    assert rig.ledger.faults["disk", Fault.DAMAGED]
    rig.restart()
    assert rig.ask(prompt).reuse.restored == {"disk": 29}
