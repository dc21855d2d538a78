"""`LLM` takes settings as users type them, or says what is wrong."""

import ctypes
import sys

import numpy as np
import pytest
import torch
from serving import GREEDY, greedy, save_model

import warmturn
from warmturn.ops.backend import Backend

MIB = 2**20
BASE = {"device": "cpu", "kernels": "torch", "device_cache": 8 * MIB, "disk_cache": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.mark.parametrize(
    ("settings", "summary"),
    [
        ({"host_cache": "64MiB"}, "device cache 72 MiB"),
        ({"host_cache": " 0.0625 gib "}, "device cache 72 MiB"),
        ({"host_cache": np.int64(64 * MIB)}, "device cache 72 MiB"),
        ({"host_cache": 64 * MIB + 0.5}, "device cache 72 MiB"),
        ({"kv_offloading_size": 0.0625}, "device cache 72 MiB"),
        ({"host_cache": None, "dtype": None, "disk_cache": False}, "device cache 8 MiB"),
        ({"device": torch.device("cpu"), "dtype": torch.float32}, "float32 on cpu"),
        ({"dtype": "float"}, "float32 on cpu"),
        ({"max_context": "512", "queue_timeout": "30"}, "context 512"),
        ({"cache_dir": "~/state", "disk_cache": "1GiB"}, "disk cache 1 GiB"),
    ],
)
def test_settings_as_users_type_them(model, tmp_path, monkeypatch, settings, summary):
    monkeypatch.setenv("HOME", str(tmp_path))
    with warmturn.LLM(model.folder, **BASE | settings) as llm:
        assert summary in llm._service.engine.summary
        result = llm.complete([20, 21], max_tokens=1, logprobs=0, **GREEDY)
    assert [result.choices[0].logprobs[0].id] == greedy(model, [20, 21], 1)[0]
    assert (tmp_path / "state").is_dir() == ("cache_dir" in settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("host_cache", "lots"),
        ("host_cache", -1),
        ("host_cache", float("inf")),
        ("host_cache", "9" * 400),
        ("host_cache", [64]),
        ("device_cache", 2**80),
        ("disk_cache", True),
        ("kv_offloading_size", "4GiB"),
        ("kv_offloading_size", -1),
        ("cache_dir", ""),
        ("cache_dir", "a\0b"),
        ("cache_dir", 7),
        ("record_trace", "~no-such-user/trace.jsonl"),
        ("record_trace", True),
        ("draft_model", 7),
        ("dtype", torch.int8),
        ("max_running", 2**40),
        ("threads", 0),
        ("chat_template", "missing.jinja"),
        ("max_context", "32k"),
        ("queue_timeout", float("nan")),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_mistake_names_its_setting(model, name, value):
    with pytest.raises(warmturn.ConfigError, match=name):
        warmturn.LLM(model.folder, **BASE | {name: value})


def test_the_host_budget_is_given_once(model):
    with pytest.raises(warmturn.ConfigError, match="give one"):
        warmturn.LLM(model.folder, host_cache="1GiB", kv_offloading_size=1)


def test_a_model_is_a_name_or_a_path():
    with pytest.raises(warmturn.ModelError, match="not None"):
        warmturn.LLM(None)


@pytest.mark.parametrize(
    ("name", "meant"), [("max_model_len", "max_context"), ("thread", "threads")]
)
def test_an_unknown_setting_gets_a_suggestion(model, name, meant):
    with pytest.raises(warmturn.ConfigError, match=f"{name} is not a setting: .* {meant}"):
        warmturn.LLM(model.folder, **{name: 2})


@pytest.mark.skipif(sys.platform != "linux", reason="asks OpenMP")
def test_threads_are_those_of_torch_and_of_openmp_on_the_engine_s_thread(model, monkeypatch):
    counts = set()
    step = Backend.step

    def counting_step(self, *arguments):
        counts.add(ctypes.CDLL(None).omp_get_max_threads())  # as the native kernels do
        counts.add(torch.get_num_threads())
        return step(self, *arguments)

    monkeypatch.setattr(Backend, "step", counting_step)
    before = torch.get_num_threads()
    try:
        with warmturn.LLM(model.folder, **BASE | {"threads": before + 2}) as llm:
            llm.complete([20, 21], max_tokens=2)
    finally:
        torch.set_num_threads(before)
    assert counts == {before + 2}
