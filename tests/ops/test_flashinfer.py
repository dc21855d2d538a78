"""The calls to FlashInfer: against a stand-in without a GPU, and against the library with one."""

import inspect
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from attending import (
    ON_GPU,
    PUBLISHED_LAYERS,
    Layer,
    Sequence,
    Step,
    assert_equals_torch,
    kernels_of,
)

from warmturn.core.step import Span
from warmturn.ops.backend import Backend, GraphLimits
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory

triton = pytest.importorskip("triton")
import flashinfer_stand_in as stand_in  # noqa: E402

from warmturn.ops.cuda import attention, attention_triton, chip  # noqa: E402
from warmturn.ops.cuda.attention_call import Call, Kind  # noqa: E402
from warmturn.ops.cuda.attention_flashinfer import FlashInfer  # noqa: E402
from warmturn.ops.cuda.attention_trial import Trial  # noqa: E402
from warmturn.ops.cuda.backend import GpuBackend  # noqa: E402
from warmturn.ops.cuda.choice import Unsupported, mismatch  # noqa: E402
from warmturn.ops.cuda.graphs import DecodeGraphs  # noqa: E402
from warmturn.ops.cuda.launch import launch  # noqa: E402

on_cpu = pytest.mark.skipif(ON_GPU, reason="the stand-in computes on the CPU")
LAYER = Layer(heads=2, kv_heads=1, dim=64, dtype=torch.float16)
LIBRARY = {kind.value: {"FlashInfer"} for kind in Kind}
MIXED = [Sequence(70, 1), Sequence(31, 3, full_kept=33), Sequence(40, 70), Sequence(63, 1)]


def call_of(layer):
    step = Step(layer, [Sequence(0, 1)])
    new_kv = dict(zip(layer.shapes, step.new, strict=True))
    return Call(step.batch, 0, step.q, new_kv, 1.0, layer.window, step.sinks)


@on_cpu
@pytest.mark.slow
def test_it_passes_its_trials_and_serves_every_kind_of_run(interpreter, monkeypatch, caplog):
    runs = []

    class Recording(stand_in.Wrapper):
        def run(self, q, *others, **options):
            runs.append((self.backend, len(q)))
            return super().run(q, *others, **options)

    stand_in.install(monkeypatch, Recording)
    backend = GpuBackend()
    layer = replace(LAYER, heads=4, kv_heads=2, sinks=True, columns=(1, 1))
    assert_equals_torch(backend, layer, MIXED)
    assert kernels_of(backend) == LIBRARY | {Kind.LONG_PREFILL.value: {"FlashInfer FA3"}}
    assert runs[-3:] == [("fa2", 4), ("fa3", 70), ("fa2", 1)]
    assert not caplog.messages

    blended = [Sequence(0, 9), *(Sequence(at, 12, shares_table=True) for at in (20, 50))]
    assert_equals_torch(backend, layer, blended)
    assert runs[-1] == ("fa2", 33)


@on_cpu
@pytest.mark.slow
def test_batches_that_alternate_keep_their_own_plans(interpreter, monkeypatch):
    plans = []

    class Counting(stand_in.Wrapper):
        def plan(self, **arguments):
            plans.append(self)
            super().plan(**arguments)

    stand_in.install(monkeypatch, Counting)
    backend = GpuBackend(checks=False)
    steps = [Step(LAYER, [Sequence(10 + 17 * seed, 1)], seed) for seed in range(5)]
    expected = [step.attend(Backend()) for step in steps]
    for order, planned in [([0, 1, 2, 0, 1, 2], 3), ([3, 4, 0], 6)]:  # five outnumber the wrappers
        for index in order:
            torch.testing.assert_close(
                steps[index].attend(backend), expected[index], atol=4e-3, rtol=0
            )
        assert len(plans) == planned


