"""Steps that are planned while the step before them runs."""

import random
from dataclasses import replace

import integrity
import pytest
import torch
from parameters import slow
from ranked import RankedRig
from rig import Rig, Turn, words

from warmturn.core.request import Mark
from warmturn.errors import OverloadedError
from warmturn.runner import model_runner
from warmturn.scheduler.budget import budget_for, divide, with_backups

pytestmark = pytest.mark.gpu

PENALTIES = {"presence_penalty": 1.5, "repetition_penalty": 1.3, "top_p": 0.9}


@pytest.fixture(params=["as on a GPU", *slow("as on this device")])
def any_sampler(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(model_runner, "BATCHED_DEVICES", ("cpu", "cuda"))


class Ending(Turn):
    """A reply that its listener ends at `length`, and that may begin a call at `boundaries`.

    With `warns`, it says truly whether its next token matters. Otherwise it says that none does.
    """

    def __init__(self, tokens, length=None, boundaries=(), warns=True, seed=0, **fields):
        super().__init__(tokens, 24, fields.pop("marks", ()), "", seed)
        self.length, self.boundaries, self.calls_tools = length, boundaries, bool(boundaries)
        self.request.sampling = replace(self.request.sampling, **fields)
        self.request.is_eventful = lambda: warns and self._is_next_eventful()

    def _is_next_eventful(self):
        return len(self.reply) + 1 == self.length or len(self.reply) in self.boundaries

    def token(self, token):
        self.at_call_boundary = len(self.reply) in self.boundaries
        super().token(token)
        return len(self.reply) == self.length


def overlapped(family="lara_mini", **options):
    """A rig whose `ahead` has each batch that was given to the runner before the last was read."""
    rig = Rig(family, async_scheduling=True, **options)
    rig.ahead, execute = [], rig.runner.execute

    def watched(step):
        if step.batch and rig.runner._deferred:
            rig.ahead.append(step.batch)
        return execute(step)

    rig.runner.execute = watched
    return rig


def run(rig, *turns):
    for turn in turns:
        rig.add(turn)
    rig.wait(*turns)


def test_a_step_is_on_the_device_before_the_last_one_is_read():
    rig, order = overlapped(), []
    forward, collect = rig.forward, rig.runner.collect

    def noted_forward(spans, memory, tape=None, **fed):
        order.append(f"run to {spans[0].end}{' fed' * len(fed)}")
        return forward(spans, memory, tape, **fed)

    def noted_collect():
        order.append("read")
        return collect()

    rig.forward, rig.runner.collect = noted_forward, noted_collect
    rig.ask(words(9, 1), new=3)
    assert order == ["run to 9", "run to 10 fed", "read", "run to 11 fed", "read", "read"]


def any_turns(rng):
    """The same `rng` gives the same turns."""
    turns = []
    for index in range(5):
        fields = dict(PENALTIES) if rng.random() < 0.5 else {}
        match rng.randrange(3):
            case 0:
                fields["stop_tokens"] = frozenset(rng.sample(range(128), 12))
            case 1:
                fields["length"] = rng.randint(1, 14)
        boundaries = rng.sample(range(4, 12), rng.randrange(3))
        prompt = words(rng.randint(2, 50), rng.randrange(10**6))
        marks = [rng.randrange(1, len(prompt))]
        fields["max_tokens"] = rng.randint(1, 16)
        turns.append(Ending(prompt, boundaries=boundaries, seed=index, marks=marks, **fields))
    return turns


def serve(rig, rng):
    """Send turns at random steps, and return them once they have ended."""
    turns = any_turns(rng)
    for turn in turns:
        rig.add(turn)
        for _ in range(rng.randrange(3)):
            rig.step()
            integrity.check(rig.cache)
    rig.wait(*turns)
    rig.settle()
    return turns


def next_hits(rig, turns, index_in=lambda turn: len(turn.reply) - 1):
    """The hits of next turns that differ from each reply in one token, by default its last."""
    following = []
    for turn in turns:
        index = index_in(turn)
        other = (turn.reply[index] + 1) % 128
        following.append(rig.send([*turn.prompt, *turn.reply[:index], other, 5], new=1))
    rig.wait(*following)
    return [turn.cached for turn in following]


def last_boundary(turn):
    return max((index for index in turn.boundaries if index < len(turn.reply) - 1), default=0)


@pytest.mark.parametrize("family", ["lara_mini", *slow("gemma3", "llama")])
def test_replies_and_hits_are_those_without_overlap(family, any_sampler):
    seed = {"lara_mini": 1, "gemma3": 0, "llama": 2}[family]
    options = {"step_tokens": 24, "decode_interval": seed, "max_running": 4}
    plain, rig = Rig(family, async_scheduling=False, **options), overlapped(family, **options)
    wanted, turns = serve(plain, random.Random(seed)), serve(rig, random.Random(seed))
    assert [turn.reply for turn in turns] == [turn.reply for turn in wanted]
    assert len(rig.ahead) > len(rig.steps) // 2
    assert rig.ledger.computed == plain.ledger.computed
    ends = [len(turn.history) - 1 for turn in turns]
    assert next_hits(rig, turns) == next_hits(plain, wanted) == ends
    assert next_hits(rig, turns, last_boundary) == next_hits(plain, wanted, last_boundary)


@pytest.mark.parametrize("family", ["lara_mini", *slow("gemma3")])
def test_a_call_boundary_keeps_the_state_from_before_its_token(family):
    rig = overlapped(family)
    turns = [Ending(words(9, seed), length=10, boundaries=[5, 5 + seed]) for seed in (1, 2)]
    run(rig, *turns)
    assert len(rig.ahead) == len(rig.steps) - 1
    assert next_hits(rig, turns, last_boundary) == [9 + 6, 9 + 7]


def test_snapshots_at_a_spans_end_and_inside_it_survive_the_next_span():
    rig, prompt = overlapped("qwen3_5", step_tokens=16), words(50, 1)
    marks = [Mark(position, anchor=True) for position in (10, 16, 27, 40)]
    rig.ask(prompt, new=1, marks=marks)
    assert len(rig.ahead) == len(rig.steps) - 1
    for mark in marks:
        assert rig.ask([*prompt[: mark.position], 1], new=1).cached == mark.position


def test_state_is_copied_only_for_a_token_that_may_matter():
    rig = overlapped()
    reply = rig.ask(words(9, 1), new=8, temperature=0).reply
    rig, copies = overlapped(), []
    copy = rig.runner._backups._copy

    def counted(slots, sources, wanted, first_target):
        copies.append(int(wanted.sum()))
        copy(slots, sources, wanted, first_target)

    rig.runner._backups._copy = counted
    turn = Ending(words(9, 1), temperature=0, stop_tokens=frozenset(reply[-1:]))
    run(rig, turn)
    assert len(turn.reply) > 3 and copies == [0] * (len(turn.reply) - 1) + [1]
    assert rig.ask(turn.history).cached == len(turn.history) - 1


def test_a_stop_token_that_no_model_has_is_ignored():
    rig = overlapped()
    turn = Ending(words(9, 1), max_tokens=3, stop_tokens=frozenset({2**63, 10**30}))
    run(rig, turn)
    assert len(turn.reply) == 3 and rig.ahead


def test_an_end_without_warning_keeps_the_state_after_its_last_token():
    rig, turn = overlapped(), Ending(words(9, 1), length=9, boundaries=[6], warns=False)
    run(rig, turn)
    assert rig.ask([*turn.history, 5]).cached == len(turn.history)
    assert rig.ask([*turn.history[:16], 1, 2]).cached == 8  # nothing was saved from a stale backup


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_cancelled_request_keeps_all_that_was_computed(steps):
    rig = overlapped(step_tokens=16)
    turn, other = rig.send(words(40, 1), new=20), rig.send(words(5, 2), new=9)
    for _ in range(steps):
        rig.step()
    rig.cancel(turn)
    assert turn.outcome.reason == "cancelled"
    reached = turn.computed + max(0, len(turn.reply) - 1)
    rig.wait(turn, other)
    rig.settle()
    assert rig.ask([*turn.history, 5]).cached == reached


@pytest.mark.parametrize("family", ["lara_mini", *slow("gemma3", "llama")])
def test_preemption_changes_no_reply(family):
    def turns():
        return [Ending(words(12, seed), seed=seed, max_tokens=30, **PENALTIES) for seed in range(3)]

    wanted, got = turns(), turns()
    run(Rig(family, async_scheduling=False), *wanted)
    rig = overlapped(family, step_tokens=16)
    pool = rig.cache._pool
    for turn in got:
        rig.add(turn)
    rig.until(lambda: all(turn.reply for turn in got))
    taken = pool.allocate(pool.free, 1)
    rig.until(lambda: rig.ledger.preemptions)
    pool.release(taken)
    rig.wait(*got)
    assert [turn.reply for turn in got] == [turn.reply for turn in wanted] and rig.ahead
    rig.settle()


def test_another_tenant_gets_its_turn_while_steps_overlap():
    rig = overlapped(max_running=2)
    first = [rig.send(words(9, seed), new=12, tenant="a") for seed in range(2)]
    rig.step()
    late = rig.send(words(9, 3), new=2, tenant="b")
    rig.wait(late)
    assert rig.ledger.preemptions == 1 and not first[1].outcome
    rig.wait(*first)


def test_a_request_times_out_in_the_queue_while_steps_overlap():
    rig = overlapped(max_running=1)
    running, waiting = rig.send(words(9, 1), new=8), rig.send(words(9, 2))
    rig.step()
    rig.scheduler.config = replace(rig.scheduler.config, queue_timeout=0.0)
    rig.scheduler._gate.last_deferred = lambda sequence: 0.0
    rig.step()
    assert isinstance(waiting.outcome, OverloadedError) and not running.outcome


def test_a_request_waits_for_a_prefix_that_is_in_flight():
    rig, prompt = overlapped(step_tokens=32), words(60, 1)
    first = rig.send(prompt, new=2)
    rig.step()
    second = rig.send(prompt, new=2)
    rig.wait(first, second)
    assert second.cached == len(prompt) - 1


@pytest.mark.parametrize("when", ["enqueued", "read"])
@pytest.mark.parametrize("family", ["lara_mini", *slow("llama")])
def test_a_failed_step_changes_no_reply_and_no_hit(family, when, monkeypatch):
    monkeypatch.setattr(model_runner, "BATCHED_DEVICES", ("cpu", "cuda"))

    def turns():
        lengths = [4, 9, 9]  # the first ends in the step before the one that fails
        return [
            Ending(words(9, i), length, seed=i, **PENALTIES) for i, length in enumerate(lengths)
        ]

    wanted, got, failures = turns(), turns(), []
    run(Rig(family, async_scheduling=False), *wanted)
    rig = overlapped(family)
    forward, read = rig.forward, model_runner.BatchSamples.read

    def fail_once(is_due):
        if is_due and not failures:
            failures.append(when)
            raise torch.OutOfMemoryError("out of memory")

    def failing_forward(spans, memory, tape=None, **fed):
        logits = forward(spans, memory, tape, **fed)
        fail_once(when == "enqueued" and len(rig.steps) == 5)
        return logits

    def failing_read(samples, output):
        fail_once(when == "read" and len(rig.steps) == 6)
        read(samples, output)

    rig.forward = failing_forward
    monkeypatch.setattr(model_runner.BatchSamples, "read", failing_read)
    run(rig, *got)
    assert failures and [turn.reply for turn in got] == [turn.reply for turn in wanted]
    rig.settle()
    assert next_hits(rig, got) == [len(turn.history) - 1 for turn in got]


def test_logits_that_are_not_finite_fail_only_their_reply(any_sampler):
    rig = overlapped()
    forward = rig.forward

    def spoiled(spans, memory, tape=None, **fed):
        logits = forward(spans, memory, tape, **fed).clone()
        if len(rig.steps) == 3:
            logits[0] = torch.nan
        return logits

    rig.forward = spoiled
    bad, good = rig.send(words(9, 1), new=8), rig.send(words(9, 2), new=8)
    rig.wait(good)
    assert "not finite" in str(bad.outcome) and len(bad.reply) == 2
    rig.settle()


def test_a_prefill_is_timed_without_the_step_after_it(monkeypatch):
    rig, observed = overlapped(), []
    monkeypatch.setattr(model_runner, "BATCHED_DEVICES", ())
    # A clock that shows how many passes have run.
    monkeypatch.setattr(
        model_runner.Moment, "__init__", lambda s, _: setattr(s, "at", len(rig.steps))
    )
    monkeypatch.setattr(model_runner.Moment, "seconds_since", lambda s, earlier: s.at - earlier.at)
    rig.cache.observe_prefill = lambda ranges, seconds: observed.append((ranges, seconds))
    rig.ask(words(20, 1), new=2)
    assert observed == [([(0, 20)], 1), ([(20, 21)], 1)] and rig.ahead


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks are threads on a CPU")
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "layer_split"])
def test_every_rank_takes_the_tokens_and_keeps_the_state(flag):
    reply = Rig("qwen3_5").ask(words(9, 1), new=8, temperature=0).reply
    with RankedRig("qwen3_5", async_scheduling=True, **{flag: 2}) as rig:
        stopped = Ending(words(9, 1), temperature=0, stop_tokens=frozenset(reply[-1:]))
        calling = Ending(words(11, 2), length=12, boundaries=[6])
        run(rig, stopped, calling)
        assert stopped.reply == reply[: len(stopped.reply)]
        assert rig.runner._sampled_ids is not None
        assert next_hits(rig, [stopped, calling]) == [len(stopped.history) - 1, 11 + 11]
        assert next_hits(rig, [calling], last_boundary) == [11 + 6]


def test_backup_slots_never_cost_context_or_running_sequences():
    layout = Rig().layout
    least = budget_for(layout, 8, 64, 4000)
    added = []
    for budget in (least // 2, least, least + 3 * layout.slot_bytes, 100 * least):
        plain = divide(layout, budget, 8, 64, 4000)
        capacity = with_backups(plain, layout, 64)
        assert (capacity.running, capacity.context) == (plain.running, plain.context)
        assert capacity.device_bytes(layout) == plain.device_bytes(layout)
        added.append(capacity.spare - plain.spare)
    assert added == [0, 0, 3, 8]
