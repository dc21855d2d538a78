"""What `serve` records, and that a replay of it hits as the server did."""

import json
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import seeing
from rig import Turn, pair, words

from warmturn.core.layout import Layout
from warmturn.core.tokens import common_length
from warmturn.engine import Engine, loop
from warmturn.errors import ConfigError
from warmturn.settings import Settings
from warmturn.sim.machine import Shape
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import read_traces
from warmturn.sim.traces.trace import merge
from warmturn.telemetry import recorder
from warmturn.telemetry.runs import Runs


class Waited(Turn):
    def __init__(self, tokens, new, marks=(), salt=""):
        super().__init__(tokens, new, marks, salt, 0)
        self.ended = threading.Event()

    def finish(self, outcome):
        super().finish(outcome)
        self.ended.set()


def ask(engine, *turns):
    engine.submit([turn.request for turn in turns])
    assert all(turn.ended.wait(60) for turn in turns)
    return turns


class Clock:
    """Time that passes only between turns. The default policy's scores change as it passes, and a
    trace does not say when in a turn each eviction came."""

    def __init__(self, monkeypatch):
        self.now = time.monotonic()
        stopped = SimpleNamespace(monotonic=lambda: self.now, time=time.time)
        monkeypatch.setattr(loop, "time", stopped)
        monkeypatch.setattr(recorder, "time", stopped)


def play(engine, count, clock):
    """Sessions that go on, retry, and part from a prompt or a reply at any token."""
    rng, turns = random.Random(1), []
    histories = [words(50, 0) + words(90, seed) for seed in range(1, 6)]
    for number in range(count):
        clock.now += 0.37  # no multiple of this lies on an edge of the policy's buckets of time
        session = rng.randrange(len(histories))
        tokens = histories[session]
        cut = rng.choice([0, 0, 0, 2, rng.randrange(len(tokens) // 2)])
        tokens = tokens[: len(tokens) - cut] + words(rng.choice([0, 7, 45]), 100 + number)
        turns += ask(engine, Waited(tokens, 4, (50, len(tokens) - 5), "tenant" * (session == 4)))
        histories[session] = turns[-1].history
    return turns


def simulate(path, model, serial):
    trace = merge("recorded", read_traces([path]))
    server = trace.server
    setup = Setup(
        *(server.device_cache, server.host_cache, server.disk_cache, server.policy, serial),
        *(server.step_tokens, server.decode_interval, server.max_running),
        pack=server.pack,
    )
    return replay(trace, Shape("tiny", model.spec, *model.cost), setup)


@pytest.mark.parametrize(
    ("family", "policy"), [("lara_mini", "default"), ("lara_mini", "lru"), ("gemma3", "default")]
)
@pytest.mark.slow
def test_a_replay_hits_as_the_live_engine_did_under_eviction(tmp_path, monkeypatch, family, policy):
    model, path = pair(family)[1], tmp_path / "trace.jsonl"
    layout = Layout(model.spec)
    budget = (24 + 12 * layout.window_columns) * layout.page_bytes + 12 * layout.slot_bytes
    budgets = {"device_cache": budget // 2, "host_cache": budget // 2, "disk_cache": 0}
    # What packed state takes depends on its values, which a trace does not have.
    settings = Settings(
        device="cpu", **budgets, step_tokens=64, policy=policy, pack="none", record_trace=path
    )
    clock = Clock(monkeypatch)
    engine = Engine(model, settings)
    try:
        turns = play(engine, 36, clock)
    finally:
        engine.close()
    assert any(turn.reuse.computed.get("evicted") for turn in turns)
    assert sum(turn.cached > 100 for turn in turns) > 5
    for serial in (True, False):
        result = simulate(path, model, serial)
        assert result.hits == [turn.cached for turn in turns]
        assert result.hit_rate == result.recorded_hit_rate < result.ceiling
        assert result.computed == dict(engine._loop.cache.ledger.computed)


@pytest.mark.slow
def test_a_replay_tells_images_apart(tmp_path):
    path = tmp_path / "trace.jsonl"
    rig = seeing.Rig("qwen3_vl", record_trace=path)
    turns = [
        rig.ask([*seeing.words(40, 1), seeing.picture(seed), *seeing.words(20, 2)])
        for seed in (1, 2, 1)
    ]
    rig.close()
    hits = [0, turns[0].images[0].start, len(turns[0].prompt) - 1]
    assert simulate(path, rig.model, serial=True).hits == [turn.cached for turn in turns] == hits


def test_a_trace_is_private_holds_no_tokens_and_survives_a_restart(tmp_path):
    model, path = pair("lara_mini")[1], tmp_path / "trace.jsonl"
    settings = Settings(device_cache=2**24, disk_cache=0, record_trace=path)
    turns = []
    for _ in range(2):
        engine = Engine(model, settings)
        turns += ask(engine, *(Waited(words(90, 1), 3, salt="secret") for _ in range(3)))
        engine.close()
    assert path.stat().st_mode & 0o077 == 0 and "secret" not in path.read_text()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert ["warmturn_trace" in line for line in lines] == [True, False, False, False] * 2
    assert lines[1].keys() == {
        "arrived",
        "ended",
        "runs",
        "prompt",
        "stop",
        "cached",
        "reached",
        "verdict",
    }
    assert lines[1]["runs"][0][0] != lines[5]["runs"][0][0]  # each start has a key of its own
    assert simulate(path, model, False).hits == [turn.cached for turn in turns] == [0, 89, 89] * 2

    path.write_text("notes")
    with pytest.raises(ConfigError, match="not a recorded trace"):
        Engine(model, settings)
    assert path.read_text() == "notes"


@pytest.mark.parametrize("room", [10**6, 600])
def test_runs_share_exactly_what_sequences_do_and_never_more_once_they_forget(room):
    rng, runs, seen, exact = np.random.default_rng(0), Runs(room), [], []
    for _ in range(60):
        tokens = rng.integers(0, 2, rng.integers(1, 14)).astype(np.int32)
        named = np.array([f"{n}:{i}" for n, used in runs.describe("", tokens) for i in range(used)])
        for other, other_named in seen:
            assert common_length(named, other_named) <= common_length(tokens, other)
            exact.append(common_length(named, other_named) == common_length(tokens, other))
        seen.append((tokens, named))
    assert all(exact) == (room > 600)


def test_version_1_is_still_read():
    result = simulate(Path(__file__).parent / "recorded_v1.jsonl", pair("lara_mini")[1], False)
    assert result.hits == [0, 103, 40, 0, 119]
    assert result.hit_rate == result.recorded_hit_rate and result.refused == {"cancelled": 1}
