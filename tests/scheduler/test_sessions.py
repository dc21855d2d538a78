"""Sessions that do not all fit: who is deferred, for how long, and what that gains."""

import random
import time
from dataclasses import replace
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest
from rig import Rig, Waited, open_engine, words
from shadow import Shadow, layout_of

from warmturn.cache import WorkingSet
from warmturn.core.request import Hints, Prompt
from warmturn.engine import loop
from warmturn.scheduler.absences import LONGEST_HOLD, Absences

STEP = 0.5  # seconds
TOKEN = 0.05  # seconds to prefill one
LENGTH = 200  # of a session's first prompt


class Server(Shadow):
    """The real scheduler and cache on a slow clock. Every reply ends with a tool call."""

    def __init__(self, room, scheduling="sessions", timeout=inf, host=0):
        """`room` and `host` are the sizes of the device and of a host tier, in sessions."""
        layout = layout_of("three")
        pages = layout.blocks(LENGTH) + layout.state_pages + layout.window_pages(1)
        lower = (host * pages, host * pages) if host else ()
        slots = 10 * layout.slot_bytes // layout.page_bytes
        super().__init__(pages=int(room * pages) + slots, lower=lower, chunk=64, interval=512)
        self.plan = replace(self.plan, scheduling=scheduling, queue_timeout=timeout)
        self.start()
        self.cache.observe_prefill([(0, 10**5)], 10**5 * TOKEN)
        self.started = {}

    def turn(self, tokens, tenant="", hints=None):
        prompt = Prompt(np.array(tokens, np.int32), hints=hints or Hints(), tenant=tenant)
        sequence = self.scheduler.add(prompt, self.now)
        self.requests[sequence] = ("", len(tokens) + 2)
        return sequence

    def end(self, sequence, stop="tool_use"):
        super().end(sequence, stop)

    def step(self):
        assert not self.scheduler.timed_out(self.now)
        for item in super().step():
            self.started.setdefault(item.sequence, self.now)
        self.execute()
        while self.copies:
            self.finish_copy(0)
        self.now += STEP

    def serve(self, *sequences):
        for _ in range(5000):
            if not self.requests.keys() & set(sequences):
                return
            self.step()
        raise AssertionError("a request starves")

    def wait_of(self, sequence):
        return self.started[sequence] - sequence.arrived_at


def history(seed, length=LENGTH):
    return np.random.default_rng(seed).integers(3, 99, length).tolist()


def cached(sequence):
    return sequence.allocation.reuse.cached_tokens


def after(sequence):
    return [*sequence.tokens.ids.tolist(), 7]


def play(server, sessions, turns, seed):
    """Run sessions in a closed loop, with short pauses. Return their sequences."""
    rng = random.Random(seed)
    due = {number: (rng.uniform(0, 5), history(number), turns) for number in range(sessions)}
    running = {}
    sequences = []
    while due or running:
        assert server.now < 10**4, "a request starves"
        for number, (when, tokens, left) in list(due.items()):
            if when <= server.now:
                del due[number]
                sequences.append(server.turn(tokens))
                running[number] = (sequences[-1], left - 1)
        server.step()
        for number, (sequence, left) in list(running.items()):
            if sequence not in server.requests:
                del running[number]
                if left:
                    due[number] = (server.now + rng.uniform(1, 3), after(sequence), left)
    return sequences


def contend(server, **second):
    """One session's turn ends while another, which does not fit beside it, is waiting."""
    first = server.turn(history(0), hints=Hints("main"))
    server.step()
    other = server.turn(history(1), **second)
    server.serve(first)
    return first, other


@pytest.mark.parametrize("seed", range(3))
def test_sessions_that_do_not_fit_stop_evicting_each_other(seed):
    hit_rates = {}
    for scheduling in ("fcfs", "sessions"):
        sequences = play(Server(3.5, scheduling), sessions=6, turns=8, seed=seed)
        hit_rates[scheduling] = sum(map(cached, sequences)) / sum(s.length for s in sequences)
    assert hit_rates["sessions"] > hit_rates["fcfs"] + 0.5


@pytest.mark.parametrize("seed", range(3))
def test_without_pressure_nothing_is_deferred(seed):
    server = Server(30)
    sequences = play(server, sessions=4, turns=4, seed=seed)
    assert all(server.wait_of(sequence) < STEP for sequence in sequences[4:])
    assert all(server.wait_of(sequence) < 15 * STEP for sequence in sequences[:4])
    assert all(cached(sequence) >= LENGTH for sequence in sequences[4:])


@pytest.mark.parametrize("seed", range(3))
def test_a_deferral_is_bounded_and_causes_no_timeout(seed):
    timeout = 40
    server = Server(2.5, timeout=timeout)
    sequences = play(server, sessions=4, turns=30, seed=seed)  # `step` checks for timeouts
    longest = max(map(server.wait_of, sequences))
    assert timeout / 2 <= longest <= 0.75 * timeout + 20 * STEP


def test_a_session_keeps_its_state_through_a_tool_call():
    server = Server(1.8)
    first, other = contend(server)
    for _ in range(6):
        server.step()
    assert other not in server.started
    again = server.turn(after(first))
    server.serve(again, other)
    assert cached(again) >= LENGTH
    assert server.started[again] < server.started[other] < server.started[again] + 15


