"""The warm-up, the capture's check and the profiled budget."""

import logging
import re

import drafting
import pytest
import split_ranks
import tiny
import torch
from rig import pair, words
from threaded_ranks import together

from warmturn.core.layout import Layout
from warmturn.engine.build import build_loop
from warmturn.errors import ConfigError
from warmturn.models import load_model
from warmturn.ops.backend import Backend
from warmturn.runner import graph_capture, warmup
from warmturn.runner.loading import load
from warmturn.runner.model_runner import ModelRunner
from warmturn.scheduler.budget import Capacity
from warmturn.scheduler.default_budget import gpu_budget
from warmturn.settings import Settings
from warmturn.store.device_pool import DevicePool

pytest.importorskip("triton")
from graphed import DEVICE, ON_GPU, Captures, capture, use_gpu_backend

GIB = 2**30
CAPACITY = Capacity(pages=40, running=3, spare=2, context=64)


def rehearse(model, capacity=CAPACITY, step_tokens=8, **settings):
    pool = DevicePool(Layout(model.spec, 4), capacity.pages, capacity.slots, model.device)
    pool.poison()
    runner = ModelRunner(model, pool, (), lambda answer: None)
    outputs = []
    execute = runner.execute
    runner.execute = lambda step: outputs.append(execute(step)) or outputs[-1]
    failure = warmup.rehearse(runner, model, pool, capacity, Settings(**settings), step_tokens)
    runner.close()
    assert failure is None
    assert not any(output.sampling_errors for output in outputs)  # no step read the poison
    assert not runner._sequences
    return outputs


@pytest.mark.parametrize("capacity", [CAPACITY, Capacity(12, 1, 1, 4)], ids=["usual", "least"])
def test_the_made_up_steps_are_sound(capacity):
    outputs = rehearse(pair("lara_mini")[1], capacity, speculate="ngram")
    assert max(len(output.tokens) for output in outputs) == capacity.running


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["model", "mtp", "eagle3", "dspark"])
def test_a_draft_network_is_rehearsed(drafter):
    outputs = rehearse(drafting.rig_with(drafter).model, draft_tokens=3)
    assert {len(output.drafts[0]) for output in outputs if output.drafts} == {1, 3}


@pytest.mark.slow
def test_ranks_with_fused_layers_rehearse_together_and_then_give_right_logits(monkeypatch):
    monkeypatch.setattr(Backend, "fuses_elementwise", True)
    oracle, folder = split_ranks.saved("qwen3_5")
    models = split_ranks.load(folder, layer_split=2, tensor_size=2, kernels="torch")
    together(lambda model: rehearse(model, speculate="ngram", draft_tokens=2), models)
    driver = split_ranks.SplitDriver(models)
    text = driver.open(words(20, 0))
    [logits] = driver.run(text.span(0, 20, logits=20))
    torch.testing.assert_close(logits, tiny.oracle(oracle, text.tokens), atol=1e-4, rtol=0)


def conv_model(folder, monkeypatch, captures):
    use_gpu_backend(monkeypatch, captures)
    tiny.save("lfm2", folder, layer_types=["conv"], num_hidden_layers=1)
    return load_model(folder, str(DEVICE), "float32")


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.usefixtures("interpreter")
def test_a_replay_that_differs_from_a_plain_step_is_given_up(tmp_path, monkeypatch, caplog):
    captures = Captures()
    model = conv_model(tmp_path, monkeypatch, captures)
    assert capture(model).sizes == [1, 2]
    line = "Kernels: Triton for .*convolution.*. Decode graphs: 2, for up to 2 sequences"
    assert re.fullmatch(line, warmup.describe_kernels(model))
    model.backend.graphs.clear()
    captures.spoil = lambda forward: lambda: torch.zeros(1, device=DEVICE)
    assert capture(model).sizes == []
    assert "a replay of 2 sequences gave other logits" in caplog.text


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.usefixtures("interpreter")
def test_a_replay_that_raises_is_given_up(tmp_path, monkeypatch):
    model = conv_model(tmp_path, monkeypatch, lambda device: lambda forward: lambda: 1 / 0)
    assert "ZeroDivisionError" in capture(model).failure


def test_graph_sizes_follow_max_running_and_tables_hold_the_context():
    layout = Layout(pair("lara_mini")[1].spec)
    limits = graph_capture.graph_limits(layout, 20, 100_000, 64)
    assert limits.sizes == (1, 2, 4, 8, 16, 20)
    assert [limits.size_for(count) for count in (1, 3, 17, 21)] == [1, 4, 20, 0]
    assert limits.full_blocks * layout.page_tokens >= 100_000


class FakeGpu:
    """A device of 80 GiB whose steps take 3, and give 1 of those back."""

    def __init__(self, monkeypatch, failure=None):
        self.used = 20 * GIB
        fakes = {
            "empty_cache": lambda: None,
            "reset_peak_memory_stats": lambda device: None,
            "max_memory_reserved": lambda device: self.used + GIB,
            "memory_reserved": lambda device: self.used,
            "get_memory_info": lambda device: (80 * GIB - self.used, 80 * GIB),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.accelerator, name, fake)

        def rehearse(runner, model, pool, capacity, *_):
            self.pool = pool
            self.used += capacity.device_bytes(pool.layout) + 2 * GIB
            return failure

        monkeypatch.setattr(warmup, "rehearse", rehearse)


def test_the_budget_is_what_the_profiled_peak_and_the_copies_leave(monkeypatch):
    model = pair("lara_mini")[1]
    gpu = FakeGpu(monkeypatch)
    budget = warmup.profiled_budget(model, Layout(model.spec), Settings(), 4096, 4096)
    assert budget == gpu_budget(60 * GIB, 80 * GIB, steps=3 * GIB, snapshot_bytes=0)
    assert 53 * GIB < budget < 56 * GIB
    assert not any(tensor.untyped_storage().nbytes() for tensor in gpu.pool.tensors.values())


def test_a_step_that_cannot_fit_is_refused_with_advice(monkeypatch):
    model = pair("lara_mini")[1]
    FakeGpu(monkeypatch, "OutOfMemoryError: CUDA out of memory.")
    with pytest.raises(ConfigError, match="lower step_tokens or max_running"):
        warmup.profiled_budget(model, Layout(model.spec), Settings(), 4096, 4096)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("experts", "options"),
    [(False, {}), (True, {}), (False, {"enforce_eager": True}), (False, {"speculate": "mtp"})],
    ids=str,
)
def test_a_gpu_starts_with_its_graphs_and_a_profiled_budget(
    experts, options, tmp_path, caplog, monkeypatch
):
    # The whole budget would leave no memory for the tests that run beside this one.
    monkeypatch.setattr(warmup, "gpu_budget", lambda *sizes: min(GIB, gpu_budget(*sizes)))
    if experts:
        tiny.save("qwen3_5_moe", tmp_path)
    else:
        drafting.save_with_head(tmp_path)
    settings = Settings(dtype="bfloat16", disk_cache=0, host_cache=0, max_running=5, **options)
    model = load(tmp_path, settings)
    with caplog.at_level(logging.INFO):
        build_loop(model, settings, lambda answer: None).close()
    assert "steps need" in caplog.text
    graphs = "none" if settings.enforce_eager else "4, for up to 5 sequences"
    assert f"Decode graphs: {graphs}" in caplog.text
