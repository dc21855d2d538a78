"""The Triton back end against plain torch: on a GPU if there is one, else in the interpreter."""

from dataclasses import replace

import narrow
import numpy as np
import pytest
import tiny
import torch

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.core.step import Capture, Span
from warmturn.errors import ConfigError
from warmturn.models import load_model, loading
from warmturn.models.layers import is_experts
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.cuda import graphs
from warmturn.ops.memory import Memory
from warmturn.ops.reference.recurrent import Gates
from warmturn.ops.select import choose_backend
from warmturn.store.device_pool import DevicePool

triton = pytest.importorskip("triton")
from warmturn.ops.cuda import attention, backend  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.usefixtures("interpreter")]

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
PAGE, PAGES, SLOTS = 4, 256, 16


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(attention, "SPLITS", 2)


def poisoned(rows, *shape, dtype=torch.float32):
    """A pool with gaps between its rows."""
    return torch.full((rows, 2, *shape), torch.nan, dtype=dtype, device=DEVICE)[:, 1]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def agree(run, tolerance=2e-5):
    """`run` returns an operator's output and its pools, NaN and all."""
    results = []
    for kernels in (backend.GpuBackend(), Backend()):
        torch.manual_seed(0)
        results.append(run(kernels))
    assert results[0][0].isfinite().all()
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 25, 2)], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("window", "sinks", "dtype"),
    [(0, False, torch.float32), (5, True, torch.float32), (80, False, torch.float16)],
)
def test_attention(counts, window, sinks, dtype):
    def run(kernels):
        pools = {(0, name): poisoned(PAGES * PAGE, 2, 24, dtype=dtype) for name in "kv"}
        memory = Memory(PAGE, pools, {(0, "k"): 1, (0, "v"): 0})
        free, spans = np.random.default_rng(0).permutation(PAGES).reshape(-1, 2), []
        places = [(150, 70, 0), (61, 59, 66), (0, 0, 9)]
        for count, (start, oldest, kept) in zip(counts, places, strict=True):
            table, free = np.split(free, [-(-(start + count) // PAGE)])
            stored = slice(oldest, start) if window else slice(min(max(start, kept), start + count))
            for key, pool in pools.items():
                rows = (table[:, memory.columns[key], None] * PAGE + np.arange(PAGE)).flatten()
                pool[rows[stored]] = noise(len(rows[stored]), 2, 24, dtype=dtype)
            full, sliding = (table[:0], table[oldest // PAGE :]) if window else (table, table[:0])
            tokens = np.zeros(count, np.int32)
            spans.append(Span(start, tokens, 0, 0, full, sliding, oldest, full_kept=kept))
        qkv = [noise(heads, sum(counts), 24, dtype=dtype).transpose(0, 1) for heads in (6, 2, 2)]
        options = {"scale": 0.3, "window": window, "sinks": noise(6) if sinks else None}
        return kernels.attention(Batch(spans, memory, DEVICE), 0, *qkv, **options), pools

    agree(run, 2e-5 if dtype == torch.float32 else 3e-3)


@pytest.mark.parametrize("kind", narrow.KINDS)
@pytest.mark.parametrize(("names", "shape"), [("kv", (2, 24)), (["latent"], (1, 21))])
def test_narrow_attention(kind, names, shape):
    table = np.random.default_rng(0).permutation(8)[:, None]

    def run(kernels):
        pool = narrow.poisoned_pool(kind, shape, PAGE, 8, names, DEVICE)
        memory, outputs = Memory(PAGE, pool.tensors, pool.columns), []
        for start, count in ((0, 20), (20, 1)):
            span = Span(start, np.zeros(count, np.int32), 0, 0, table, table, 0)
            batch, q = Batch([span], memory, DEVICE), noise(count, 4, shape[1])
            k, v = noise(2, count, *shape) * torch.logspace(-6, 0, shape[1], device=DEVICE)
            v[0] = 0
            if names == "kv":
                options = {"scale": 0.3, "window": 9, "sinks": noise(4)}
                outputs.append(kernels.attention(batch, 0, q, k, v, **options))
            else:
                outputs.append(kernels.latent_attention(batch, 0, q, k, scale=0.3))
        return torch.cat(outputs), pool.by_page.int()

    agree(run)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 5, 300])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [(32, 8, 128, 0), (16, 4, 256, 0), (64, 8, 64, 128), (8, 1, 512, 0)],
)
def test_attention_at_published_shapes(heads, kv_heads, dim, window, count, dtype):
    start, blocks = 5000, 1400
    table = np.random.default_rng(0).permutation(blocks)[:, None]

    def run(kernels):
        pools = {(0, name): noise(blocks * PAGE, kv_heads, dim, dtype=dtype) for name in "kv"}
        span = Span(start, np.zeros(count, np.int32), 0, 0, table, table, 0)
        batch = Batch([span], Memory(PAGE, pools, dict.fromkeys(pools, 0)), DEVICE)
        qkv = [noise(count, size, dim, dtype=dtype) for size in (heads, kv_heads, kv_heads)]
        # So sharp a softmax keeps the outputs near 1, where an average of all values would not be.
        return kernels.attention(batch, 0, *qkv, scale=4 * dim**-0.5, window=window), pools

    agree(run, 5e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)


@needs_gpu
@pytest.mark.parametrize("count", [1, 40])
def test_attention_reaches_pages_past_two_billion_elements(count):
    rows = torch.empty(2**21 + PAGES * PAGE, 2, 4, 128, dtype=torch.bfloat16, device=DEVICE)
    pools = {(0, "k"): rows[:, 0], (0, "v"): rows[:, 1]}
    table = np.arange(2**21 // PAGE, len(rows) // PAGE)[:, None]

    def run(kernels):
        used = rows[2**21 :].normal_()
        span = Span(500, np.zeros(count, np.int32), 0, 0, table, table, 0)
        batch = Batch([span], Memory(PAGE, pools, dict.fromkeys(pools, 0)), DEVICE)
        qkv = [noise(count, 4, 128, dtype=rows.dtype) for _ in range(3)]
        return kernels.attention(batch, 0, *qkv, scale=0.3), used.clone()

    agree(run, 2 * torch.finfo(rows.dtype).eps)


def recurrent_batch(*shape):
    """21 tokens, with captures inside the convolution's reach and beyond it."""
    table, states = np.zeros((0, 1), np.int64), poisoned(SLOTS, *shape)
    spans = []
    for count, slot, captures in [(1, 5, ()), (18, 2, [(8, 7), (24, 1)]), (2, 9, [(8, 3)])]:
        states[slot] = noise(*shape)
        taken = tuple(Capture(*capture) for capture in captures)
        spans.append(Span(7, np.zeros(count, np.int32), 0, slot, table, table, 0, taken))
    return Batch(spans, Memory(PAGE, {}, {}), DEVICE), states


@pytest.mark.parametrize(("width", "biased"), [(2, False), (4, True)])
def test_conv(width, biased):
    def run(kernels):
        batch, states = recurrent_batch(width - 1, 130)
        x, bias = noise(21, 140, dtype=torch.float16)[:, 10:], noise(130) if biased else None
        return kernels.conv(batch, states, x, noise(width, 130), bias), states

    agree(run)


@pytest.mark.parametrize("rule", ["mamba", "delta", "delta by channel"])
def test_scan(rule):
    def run(kernels):
        batch, states = recurrent_batch(4, 6, 18)
        q, k = torch.nn.functional.normalize(noise(21, 2, 2, 6), dim=-1).unbind(1)
        log_decay = -0.2 * (noise(21, 4, 6) if "channel" in rule else noise(21, 4)).abs()
        log_decay[9, 0] = -1e5
        gates = Gates(log_decay, None if rule == "mamba" else noise(21, 4).sigmoid())
        scan = kernels.channel_scan if gates.by_channel else kernels.scan
        return scan(batch, states, q, k, noise(21, 4, 18), gates), states

    agree(run)


@needs_gpu
def test_scan_at_a_published_shape():
    def run(kernels):
        table, states = np.zeros((0, 1), np.int64), noise(2, 32, 128, 128)
        span = Span(0, np.zeros(1000, np.int32), 0, 0, table, table, 0, (Capture(333, 1),))
        q, k = torch.nn.functional.normalize(noise(1000, 2, 16, 128), dim=-1).unbind(1)
        gates = Gates(-0.01 * noise(1000, 32).abs(), noise(1000, 32).sigmoid())
        batch = Batch([span], Memory(PAGE, {}, {}), DEVICE)
        return kernels.scan(batch, states, q, k, noise(1000, 32, 128), gates), states

    agree(run)


class Sequences:
    """Runs a tiny model on the Triton back end, and holds each logit against the oracle's."""

    def __init__(self, family, folder, monkeypatch, kind=backend.GpuBackend, **config):
        self.captures, self.replays = 0, 0
        chosen = kind(graphs.DecodeGraphs(self.new_capturer))
        monkeypatch.setattr(loading, "choose_backend", lambda *_: chosen)
        transformers_model = tiny.save(family, folder, **config)
        self.model = load_model(folder, str(DEVICE), "float32")
        self.texts = np.random.default_rng(0).integers(3, 128, (3, 24), np.int32)
        self.expected = [tiny.oracle(transformers_model, text.tolist()) for text in self.texts]
        self.tables = np.random.default_rng(1).permutation(PAGES)[:36].reshape(3, 6, 2)
        self.done, pools = [0, 0, 0], {}
        for part in self.model.spec.parts:
            recurrent = part.kind is StateClass.RECURRENT
            pool = poisoned(SLOTS if recurrent else PAGES * PAGE, *part.shape)
            pools[part.layer, part.name] = pool
            if recurrent:
                pool[:3] = 0
        self.memory = Memory(PAGE, pools, {key: int(key[1] == "v") for key in pools})

    def new_capturer(self, device):
        """Without a GPU, to replay is to run the same closure again."""
        capture = graphs.cuda_capturer(device) if ON_GPU else lambda forward: forward

        def counted(forward):
            self.captures += 1
            repeat = capture(forward)

            def replay():
                self.replays += 1
                return repeat()

            return replay

        return counted

    def advance(self, counts, tape=None):
        spans, expected = [], []
        for slot, count in counts.items():
            start, end = self.done[slot], self.done[slot] + count
            oldest = max(0, start - self.model.spec.window + 1) if self.model.spec.window else 0
            table, tokens = self.tables[slot, : -(-end // PAGE)], self.texts[slot, start:end]
            spans.append(Span(start, tokens, count, slot, table, table[oldest // PAGE :], oldest))
            expected.append(self.expected[slot][start:end])
            self.done[slot] = end
        logits = self.model.forward(spans, self.memory, tape).cpu()
        torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=0)


def test_a_model_with_all_three_classes_matches_the_oracle(tmp_path, monkeypatch):
    run = Sequences("lara_mini", tmp_path, monkeypatch)
    run.advance({0: 19})
    run.advance({0: 1})
    assert run.captures == 0  # its experts need the host


@pytest.mark.parametrize(
    ("family", "layers"),
    [("qwen3_5", ["linear_attention", "full_attention"]), ("gemma3", ["sliding_attention"])],
)
def test_decode_replays_from_static_buffers(family, layers, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_BLOCKS", 1)
    config = {"layer_types": layers, "num_hidden_layers": len(layers)}
    run = Sequences(family, tmp_path, monkeypatch, **config)
    run.advance({0: 19 if family == "gemma3" else 7, 1: 3})
    run.advance({1: 1})
    assert (run.captures, run.replays) == (1, 1)
    run.advance({1: 1, 0: 1, 2: 1})  # a padding row, and longer tables
    run.advance({2: 1, 1: 1, 0: 1})  # the tables grow again
    run.advance({0: 1, 1: 1, 2: 1})
    assert (run.captures, run.replays) == (3, 4)
    run.advance({2: 1}, tape=[])
    assert run.replays == 4
    for part in run.model.spec.parts:
        written = run.memory.tensors[part.layer, part.name].flatten(1).isfinite().any(1).sum()
        assert written == (3 if part.kind is StateClass.RECURRENT else sum(run.done))


@needs_gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_the_oracle_and_decodes_in_graphs_unless_it_has_experts(
    family, tmp_path, monkeypatch
):
    run = Sequences(family, tmp_path, monkeypatch)
    run.advance({0: 19, 1: 3})
    for _ in range(3):
        run.advance({0: 1, 1: 1, 2: 1})
    has_experts = any(is_experts(module) for module in run.model.network.modules())
    assert (run.captures, run.replays) == ((0, 0) if has_experts else (1, 3))


def test_an_operator_that_plans_on_the_host_keeps_a_model_eager(tmp_path, monkeypatch):
    class Partly(backend.GpuBackend):
        attention = Backend.attention

    run = Sequences("llama", tmp_path, monkeypatch, Partly)
    run.advance({0: 1})
    run.advance({0: 1})
    assert run.captures == 0


@pytest.mark.parametrize("kind", narrow.KINDS)
def test_narrow_kv_decodes_in_graphs(kind, tmp_path, monkeypatch):
    run = Sequences("llama", tmp_path, monkeypatch, num_hidden_layers=1)
    oracle = narrow.rounding_kv(tiny.build("llama", num_hidden_layers=1), kind)
    run.expected = [tiny.oracle(oracle, text) for text in run.texts]
    pool = DevicePool(Layout(run.model.spec.narrowed(kind), PAGE), PAGES, 0, DEVICE)
    pool.poison()
    run.memory = Memory(PAGE, pool.tensors, pool.columns)
    run.advance({0: 5, 1: 2})
    run.advance({0: 1, 1: 1, 2: 1})  # with a padding row
    assert run.replays == 1


def test_another_memory_gets_its_own_graphs(tmp_path, monkeypatch):
    run = Sequences("llama", tmp_path, monkeypatch, num_hidden_layers=1)
    run.advance({0: 1})
    moved = {key: pool.clone() for key, pool in run.memory.tensors.items()}
    run.memory = replace(run.memory, tensors=moved)
    run.advance({0: 1})
    assert run.captures == 2


def test_the_kernels_are_refused_without_cuda_or_triton(monkeypatch):
    cuda = torch.device("cuda")
    assert choose_backend(cuda, torch.float32).name == "torch"
    assert choose_backend(cuda, torch.float32, kernels="triton").name == "triton"
    with pytest.raises(ConfigError, match="need a CUDA device"):
        choose_backend(torch.device("cpu"), torch.float32, kernels="triton")
    monkeypatch.setattr("warmturn.ops.select.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install triton"):
        choose_backend(cuda, torch.float32, kernels="triton")
