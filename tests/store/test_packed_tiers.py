"""Copies that pack, through the executor: every route between tiers, with both codecs."""

from itertools import product
from queue import SimpleQueue
from threading import Thread

import numpy as np
import pytest
import torch
from memory_store import MemoryStore

from warmturn.core.commands import DEVICE, Copy, Delete, Fault, Poison, Record, Revoke
from warmturn.core.layout import Layout, ceil_div
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.store import executor, format
from warmturn.store.device_pool import DevicePool
from warmturn.store.disk import DiskTier
from warmturn.store.executor import CommandExecutor
from warmturn.store.extents import Extents
from warmturn.store.host import HostTier
from warmturn.store.packing.codecs import ZSTD, ExponentCodec
from warmturn.store.packing.device_tier import PackedTier
from warmturn.store.remote.objects import Objects
from warmturn.store.remote.tier import RemoteTier

CPU = torch.device("cpu")
PACKED, HOST, DISK, REMOTE = 1, 2, 3, 4
PARTS = (
    Part(0, "k", StateClass.FULL, (2, 32), "bfloat16"),
    Part(0, "v", StateClass.FULL, (2, 32), "bfloat16"),
    Part(1, "k", StateClass.WINDOW, (2, 32), "bfloat16"),
    Part(1, "v", StateClass.WINDOW, (2, 30), "bfloat16"),  # which leaves padding in its row
    *(Part(layer, "conv", StateClass.RECURRENT, (3, 37), "bfloat16") for layer in (2, 3)),
    *(Part(layer, "state", StateClass.RECURRENT, (2, 40, 16), "float32") for layer in (2, 3)),
)
LAYOUT = Layout(StateSpec(PARTS, window=64), page_tokens=4)
PAGES = 64
CODECS = {"zstd": ZSTD, "exponents": ExponentCodec(CPU)}


class Store:
    """An executor with every tier, and one object on the device in scattered pages."""

    def __init__(self, folder, kind, noise):
        self.pool = DevicePool(LAYOUT, PAGES, 1, CPU)
        self.pool.poison()
        self.host = HostTier(2**16, CPU)
        self.disk = DiskTier(folder, "f" * 64, 2**20)
        self.remote = RemoteTier("redis://unused", LAYOUT)
        self.values = self.remote.objects.client.values
        self.remote.objects = Objects(self.remote.objects.client, piece_bytes=5000)
        self.answers = SimpleQueue()
        tiers = [PackedTier(self.pool), self.host, self.disk, self.remote]
        self.executor = CommandExecutor(self.pool, tiers, self.answers.put)

        start, end = (50, 50) if kind is StateClass.RECURRENT else (2, 50)
        size = LAYOUT.object_bytes(kind, end - start)
        self.record = Record(*[bytes(32)] * 3, kind, start, end, np.zeros(0, np.int32), size)
        count = LAYOUT.state_pages if kind is StateClass.RECURRENT else LAYOUT.blocks(end)
        order = np.concatenate([np.arange(40), np.random.default_rng(0).permutation(24) + 40])
        self.room = order[30:50]
        self.pages = order[:count, None]
        self.other_pages = order[-count:, None]
        generator = torch.Generator().manual_seed(0)
        for part in LAYOUT.spec.of(kind):
            tensor = self.pool.tensors[part.layer, part.name]
            tensor.normal_(generator=generator)
        if kind is StateClass.RECURRENT:
            self.pool.save_state(0, self.pages)
        if noise:
            self.pool.by_page.random_(generator=generator)
        self.original = self.bytes_in(self.pages)

    def command(self, source, target, pack=True, pages=None, **span):
        if DEVICE in (source, target) and pages is None:
            pages = self.pages if source == DEVICE else self.other_pages
        span = {"first": self.record.start, "last": self.record.end} | span
        room = self.room if target == PACKED else None
        return Copy(self.record, source, target, pages, pack=pack, room=room, **span)

    def copy(self, *route, **options):
        self.executor.execute([self.command(*route, **options)])
        return self.answers.get(timeout=60)

    def bytes_in(self, pages):
        data = torch.zeros(self.record.nbytes, dtype=torch.uint8)
        copy = self.command(DEVICE, HOST, pages=pages)
        for paged, flat in self.pool.pieces(copy, Extents([data])):
            flat.copy_(paged)
        return data

    def load(self, tier):
        self.pool.poison(self.other_pages)
        answer = self.copy(tier, DEVICE)
        assert answer.fault is None
        assert torch.equal(self.bytes_in(self.other_pages), self.original)
        return answer


