"""A whole engine with packing on in every tier: its answers, its bytes, and damage."""

import time
from functools import cache

import pytest
import tiny
import torch
from rig import Rig, state_of, words

from warmturn.core.commands import Fault
from warmturn.core.request import Cause
from warmturn.errors import ConfigError
from warmturn.store import executor, inventory
from warmturn.store.packing.codecs import ExponentCodec, Packed

# Each tier, with the name that a hit from it is reported under.
TIERS = {"packed": "device", "host": "host", "disk": "disk"}


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def use_the_gpus_codec(monkeypatch):
    """Have the packed and host tiers use it even if the tensors are on a CPU."""
    monkeypatch.setattr(executor, "memory_codec", cache(ExponentCodec))


def packing_rig(family, folder, **options):
    tiers = {"host_cache": 2**26, "separate_host": True, "patience": 60}
    return Rig(family, folder, pack="all", **tiers, **options)


def watch_reads(rig, name, delay=0.0):
    """Return a list that says, for each object read from a tier, whether it was packed."""
    tier, were_packed = rig.executor.tiers[rig.cache.config.tier_names.index(name)], []
    read, write = tier.read, tier.write

    def watched_read(record):
        time.sleep(delay)
        state = read(record)
        were_packed.append(isinstance(state, Packed))
        return state

    tier.read, tier.write = watched_read, lambda *args: time.sleep(delay) or write(*args)
    return were_packed


def push_down(rig, name):
    rig.push_down(rig.cache.config.tier_names.index(name))


@pytest.mark.parametrize(
    ("tier", "as_on_a_gpu"),
    [("packed", False), *slow(("host", False), ("disk", False), ("packed", True), ("host", True))],
)
def test_packed_prompts_with_late_copies_answer_as_if_cold(
    tier, as_on_a_gpu, tmp_path, monkeypatch
):
    if as_on_a_gpu:
        use_the_gpus_codec(monkeypatch)
    rig = packing_rig("lara_mini", tmp_path)
    were_packed = watch_reads(rig, tier, delay=0.002)
    prompts = [words(40 + 7 * seed, seed) for seed in range(6)]
    rig.wait(*(rig.send(prompt) for prompt in prompts))
    push_down(rig, tier)
    for source in (TIERS[tier], "device"):
        turns = [rig.send(prompt) for prompt in prompts]
        rig.wait(*turns)
        assert [turn.reuse.restored for turn in turns] == [{source: len(p) - 1} for p in prompts]
    rig.settle()
    assert sum(were_packed) >= 3 * len(prompts)  # one for each class of state
    assert not rig.ledger.faults


@pytest.mark.parametrize(
    ("family", "as_on_a_gpu"),
    [("lara_mini", True), *slow(("gemma4", True), *((each, False) for each in tiny.FAMILIES))],
)
def test_every_byte_comes_back_from_every_tier(family, as_on_a_gpu, tmp_path, monkeypatch):
    if as_on_a_gpu:
        use_the_gpus_codec(monkeypatch)
    rig = packing_rig(family, tmp_path, save_delay=100, small_bytes=2**30)
    first = rig.send(words(45, 1), new=1)
    rig.until(lambda: first.outcome)
    rig.settle()
    before = state_of(rig, 45)
    for number, tier in enumerate(TIERS):
        push_down(rig, tier)
        rig.settle()
        were_packed = watch_reads(rig, tier)
        again = rig.send([*first.prompt, number], new=1)
        rig.until(lambda again=again: again.outcome)
        assert again.reuse.restored == {TIERS[tier]: 45}
        assert any(were_packed)
        after = state_of(rig, 45)
        assert all(torch.equal(before[key], after[key]) for key in before)
    rig.close(flush=False)


DAMAGE = {
    "flipped": lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
    "truncated": lambda data: data[:-1],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_packed_file_is_a_counted_miss_and_is_written_again(damage, tmp_path):
    rig, prompt = packing_rig("lara_mini", tmp_path), words(30, 1)
    rig.ask(prompt, new=1)
    rig.restart()
    packed_files = list(tmp_path.rglob("*.v2.state"))
    assert packed_files
    for path in packed_files:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert rig.ask(prompt, new=1).reuse.computed[Cause.DAMAGED] == 29
    assert rig.ledger.faults["disk", Fault.DAMAGED]
    rig.restart()
    assert rig.ask(prompt).reuse.restored == {"disk": 29}


@pytest.mark.parametrize("tier", ["packed", "host"])
def test_a_flipped_byte_in_memory_is_a_counted_miss(tier):
    rig, prompt = packing_rig("lara_mini", None), words(30, 1)
    rig.ask(prompt, new=1)
    push_down(rig, tier)
    rig.settle()
    # Only packed bytes have a checksum in memory.
    if tier == "packed":
        for entry in rig.executor.tiers[1]._objects.values():
            if entry.packed:
                rig.executor.pool.by_page[entry.pages[0], 0, 100] ^= 1
    else:
        for state, _ in rig.executor.tiers[2]._objects.values():
            if isinstance(state, Packed):
                state.data.parts[0][100] ^= 1
    assert rig.ask(prompt, new=1).reuse.computed[Cause.DAMAGED] == 29
    assert set(rig.ledger.faults) == {(tier, Fault.DAMAGED)}
    rig.settle()
    push_down(rig, tier)
    assert rig.ask(prompt).reuse.restored == {TIERS[tier]: 29}
    rig.close()


class WrongCodec(ExponentCodec):
    def unpack(self, packed, nbytes):
        return super().unpack(packed, nbytes).flip(0)


class UnsupportedCodec(ExponentCodec):
    def pack(self, raw, runs):
        raise NotImplementedError("this device lacks an operation")


@pytest.mark.parametrize("codec", [WrongCodec, UnsupportedCodec])
def test_a_codec_that_fails_its_trial_packs_nothing(codec, monkeypatch, caplog):
    monkeypatch.setattr(executor, "memory_codec", cache(codec))
    host = {"host_cache": 2**24, "separate_host": True}
    rig = Rig(pack="auto", **host)
    assert [(tier.name, tier.pack) for tier in rig.cache.config.lower] == [("host", False)]
    assert "the host cache cannot pack" in caplog.text
    rig.close()
    with pytest.raises(ConfigError, match=r"the host cache cannot pack .* auto or none"):
        Rig(pack="host", **host)


def test_without_packing_no_codec_is_made(monkeypatch):
    monkeypatch.setattr(executor, "memory_codec", None)
    rig, prompt = Rig(pack="none", host_cache=2**24, separate_host=True), words(30, 1)
    rig.ask(prompt, new=1)
    push_down(rig, "host")
    assert rig.ask(prompt, new=1).reuse.restored == {"host": 29}
    rig.close()


def test_one_history_mixes_raw_and_packed_files(tmp_path):
    history = []
    for seed, pack in enumerate(["none", "disk", "none"]):
        rig = Rig(folder=tmp_path, pack=pack)
        turn = rig.ask(history + words(30, seed))
        assert turn.reuse.restored == ({"disk": len(history) - 1} if history else {})
        history = turn.history
        rig.close()
    [folder] = inventory.models(tmp_path)
    files = list(inventory.objects(folder, thorough=True))
    ranges = sorted(
        (f.record.start, f.packed_bytes is not None) for f in files if f.record.tokens.size
    )
    assert (ranges[0][1], ranges[-1][1]) == (False, False) and any(packed for _, packed in ranges)
    assert not inventory.to_prune(files, max_size=2**30, before=0)
