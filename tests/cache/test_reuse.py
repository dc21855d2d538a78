"""What is computed once, what a fork inherits, and how a step is shared."""

import pytest
import tiny
from rig import PAGE, Rig, pair, words

from warmturn.core.request import Cause, Mark

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("length", [100, 333, 1000])
def test_a_next_turn_computes_its_new_tokens_and_one_old_one(length):
    rig = Rig()
    first = rig.ask(words(length, 1), new=9)
    second = rig.ask(first.history + words(20, 2))
    assert second.computed == 21
    assert second.reuse.restored == {"device": length + 8}


def test_a_retry_computes_one_token():
    rig = Rig()
    rig.ask(words(4 * tiny.WINDOW, 1), new=2 * tiny.WINDOW)
    assert rig.ask(words(4 * tiny.WINDOW, 1)).reuse.computed == {Cause.LAST_TOKEN: 1}


def test_the_first_fork_at_a_mark_hits_exactly_and_took_no_extra_pass():
    rig, prompt = Rig(), words(101, 1)
    rig.ask(prompt, new=1, marks=[Mark(23, anchor=True), 58, 77])
    assert rig.steps == [[(0, 101)]]
    for mark in (77, 58, 23):
        assert rig.ask(prompt[:mark] + words(9, mark)).cached == mark


def test_a_rewind_in_a_raw_prompt_costs_in_proportion_and_only_once():
    rig, prompt = Rig(), words(600, 1)
    rig.ask(prompt)
    first = rig.ask(prompt[:500] + words(9, 2))
    assert 0 < first.reuse.computed[Cause.NO_SNAPSHOT] <= 100
    assert rig.ask(prompt[:500] + words(9, 3)).cached == 500


def test_each_snapshot_of_concurrent_prefills_holds_the_tokens_of_its_key():
    rig, marks = Rig(step_tokens=37), [Mark(at, anchor=True) for at in (9, 10, 38, 61)]
    prompts = [words(70 + seed, seed) for seed in range(4)]
    rig.wait(*(rig.send(prompt, marks=marks) for prompt in prompts))
    assert any(len(step) > 1 and min(b - a for a, b in step) > 1 for step in rig.steps)
    assert max(sum(b - a for a, b in step) for step in rig.steps) == 37
    for prompt in prompts:
        for at, _ in marks:
            assert rig.ask([*prompt[:at], 1, 1], new=1, marks=marks).cached == at


def test_without_its_newest_snapshot_a_turn_resumes_from_the_one_before():
    rig = Rig()
    first = rig.ask(words(50, 1), new=12)
    rig.cache._residency.drop_snapshot(max(rig.points(), key=lambda point: point.position), 0)
    second = rig.ask(first.history + words(5, 2))
    assert second.cached == 49
    assert second.reuse.computed == {Cause.NO_SNAPSHOT: 12, Cause.NEW: 6}


@pytest.mark.parametrize("family", ["lara_mini", "llama"])
def test_eight_cold_requests_compute_their_prefix_once_though_the_first_is_cancelled(family):
    rig, prefix = Rig(family, step_tokens=64), words(301, 0)
    turns = [rig.send(prefix + [seed + 3] * 10) for seed in range(8)]
    rig.until(lambda: turns[0].computed > 100)
    rig.cancel(turns[0])
    rig.wait(*turns)
    assert [turn.outcome.reason for turn in turns] == ["cancelled"] + 7 * ["length"]
    assert sum(turn.computed for turn in turns) == 301 + 7 * 10
    rig.settle()


def test_salts_share_nothing():
    rig, prompt = Rig(), words(60, 1)
    rig.wait(*(cold := [rig.send(prompt, salt=salt) for salt in ("", "a", "b")]))
    assert [(turn.computed, turn.reuse.matched) for turn in cold] == 3 * [(60, 0)]
    assert rig.ask(prompt, salt="a").cached == 59


def test_forks_share_their_full_kv():
    rig, prompt = Rig("llama"), words(400, 1)
    rig.ask(prompt)
    free = rig.cache._pool.free
    rig.wait(*(rig.send(prompt[:398] + [seed + 3] * 3) for seed in range(8)))
    assert free - rig.cache._pool.free <= 8 * 2


def test_a_long_request_locks_one_window_beyond_its_chunk():
    rig = Rig("gemma3", step_tokens=24)
    turn, held = rig.send(words(300, 1), new=40), []
    tables = rig.allocation(turn).tables
    rig.until(lambda: held.append(len(tables.window) * PAGE) or turn.outcome)
    assert 0 < max(held) <= tiny.WINDOW + 2 * PAGE
    rig.wait(turn)


@pytest.mark.parametrize("interval", [0, 3])
def test_decodes_get_their_interval_between_prefill_chunks(interval):
    rig = Rig(step_tokens=32, decode_interval=interval)
    talker = rig.send(words(5, 1), new=60)
    rig.step()
    rig.wait(talker, rig.send(words(200, 2), new=1))
    chunks = [n for n, step in enumerate(rig.steps) if len(step) == 2]
    assert len(chunks) == 7
    assert chunks[-1] - chunks[0] == 6 * (interval + 1)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig(step_tokens=32)
    long, short = rig.send(words(400, 1)), rig.send(words(10, 2))
    rig.wait(short)
    assert 0 < long.computed < 100


def test_the_longest_allowed_request_fits_beside_others_and_again_after_itself():
    rig = Rig(pages=90, step_tokens=20)
    prompt = words(rig.context - 6, 1)
    rig.wait(rig.send(words(30, 2), new=30), longest := rig.send(prompt, new=99))
    assert len(longest.reply) == 6
    assert rig.ask(longest.history[:-1], new=1).reuse.matched == rig.context - 1
    rig.settle()


def test_a_failed_step_fails_its_requests_and_leaves_no_state(monkeypatch):
    rig, prompt = Rig(step_tokens=32), words(80, 1)
    turn = rig.send(prompt)
    rig.step()

    def half_done(spans, memory, tape):
        pair("lara_mini")[1].forward(spans, memory)
        raise MemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(rig, "forward", half_done)
        rig.step()
    assert "out of memory" in str(turn.outcome)
    rig.settle()
    assert rig.ask(prompt).cached <= 32
