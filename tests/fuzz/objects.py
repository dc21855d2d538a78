"""Stored objects, through all that reads them: a restart, `warmturn cache`, the remote tier and
the plug-ins' storage.

An input is a row of objects without their sums and states. The target adds those, so that a
header full of nonsense still passes its checksum. An object of format 2 brings its own packed
state, so that nonsense reaches the codec too.
"""

import logging
import struct
import tempfile
from functools import cache
from io import BytesIO
from itertools import product
from pathlib import Path

import numpy as np
from shadow import Shadow
from xxhash import xxh3_128_digest

from warmturn.core.commands import Find
from warmturn.core.spec import StateClass
from warmturn.store import format, inventory
from warmturn.store.disk import DiskTier
from warmturn.store.keyed.store import Item, KeyedStore
from warmturn.store.packing import byte_planes
from warmturn.store.packing.codecs import Packed, from_stored
from warmturn.store.remote.catalog import Catalog
from warmturn.store.remote.objects import Objects, name

MAX_BYTES = 2500
# The header, up to the state's sum.
FIELDS = struct.Struct("<8sHHIIIQ32s32s32s")
PACKED_SIZE = struct.Struct("<Q")
KEY = slice(32, 64)
LARGEST_STATE = 2**14
# The byte before each object says what else to do to it.
WRONG_SUM, WRONG_STATE, CUT = 1, 2, 4
MODEL = "f" * 32
PROMPTS = [list(range(1, 15)), [*range(1, 10), 50, 51, 52]]
SHAPES = ["three", "full", "window", "recurrent", "no full"]


def seeds():
    for (number, shape), packs in product(enumerate(SHAPES), (False, True)):
        stored = b""
        for record, _ in saved(shape).values():
            state = np.zeros(record.nbytes, np.uint8)
            packed = byte_planes.pack(state, [(record.nbytes, 2)]) if packs else None
            header = format.encode_header(record, state if packed is None else packed)
            stored += b"\0" + header[: FIELDS.size] + record.tokens.astype("<i4").tobytes()
            if packed is not None:
                stored += PACKED_SIZE.pack(len(packed)) + packed.tobytes()
        yield bytes([number]) + stored


def check(data):
    values = list(values_in(data[1:]))
    if not values:
        return
    shape = SHAPES[data[0] % len(SHAPES)]
    logging.disable(logging.WARNING)  # a line for each damaged object
    try:
        with tempfile.TemporaryDirectory() as folder:
            restart(Path(folder, "server"), shape, values)
            read_remote(shape, values)
            read_keyed_store(Path(folder, "keyed"), values[0])
    finally:
        logging.disable(logging.NOTSET)


