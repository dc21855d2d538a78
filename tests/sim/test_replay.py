"""Replays of generated and tiny traces, against what can be worked out without the cache."""

import json
from dataclasses import replace

import pytest

from warmturn.core.routing import ROUTINGS
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.sim.machine import Machine, Shape
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import parse
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import merge

GIB, TOKEN, STATE = 2**30, 2**14, 2**25
FULL = Part(0, "kv", StateClass.FULL, (TOKEN // 2,), "bfloat16")
WINDOW = Part(1, "kv", StateClass.WINDOW, (TOKEN // 2,), "bfloat16")
RECURRENT = Part(2, "state", StateClass.RECURRENT, (STATE // 4,), "float32")


def shape(*parts):
    return Shape("model", StateSpec(parts, 512), 3 * 10**9, 200_000)


def weka(*sessions):
    """Each session is a list of (time, blocks, reply)."""
    lines = (
        json.dumps({"requests": [{"t": t, "hash_ids": list(ids), "out": n} for t, ids, n in each]})
        for each in sessions
    )
    return merge("trace", parse("trace", "\n".join(lines).encode(), ""))


@pytest.fixture(scope="module")
def agents():
    return merge("agents", parse("agents", b"".join(generate(6, seed=1)), ""), spread=120)


def test_the_generator_is_seeded_and_has_every_kind_of_turn():
    lines = list(generate(12))
    assert list(generate(3)) == lines[:3] != list(generate(3, seed=1))
    trace = merge("agents", parse("agents", b"".join(lines), ""))
    assert {(turn.stop, turn.hints.subagent) for turn in trace.turns} == {
        (stop, subagent) for stop in ("tool_use", "end_turn") for subagent in (False, True)
    }
    assert 0.8 < trace.reusable / trace.total < 1


@pytest.mark.parametrize("policy", ["default", "lru", "oracle"])
def test_full_kv_with_room_for_everything_reaches_the_ceiling(agents, policy):
    result = replay(agents, shape(FULL), Setup(64 * GIB, policy=policy, serial=True))
    assert result.hit_rate == result.ceiling
    assert "evicted" not in result.computed and not result.moved


@pytest.mark.parametrize("serial", [True, False])
@pytest.mark.parametrize("parts", [(FULL, RECURRENT), (FULL, WINDOW)], ids=["state", "window"])
@pytest.mark.slow
def test_lower_tiers_win_back_what_a_small_device_loses(agents, parts, serial):
    setup = Setup(3 * GIB, serial=serial)
    small = replay(agents, shape(*parts), setup)
    tiered = replay(agents, shape(*parts), replace(setup, host_cache=GIB, disk_cache=200 * GIB))
    assert small.hit_rate < tiered.hit_rate <= tiered.ceiling < tiered.hit_rate + 0.02
    assert tiered.restored["disk"] and tiered.written["host"] and small.computed["evicted"]
    assert tiered.ttft["mean"] < small.ttft["mean"]
    for result in (small, tiered):
        computed = sum(n for cause, n in result.computed.items() if cause != "preempted")
        assert sum(result.restored.values()) == sum(result.hits) == result.prompt_tokens - computed


def test_the_time_model_and_the_baseline_of_writes():
    trace = weka([(0, range(100), 1), (100, range(110), 1)])
    model = replace(shape(FULL, RECURRENT), attention_flops=0)
    for serial in (True, False):
        setup = Setup(4 * GIB, 0, 4 * GIB, serial=serial, machine=Machine(flops=6e12))
        result = replay(trace, model, setup)
        assert result.hits == [0, 6400]
        # A token takes a millisecond, and each prompt has one more block for its partial one.
        assert result.ttft["mean"] == pytest.approx((101 + 11) * 0.064 / 2)
        assert result.every_turn_bytes == 110 * 64 * TOKEN + 2 * STATE


def test_requests_queue_behind_replies_and_are_refused_as_the_server_would():
    trace = weka(*([(0, range(10), 5000)] for _ in range(3)), [(0, range(9000), 1)])
    setup = Setup(4 * GIB, max_running=1)
    result = replay(trace, shape(FULL), setup)
    reply = 5000 * 6e9 / setup.machine.memory_rate  # each token reads the weights
    assert result.ttft["p50"] == pytest.approx(reply, rel=0.03)
    assert result.refused == {"too_long": 1}
    assert replay(trace, shape(FULL), replace(setup, queue_timeout=5)).refused["timed_out"] == 2
    assert replay(trace, shape(FULL), replace(setup, max_queue=2)).refused["queue_full"] == 1


def test_replies_that_outgrow_the_device_are_preempted_and_still_end():
    trace = weka(*([(0, range(10), 4000)] for _ in range(3)))
    result = replay(trace, shape(FULL), Setup(100 * 64 * TOKEN))
    assert result.preemptions and not result.refused


@pytest.mark.parametrize("serial", [True, False])
@pytest.mark.slow
def test_routing_by_cache_keeps_the_hits_that_round_robin_loses(agents, serial):
    def run(routing):
        setup = Setup(64 * GIB, serial=serial, workers=3, routing=routing)
        return replay(agents, shape(FULL, RECURRENT), setup)

    turns, sticky, aware, pooled = map(run, ROUTINGS)
    assert turns.hit_rate < pooled.hit_rate - 0.02 and turns.busiest < sticky.busiest
    assert min(sticky.hit_rate, aware.hit_rate) > pooled.hit_rate - 0.01
    assert sum(aware.restored.values()) == sum(aware.hits) and pooled.busiest == 1


def test_the_router_sees_what_was_computed_since_the_last_arrival():
    def turns(n):
        return [(200 * n + 60 * t, range(100 * n, 100 * n + 10 + 10 * t), 1) for t in range(2)]

    trace = weka([turn for n in range(10) for turn in turns(n)])
    alone, four = (replay(trace, shape(FULL), Setup(64 * GIB, workers=n)) for n in (1, 4))
    assert four.hit_rate == alone.hit_rate > 0.3


def test_a_hot_prefix_spreads_once_waiting_costs_more_than_computing_it():
    def fan_out(gap):
        ids = ([*range(100), *range(1000 + 60 * n, 1060 + 60 * n)] for n in range(60))
        trace = weka([(n * gap, blocks, 1) for n, blocks in enumerate(ids)])
        return replay(trace, shape(FULL), Setup(64 * GIB, workers=4))

    calm, rush = fan_out(10), fan_out(0.01)
    assert calm.busiest == 4 and rush.busiest < 2
    assert rush.hit_rate > 0.9 * calm.hit_rate
