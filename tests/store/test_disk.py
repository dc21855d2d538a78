"""The disk tier: restarts, damage, quotas and stalls."""

import errno
import json
import stat
import threading

import pytest
import tiny
import torch
from parameters import slow
from rig import Rig, pair, state_of, words

from warmturn.core.commands import Fault
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass
from warmturn.models import load_model
from warmturn.store import format


def kind_of(path):
    version = format.PACKED if path.name.endswith(".v2.state") else format.RAW
    with path.open("rb") as file:
        return format.read_header(file, path.stat().st_size, version).record.kind


def written(rig):
    return sum(size for (_, _, target), size in rig.ledger.moved.items() if target == "disk")


def hold_up(rig, method):
    """Make the disk hang in `method` until the returned event is set."""
    tier, go = rig.executor.tiers[max(rig.executor.tiers)], threading.Event()
    real = getattr(tier, method)
    setattr(tier, method, lambda *args: go.wait(60) and real(*args))
    return go


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *(pytest.param(*each.values, "float32", marks=each.marks) for each in tiny.families()),
        ("lara_mini", "bfloat16"),
    ],
)
def test_every_tensor_comes_back_from_every_tier_byte_for_byte(family, dtype, tmp_path):
    model, host = pair(family, dtype)[1], {"host_cache": 2**24, "separate_host": True}
    rig = Rig(family, tmp_path, model=model, object_bytes=7000, save_delay=100, **host)
    first = rig.send(words(45, 1), new=1)
    rig.until(lambda: first.outcome)
    rig.settle()
    before = state_of(rig, 45)
    for tier, name in ((1, "host"), (2, "disk")):
        rig.push_down(tier)
        rig.settle()
        again = rig.send([*first.prompt, tier], new=1)
        rig.until(lambda again=again: again.outcome)
        assert again.reuse.restored == {name: 45}
        after = state_of(rig, 45)
        assert all(torch.equal(before[key], after[key]) for key in before)


def test_a_next_turn_a_retry_and_an_edit_hit_after_a_crash(tmp_path):
    rig, history, marks = Rig(folder=tmp_path, save_delay=0), [], []
    for seed in range(3):
        marks.append(len(history))
        turn = rig.ask(history + words(30, seed), new=6, marks=marks)
        history = turn.history
    rig.settle()
    for prompt, resume in (
        (history + words(9, 5), len(history) - 1),
        (turn.prompt, len(turn.prompt) - 1),
        (history[: marks[-1]] + words(9, 6), marks[-1] - 1),
    ):
        rig.restart(flush=False)
        assert rig.ask(prompt).reuse.restored["disk"] >= resume
        rig.settle()


@pytest.mark.parametrize("change", ["nothing", "dtype", "rotary", "weights"])
def test_another_model_under_the_same_name_misses(change, tmp_path):
    folder, prompt = tmp_path / "model", words(50, 1)
    tiny.save("lara_mini", folder)
    rig = Rig(folder=tmp_path, model=load_model(folder, "auto", "float32", tmp_path / "digests"))
    rig.ask(prompt)
    rig.close()
    if change == "weights":
        tiny.save("lara_mini", folder, seed=1)
    if change == "rotary":
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 2
        (folder / "config.json").write_text(json.dumps(config))
    dtype = "bfloat16" if change == "dtype" else "float32"
    rig = Rig(folder=tmp_path, model=load_model(folder, "auto", dtype, tmp_path / "digests"))
    turn = rig.send(prompt)
    rig.until(lambda: turn.outcome)
    assert turn.cached == (49 if change == "nothing" else 0)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "state": lambda path: flip(path, -5),
    "header": lambda path: flip(path, 13),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
}


@pytest.mark.parametrize("running", [True, *slow(False)])
@pytest.mark.parametrize("kind", StateClass)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_is_a_counted_miss_and_is_written_again(damage, kind, running, tmp_path):
    rig, prompt = Rig(folder=tmp_path), words(30, 1)
    rig.ask(prompt, new=1)
    rig.restart()
    for path in [path for path in rig.files() if kind_of(path) is kind]:
        DAMAGE[damage](path)
    if not running:
        rig.restart(flush=False)
    turn = rig.ask(prompt, new=1)
    assert turn.cached == 0
    assert rig.ledger.faults["disk", Fault.DAMAGED]
    assert not running or turn.reuse.computed[Cause.DAMAGED] == 29
    rig.restart()
    assert rig.ask(prompt).reuse.restored == {"disk": 29}


def test_damage_in_a_late_range_spares_the_history_before_it(tmp_path):
    rig = Rig(folder=tmp_path, save_delay=0)
    first = rig.ask(words(40, 1))
    rig.settle()
    early = rig.files()
    second = rig.ask(first.history + words(40, 2))
    rig.restart()
    for path in set(rig.files()) - set(early):
        if kind_of(path) is StateClass.FULL:
            path.unlink()
    turn = rig.ask(second.history)
    assert 39 <= turn.reuse.restored["disk"] <= 42
    assert Cause.DAMAGED in turn.reuse.computed


def test_swapped_files_are_not_taken_for_each_other(tmp_path):
    rig = Rig("llama", tmp_path)
    rig.wait(*(rig.send(words(30, seed), new=1) for seed in (1, 2)))
    rig.restart()
    a, b = rig.files()
    contents = a.read_bytes(), b.read_bytes()
    b.write_bytes(contents[0])
    a.write_bytes(contents[1])
    assert rig.ask(words(30, 1)).reuse.computed[Cause.DAMAGED] == 29