def test_fcfs_starts_requests_strictly_in_order():
    server = Server(1.8, "fcfs")
    first, other = contend(server)
    again = server.turn(after(first))
    server.serve(again, other)
    assert server.started[other] < server.started[again]


def test_a_request_that_finds_the_server_idle_is_not_deferred():
    server = Server(1.8)
    _, other = contend(server)
    server.end(other, "cancelled")
    alone = server.turn(history(2))
    server.serve(alone)
    assert server.wait_of(alone) < STEP


def test_a_parent_does_not_delay_its_subagent():
    server = Server(1.8)
    _, other = contend(server)
    subagent = server.turn(history(2), hints=Hints("main", subagent=True))
    server.end(other, "cancelled")
    server.serve(subagent)
    assert server.wait_of(subagent) < STEP


def test_a_prompt_that_shares_a_running_prefix_is_not_deferred():
    server = Server(2.15)
    _, other = contend(server)
    server.serve(other)
    leader = server.turn(history(2))
    twin = server.turn([*history(2), 5, 6])
    server.serve(leader, twin)
    assert cached(twin) >= LENGTH - 1
    assert server.started[twin] < server.started[leader] + 8 * STEP


def test_one_tenants_sessions_do_not_defer_another_tenant():
    server = Server(1.8)
    _, other = contend(server, tenant="other")
    server.step()
    assert other in server.started


def test_nothing_is_deferred_for_long_when_a_lower_tier_makes_a_resume_cheap():
    server = Server(1.8, host=10)
    first, other = contend(server)
    for _ in range(3):
        server.step()
    assert other in server.started
    again = server.turn(after(first))
    server.serve(again, other)
    assert cached(again) >= LENGTH


def test_a_hold_lasts_as_long_as_returns_are_worth_waiting_for():
    absences = Absences()
    now = 0.0
    for seconds in [2, 3, 2, 30, 2, 3, 500, 2]:
        visit = type("Visit", (), {"stop": "stop", "last_active": now, "prompt_length": 5})()
        absences.begin(visit, now)
        now += seconds
        absences.end(visit, now)
    holds = [absences.best_hold("stop", worth) for worth in (1, 20, 100, 10**6)]
    assert holds == [0, 3, 30, 30] and max(holds) < LONGEST_HOLD
    assert absences.best_hold("length", 10**6) == 0 and absences.tokens == 0


@pytest.mark.slow
def test_the_engine_wakes_when_a_hold_ends(monkeypatch):
    monkeypatch.setattr(Absences, "best_hold", lambda *_: 0.3)
    monkeypatch.setattr(WorkingSet, "resume_seconds", lambda *_: 100.0)
    engine = open_engine(device_cache=2**20, step_tokens=32, pack="none")
    length = engine.context_length * 3 // 4
    first, second = (Waited(words(length, seed), 2) for seed in range(2))
    try:
        began = time.monotonic()
        engine.submit([first.request, second.request])
        assert first.ended.wait(60) and second.ended.wait(60)
        assert time.monotonic() - began >= 0.3 and len(second.reply) == 2
    finally:
        engine.close()


@pytest.mark.parametrize("pack", ["none", pytest.param("all", marks=pytest.mark.slow)])
def test_replies_stay_right_and_hit_under_overload(monkeypatch, pack):
    clock = SimpleNamespace(monotonic=lambda: 0.01 * steps)
    steps = 0
    monkeypatch.setattr(loop, "time", clock)
    layout = Rig().layout
    session_pages = layout.blocks(330) + layout.state_pages + layout.window_pages(1)
    rig = Rig(pages=3 * session_pages, pack=pack, max_running=3, interval=512)
    monkeypatch.setattr(rig.cache, "observe_prefill", lambda *_: None)  # that is real time
    monkeypatch.setattr(Absences, "best_hold", lambda *_: 0.1)
    sessions = [[rig.send(words(300, seed))] for seed in range(5)]
    while any(len(turns) < 4 or not turns[-1].outcome for turns in sessions):
        steps += 1
        rig.step()
        for turns in sessions:
            if steps % 4 == 0 and turns[-1].outcome and len(turns) < 4:
                turns.append(rig.send(turns[-1].history + words(5, steps)))
    for turns in sessions:
        rig.wait(*turns)
        assert all(turn.cached >= 300 for turn in turns[1:])
    rig.settle()


def test_a_drain_ends_every_deferral():
    server = Server(1.8)
    _, other = contend(server)
    server.step()
    assert other not in server.started
    server.scheduler.drain()
    server.step()
    assert other in server.started


@pytest.mark.parametrize("until", [0, inf], ids=["not held", "held"])
def test_a_held_session_is_not_packed(until):
    shadow = Shadow("full", 1000, policy="lru", pack="device", object_bytes=2**20)
    for seed in range(11):
        sequence = shadow.send(words(380, seed))
        while shadow.requests:
            while shadow.copies:
                shadow.finish_copy(0)
            shadow.step()
        shadow.cache.working_set.hold(sequence.allocation.visit, until)
    targets = {target for _, _, target in shadow.cache.ledger.moved}
    assert ("packed" in targets) == (until == 0)