def values_in(data):
    stream = BytesIO(data)
    while len(chunk := stream.read(1 + FIELDS.size)) > FIELDS.size:
        faults, fields = chunk[0], chunk[1:]
        count, nbytes = FIELDS.unpack(fields)[5:7]
        tokens = stream.read(4 * count)
        state = bytes(min(nbytes, LARGEST_STATE))
        packed_size = b""
        if version_of(fields) == format.PACKED:
            packed_size = stream.read(PACKED_SIZE.size).ljust(PACKED_SIZE.size, b"\0")
            state = stream.read(min(*PACKED_SIZE.unpack(packed_size), LARGEST_STATE))
        header = fields + xxh3_128_digest(state) + packed_size + tokens
        value = with_sum(header, bool(faults & WRONG_SUM))
        value += b"\1" * len(state) if faults & WRONG_STATE else state
        yield value[: len(value) * (faults >> 3) // 32] if faults & CUT else value


def version_of(value):
    return format.PACKED if value[8:10] == b"\2\0" else format.RAW


def raw_state(record, state):
    return state.codec.unpack(state, record.nbytes) if isinstance(state, Packed) else state


def with_sum(header, wrong=False):
    return header + xxh3_128_digest(header, seed=wrong)


@cache
def saved(shape):
    """The objects that a server leaves on disk, each with its contents as a shadow has them."""
    shadow = Shadow(shape, lower=[1000])
    for prompt in PROMPTS:
        shadow.ask(prompt, marks=[9])
    shadow.cache.save_all()
    shadow.settle()
    return shadow.objects[1]


def restart(folder, shape, values):
    """The shadow checks the state of every token that it restores, and the cache's books."""
    disk = DiskTier(folder, MODEL, 2**30)
    [model] = inventory.models(folder)
    for value in values:
        (model / inventory.file_name(value[KEY].ljust(32), version_of(value))).write_bytes(value)
    stored = list(inventory.objects(model, thorough=True))
    assert all(file.record or file.damage for file in stored)
    assert set(inventory.to_prune(stored, max_size=0, before=0)) == set(stored)
    inventory.to_prune(stored, max_size=LARGEST_STATE, before=0)

    headers = list(inventory.objects(model))
    records = list(disk.scan())
    # An object that is there in both formats counts once.
    unreadable = [file for file in headers if not file.record]
    assert disk.damaged == len(unreadable)
    assert len(records) == len({file.record.key for file in headers if file.record})
    shadow, real = Shadow(shape, lower=[1000]), saved(shape)
    for record in records:
        contents = real[record.key][1] if record.key in real else None
        shadow.objects[1][record.key] = (record, contents)
    shadow.start()
    shadow.execute()
    for stored in shadow.cache._transfers.objects.values():
        record = stored.record
        size = shadow.layout.object_bytes(record.kind, record.end - record.start)
        assert record.nbytes == size, "an object of the wrong size is in the tree"
    for key, (record, contents) in list(shadow.objects[1].items()):
        try:
            # The cache never loads an object whose size is wrong for its model, as a huge one is.
            if record.nbytes <= LARGEST_STATE:
                assert not raw_state(record, disk.read(record)).any()
        except format.DamagedError:
            contents = None
        if contents is None:
            del shadow.objects[1][key]  # so a load of it fails
    for prompt in PROMPTS:
        shadow.ask([*prompt, 7, 7, 7])


class Store(dict):
    """A remote store in memory."""

    def present(self, keys):
        return [key in self for key in keys]

    def get(self, keys):
        return [self[key] if key in self else None for key in keys]  # noqa: SIM401

    def delete(self, keys):
        for key in keys:
            self.pop(key, None)


class FullStore(Store):
    """Has one value under every name."""

    def __init__(self, value):
        self.value = value

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return self.value


def read_remote(shape, values):
    store = Store({name(value[KEY], 0, version_of(value)): value for value in values})
    for record, _ in saved(shape).values():
        read_or_miss(Objects(store), record)
    objects, tokens = Objects(FullStore(values[0]), 1000), np.array(PROMPTS[0], np.int32)
    catalog = Catalog(objects, Shadow(shape).layout, cell=10)
    for record in catalog.answer(Find(bytes(32), tokens, 0)):
        read_or_miss(objects, record)


def read_or_miss(objects, record):
    try:
        state = raw_state(record, from_stored(record, objects.read_stored(record)))
    except format.DamagedError:
        return
    assert not state.any()


def read_keyed_store(folder, value):
    """Put `value` in place of a plug-in's own, under that one's key."""
    options = {"namespace": "fuzz", "cache_dir": folder, "disk_cache": 2**20}
    item = Item(b"name", StateClass.FULL, 2304)
    KeyedStore("model", (), options).write([item], [np.zeros(item.size, np.uint8)])
    [path] = folder.rglob("*.state")
    if len(value) > FIELDS.size:
        end = FIELDS.size + 16 + 4 * FIELDS.unpack_from(value)[5]
        header = value[: KEY.start] + bytes.fromhex(path.stem) + value[KEY.stop : end]
        value = with_sum(header) + value[end + 16 :]
    path.write_bytes(value)
    store = KeyedStore("model", (), options)
    state = np.ones(item.size, np.uint8)
    offered = store.has([item]) == [True]
    if store.read(item, state):
        assert not state.any()
    elif offered:
        assert sum(store.ledger.faults.values()) == 1, "a miss was not counted"
