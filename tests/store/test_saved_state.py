"""With room to spare, what was saved hits whole: on real files, across restarts and writers."""

import errno
import random
import shutil

import pytest
from parameters import slow
from rig import Rig, words

from warmturn.core.request import Cause, Hints, Mark
from warmturn.errors import UnavailableError
from warmturn.store import inventory

SYSTEM = words(60, 0)
ANCHOR = Mark(len(SYSTEM), anchor=True)
FAMILIES = ["lara_mini", *slow("llama")]


def saved(rig, prompt, new=4, marks=(ANCHOR,), **more):
    turn = rig.ask(prompt, new, marks, **more)
    rig.settle()
    return turn


def resume(rig, history, seed=99):
    """A next turn, which must compute nothing of the history but its last token."""
    turn = saved(rig, history + words(5, seed))
    assert turn.cached >= len(history) - 1
    return turn


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kept", [60, 61, 80, 118, 121])
def test_a_saved_session_outlives_whatever_leaves_it_after_a_restart(family, kept, tmp_path):
    rig = Rig(family, tmp_path, save_delay=0)
    first = saved(rig, SYSTEM + words(60, 1))
    rig.restart()
    saved(rig, first.history[:kept] + words(90, 2))
    rig.restart()
    assert resume(rig, first.history).reuse.restored == {"disk": len(first.history) - 1}


def test_a_stranger_with_as_short_a_message_leaves_a_reply_on_the_device():
    rig = Rig(near=16)
    first = saved(rig, SYSTEM + words(6, 1), new=30, marks=())
    saved(rig, SYSTEM + words(8, 2), marks=())
    resume(rig, first.history)


def test_a_fork_under_another_name_leaves_the_end_of_its_parent():
    rig = Rig()
    history = parent = saved(rig, SYSTEM + words(20, 1), hints=Hints("parent")).history
    for seed in range(8):
        marks = [ANCHOR, len(history) + 9]
        history = saved(rig, history + words(30, seed), marks=marks, hints=Hints("fork")).history
    resume(rig, parent)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_servers_on_one_folder_keep_all_ten_sessions(family, tmp_path):
    rigs = [Rig(family, tmp_path, save_delay=0) for _ in range(2)]
    histories = [saved(rigs[n % 2], SYSTEM + words(20 + n, n + 1)).history for n in range(10)]
    for rig in rigs:
        rig.close()
    files = rigs[0].files()
    for _ in range(2):
        rig = Rig(family, tmp_path)
        rig.close()
    assert rig.files() == files
    rig = Rig(family, tmp_path)
    for history in histories:
        assert "disk" in resume(rig, history).reuse.restored


def test_a_range_goes_on_from_any_other_that_holds_the_tokens_before_it(tmp_path):
    """Its own writer's head is evicted in favour of another writer's."""
    first, second = (Rig("llama", tmp_path, save_delay=0) for _ in range(2))
    saved(first, SYSTEM + words(30, 1))
    others = set(first.files())
    head = saved(second, SYSTEM, new=1)
    [its_head] = set(second.files()) - others
    history = saved(second, head.prompt + words(30, 2)).history
    its_head.unlink()
    stored = [file for model in inventory.models(tmp_path) for file in inventory.objects(model)]
    assert inventory.to_prune(stored, max_size=2**30, before=0) == []
    resume(Rig("llama", tmp_path), history)


def test_a_write_that_is_given_up_spares_the_same_object_of_another_server(tmp_path):
    first, second = (Rig("llama", tmp_path, save_delay=0) for _ in range(2))
    history = saved(first, words(30, 1), new=1).history

    def refuse(*_):
        raise OSError("the drive is busy")

    second.executor.tiers[1].write = refuse
    saved(second, words(30, 1), new=1)
    second.close(flush=False)
    resume(Rig("llama", tmp_path), history)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_that_is_saved_after_the_folder_was_deleted_is_whole(family, tmp_path):
    rig = Rig(family, tmp_path / "cache", save_delay=0)
    history = saved(rig, SYSTEM + words(20, 1)).history
    shutil.rmtree(tmp_path / "cache")
    history = resume(rig, history).history
    rig.restart(flush=False)
    resume(rig, history)


@pytest.mark.slow
def test_what_is_kept_for_having_room_counts_and_goes_before_another_models_sessions(tmp_path):
    other = Rig("llama", tmp_path, save_delay=0)
    theirs = saved(other, words(100, 1)).history
    other.close()
    rig, history = Rig(folder=tmp_path, disk_cache=1_200_000, save_delay=0), []
    for seed in range(36):
        history = saved(rig, history + words(4, seed), new=2, marks=[len(history)]).history
        assert sum(path.stat().st_size for path in rig.files()) <= 1_200_000
    assert sum(rig.ledger.moved.values()) > 1_200_000
    resume(Rig("llama", tmp_path), theirs)


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("lara_mini", 0),
        pytest.param("gemma3", 1, marks=pytest.mark.slow),
        pytest.param("llama", 2, marks=pytest.mark.slow),
    ],
)
def test_whatever_was_saved_hits_whole_after_any_order_of_events(family, seed, tmp_path):
    rng = random.Random(seed)
    rigs = [Rig(family, tmp_path, save_delay=0, object_bytes=size) for size in (4000, 9000)]
    histories = []
    seen = {rig: [] for rig in rigs}  # what each has saved, or found when it started
    for number in range(24):
        rig = rng.choice(rigs)
        event = rng.choice(["turn", "turn", "fork", "edit", "stranger", "restart", "kill"])
        if event in ("restart", "kill"):
            rig.restart(flush=event == "restart")
            seen[rig] = list(histories)
            continue
        if event == "stranger" or not seen[rig]:
            turn = saved(rig, SYSTEM + words(rng.choice([2, 25]), number + 1))
        elif event == "turn":
            turn = resume(rig, rng.choice(seen[rig]), number)
        else:
            old = rng.choice(seen[rig])
            at = rng.choice([rng.randint(1, len(old)), len(old) - rng.randint(1, 7)])
            rest = old[at + 1 :] if event == "edit" else []
            turn = saved(rig, old[:at] + words(9, number) + rest)
        histories.append(turn.history)
        seen[rig].append(turn.history)
    for rig in rigs:
        rig.close(flush=False)
    rig = Rig(family, tmp_path)
    for history in histories:
        assert Cause.DAMAGED not in resume(rig, history).reuse.computed


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EMFILE, "Too many open files"), MemoryError(), UnavailableError("no answer")],
)
def test_a_read_that_fails_for_a_passing_reason_costs_one_miss_and_no_file(error, tmp_path):
    rig = Rig("llama", tmp_path, save_delay=0)
    histories = [saved(rig, SYSTEM + words(20, seed)).history for seed in (1, 2)]
    rig.restart()

    def fail(record):
        raise error

    rig.executor.tiers[1].read = fail
    assert saved(rig, histories[0]).reuse.computed[Cause.SLOW_TIER] == len(histories[0]) - 1
    rig.restart(flush=False)
    resume(rig, histories[1])