@on_cpu
@pytest.mark.slow
def test_the_decode_graphs_plan_before_each_replay_and_never_in_it(interpreter, monkeypatch):
    events = []

    class Recording(stand_in.Wrapper):
        def plan(self, **arguments):
            events.append("plan")
            super().plan(**arguments)

        def run(self, *arguments, **options):
            events.append("run")
            with torch._C.DisableTorchFunction():  # only the stand-in reads values on the host
                return super().run(*arguments, **options)

    stand_in.install(monkeypatch, Recording)
    graphs = DecodeGraphs(lambda device: lambda forward: forward)
    backend = GpuBackend(graphs, checks=False)
    own, right = (Step(LAYER, [Sequence(at, 1) for at in (70, 31, 32)]) for _ in range(2))
    expected = right.attend(Backend()).flatten(1)

    def network(batch):
        """A span's token says which of the step's queries, keys and values it has."""
        q, k, v = (x[batch.tokens] for x in (own.q, *own.new))
        return backend.attention(batch, 0, q, k, v, scale=3 / 8).flatten(1)

    def unwatched_launch(*arguments, **constants):
        with torch._C.DisableTorchFunction():  # the interpreter reads values on the host too
            launch(*arguments, **constants)

    def decode(rows):
        spans = [replace(own.spans[row], tokens=np.array([row], np.int32)) for row in rows]
        out = backend.step(Batch(spans, own.memory, own.device), network)
        torch.testing.assert_close(out, expected[rows], atol=4e-3, rtol=0)

    monkeypatch.setattr(attention_triton, "launch", unwatched_launch)
    with graphs.capturing(GraphLimits((3,), 4, 1)):
        decode([0, 1, 2])
    assert graphs.sizes == [3]
    events.clear()
    decode([2, 0])
    decode([1])
    assert events == ["plan", "run"] * 2


class Raises(stand_in.Wrapper):
    def plan(self, **_):
        raise RuntimeError("nvcc was not found")


class HasNoMask(stand_in.Wrapper):
    def plan(self, **arguments):
        super().plan(**arguments | {"causal": False})


class ReadsWholePages(stand_in.Wrapper):
    def run(self, q, paged_kv_cache, **options):
        result = super().run(q, paged_kv_cache, **options)
        options["out"] += 0 * paged_kv_cache[1][self.pages[0]].sum()
        return result


class IgnoresTheRowStride(stand_in.Wrapper):
    def run(self, q, paged_kv_cache, **options):
        dense = torch.empty(paged_kv_cache[0].shape).stride()
        return super().run(
            q, tuple(x.as_strided(x.shape, dense) for x in paged_kv_cache), **options
        )


class DropsALateKey(stand_in.Wrapper):
    def attend(self, q, k, v):
        kept = torch.arange(len(k)) != 256
        return super().attend(q, k[kept], v[kept])


class GivesNaturalLogarithms(stand_in.Wrapper):
    def attend(self, q, k, v):
        out, lse = super().attend(q, k, v)
        return out, lse * np.log(2)