@pytest.mark.slow
def test_writes_grow_linearly_forks_share_and_a_full_disk_fails_no_request(tmp_path):
    quota = 1_200_000
    rig, history, totals = Rig(folder=tmp_path, disk_cache=quota, save_delay=0, pack="none"), [], []
    for seed in range(50):
        history = rig.ask(history + words(8, seed), new=2, marks=[len(history)]).history
        rig.settle()
        totals.append(written(rig))
        assert sum(path.stat().st_size for path in rig.files()) <= quota
    assert totals[49] - totals[39] <= 1.05 * (totals[19] - totals[9])
    token_bytes = rig.layout.token_bytes[StateClass.FULL]
    assert rig.ledger.moved[StateClass.FULL, "device", "disk"] == (len(history) - 1) * token_bytes

    for seed in range(8):
        rig.ask(history + [seed + 3] * 8, new=2)
        rig.settle()
        assert sum(path.stat().st_size for path in rig.files()) <= quota
    full = rig.ledger.moved[StateClass.FULL, "device", "disk"]
    assert full == (len(history) + 8 * 9) * token_bytes

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig.executor.tiers[1].write = no_space
    assert rig.ask(history + words(30, 99)).cached >= len(history) - 1
    rig.settle()
    assert rig.ledger.faults["disk", Fault.UNWRITTEN]
    rig.restart(flush=False)
    assert rig.ask(history + [10] * 8).reuse.restored == {"disk": len(history) + 7}


def test_the_quota_covers_other_models_and_the_oldest_session_goes_first(tmp_path):
    quota = 300_000
    for family in ("llama", "qwen3"):
        rig = Rig(family, tmp_path, disk_cache=quota, save_delay=0, policy="lru")
        for seed in range(8):
            rig.ask(words(100, seed), new=1)
            rig.settle()
            assert sum(path.stat().st_size for path in rig.files()) <= quota
        rig.restart(flush=False)
        assert rig.ask(words(100, 7)).reuse.restored == {"disk": 99}
        assert rig.ask(words(100, 0)).cached == 0
        rig.close(flush=False)


def test_files_are_private_and_a_folder_cleared_by_hand_is_a_miss(tmp_path):
    rig = Rig(folder=tmp_path / "new")
    rig.ask(words(30, 1))
    rig.restart()
    paths = sorted(tmp_path.rglob("*"), reverse=True)
    assert rig.files() and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)
    for path in paths:
        path.rmdir() if path.is_dir() else path.unlink()
    assert rig.ask(words(30, 1)).cached == 0
    rig.restart()
    assert rig.ask(words(30, 1)).cached == 29


def test_a_hung_read_is_a_miss_and_others_go_on_meanwhile(tmp_path):
    rig = Rig(folder=tmp_path, patience=1000)
    rig.ask(words(60, 1))
    rig.restart()
    go, stuck = hold_up(rig, "read"), rig.send(words(60, 1))
    rig.ask(words(20, 2), new=10)
    assert not stuck.computed
    rig.allocation(stuck).load.deadline = 0
    rig.wait(stuck)
    assert stuck.reuse.computed[Cause.SLOW_TIER] == 59
    go.set()  # the late bytes must land nowhere
    rig.settle()
    assert rig.ask(stuck.history).reuse.restored == {"device": 62}


def test_a_hung_write_holds_up_no_request(tmp_path):
    rig = Rig(folder=tmp_path, pages=120, step_tokens=32, patience=0.01, save_delay=0)
    go = hold_up(rig, "write")
    for seed in range(6):
        last = rig.ask(words(120, seed))
    assert rig.ask(last.history).reuse.restored == {"device": 122}
    go.set()
    rig.settle()
    assert rig.ledger.faults["disk", Fault.SLOW]


@pytest.mark.parametrize("phase", ["queued", "loading", "prefilling", "decoding"])
def test_a_cancel_frees_everything_and_keeps_finished_prefill(phase, tmp_path):
    rig = Rig(folder=tmp_path, step_tokens=32)
    prompt = rig.ask(words(40, 1), new=1).history + words(100, 2)
    rig.restart()
    go, turn = hold_up(rig, "read"), rig.send(prompt, new=50)
    allocation = rig.allocation(turn)
    if phase in ("prefilling", "decoding"):
        go.set()
    reached = {
        "queued": lambda: True,
        "loading": lambda: allocation.load,
        "prefilling": lambda: turn.computed >= 64,
        "decoding": lambda: len(turn.reply) > 5,
    }
    rig.until(reached[phase])
    rig.cancel(turn)
    go.set()
    assert turn.outcome.reason == "cancelled"
    assert rig.ask(prompt).cached == min(40 + turn.computed, len(prompt) - 1)
    rig.settle()


def test_making_room_spares_the_head_that_another_models_sessions_share(tmp_path):
    head, rig = words(50, 99), Rig("llama", tmp_path, save_delay=0)
    for seed in range(4):
        rig.ask(head + words(50, seed), new=1, marks=[50])
        rig.settle()
    quota = sum(path.stat().st_size for path in rig.files())
    other = Rig("qwen3", tmp_path, disk_cache=quota)
    other.ask(words(20, 1), new=1)
    other.close()
    rig.restart(flush=False)
    assert rig.ask(head + words(50, 3)).reuse.restored == {"disk": 99}
