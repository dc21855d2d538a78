"""Every family against the oracle, under seeded random schedules, with controls that must fail."""

import random

import integrity
import pytest
import tiny
from rig import PAGE, TOLERANCE, Rig, pair, words

from warmturn.core.commands import RestoreState
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass


def next_prompt(rng, turns):
    """A new session, or a next turn, retry or fork of an earlier one."""
    fresh = words(rng.randint(1, 40), rng.randrange(10**6))
    if not turns or rng.random() < 0.15:
        return fresh + words(rng.randint(1, 50), len(turns))
    old = rng.choice(turns[-6:])
    move = rng.random()
    if move < 0.2:
        return old.prompt
    if move < 0.65 and len(old.history) < 130:
        return old.history + fresh
    return old.history[: rng.randint(1, min(130, len(old.history)))] + fresh


def play(rig, rng, count):
    turns = []
    for _ in range(count):
        prompt = next_prompt(rng, turns)
        marks = sorted(rng.sample(range(len(prompt) + 1), 2))
        turns.append(rig.send(prompt, rng.choice([1, 4, 24]), marks))
        for _ in range(rng.choice([0, 0, 1, 3, 8])):
            rig.step()
            integrity.check(rig.cache)
        if rng.random() < 0.1:
            rig.cancel(rng.choice(turns))
    rig.wait(*turns)
    rig.settle()
    return turns


def tight_rig(family, folder, rng):
    """Room for little more than one long request, so that most are evicted and some preempted."""
    layout = Layout(pair(family)[1].spec, PAGE)
    chunk = rng.choice([13, 29, 47])
    pages = 60 + layout.window_pages(chunk) + 2 * layout.state_pages
    return Rig(family, folder, pages=pages, step_tokens=chunk, decode_interval=rng.randint(0, 2))


@pytest.mark.parametrize("family", tiny.families(quick=["lara_mini"]))
def test_batching_forks_eviction_preemption_and_restart(family, tmp_path):
    rng = random.Random(family)
    rig = tight_rig(family, tmp_path, rng)
    turns = play(rig, rng, 14)
    # With the device empty, short prompts are all admitted at once, however slow the disk is.
    # Their long replies cannot all fit.
    rig.push_down(1)
    rig.settle()
    growing = [rig.send(words(6, seed), new=110) for seed in range(3)]
    rig.wait(*growing)
    # With only window KV, a reply's memory stops growing, and so they do fit.
    assert rig.ledger.preemptions or not rig.model.spec.of(StateClass.FULL)
    assert rig.ledger.restored["device"]
    assert any(len(step) > 1 for step in rig.steps)

    # That pressure gives up the stores that a slow disk has not finished, so take one more turn.
    longest = max(turns, key=lambda turn: len(turn.reply) and len(turn.history))
    last = rig.ask(longest.history + words(5, 0))
    rig.restart()
    again = rig.ask(last.history + words(5, 1))
    assert again.reuse.restored == {"disk": len(last.history) - 1}
    play(rig, rng, 6)
    rig.close()


@pytest.mark.parametrize("family", tiny.families())
def test_zeroed_state_of_any_class_fails_the_comparison(family):
    for kind in StateClass:
        rig = Rig(family)
        if not rig.model.spec.of(kind):
            continue
        first = rig.ask(words(40, 1))
        rig.loop.flush_commands()
        [point] = [point for point in rig.points() if point.position == len(first.history) - 1]
        handles = {
            "full": point.node.pages,
            "window": point.window_pages,
            "recurrent": point.recurrent_pages,
        }
        rig.executor.pool._pages[:, rig.cache._pool.resolve(handles[kind]).ravel()] = 0
        turn = rig.send(first.history)
        rig.until(lambda turn=turn: turn.outcome)
        assert turn.cached == point.position
        assert rig.error(turn) > 100 * TOLERANCE


@pytest.mark.parametrize("family", tiny.families())
def test_state_that_is_one_token_stale_fails_the_comparison(family):
    rig = Rig(family)
    if not rig.layout.state_pages:
        pytest.skip("no recurrent state")
    first = rig.ask(words(40, 1), new=1)
    [stale] = [point for point in rig.points() if point.position == 39]
    execute, pages = rig.executor.execute, rig.cache._pool.resolve(stale.recurrent_pages)
    rig.executor.execute = lambda commands: execute(
        c._replace(pages=pages) if isinstance(c, RestoreState) else c for c in commands
    )
    turn = rig.send(first.history)
    rig.until(lambda: turn.outcome)
    assert turn.cached == 40
    assert rig.error(turn) > 100 * TOLERANCE
