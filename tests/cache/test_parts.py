"""Properties of placement, handles and keys."""

import math
import random
from bisect import bisect_right
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shadow import Shadow

from warmturn.cache.pages import PagePool
from warmturn.cache.snapshots import place, thin
from warmturn.core.request import Cause, Mark
from warmturn.errors import StaleHandleError


def lost(points, position):
    """The tokens recomputed by a rewind to `position`."""
    return position - [0, *points][bisect_right(points, position)]


@pytest.mark.parametrize("seed", range(5))
def test_a_growing_session_keeps_few_points_and_a_rewind_costs_in_proportion(seed):
    rng, points, marks = random.Random(seed), [], [0]
    for _ in range(600):
        marks.append(marks[-1] + rng.choice([3, 40, 200, 900]))
        points = thin([*points, marks[-1]], marks[-1], ())
    assert len(points) <= 4 * math.log2(marks[-1] / 200)
    assert all(lost(points, mark) <= marks[-1] - mark for mark in marks)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(2, 300_000), st.data())
def test_any_rewind_into_a_cold_prompt_costs_in_proportion(length, data):
    marks = data.draw(st.lists(st.integers(1, length), max_size=40))
    points = place(0, length, marks, marks[:1], 512)
    assert points == sorted(set(points)) and points[-1] == length - 1
    assert {mark for mark in marks[:1] if mark < length} <= set(points)
    position = data.draw(st.integers(0, length - 1))
    assert lost(points, position) <= 1024 + 3 * (length - position)


def test_an_anchor_outlasts_thinning_until_prompts_stop_naming_it():
    shadow, history = Shadow(pages=4000), list(range(10))
    for turn in range(60):
        history += [100 + turn] * 10
        shadow.ask(history, marks=[Mark(7, anchor=True), len(history) - 10])
    positions = [point.position for node in shadow.cache._tree for point in node.points]
    assert 7 in positions and len(positions) < 25
    shadow.ask([*history, 1])
    assert 7 not in [point.position for node in shadow.cache._tree for point in node.points]


def test_a_handle_to_a_freed_page_raises_even_after_the_page_is_reused():
    pool = PagePool(2)
    old = pool.allocate(2, 1)
    pool.release(old)
    new = pool.allocate(2, 1)
    assert sorted(pool.resolve(new).ravel()) == [0, 1]
    for use in (pool.resolve, pool.retain, pool.release, pool.begin_offload):
        with pytest.raises(StaleHandleError):
            use(old)


def test_keys_depend_on_content_and_salt_but_not_on_how_the_tree_was_split():
    def snapshot_keys(earlier, salt):
        shadow = Shadow(lower=(4000,), save_delay=0)
        for prompt in (*earlier, np.arange(40)):
            shadow.ask(prompt, salt=salt)
        records = (record for record, _ in shadow.objects[1].values())
        return {record.key for record in records if record.end == 40 and not len(record.tokens)}

    plain = snapshot_keys([], "")
    assert len(plain) == 2
    assert plain == snapshot_keys([[0, 1, 2, 99], [*range(17), 99]], "")
    assert not plain & snapshot_keys([], "salt")


def test_causes_tell_new_changed_and_evicted_apart():
    shadow, prompt = Shadow("full", pages=60), list(range(100))
    assert shadow.ask(prompt).reuse.computed == {Cause.NEW: 100}
    edited = shadow.ask([*prompt[:80], *[7] * 30]).reuse
    assert (edited.cached_tokens, edited.computed) == (80, {Cause.CHANGED: 20, Cause.NEW: 10})
    shadow.ask([500] * (shadow.context - 1))
    again = shadow.ask(prompt).reuse
    assert again.computed[Cause.EVICTED] == 99 - again.cached_tokens > 50
    assert shadow.cache.ledger.computed[Cause.EVICTED] == again.computed[Cause.EVICTED]


def test_forgotten_history_leaves_no_node_behind():
    shadow = Shadow("full", pages=40, ghost_bytes=0)
    for seed in range(200):
        shadow.ask([seed] * 50, salt=str(seed))
    assert all(node.children or node.points for node in shadow.cache._tree)
    assert len(shadow.cache._tree.roots) < 20


@pytest.mark.slow
def test_the_tree_stays_small_while_evicted_replies_are_rewritten():
    shadow, rng = Shadow(pages=200, lower=(400,), ghost_bytes=100_000), random.Random(0)
    histories = [[] for _ in range(12)]
    for _ in range(400):
        history = rng.choice(histories)
        if len(history) > 50:
            history.clear()
        history += [rng.randrange(5, 1000) for _ in range(8)]
        shadow.ask(history, new=2)
    assert sum(not node.children for node in shadow.cache._tree) < 60


def test_replies_that_the_next_prompt_rewrites_leave_no_snapshots():
    shadow, history = Shadow(pages=6000), list(range(30))
    for turn in range(100):
        assert shadow.ask(history, new=5).reuse.cached_tokens >= len(history) - 11 or not turn
        history += [100 + turn] * 10
    assert sum(len(node.points) for node in shadow.cache._tree) < 30


def test_a_retry_after_a_cancel_is_the_same_history_and_nothing_changed():
    shadow, prompt = Shadow(), list(range(100))
    first = shadow.send(prompt)
    shadow.step()
    shadow.end(first, "cancelled")
    retry = shadow.ask(prompt)
    assert (retry.reuse.computed, retry.reuse.changed_at) == ({Cause.NEW: 84}, None)
    assert retry.visit.history_id == first.allocation.visit.history_id


def test_a_follower_does_not_time_out_while_its_prefix_is_computed():
    shadow = Shadow()
    shadow.scheduler.config = replace(shadow.plan, queue_timeout=5)
    follower = [shadow.send(list(range(100))) for _ in range(2)][1]
    shadow.step()
    assert shadow.scheduler.waiting == [follower] and not shadow.scheduler.timed_out(shadow.now + 9)
