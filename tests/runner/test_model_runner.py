"""The runner takes and gives plain data, so that it could run in another process."""

import pickle
from dataclasses import FrozenInstanceError, fields, replace

import pytest
from drafting import rig_with
from rig import Turn, words

from warmturn.core.step import StepInput
from warmturn.engine.drafting.pacing import DraftPacer


def copied(value):
    return pickle.loads(pickle.dumps(value))


def cut_off_runner(rig, calls):
    """Let nothing but pickled copies pass between the step loop and the runner, in both ways."""
    execute = rig.runner.execute
    report = rig.executor._report

    def across_the_boundary(step):
        calls.append(step)
        return copied(execute(copied(step)))

    rig.runner.execute = across_the_boundary
    rig.executor._report = lambda answer: report(copied(answer))


class OnlyEvenTokens:
    """A constraint that cannot be pickled, like the real ones."""

    def __reduce__(self):
        raise TypeError("a constraint must stay in the engine's process")

    def ready(self):
        return True

    def mask(self):
        return b"\x55" * 16

    def accept(self, token):
        pass

    def prepare_drafts(self, drafts):
        pass

    def close(self):
        pass


def test_every_kind_of_call_works_on_copies_of_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    rig, calls = rig_with("model", tmp_path), []
    cut_off_runner(rig, calls)
    plain = rig.send(words(40, 1), new=8)
    constrained = Turn(words(30, 2), 8, (), "", seed=0)
    constraint = OnlyEvenTokens()
    sampling = replace(constrained.request.sampling, constraint=lambda: constraint)
    constrained.request.sampling = sampling
    rig.add(constrained)
    rig.wait(plain, constrained)
    assert len(constrained.reply) == 8 and all(token % 2 == 0 for token in constrained.reply)

    rig.restart()
    cut_off_runner(rig, calls)
    for turn in (plain, constrained):
        assert rig.ask(turn.history).reuse.restored == {"disk": len(turn.history) - 1}
    for part in fields(StepInput):
        if part.name not in ("defer", "back_up_at_stop"):  # steps with drafts never overlap
            assert any(getattr(call, part.name) for call in calls), f"no call had {part.name}"


def test_the_runner_forgets_a_sequence_that_has_ended():
    rig = rig_with("ngram")
    rig.ask(words(20, 1))
    cancelled = rig.send(words(20, 2), new=50)
    rig.step()
    assert len(rig.runner._samplers) == 1
    rig.cancel(cancelled)
    rig.settle()
    assert not rig.runner._samplers and not rig.runner._held_logits


def test_the_runner_lets_go_of_the_tape_once_its_step_is_over(monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    rig = rig_with("model")
    rig.send(words(20, 1), new=20)
    rig.until(lambda: rig.runner._rollback._tape)
    rig.cancel(next(iter(rig.turns.values())))
    rig.settle()
    assert not rig.runner._rollback._tape


def test_a_planned_span_cannot_be_changed():
    rig = rig_with("ngram")
    rig.send(words(20, 1))
    [(_, span, _)] = rig.scheduler.schedule(0.0)
    with pytest.raises(FrozenInstanceError):
        span.logits = 2
