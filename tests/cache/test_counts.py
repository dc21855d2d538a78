"""Work is counted when it is done, and once. A tier's fault is the cause of what it costs."""

import shutil
import threading

import pytest
from rig import Rig, words

from warmturn.core.request import Cause, Mark


def test_a_cancelled_prompt_counts_as_far_as_it_was_computed():
    rig, prompt = Rig(step_tokens=32), words(500, 1)
    turn = rig.send(prompt)
    rig.until(lambda: turn.computed >= 64)
    rig.cancel(turn)
    assert rig.ledger.computed == turn.reuse.computed == {Cause.NEW: 64}
    rig.ask(prompt)
    assert (rig.ledger.computed, rig.ledger.restored) == ({Cause.NEW: 500}, {"device": 64})


def test_the_ledger_has_every_token_that_preemption_made_it_compute_again():
    rig = Rig("llama", pages=50, step_tokens=16)
    turns = [rig.send(words(30, seed), new=60) for seed in range(4)]
    rig.wait(*turns)
    assert rig.ledger.computed[Cause.PREEMPTED]
    forwarded = sum(end - start for step in rig.steps for start, end in step)
    assert sum(rig.ledger.computed.values()) == forwarded - 4 * 59
    assert all(turn.cached + sum(turn.reuse.computed.values()) == 30 for turn in turns)


@pytest.fixture(params=["lara_mini", "llama"])
def sessions(request, tmp_path):
    """A restarted engine, and three histories under one system prompt that only its disk has."""
    rig, system = Rig(request.param, tmp_path / "cache", patience=0.05), words(40, 0)
    marks = [Mark(40, anchor=True)]
    histories = [rig.ask(system + words(30, seed), marks=marks).history for seed in (1, 2, 3)]
    rig.restart()
    return rig, histories


def test_every_session_of_a_deleted_folder_is_damaged_until_it_is_computed_again(sessions):
    rig, histories = sessions
    shutil.rmtree(rig.settings.cache_dir)
    for history in histories:
        turn = rig.ask([*history, 5], marks=[Mark(40, anchor=True)])
        assert turn.reuse.computed == {Cause.DAMAGED: len(history) - 1 - turn.cached, Cause.NEW: 2}
    rig.settle()
    for tier in (0, 1):
        for point in [p for node in rig.cache._tree for p in node.points if tier in p.kv_tiers]:
            rig.cache._residency.drop(point, tier)
    assert Cause.DAMAGED not in rig.ask(histories[0]).reuse.computed


def test_a_tier_that_rests_after_a_stall_is_the_cause_for_later_requests_too(sessions):
    rig, histories = sessions
    go, read = threading.Event(), rig.executor.tiers[1].read
    rig.executor.tiers[1].read = lambda record: go.wait(60) and read(record)
    for history in histories:
        turn = rig.ask([*history, 5], marks=[Mark(40, anchor=True)])
        lost = len(history) - 1 - turn.cached
        assert turn.reuse.computed == {Cause.SLOW_TIER: lost, Cause.NEW: 2}
    go.set()
