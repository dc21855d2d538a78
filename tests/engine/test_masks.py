"""The step never waits for a grammar's mask."""

import random
from dataclasses import replace

import pytest
from rig import Rig, Turn, pair, words

from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import OverloadedError, RequestError
from warmturn.runner.speculation.paired import DraftModel, Paired


class Gate:
    """A constraint that allows every token, and is ready when `is_open` says so."""

    def __init__(self, is_open):
        self.ready = is_open
        self.accepted, self.foreseen, self.closed = [], [], False

    def when_ready(self, call):
        pass

    def mask(self):
        assert self.ready(), "the step would have waited"
        return b"\xff" * 16

    def accept(self, token):
        self.accepted.append(token)

    def prepare_drafts(self, drafts):
        self.foreseen.append(drafts)

    def close(self):
        self.closed = True


def send(rig, gate, tokens, new, **fields):
    turn = Turn(tokens, new, (), "", seed=0, **fields)
    turn.request.sampling = replace(turn.request.sampling, constraint=lambda: gate)
    rig.add(turn)
    return turn


def test_a_reply_sits_out_until_its_mask_is_ready_and_computes_nothing_twice():
    rig, allowed = Rig(), 2
    gate = Gate(lambda: len(gate.accepted) < allowed)
    slow = send(rig, gate, words(9, 1), new=6)
    rig.wait(rig.send(words(9, 2), new=12))
    assert len(rig.steps) == 12 and len(slow.reply) == 2 and not slow.outcome
    allowed = 6
    rig.wait(slow)
    assert gate.accepted == slow.reply and gate.closed
    assert sum(end - start for step in rig.steps for start, end in step) == (9 + 5) + (9 + 11)


def test_a_reply_that_is_preempted_or_cancelled_while_it_sits_out_leaves_right_state():
    rig, is_open = Rig(max_running=1), False
    held = send(rig, Gate(lambda: is_open), words(9, 1), new=3, tenant="a")
    rig.step()
    rig.scheduler._preempt(rig.scheduler.running[0], 0.0)
    rig.step()
    is_open = True
    rig.wait(held)

    gate = Gate(lambda: False)
    cancelled = send(rig, gate, words(20, 2), new=3)
    rig.step()
    rig.cancel(cancelled)
    assert gate.closed and rig.ask(cancelled.prompt + words(3, 3)).cached == 20
    rig.settle()


def test_a_mask_that_fails_late_ends_only_its_reply():
    rig, gate = Rig(), Gate(lambda: len(rig.steps) > 2)

    def too_costly():
        raise RequestError("too costly")

    gate.mask = too_costly
    failing = send(rig, gate, words(9, 1), new=3)
    rig.wait(rig.send(words(9, 2), new=6))
    assert isinstance(failing.outcome, RequestError)


@pytest.mark.parametrize("chance", [1.0, 0.6])
def test_drafts_stand_as_far_as_their_masks_are_ready(chance, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    plain = Rig().ask(words(9, 1), new=21, temperature=0)
    model = Paired(pair("lara_mini")[1], DraftModel(pair("lara_mini")[1]))
    rig, rng = Rig(model=model, draft_tokens=4), random.Random(0)
    gate = Gate(lambda: rng.random() < chance)
    gate.mask = lambda: b"\xff" * 16
    turn = send(rig, gate, words(9, 1), new=21, temperature=0)
    rig.wait(turn)
    assert turn.reply == plain.reply and gate.foreseen[0] == plain.reply[1:5]
    assert len(rig.steps) == 5 if chance == 1 else 5 < len(rig.steps) < 21
    assert rig.ask(turn.history).cached == len(turn.history) - 1


def test_a_grammar_that_cannot_start_ends_only_its_reply():
    def no_worker():
        raise OverloadedError("no worker is free")

    rig = Rig()
    failing = Turn(words(9, 1), 3, (), "", seed=0)
    failing.request.sampling = replace(failing.request.sampling, constraint=no_worker)
    rig.add(failing)
    other = rig.send(words(9, 2), new=6)
    rig.wait(other)
    assert isinstance(failing.outcome, OverloadedError)
    rig.settle()
    assert rig.ask(other.history).cached == len(other.history) - 1


def test_a_grammar_that_raises_in_a_step_ends_only_its_reply():
    def broken():
        raise RuntimeError("a bug in the grammar")

    rig = Rig()
    failing = send(rig, Gate(broken), words(9, 1), new=3)
    other = rig.send(words(9, 2), new=6)
    rig.wait(other)
    assert "a bug in the grammar" in str(failing.outcome)
    rig.settle()
    assert rig.ask(other.history).cached == len(other.history) - 1
