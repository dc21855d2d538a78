"""A reply whose tool call comes back spelled differently resumes just before that call."""

import random
from dataclasses import replace
from types import SimpleNamespace

import integrity
import pytest
import tiny
from drafting import rig_with
from parameters import slow
from rig import Rig, Turn, words

from warmturn.engine.drafting.pacing import DraftPacer

PROMPT = words(20, 1)


class Calling(Turn):
    """A reply that may begin a call at each of its tokens in `boundaries`, and stops at `new`."""

    def __init__(self, new, boundaries, calls_tools=True):
        super().__init__(PROMPT, new + 1, (), "", seed=0, temperature=0)
        self.new, self.boundaries, self.calls_tools = new, boundaries, calls_tools

    def token(self, token):
        self.at_call_boundary = len(self.reply) in self.boundaries
        super().token(token)
        return len(self.reply) == self.new


def run(rig, turn):
    rig.add(turn)
    rig.wait(turn)
    return turn


def in_reply(rig, tier=0):
    """Return how many of the reply's tokens come before each of its resume points."""
    depths = [point.position - len(PROMPT) for point in rig.points(tier)]
    return sorted(depth for depth in depths if depth > 0)


def echo_differing_at(rig, turn, index):
    other = 3 if turn.reply[index] != 3 else 4
    return rig.ask([*PROMPT, *turn.reply[:index], other, *words(12, 2)])


@pytest.mark.parametrize("family", ["lara_mini", "gemma3", *slow("qwen3_5", "lfm2")])
def test_only_the_last_boundary_has_a_snapshot(family):
    rig, turn = Rig(family), Calling(60, {8, 21, 41})
    rig.add(turn)
    while not turn.outcome:
        assert len(in_reply(rig)) <= 1
        integrity.check(rig.cache)
        rig.step()
    rig.wait(turn)
    assert in_reply(rig) == [41, 59]
    assert echo_differing_at(rig, turn, 47).cached == len(PROMPT) + 41
    rig.settle()


def test_a_reply_with_no_call_keeps_only_its_end():
    for boundaries in ({8, 21}, {8, 29}):
        rig = Rig()
        turn = Calling(30, boundaries, calls_tools=False)
        turn.request.sampling = replace(turn.request.sampling, max_tokens=30)
        turn.new = None  # so it ends at its limit, which in the second case is at a boundary
        run(rig, turn)
        assert in_reply(rig) == [29]
        assert rig.ask(turn.history + words(3, 2)).cached == len(turn.history) - 1
        rig.settle()


def test_no_snapshot_where_none_would_help():
    for family, boundary in (("llama", 15), ("lara_mini", 1)):
        rig = Rig(family)
        run(rig, Calling(30, {boundary}))
        assert in_reply(rig) == [29]


def test_a_point_that_another_reply_left_is_not_dropped():
    rig = Rig()
    run(rig, Calling(16, ()))
    run(rig, Calling(30, {15, 22}, calls_tools=False))
    assert in_reply(rig) == [15, 29]


def test_the_boundary_and_the_end_both_outlive_a_crash(tmp_path):
    rig = Rig(folder=tmp_path, save_delay=0.0)
    turn = run(rig, Calling(60, {8, 41}))
    rig.settle()
    rig.restart(flush=False)
    assert in_reply(rig, tier=1) == [41, 59]
    assert echo_differing_at(rig, turn, 47).reuse.restored == {"disk": len(PROMPT) + 41}
    rig.close()


def draft_well(rig, draw):
    """Have every step verify drafts, of which a random number are right."""
    drafter = rig.loop._speculator.drafter
    propose = drafter.propose if hasattr(rig.model, "drafter") else lambda rooms: None

    def corrected(rooms):
        propose(rooms)
        drafts = []
        for sequence, room in rooms.items():
            known = sequence.tokens.ids.tolist()
            for _ in range(draw.randint(1, room.drafts)):
                known.append(int(tiny.oracle(rig.hf_model, known)[-1].argmax()))
            drafts.append((known[sequence.length :] + [5] * 4)[: room.drafts])
        return drafts

    drafter.propose = corrected
    drafter.chances = lambda sequence, most: [0.5] * most
    drafter.learn = lambda *args: None


def late_masks(turn, draw):
    """Give a turn a grammar that allows every token, and whose masks are often late."""
    state = SimpleNamespace(ready=True)

    def ready():
        state.ready = state.ready or draw.random() < 0.5
        return state.ready

    grammar = SimpleNamespace(
        ready=ready,
        when_ready=lambda call: None,
        mask=lambda: b"\xff" * 16,
        accept=lambda token: setattr(state, "ready", False),
        prepare_drafts=lambda drafts: None,
        close=lambda: None,
    )
    turn.request.sampling = replace(turn.request.sampling, constraint=lambda: grammar)


@pytest.mark.parametrize("seed", [0, 1, *slow(2, 3, 4, 5)])
@pytest.mark.parametrize("drafter", ["ngram", *slow("mtp", "model")])
def test_with_drafts_late_masks_and_preemptions(drafter, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    rig, draw = rig_with(drafter, tmp_path), random.Random(seed)
    draft_well(rig, draw)
    boundaries = draw.sample(range(5, 30), 5)
    turn = Calling(36, boundaries)
    if seed % 2:
        late_masks(turn, draw)
    rig.add(turn)
    while not turn.outcome:
        if turn.reply and rig.scheduler.running and draw.random() < 0.1:
            rig.scheduler._preempt(rig.scheduler.running[0], 0.0)
        rig.step()
        integrity.check(rig.cache)
    rig.wait(turn)
    assert rig.ledger.speculation.accepted
    last = max(boundaries)
    assert echo_differing_at(rig, turn, last).cached == len(PROMPT) + last
    rig.close()