@pytest.fixture
def open_store(tmp_path, monkeypatch):
    stores = []

    def open_store(kind=StateClass.FULL, codec="zstd", noise=False):
        monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda url: MemoryStore())
        monkeypatch.setattr(executor, "memory_codec", lambda device: CODECS[codec])
        stores.append(Store(tmp_path / str(len(stores)), kind, noise))
        return stores[-1]

    yield open_store
    for store in stores:
        store.executor.close()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", StateClass)
def test_every_tier_packs_and_gives_back_the_same_bytes(open_store, kind, codec):
    store = open_store(kind, codec)
    for tier in (PACKED, HOST, DISK, REMOTE):
        written = store.copy(DEVICE, tier)
        assert written.fault is None
        assert written.packed_bytes < 0.92 * store.record.nbytes
        if tier == PACKED:  # the cache takes back the pages that stayed empty
            store.pool.poison(store.room[ceil_div(written.packed_bytes, LAYOUT.page_bytes) :])
        assert store.load(tier).packed_bytes == written.packed_bytes


@pytest.mark.parametrize("codec", CODECS)
def test_a_copy_between_lower_tiers_is_packed_as_it_asks(open_store, codec):
    store = open_store(StateClass.RECURRENT, codec)
    routes = [(PACKED, HOST), (PACKED, DISK), (HOST, DISK), (HOST, REMOTE)]
    routes += [(DISK, HOST), (DISK, PACKED), (HOST, PACKED)]
    for (source, target), source_packs, target_packs in product(routes, *[(True, False)] * 2):
        store.values.clear()
        store.copy(DEVICE, source, source_packs)
        answer = store.copy(source, target, target_packs)
        assert answer.fault is None
        assert (answer.packed_bytes is not None) == target_packs
        assert store.load(target).packed_bytes == answer.packed_bytes
        store.disk.delete(store.record.key)


def test_packed_bytes_pass_between_tiers_that_share_a_codec(open_store, monkeypatch):
    store = open_store()
    size = store.copy(DEVICE, PACKED).packed_bytes
    with monkeypatch.context() as patch:
        patch.setattr(type(ZSTD), "pack", None)
        patch.setattr(type(ZSTD), "unpack", None)
        for route in [(PACKED, HOST), (HOST, DISK), (DISK, REMOTE)]:
            assert store.copy(*route)[2:4] == (None, size)
    store.load(REMOTE)


@pytest.mark.parametrize("codec", CODECS)
def test_an_object_that_does_not_shrink_stays_raw(open_store, codec):
    store = open_store(codec=codec, noise=True)
    for tier in (PACKED, HOST, DISK, REMOTE):
        assert store.copy(DEVICE, tier)[2:4] == (None, None)
        assert store.load(tier).packed_bytes is None
    assert all(name.startswith("warmturn/1/") for name in store.values)


@pytest.mark.parametrize("codec", CODECS)
def test_a_load_of_a_range_touches_only_that_range(open_store, codec):
    store = open_store(codec=codec)
    store.copy(DEVICE, PACKED)
    expected = store.pool.by_page.clone()
    expected[60] = expected[2]
    expected[61, :, : 2 * LAYOUT.row_bytes] = expected[3, :, : 2 * LAYOUT.row_bytes]
    assert not store.copy(PACKED, DEVICE, pages=np.array([[60], [61]]), first=8, last=14).fault
    assert torch.equal(store.pool.by_page, expected)


