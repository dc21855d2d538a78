"""Each rank keeps its own part in every tier, and an object exists only with all its parts."""

import errno
import json

import pytest
from memory_store import MemoryStore
from ranked import RankedRig, members
from rig import Rig, words

from warmturn.core.commands import Fault
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass
from warmturn.engine.status import status_of
from warmturn.store import inventory
from warmturn.store.remote.objects import name

slow = pytest.mark.slow
TWO = {"tensor_parallel_size": 2}


def files_of(folder, kind, rank):
    stored = [file for model in inventory.models(folder) for file in inventory.objects(model)]
    return [file.parts[rank].path for file in stored if file.record.kind is kind]


def assert_only_whole_objects(folder):
    [model] = inventory.models(folder)
    assert [file.damage for file in inventory.objects(model) if file.damage] == []


def saved_turn(rig, seed=1):
    """A turn that only the disk has."""
    turn = rig.ask(words(60, seed))
    rig.restart()
    return turn


def wait_for_deletes(rig):
    """They are not answered, so queue a copy behind them."""
    rig.ask(words(9, 77), salt="other")
    rig.cache.save_all()
    rig.settle()


def test_recurrent_state_is_restored_and_a_lost_part_makes_a_miss(tmp_path):
    with RankedRig("qwen3_5", tmp_path, **TWO) as rig:
        first = saved_turn(rig)
        prompt = first.history + words(5, 2)
        assert rig.ask(prompt, cacheable=False).reuse.restored == {"disk": len(first.history) - 1}
        assert rig.ledger.moved[StateClass.RECURRENT, "disk", "device"] > rig.layout.state_bytes

        rig.close(flush=False)
        for path in files_of(tmp_path, StateClass.RECURRENT, rank=1):
            path.unlink()
        rig._open()
        assert_only_whole_objects(tmp_path)
        assert rig.ask(prompt).cached == 0


@slow
@pytest.mark.parametrize("harm", ["remove", "flip a bit", "give it rank 0's"])
def test_a_part_that_is_harmed_under_a_running_server_makes_a_miss(harm, tmp_path):
    with RankedRig("qwen3_5", tmp_path, pack="none", **TWO) as rig:
        first = saved_turn(rig)
        first_parts, second_parts = (files_of(tmp_path, StateClass.FULL, rank) for rank in (0, 1))
        for sibling, path in zip(first_parts, second_parts, strict=True):
            data = path.read_bytes()
            path.unlink()
            if harm != "remove":
                flipped = data[:-1] + bytes([data[-1] ^ 1])
                path.write_bytes(flipped if harm == "flip a bit" else sibling.read_bytes())
        turn = rig.ask(first.history + words(5, 2))
        assert turn.cached == 0 and turn.reuse.computed[Cause.DAMAGED]
        assert rig.ledger.faults["disk", Fault.DAMAGED]
        rig.restart()
        assert rig.ask(turn.history + words(5, 3)).reuse.restored == {"disk": len(turn.history) - 1}


@slow
def test_parts_that_vanish_are_written_again(tmp_path):
    with RankedRig("llama", tmp_path, save_delay=0, **TWO) as rig:
        first = rig.ask(words(60, 1))
        rig.cache.save_all()
        rig.settle()
        for path in files_of(tmp_path, StateClass.FULL, rank=1):
            path.unlink()
        second = rig.ask(first.history + words(30, 2))
        rig.restart()
        assert not rig.ledger.faults
        third = rig.ask(second.history + words(5, 3))
        assert third.reuse.restored == {"disk": len(second.history) - 1}