class FreezesItsPagesInAGraph(stand_in.Wrapper):
    def plan(self, **arguments):
        super().plan(**arguments)
        self.pages = self.pages.clone()


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [
        (HasNoMask, Kind.DECODE),
        (ReadsWholePages, Kind.DECODE),
        (IgnoresTheRowStride, Kind.DECODE),
        (GivesNaturalLogarithms, Kind.DECODE),
        (DropsALateKey, Kind.PREFILL),
        (FreezesItsPagesInAGraph, Kind.GRAPH),
    ],
)
def test_the_trial_catches_a_wrong_library(wrapper, kind, interpreter, monkeypatch):
    stand_in.install(monkeypatch, wrapper)
    call = call_of(replace(LAYER, heads=16, sinks=wrapper is GivesNaturalLogarithms))
    reader = FlashInfer().reader(call, chip.least_chip, "fa2")
    found, expected = (GpuBackend()._try(call, kind, each) for each in (reader, None))
    assert "is wrong" in mismatch(found, expected, torch.bfloat16)  # the widest tolerance


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "version", "cause"),
    [
        (None, "", "pip install flashinfer-python"),
        (stand_in.Wrapper, "0.6.12", "is missing (found 0.6.12, and 0.7.8 or later is needed)"),
        (Raises, stand_in.VERSION, "nvcc was not found"),
        (HasNoMask, stand_in.VERSION, "is wrong"),
    ],
)
def test_triton_stands_in_with_a_line(wrapper, version, cause, interpreter, monkeypatch, caplog):
    class FirstStep(Trial):
        """The second step would only make the interpreter take longer."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            del self._calls[1]

    monkeypatch.setattr(attention, "Trial", FirstStep)
    stand_in.install(monkeypatch, wrapper, version)
    if wrapper is None:
        monkeypatch.setitem(sys.modules, "flashinfer", None)
    backend = GpuBackend()
    assert_equals_torch(backend, replace(LAYER, heads=1), MIXED[:1])
    assert kernels_of(backend) == {kind.value: {"Triton"} for kind in (Kind.DECODE, Kind.PREFILL)}
    for operator, line in zip(kernels_of(backend), caplog.messages, strict=True):
        assert line.startswith(f"{operator} falls back to Triton: FlashInfer ")
        assert cause in line


@pytest.mark.parametrize(
    ("changes", "capability", "backend"),
    [
        ({}, None, "fa2"),
        ({}, (7, 5), "fa2"),
        ({}, (10, 0), "fa3"),
        ({"dim": 512}, (9, 0), "fa3"),
        ({"dim": 96}, (9, 0), "fa2"),
        ({"v_dim": 128}, (9, 0), "fa2"),
        ({"dtype": torch.float32}, (9, 0), "fa2"),
        ({"narrow": "fp8"}, (9, 0), "fa2"),
        ({"latent": True}, (9, 0), "fa2"),
        ({"window": 100}, (9, 0), "fa2"),
        ({"columns": (0, 1)}, (9, 0), "fa2"),
    ],
)
def test_what_it_lacks_is_passed_over_before_it_is_imported(
    changes, capability, backend, monkeypatch
):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(Unsupported):
        FlashInfer().reader(
            call_of(replace(LAYER, **changes)), chip.Chip(9, 9, capability), backend
        )


@on_cpu
@pytest.mark.parametrize("sequences", [1, 512])
@pytest.mark.parametrize(
    "shape", [(32, 32, 128), (16, 4, 256), (64, 2, 64), (96, 1, 128), (40, 1, 512)]
)
def test_a_graph_s_workspaces_are_large_enough(shape, sequences, monkeypatch):
    stand_in.install(monkeypatch, processors=148)
    monkeypatch.setattr(stand_in.Wrapper, "run", lambda *_, **__: None)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)
    heads, kv_heads, dim = shape
    pools = {(0, name): torch.empty(32, kv_heads, dim, dtype=torch.float16) for name in "kv"}
    table = np.zeros((1, 1), np.int64)
    spans = [Span(3, np.zeros(1, np.int32), 1, 0, table, table, 0)] * sequences
    batch = Batch(spans, Memory(32, pools, dict.fromkeys(pools, 0)), torch.device("cpu"))
    batch.host_plans = {}
    qkv = (pools[0, "k"].new_empty(sequences, n, dim) for n in (heads, kv_heads, kv_heads))
    GpuBackend(checks=False).attention(batch, 0, *qkv, scale=1.0)
    (plan,) = batch.host_plans.values()
    plan.refresh(spans)  # the stand-in asserts that there is room
    assert plan.wrapper.buffers[1].tolist() == list(range(sequences + 1))


def real_library():
    if not ON_GPU or torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    return pytest.importorskip("flashinfer", minversion="0.7.8")


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["__init__", "reset_workspace_buffer", "plan", "run"])
def test_the_stand_in_has_the_library_s_parameters(method):
    real = real_library().BatchPrefillWithPagedKVCacheWrapper
    theirs = inspect.signature(getattr(real, method)).parameters
    ours = inspect.signature(getattr(stand_in.Wrapper, method)).parameters
    for place, (name, parameter) in enumerate(ours.items()):
        assert parameter.default == theirs[name].default
        assert parameter.kind is parameter.KEYWORD_ONLY or list(theirs)[place] == name


@pytest.mark.gpu
@pytest.mark.parametrize("sinks", [False, True])
def test_the_library_equals_torch(sinks):
    """One width of head, since the library may compile for minutes for each."""
    real_library()
    layer = replace(PUBLISHED_LAYERS["Qwen3.5"], sinks=sinks)
    backend = GpuBackend()
    assert_equals_torch(backend, layer, [Sequence(9000, 1), Sequence(17, 5), Sequence(5000, 70)])
    assert_equals_torch(backend, layer, [Sequence(64, 1), Sequence(1000, 1500, full_kept=1040)])
    on_hopper = torch.cuda.get_device_capability()[0] == 9
    long = {Kind.LONG_PREFILL.value: {"FlashInfer FA3"}} if on_hopper else {}
    assert kernels_of(backend) == LIBRARY | long


@pytest.mark.gpu
def test_steps_that_are_planned_behind_a_busy_device_keep_their_own_lengths():
    real_library()
    backend = GpuBackend()
    layer = PUBLISHED_LAYERS["Qwen3.5"]
    steps = [
        Step(layer, [Sequence(100 + 333 * seed, 1)] * (1 + seed % 3), seed) for seed in range(12)
    ]
    steps[0].attend(backend)
    torch.cuda._sleep(200_000_000)
    outputs = [step.attend(backend) for step in steps]
    for step, out in zip(steps, outputs, strict=True):
        torch.testing.assert_close(out, step.attend(Backend()), atol=3e-2, rtol=3e-2)