def test_the_host_tier_holds_only_the_packed_bytes(open_store):
    store = open_store()
    size = store.copy(DEVICE, HOST).packed_bytes
    assert store.host._free_list._free_bytes == 2**16 - ceil_div(size, 256) * 256


def test_a_revoked_write_and_a_delete_leave_the_pages_alone(open_store):
    store = open_store()
    store.copy(DEVICE, PACKED)
    store.pool.poison(store.room)
    before = store.pool.by_page.clone()
    resume = SimpleQueue()
    store.executor._writers[PACKED].submit(resume.get)
    copy = store.command(DEVICE, PACKED)
    store.executor.execute([Delete(PACKED, store.record.key), copy, Revoke(copy.id)])
    resume.put(None)
    assert store.answers.get(timeout=60)[2:4] == (Fault.SLOW, None)
    assert store.copy(PACKED, DEVICE).fault is Fault.DAMAGED
    assert torch.equal(store.pool.by_page, before)


def test_pages_that_are_reused_after_a_revoke_never_reach_a_lower_tier(open_store):
    store = open_store(noise=True)  # it stays raw, so no checksum would show the wrong bytes
    store.copy(DEVICE, PACKED)
    tier, copy = store.executor.tiers[PACKED], store.command(PACKED, HOST)
    read = tier.read

    def revoke_and_reuse():
        store.executor.execute([Revoke(copy.id), Poison(store.room)])

    def interrupted_read(record):
        step_thread.start()
        step_thread.join(0.05)  # a sound executor keeps it waiting until the read has ended
        return read(record)

    step_thread = Thread(target=revoke_and_reuse)
    tier.read = interrupted_read
    store.executor.execute([copy])
    assert store.answers.get(timeout=60).fault is None
    step_thread.join()
    store.load(HOST)


def test_the_throttle_does_not_hold_up_the_packed_tier(open_store, monkeypatch):
    monkeypatch.setattr(executor, "_THROTTLED_CPU", 1e-9)
    store = open_store()
    store.executor.throttle_writes(True)
    for _ in range(3):
        assert store.copy(DEVICE, PACKED).fault is None


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def resealed(record, state):
    """A stored object whose checksums are right for `state`."""
    return format.encode_header(record, np.frombuffer(state, np.uint8)) + state


DAMAGE = {
    "a flipped header": lambda record, data, state: flipped(data, 40),
    "a flipped state": lambda record, data, state: flipped(data, len(data) - 9),
    "cut short": lambda record, data, state: data[:-1],
    "sealed nonsense": lambda record, data, state: resealed(record, b"nonsense" * 99),
    "a sealed flip": lambda record, data, state: resealed(record, flipped(state, len(state) - 9)),
    "a sealed cut": lambda record, data, state: resealed(record, state[:-1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_packed_object_is_a_fault_and_touches_no_page(open_store, tmp_path, damage):
    store = open_store()
    size = store.copy(DEVICE, DISK).packed_bytes
    [path] = tmp_path.rglob("*.v2.state")
    data = path.read_bytes()
    damaged = DAMAGE[damage](store.record, data, data[-size:])
    path.write_bytes(damaged)
    store.copy(DEVICE, REMOTE)
    first, *others = sorted(store.values)
    store.values[first] = damaged[: -len(others)]
    for name, byte in zip(others, damaged[-len(others) :], strict=True):
        store.values[name] = bytes([byte])
    before = store.pool.by_page.clone()
    for tier in (DISK, REMOTE):
        assert store.copy(tier, DEVICE)[2:4] == (Fault.DAMAGED, None)
    assert torch.equal(store.pool.by_page, before)
    assert not store.values, "it would never be written again"
