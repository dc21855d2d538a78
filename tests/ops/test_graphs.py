"""Decode graphs against transformers: real ones on a GPU, and else closures in the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.core.step import Span
from warmturn.models import load_model
from warmturn.ops.backend import Backend, GraphLimits
from warmturn.ops.memory import Memory
from warmturn.store.device_pool import DevicePool

pytest.importorskip("triton")
from graphed import DEVICE, ON_GPU, Captures, use_gpu_backend

from warmturn.ops.cuda.backend import GpuBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.usefixtures("interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # a padding row may hold NaN
]
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

PAGE, BLOCKS = 4, 6
LIMITS = GraphLimits((1, 3), BLOCKS - 1, BLOCKS)
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
ONE_DELTA_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


class Sequences:
    """Runs three sequences in poisoned memory, and holds each logit against the oracle's."""

    def __init__(self, family, folder, monkeypatch, kind=GpuBackend, **config):
        self.captures = Captures()
        use_gpu_backend(monkeypatch, self.captures, kind)
        oracle = tiny.save(family, folder, **config)
        self.model = load_model(folder, str(DEVICE), "float32")
        self.graphs = self.model.backend.graphs
        self.texts = np.random.default_rng(0).integers(3, 128, (3, PAGE * BLOCKS), np.int32)
        self.expected = [tiny.oracle(oracle, text) for text in self.texts]
        self.layout = layout = Layout(self.model.spec, PAGE)
        # Page 0 and slot 0 stay unused, since that is where a padding row points.
        pages = 3 * BLOCKS * (layout.full_columns + layout.window_columns)
        self.tables = 1 + np.random.default_rng(1).permutation(pages).reshape(3, BLOCKS, -1)
        pool = DevicePool(layout, 1 + pages, 4, DEVICE)
        pool.poison()
        for slot in (1, 2, 3):
            pool.restore_state(slot, None)
        self.memory = Memory(PAGE, pool.tensors, pool.columns)
        self.done = [0, 0, 0]

    def advance(self, counts, tape=None, feeds=False, silent=()):
        """`feeds` leaves the first span's token on the device. The `silent` want no logits."""
        spans, expected = [], []
        for index, count in counts.items():
            start, end = self.done[index], self.done[index] + count
            oldest = self.layout.window_start(start)
            table = self.tables[index, : self.layout.blocks(end)]
            full, window = np.split(table, [self.layout.full_columns], 1)
            logits = 0 if index in silent else count
            tokens = self.texts[index, start:end]
            spans.append(
                Span(start, tokens, logits, 1 + index, full, window[oldest // PAGE :], oldest)
            )
            expected.append(self.expected[index][end - logits : end])
            self.done[index] = end
        fed = None
        if feeds:
            fed = torch.tensor([0, spans[0].tokens[0]], device=DEVICE)
            spans[0] = replace(spans[0], tokens=np.array([-2], np.int32))
        logits = self.model.forward(spans, self.memory, tape, fed).cpu()
        torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=0)

    def capture(self, counts):
        with self.graphs.capturing(LIMITS):
            self.advance(counts)

    def assert_padding_wrote_nothing(self):
        for part in self.model.spec.parts:
            rows = 1 if part.kind is StateClass.RECURRENT else PAGE
            assert self.memory.tensors[part.layer, part.name][:rows].isnan().all()


@pytest.mark.parametrize(
    ("family", "layers", "config"),
    [
        ("qwen3_5_moe", ["linear_attention"], ONE_DELTA_HEAD | {"num_experts": 3}),
        ("gemma3", ["sliding_attention"], {"sliding_window": 3}),
        (
            "glm_moe_dsa",
            ["indexed_attention"],
            {"index_topk": 4, "indexer_types": ["full"], "num_key_value_heads": 2},
        ),
        (
            "glm5_next",
            ["indexed_attention"],
            {"index_topk": 4, "indexer_types": ["full"], "num_key_value_heads": 2}
            | {"mlp_layer_types": ["dense"]},
        ),
    ],
)
def test_a_decode_runs_in_a_padded_graph(family, layers, config, tmp_path, monkeypatch):
    run = Sequences(family, tmp_path, monkeypatch, layer_types=layers, **SMALL | config)
    run.advance({0: 7})
    run.capture({0: 1, 2: 1})
    run.advance({2: 1, 0: 1}, feeds=True)  # other rows, a new block, and a window that has moved
    assert (run.captures.captured, run.captures.replayed) == (1, 2)
    run.assert_padding_wrote_nothing()


def test_only_plain_decodes_that_fit_a_captured_graph_are_replayed(tmp_path, monkeypatch):
    run = Sequences("llama", tmp_path, monkeypatch, **SMALL)
    run.advance({0: 1})
    assert run.captures.captured == 0  # no request captures
    run.capture({0: 1, 1: 1})
    run.advance({2: 1, 1: 1}, silent=[2])
    assert run.captures.replayed == 2
    run.advance({0: 1})  # this size has no graph
    run.advance({0: 1, 1: 1}, tape=[])
    run.advance({0: 17, 1: 1})
    run.advance({0: 1, 1: 1})  # longer than the block tables
    run.memory = replace(run.memory)
    run.advance({1: 1, 2: 1})
    assert (run.captures.captured, run.captures.replayed) == (1, 2)


def refuse(forward):
    forward()
    raise RuntimeError("operation not permitted when stream is capturing")


def sync_in_the_capture(forward):
    def spoiled():
        forward()
        torch.cuda.current_stream().synchronize()

    return spoiled


@pytest.mark.parametrize("spoil", [refuse, pytest.param(sync_in_the_capture, marks=needs_gpu)])
def test_a_failed_capture_falls_back_with_one_line(spoil, tmp_path, monkeypatch, caplog):
    config = {"layer_types": ["conv"], "num_hidden_layers": 1}
    run = Sequences("lfm2", tmp_path, monkeypatch, **config)
    run.advance({0: 2})
    run.captures.spoil = spoil
    for _ in range(2):
        run.capture({0: 1, 1: 1})
    assert (run.graphs.sizes, run.captures.replayed) == ([], 0)
    assert caplog.text.count("without CUDA graphs: the capture failed") == 1
    run.assert_padding_wrote_nothing()
    if ON_GPU:
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.rand(4, device=DEVICE).isfinite().all()


class PlansOnTheHost(GpuBackend):
    conv = Backend.conv


class ReadsAValue(GpuBackend):
    def conv(self, batch, states, x, taps, bias):
        return super().conv(batch, states, x, taps, bias) * (taps.abs().max().item() > 0)


@pytest.mark.parametrize("kind", [PlansOnTheHost, ReadsAValue])
def test_an_operator_that_needs_the_host_keeps_a_model_eager(kind, tmp_path, monkeypatch, caplog):
    run = Sequences("lfm2", tmp_path, monkeypatch, kind, layer_types=["conv"], num_hidden_layers=1)
    run.capture({0: 1})
    run.advance({0: 1})
    assert run.captures.captured == 0
    assert "on the host" in caplog.text


def test_compressed_attention_is_never_captured(tmp_path, monkeypatch):
    config = {"layer_types": ["compressed_sparse_attention"], "index_topk": 1}
    run = Sequences("deepseek_v4", tmp_path, monkeypatch, **SMALL | config)
    run.advance({0: 9})
    run.capture({0: 1, 1: 1})
    assert (run.captures.captured, run.graphs.failure) == (0, None)


@needs_gpu
@pytest.mark.parametrize("family", [each for each in tiny.FAMILIES if each != "deepseek_v4"])
def test_every_family_decodes_in_graphs(family, tmp_path, monkeypatch):
    run = Sequences(family, tmp_path, monkeypatch)
    run.advance({0: 15, 1: 3})
    run.capture({0: 1, 1: 1})
    run.advance({2: 1, 1: 1, 0: 1}, feeds=True)
    run.advance({0: 1, 2: 1})
    assert (run.captures.captured, run.captures.replayed) == (1, 3)
    run.assert_padding_wrote_nothing()
