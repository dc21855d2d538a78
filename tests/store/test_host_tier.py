"""The host tier keeps every byte in its one block, however the free room is cut up."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rig import Rig, words

from warmturn.core.commands import Record
from warmturn.core.spec import StateClass
from warmturn.store.host import HostTier
from warmturn.store.packing.codecs import Packed

CPU = torch.device("cpu")


def record_of(name, nbytes):
    return Record(
        str(name).encode(), b"", b"", StateClass.FULL, 0, 0, np.zeros(0, np.int32), nbytes
    )


def parts_of(data):
    data = data.data if isinstance(data, Packed) else data
    return [data] if isinstance(data, torch.Tensor) else data.parts


def assert_in_block(tier, data):
    for part in parts_of(data):
        assert part.untyped_storage().data_ptr() == tier._block.data_ptr()


@pytest.mark.parametrize("capacity", [50_000, 65_536])
def test_whatever_fits_the_budget_is_stored_in_the_block(capacity):
    rng, tier, kept = random.Random(0), HostTier(capacity, CPU), {}
    for number in range(400):
        record = record_of(number, rng.choice([0, 1, 100, 256, 257, 3000, 9000, 30_000]))
        while sum(old.size for old in kept) + record.size > capacity:
            evicted = rng.choice(list(kept))
            tier.delete(evicted.key)
            del kept[evicted]
        kept[record] = np.random.default_rng(number).bytes(record.nbytes)
        tier.write(record, torch.from_numpy(np.frombuffer(kept[record], np.uint8).copy()))
        for old, content in kept.items():
            data = tier.read(old)
            assert_in_block(tier, data)
            assert b"".join(part.numpy().tobytes() for part in parts_of(data)) == content
    for record in kept:
        tier.delete(record.key)
    assert len(parts_of(tier.buffer(record_of("all", capacity - 256)))) == 1


def test_an_object_past_the_budget_is_refused_and_takes_no_room():
    tier = HostTier(4096, CPU)
    tier.buffer(record_of("first", 3000))
    with pytest.raises(MemoryError, match="1024 bytes free"):
        tier.buffer(record_of("second", 3000))
    assert_in_block(tier, tier.buffer(record_of("third", 1024)))


@pytest.mark.parametrize("family", ["lara_mini", "gemma4"])
@pytest.mark.parametrize("source", ["host", "disk"])
def test_state_that_is_spread_over_many_gaps_comes_back_exactly(family, source, tmp_path):
    rig = Rig(family, tmp_path, host_cache=2**20, separate_host=True, patience=60, save_delay=1000)
    tier, rng = rig.executor.tiers[1], random.Random(0)
    # Fill the block with small objects, and free every second one.
    left, fillers = 2**20, []
    while left:
        fillers.append(record_of(len(fillers), min(left, rng.choice([256, 768, 2816]))))
        tier.buffer(fillers[-1])
        left -= fillers[-1].nbytes
    for filler in fillers[::2]:
        tier.delete(filler.key)

    first = rig.ask(words(60, 1))
    rig.push_down(1)
    rig.settle()
    stored = [tier.read(stored.record) for stored in rig.cache._transfers.objects.values()]
    for data in stored:
        assert_in_block(tier, data)
    assert max(len(parts_of(data)) for data in stored) > 3
    if source == "disk":
        rig.push_down(2)
        rig.settle()
        assert rig.ledger.moved[StateClass.FULL, "host", "disk"]
    second = rig.ask(first.history + words(5, 2))
    assert second.reuse.restored == {source: len(first.history) - 1}
    assert not rig.ledger.faults
    rig.close()


@pytest.mark.parametrize("closes", [0, 1, 2])
def test_the_block_is_unpinned_once_however_often_the_tier_is_closed(closes, monkeypatch):
    pinned = []
    unpinned = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.append(address),
        cudaHostUnregister=unpinned.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda status: None)
    tier = HostTier(4096, torch.device("cuda"))
    for _ in range(closes):
        tier.close()
    assert len(unpinned) == min(1, closes)
    del tier
    assert unpinned == pinned != []
