"""Forward passes that raise or hang: who suffers, and when the engine gives up."""

import threading

import pytest
import torch
from drafting import rig_with
from parameters import slow
from rig import Rig, Waited, open_engine, words

from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import CommandError, OverloadedError
from warmturn.models import Model

POISON = 1  # `words` never has this token


def fail_when(rig, is_bad):
    """Have a pass raise only once it has advanced every span's state. Return the failed passes."""
    forward, failed = rig.forward, []

    def half_done(spans, memory, tape=None, **fed):
        if not any(map(is_bad, spans)):
            return forward(spans, memory, tape, **fed)
        rig.model.forward(spans, memory, **fed)
        failed.append(spans)
        raise torch.OutOfMemoryError("out of memory")

    rig.forward = half_done
    return failed


def poisoned(span):
    return len(span.tokens) > 5 and POISON in span.tokens


@pytest.mark.parametrize("kind", ["lara_mini", *slow("gemma3", "drafting")])
def test_only_the_prefill_that_runs_out_of_memory_fails(kind, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    rig = rig_with("model", step_tokens=48) if kind == "drafting" else Rig(kind, step_tokens=48)
    failed = fail_when(rig, poisoned)
    decoding = rig.send(words(20, 1), new=14)
    unstored = rig.send(words(9, 2), new=14, cacheable=False)
    rig.until(lambda: len(decoding.reply) > 4)
    prefilling = rig.send(words(90, 3))
    rig.step()
    bad = rig.send([*words(10, 4), POISON, *words(9, 5)])
    rig.wait(decoding, unstored, prefilling)
    assert len(failed[0]) == 4 and "out of memory" in str(bad.outcome)
    assert [len(turn.reply) for turn in (decoding, unstored, prefilling)] == [14, 14, 3]
    rig.settle()
    for turn in (decoding, prefilling):  # what they left behind is right, too
        assert rig.ask(turn.history).cached == len(turn.history) - 1


def test_a_batch_that_is_only_too_large_as_a_whole_fails_nobody():
    rig = Rig()
    forward = rig.forward

    def one_prefill_at_most(spans, memory, tape=None, **fed):
        logits = forward(spans, memory, tape, **fed)
        if sum(len(span.tokens) for span in spans) > 40:
            raise MemoryError
        return logits

    rig.forward = one_prefill_at_most
    rig.wait(*(rig.send(words(30, seed)) for seed in range(3)))


def test_a_reply_that_must_be_computed_again_does_so_in_spans_that_fit():
    rig = Rig()
    fail_when(rig, lambda span: len(span.tokens) > 10)
    decoding = rig.send(words(8, 1), new=30)
    rig.until(lambda: len(decoding.reply) > 25)
    bad = rig.send(words(30, 2))
    rig.wait(decoding)
    assert "out of memory" in str(bad.outcome)


def test_sending_a_bad_request_again_costs_the_others_nothing():
    rig = Rig()
    failed = fail_when(rig, poisoned)
    decoding = rig.send(words(8, 1), new=25)
    for _ in range(6):
        bad = rig.send([POISON] * 12)
        rig.until(lambda: bad.outcome)  # noqa: B023
    rig.wait(decoding)
    assert sum(len(spans) > 1 for spans in failed) == 1


def test_sequences_whose_drafts_failed_together_run_alone_until_they_are_past_them(monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    rig = rig_with("model")
    forward, failures = rig.forward, []

    def no_room_for_drafts_in_a_batch(spans, memory, tape=None, **fed):
        if len(spans) > 1 and any(span.logits > 1 for span in spans):
            failures.append(spans)
            raise MemoryError
        return forward(spans, memory, tape, **fed)

    rig.forward = no_room_for_drafts_in_a_batch
    turns = [rig.send(words(12, seed), new=30) for seed in range(2)]
    rig.wait(*turns)
    assert 0 < len(failures) <= 30 // 4  # each failed span had a token and four drafts
    assert all(rig.ask(turn.history).cached == len(turn.history) - 1 for turn in turns)


def test_a_command_that_fails_is_not_taken_for_a_request_that_does():
    rig = Rig()

    def lost(slot, pages):
        raise RuntimeError("the device is lost")

    rig.executor.pool.restore_state = lost
    rig.send(words(9, 1))
    with pytest.raises(CommandError, match="the device is lost"):
        rig.step()


def ask(engine, tokens):
    turn = Waited(tokens, 3)
    engine.submit([turn.request])
    assert turn.ended.wait(60)
    return turn


def test_one_clients_failing_requests_do_not_stop_the_engine(monkeypatch):
    forward = Model.forward

    def choosy(model, spans, memory, tape=None, **fed):
        if any(map(poisoned, spans)):
            raise RuntimeError("not this one")
        return forward(model, spans, memory, tape, **fed)

    monkeypatch.setattr(Model, "forward", choosy)
    engine = open_engine()
    for _ in range(20):
        assert "not this one" in str(ask(engine, [POISON] * 12).outcome)
    assert len(ask(engine, words(9, 1)).reply) == 3 and engine.healthy
    engine.close()


def raises(model, spans, memory, tape=None, **fed):
    raise RuntimeError("the device is lost")


def gives_nan(model, spans, memory, tape=None, **fed):
    return torch.full((sum(span.logits for span in spans), model.vocab_size), torch.nan)


def cannot_decode(model, spans, memory, tape=None, forward=Model.forward, **fed):
    if any(len(span.tokens) == 1 for span in spans):
        raise RuntimeError("a bad decode kernel")
    return forward(model, spans, memory, tape, **fed)


def cannot_prefill(model, spans, memory, tape=None, forward=Model.forward, **fed):
    if any(len(span.tokens) > 4 for span in spans):
        raise RuntimeError("a bad prefill kernel")
    return forward(model, spans, memory, tape, **fed)


BREAKAGES = [(raises, "device is lost"), (gives_nan, "finite")]
BREAKAGES += [(cannot_decode, "decode kernel"), (cannot_prefill, "prefill kernel")]


@pytest.mark.parametrize(("forward", "cause"), BREAKAGES)
def test_the_engine_stops_and_saves_once_every_forward_fails(forward, cause, tmp_path, monkeypatch):
    disk = {"disk_cache": 2**30, "cache_dir": tmp_path}
    engine = open_engine(**disk)
    for saver in engine._loop.cache._writebacks.values():
        saver.save_due = lambda now: None  # so that only the last save can write the turn
    first = ask(engine, words(70, 1))
    with monkeypatch.context() as patch:
        patch.setattr(Model, "forward", forward)
        assert cause in str(ask(engine, words(9, 2)).outcome)
        for _ in range(200):
            threading.Event().wait(0.05 * engine.healthy)
        assert not engine.healthy and cause in engine.failure
        with pytest.raises(OverloadedError, match=cause):
            ask(engine, words(9, 3))
        engine.close()

    engine = open_engine(**disk)
    again = ask(engine, first.history)
    engine.close()
    assert again.reuse.restored == {"disk": len(first.history) - 1}
    cold = open_engine()
    assert ask(cold, first.history).reply == again.reply
    cold.close()


def test_a_step_that_hangs_fails_every_request_and_lets_the_engine_close(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Model, "forward", lambda *arguments: released.wait())
    engine = open_engine(step_timeout=0.4)
    assert "has not ended after 0.4 seconds" in str(ask(engine, words(9, 1)).outcome)
    assert not engine.healthy and "--step-timeout" in engine.failure
    engine.close()
    released.set()


def test_an_idle_engine_is_not_taken_for_a_hung_one():
    engine = open_engine(step_timeout=0.2)
    threading.Event().wait(0.6)
    assert engine.healthy
    engine.close()