@slow
def test_a_write_that_one_rank_fails_leaves_no_part(tmp_path, monkeypatch):
    def full(record, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with RankedRig("llama", tmp_path, **TWO) as rig:
        with monkeypatch.context() as patch:
            patch.setattr(members(rig.team)[1].runner._executor.tiers[1], "write", full)
            rig.ask(words(60, 1))
            rig.cache.save_all()
            rig.settle()
        assert rig.ledger.faults["disk", Fault.UNWRITTEN] and not rig.points(tier=1)
        wait_for_deletes(rig)
        assert_only_whole_objects(tmp_path)


@slow
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "layer_split"])
def test_the_packed_and_host_tiers_and_the_sums_over_ranks(flag, tmp_path):
    sizes = {"device_cache": 2**21, "host_cache": 2**20, "disk_cache": 2**22}
    trace = tmp_path / "trace.jsonl"
    options = {"separate_host": True, "pack": "device", "record_trace": trace, flag: 2}
    with RankedRig("lara_mini", tmp_path / "cache", **sizes, **options) as rig:
        history = words(60, 0)
        for tier, tier_name in enumerate(["packed", "host", "disk"], 1):
            history = rig.ask(history + words(5, tier)).history
            rig.push_down(tier)
            rig.settle()
            turn = rig.ask([*history, 5], cacheable=False)
            assert turn.cached == len(history) - 1
            assert rig.ledger.moved[StateClass.RECURRENT, tier_name, "device"]
        rig.cache.save_all()
        rig.settle()

        status = status_of(rig.scheduler, None)
        assert (status.capacity["host"], status.capacity["disk"]) == (2**20, 2**22)
        assert 0.9 * 2**21 < status.capacity["device"] <= 2**21
        assert [len(member._host._block) for member in members(rig.team)] == [2**19] * 2
        on_disk = sum(path.stat().st_size for path in rig.files())
        held = sum(size for (tier, _), size in status.held.items() if tier == "disk")
        assert held == pytest.approx(on_disk, rel=0.05)
        loaded = status.ledger.moved[StateClass.RECURRENT, "disk", "device"]
        assert loaded == 2 * rig.layout.state_bytes
        rig.close()
    header = json.loads(trace.read_text().splitlines()[0])
    assert (header["host_cache"], header["disk_cache"]) == (2**20, 2**22)
    assert header["device_cache"] == status.capacity["device"]


@slow
def test_the_quota_is_for_all_ranks_and_other_shardings_are_foreign(tmp_path):
    quota = 200_000
    options = {"disk_cache": quota, "pack": "none", "save_delay": 0}
    alone = Rig("llama", tmp_path, **options)
    for seed in range(3):
        alone.ask(words(100, seed))
    alone.close()
    foreign = set(alone.files())
    with RankedRig("llama", tmp_path, **options, **TWO) as rig:
        for seed in range(6):
            turn = rig.ask(words(100, seed))
            assert turn.cached == 0
            rig.cache.save_all()
            rig.settle()
            assert sum(path.stat().st_size for path in rig.files()) <= quota
            if seed == 0:
                assert foreign & set(rig.files())  # they go only as their room is needed
        rig.restart()
        assert not foreign & set(rig.files()) and not rig.ledger.faults
        assert sum(path.stat().st_size for path in rig.files()) > quota / 2
        assert rig.ask([*turn.history, 5]).reuse.restored == {"disk": len(turn.history) - 1}


@slow
@pytest.mark.parametrize("url", ["redis://unused", "lmcache://unused"])
def test_a_remote_point_needs_every_part_and_a_lost_one_is_written_again(url, monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda *url, **kind: store)
    with RankedRig("qwen3_5", remote_cache=url, pack="none", **TWO) as rig:

        def ask_anew(prompt):
            rig.settle()
            rig.restart()
            return rig.ask(prompt, new=1)

        prompt = rig.ask(words(60, 1), new=1).prompt
        assert ask_anew([*prompt, 5]).reuse.restored == {"remote": 60}

        rig.settle()
        objects = members(rig.team)[1].runner._executor.remote.objects
        lost = [key for key, value in store.values.items() if is_part_of(objects, key, value)]
        assert 0 < len(lost) < len(store.values) / 2
        store.delete(lost)
        missed = ask_anew([*prompt, 6])
        assert missed.cached == 0 and not rig.ledger.faults
        assert ask_anew([*missed.prompt, 7]).reuse.restored == {"remote": 61}


def is_part_of(objects, key, value):
    """Whether a value of the store is one of this rank's. Its header has its object's key."""
    object_key = value[32:64]
    return key.startswith(name(objects.part.remote_key(object_key), ""))
