"""When a closed loop sends each turn, and what the simulator makes of that."""

import json
from dataclasses import replace
from heapq import heappop, heappush
from math import inf
from pathlib import Path

import numpy as np
import pytest
import tiny
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.errors import ConfigError
from warmturn.sim.closed_loop import ClosedLoop, Pacer
from warmturn.sim.machine import Machine, Shape, Timer
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import parse, read_traces
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import Turn, copied, merge

GIB = 2**30
TOKEN = 2**14
SPEC = StateSpec((Part(0, "kv", StateClass.FULL, (TOKEN // 2,), "bfloat16"),), 0)
SHAPE = Shape("model", SPEC, 3 * 10**9, 200_000)


def request(time, took, blocks=1, reply=1):
    return {"t": time, "api_time": took, "hash_ids": list(range(blocks)), "out": reply}


def parts(*sessions):
    lines = (json.dumps({"requests": requests}) for requests in sessions)
    return parse("trace", "\n".join(lines).encode(), "")


def send_times(turns, limits=None, reply_seconds=100, time_scale=1):
    """Return when each turn is sent to a server whose replies all take the same time."""
    pacer = Pacer(turns, limits or ClosedLoop(), time_scale)
    sent = {}
    replies = []
    while replies or pacer.next_time < inf:
        if replies and replies[0][0] <= pacer.next_time:
            end, index = heappop(replies)
            pacer.ended(index, end)
        else:
            time = pacer.next_time
            index = pacer.take()
            sent[index] = time
            heappush(replies, (time + reply_seconds, index))
    return pytest.approx([sent[index] for index in sorted(sent)], abs=0.01)


def test_a_turn_follows_the_last_reply_by_its_think_time():
    # The second reply seems to outlast the third request, and the third has no duration.
    session = [request(0, 4), request(10, 7), request(15, None), request(45, 1)]
    turns = merge("", parts(session)).turns
    assert send_times(turns) == [0, 106, 206, 336]
    assert send_times(turns, time_scale=0.5) == [0, 103, 203, 318]
    assert send_times(turns, ClosedLoop(max_think=10)) == [0, 106, 206, 316]
    assert send_times(turns, ClosedLoop(duration=300)) == [0, 106, 206]


def test_subagents_overlap_and_their_parent_waits_for_them():
    agents = [{"t": 5, "requests": [request(0, 10)]}, {"t": 6, "requests": [request(0, 20)]}]
    turns = merge("", parts([request(0, 2), *agents, request(30, 1)])).turns
    assert send_times(turns) == [0, 103, 104, 208]


def test_a_session_starts_when_another_has_finished():
    turns = merge("", copied(parts([request(0, 1), request(2, 1)]), 3)).turns
    assert send_times(turns, ClosedLoop(active_sessions=2)) == [0, 0, 201, 101, 101, 302]


def test_recorded_requests_are_grouped_by_session_id_or_else_by_prompt():
    def turn(time, first, length, session=""):
        runs = [(0, 50), (first, length - 50)]
        return Turn(time, np.array(runs, np.int32), length, 1, "stop", session=session, took=1)

    turns = [turn(0, 100, 90), turn(2, 300, 90), turn(4, 100, 120)]
    turns += [turn(5, 500, 90, "id"), turn(9, 700, 90, "id")]
    assert send_times(turns) == [0, 2, 103, 5, 108]


def test_a_mooncake_trace_is_refused():
    row = {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [1]}
    [trace] = parse("rows", json.dumps(row).encode(), "")
    with pytest.raises(ConfigError, match="Mooncake"):
        Pacer(trace.turns, ClosedLoop())


def test_a_recording_of_format_1_plays_in_a_closed_loop():
    trace = merge("", read_traces([Path(__file__).with_name("recorded_v1.jsonl")]))
    assert trace.server.scheduling == "sessions"
    result = replay(trace, SHAPE, Setup(GIB, closed_loop=ClosedLoop(1)))
    assert len(result.hits) == len(trace.turns) and result.turns_per_hour > 0


@pytest.mark.parametrize("workers", [1, 2])
def test_turns_per_hour_and_the_working_set_are_what_can_be_worked_out(workers):
    session = [request(10 * turn, 1, blocks=100) for turn in range(50)]
    machine = Machine(flops=inf, memory_rate=inf, step_overhead=0.5)
    limits = ClosedLoop(active_sessions=workers, duration=195)
    setup = Setup(GIB, step_tokens=8192, closed_loop=limits, machine=machine, workers=workers)
    result = replay(merge("", parts(*[session] * 3)), SHAPE, replace(setup, routing="sticky"))
    assert result.turns_per_hour == workers * 21 * 3600 / 195  # a turn every 9.5 seconds
    assert result.working_set == workers * 100 * 64 * TOKEN
    assert result.ttft["p99"] == pytest.approx(0.5)


def test_decodes_beside_a_prefill_take_the_engines_steps():
    machine = Machine(flops=inf, memory_rate=inf, step_overhead=1, sequence_overhead=0.25)
    assert Timer(SHAPE, machine).step([(0, 9), (5, 6)]) == 1.5
    trace = merge("", parts([request(0, 1, reply=500)], [request(5, 1, blocks=640)]))
    setup = Setup(GIB, step_tokens=1024, decode_interval=4, machine=machine)
    # The engine would take 40 steps with both sequences, and four with one between each two.
    expected = 40 * 1.5 + 39 * 4 * 1.25
    first_tokens = replay(trace, SHAPE, setup).ttft
    assert 2 * first_tokens["mean"] - 1.25 == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_session_scheduling_serves_more_turns_when_memory_is_short():
    trace = merge("", parse("agents", b"".join(generate(60, seed=2)), ""), spread=300)
    setup = Setup(
        64 * GIB, closed_loop=ClosedLoop(12, 900, 20), machine=Machine(flops=60e12), pack="none"
    )
    setup = replace(setup, device_cache=replay(trace, SHAPE, setup).working_set // 2)
    ours = replay(trace, SHAPE, setup)
    baseline = replay(trace, SHAPE, replace(setup, policy="lru", scheduling="fcfs"))
    assert ours.turns_per_hour > 1.5 * baseline.turns_per_hour
    assert ours.ttft["mean"] < baseline.ttft["mean"] and not ours.refused


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.config("lara_mini").save_pretrained(folder)

    def run(flags):
        arguments = ["simulate", "--model", str(folder), "--generate", "2", *flags.split()]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


def test_the_command_sweeps_schedulings_in_a_closed_loop(simulate):
    flags = "--closed-loop --duration 30s --device-cache 64MiB --scheduling fcfs,sessions"
    runs = json.loads(simulate(f"{flags} --json"))["runs"]
    assert [run["scheduling"] for run in runs] == ["fcfs", "sessions"]
    text = simulate(flags)
    assert f"{runs[0]['turns_per_hour']:,.0f}" in text and "default, fcfs" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--active-sessions 2", "needs --closed-loop"),
        ("--pack none --pack-ratio 0.5", "does nothing"),
        ("--closed-loop --duration 0", "above 0"),
        ("--closed-loop --max-think soon", "not a duration"),
        ("--closed-loop --serial", "not both"),
        ("--closed-loop --policy oracle", "oracle"),
        ("--scheduling lifo", "scheduling must be"),
        ("--step-overhead nan", "from 0 to"),
    ],
)
def test_a_bad_flag_is_refused_with_the_reason(simulate, flags, message):
    with pytest.raises(ConfigError, match=message):
        simulate(flags)
