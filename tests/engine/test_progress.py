"""A long prefill shows its progress in the log."""

import logging
from functools import partial
from itertools import count
from math import inf
from types import SimpleNamespace

import pytest
from serving import GREEDY, save_model

import warmturn
from warmturn.cache import CacheConfig
from warmturn.engine.progress import PrefillProgress


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def lines(model, monkeypatch, caplog):
    """Return a function that gives a prompt's log lines, when each 100 tokens take two seconds."""
    clock = count(step=2)
    observe = PrefillProgress.observe
    monkeypatch.setattr(
        PrefillProgress, "observe", lambda self, running, now: observe(self, running, next(clock))
    )
    caplog.set_level(logging.INFO, "warmturn.engine.progress")
    settings = {"device": "cpu", "kernels": "torch", "device_cache": "8MiB", "disk_cache": 0}
    with warmturn.LLM(model.folder, step_tokens=100, **settings) as llm:

        def run(length):
            caplog.clear()
            llm.complete([20 + index % 500 for index in range(length)], max_tokens=9, **GREEDY)
            return caplog.messages

        yield run


def test_a_long_prefill_is_logged_and_its_hit_is_not(lines):
    assert [line.partition(", about")[0] for line in lines(800)] == [
        "history 1 | prefill 300 of 800 tokens (37%), 50 tokens/s",
        "history 1 | prefill 600 of 800 tokens (75%), 50 tokens/s",
    ]
    assert lines(1000) == []
    # The hit counts as done, but not toward the rate.
    (line,) = lines(1400)
    assert "1300 of 1400 tokens" in line and " 50 tokens/s" in line


# With a scale of 4,460, the tokens that are left cost twice as much as the first 60.
@pytest.mark.parametrize(("depth_scale", "left"), [(inf, "15 min"), (4460, "30 min")])
def test_the_time_left_counts_attention_and_not_waiting(caplog, depth_scale, left):
    caplog.set_level(logging.INFO, "warmturn.engine.progress")
    allocation = SimpleNamespace(position=0, visit=SimpleNamespace(history_id=1))
    fields = {"length": 9000, "uncomputed": 8940, "is_ready": True, "is_idle_work": False}
    fields |= {"allocation": allocation, "prompt": SimpleNamespace(images=())}
    sequence = type("Sequence", (), fields)()
    progress = PrefillProgress(partial(CacheConfig.work, SimpleNamespace(depth_scale=depth_scale)))
    for now, allocation.position in [(0, 0), (60, 0), (61, 10), (66, 60)]:
        progress.observe([sequence], now)
    (line,) = caplog.messages
    assert line.endswith(f"10 tokens/s, about {left} left")
