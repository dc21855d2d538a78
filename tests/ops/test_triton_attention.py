"""Our Triton attention against torch: on a GPU if there is one, or else in the interpreter."""

from random import Random

import numpy as np
import pytest
import torch
from attending import (
    DEVICE,
    ON_GPU,
    PUBLISHED_LAYERS,
    Layer,
    Sequence,
    Step,
    assert_equals_torch,
    kernels_of,
)
from torch.utils._python_dispatch import TorchDispatchMode

from warmturn.core.step import Span
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory

triton = pytest.importorskip("triton")
from warmturn.ops.cuda import attention_triton, chip  # noqa: E402
from warmturn.ops.cuda.backend import GpuBackend  # noqa: E402

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
TRITON = {"decode attention": {"Triton"}, "prefill attention": {"Triton"}}

# Decodes with drafts, a prefill that is split, one that begins in cached KV, and a late decode.
MIXED = [
    Sequence(270, 1, window_start=3),
    Sequence(30, 3, full_kept=32, window_start=29),
    Sequence(260, 37, window_start=200),
    Sequence(0, 9, full_kept=4),
    Sequence(0, 1),
]
# One sequence's short and long spans, which alternate more often than there are runs.
BLENDED = [
    Sequence(start, count, shares_table=start > 0)
    for start, count in [(0, 2), (5, 9), (20, 1), (22, 10), (33, 3), (40, 9)]
]
CASES = {
    "plain": (Layer(heads=6, dim=24, page=4, columns=(1, 0)), MIXED),
    "window and sinks": (Layer(kv_heads=1, window=265, sinks=True, dtype=torch.float16), MIXED),
    "short window": (Layer(heads=2, kv_heads=1, window=5, columns=(0, 1)), MIXED[1:4]),
    "unequal widths": (
        Layer(heads=2, kv_heads=1, dim=80, v_dim=48, dtype=torch.float16),
        MIXED[:3],
    ),
    "wide latent": (Layer(heads=3, dim=576, latent=True, dtype=torch.float16), MIXED[1::2]),
    "blended": (Layer(heads=2, kv_heads=1), BLENDED),
    "int8": (Layer(dim=24, narrow="int8", window=9, sinks=True), MIXED[1::2]),
    "fp8 latent": (Layer(dim=21, narrow="fp8", latent=True), MIXED[1::2]),
}


def unchecked():
    """A back end that has no trial, and so cannot hide a wrong kernel behind torch."""
    return GpuBackend(libraries=False, checks=False)


@pytest.fixture
def launches(monkeypatch):
    """Record each launch with what Triton would compile it for, and run nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    compiler = make_backend(GPUTarget("cuda", 90, 32))
    binders = {}
    seen = []

    def run(kernel, *arguments, grid, warmup, **keywords):
        name = kernel.__name__
        if name not in binders:
            binders[name] = create_function_from_signature(
                kernel.signature, kernel.params, compiler
            )
        _, specialisation, options = binders[name](*arguments, **keywords)
        assert max(grid[1:], default=0) < 2**16  # CUDA's limit
        seen.append((name, repr(specialisation), repr(options)))

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(chip, "least_chip", chip.Chip(132, 227 * 1024, (9, 0)))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_equals_torch(case, interpreter, monkeypatch):
    monkeypatch.setattr(chip, "least_chip", chip.least_chip._replace(processors=8))
    assert_equals_torch(unchecked(), *CASES[case])


def random_case(seed):
    random = Random(seed)
    kv_heads = random.choice([1, 2])
    layer = Layer(
        heads=kv_heads * random.choice([1, 3, 5]),
        kv_heads=kv_heads,
        dim=random.choice([8, 16, 40, 80]),
        v_dim=random.choice([0, 0, 48]),
        dtype=random.choice([torch.float32, torch.float16]),
        narrow=random.choice(["auto", "auto", "int8", "fp8"]),
        window=random.choice([0, 0, 1, 33, 300]),
        sinks=random.random() < 0.3,
        page=random.choice([4, 32]),
        columns=random.choice([(0, 0), (1, 0)]),
    )
    sequences = []
    for _ in range(random.randint(1, 3)):
        start = random.choice([0, 31, 63, 64, 255, 256, random.randrange(600)])
        count = random.choice([1, 1, 8, 9, random.randint(1, 70)])
        kept = random.choice([0, random.randint(0, start + count)])
        sequences.append(Sequence(start, count, kept, random.choice([0, random.randint(0, start)])))
    return layer, sequences


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_batches_equal_torch(seed, interpreter, monkeypatch):
    monkeypatch.setattr(chip, "least_chip", chip.least_chip._replace(processors=8))
    assert_equals_torch(unchecked(), *random_case(seed), seed)


@pytest.mark.slow
def test_it_passes_its_trials_and_smaller_tiles_stand_in_for_those_that_do_not_fit(
    interpreter, monkeypatch, caplog
):
    launch = attention_triton.launch

    def launch_if_it_fits(kernel, grid, arguments, **constants):
        if constants.get("QUERY_BLOCK") == 16 and constants["KEY_BLOCK"] > 16:
            raise triton.OutOfResources(99_000, 65_536, "shared memory")
        launch(kernel, grid, arguments, **constants)

    monkeypatch.setattr(attention_triton, "launch", launch_if_it_fits)
    backend = GpuBackend(libraries=False)
    assert_equals_torch(backend, Layer(heads=1, kv_heads=1, narrow="fp8", sinks=True), MIXED[3:])
    assert kernels_of(backend) == TRITON | {"decode attention": {"Triton with small tiles"}}
    (line,) = caplog.messages
    assert line.startswith("decode attention falls back to Triton with small tiles: Triton failed")


def test_torch_stands_in_if_triton_cannot_run(monkeypatch, caplog):
    def run(*arguments, **keywords):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.JITFunction, "run", run)
    backend = GpuBackend(libraries=False)
    for layer in (Layer(window=7, sinks=True), Layer(latent=True)):
        assert_equals_torch(backend, layer, MIXED)
    assert kernels_of(backend) == {operator: {"torch"} for operator in TRITON}
    assert all("falls back to torch" in line and "C compiler" in line for line in caplog.messages)
    assert len(caplog.messages) == 2


@pytest.mark.parametrize("dim", [24, 64])
def test_no_length_compiles_anything(dim, launches):
    backend = unchecked()
    layer = Layer(dim=dim, dtype=torch.bfloat16, window=600 if dim == 24 else 0)
    cpu = torch.device("cpu")
    Step(layer, [Sequence(5, 1), Sequence(5, 11)], device=cpu).attend(backend)
    warmed = set(launches)
    assert len(warmed) == 4  # the write, two shapes of tiles, and the merge
    random = np.random.default_rng(0)
    for size in (1, 1, 1, 1, 2, 2, 3, 16):
        starts = random.choice([0, 1, 15, 16, 512], size)
        counts = random.choice([1, 1, 2, 8, 16, 17, 64], size)
        sequences = list(map(Sequence, starts.tolist(), counts.tolist()))
        Step(layer, sequences, device=cpu).attend(backend)
    assert set(launches) == warmed


@pytest.mark.parametrize(
    ("spans", "start", "tokens", "expected"),
    [
        (1, 10, 1, ["write_pages", "attend", "merge_splits"]),
        (32, 16_000, 1, ["write_pages", "attend", "merge_splits"]),
        (1, 16_000, 4096, ["write_pages", "attend"]),
        (1, 110_000, 64, ["write_pages", "attend", "merge_splits"]),  # too few queries for a GPU
    ],
)
def test_its_launches(spans, start, tokens, expected, launches):
    meta = torch.device("meta")
    pools = {(0, name): torch.empty(64, 4, 256, dtype=torch.bfloat16, device=meta) for name in "kv"}
    table = np.zeros((-(-(start + tokens) // 32), 1), np.int64)
    span = Span(start, np.zeros(tokens, np.int32), 1, 0, table, table[:0], 0)
    batch = Batch([span] * spans, Memory(32, pools, dict.fromkeys(pools, 0)), meta)
    assert batch.metadata.longest == tokens
    qkv = pools[0, "k"].new_empty(spans * tokens, 24, 256).split([16, 4, 4], 1)
    operators = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator)
            return operator(*args, **(kwargs or {}))

    with Recorder():
        unchecked().attention(batch, 0, *qkv, scale=0.1)
    assert [name for name, *_ in launches] == expected
    assert operators == {torch.ops.aten.new_empty.default}


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("layer", PUBLISHED_LAYERS.values(), ids=PUBLISHED_LAYERS)
def test_published_shapes(layer):
    backend = GpuBackend(libraries=False)
    assert_equals_torch(backend, layer, [Sequence(9000, 1), Sequence(17, 5), Sequence(5000, 70)])
    assert_equals_torch(backend, layer, [Sequence(1000, 1500, full_kept=1040)])
    assert kernels_of(backend) == TRITON


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("libraries", [False, True])
def test_it_reaches_pages_past_four_billion_elements(libraries):
    """Its heads are as wide as in the other tests of the library, which compiles for each width."""
    first_row = 2**22
    if torch.cuda.mem_get_info()[0] < 9 * 2**30:
        pytest.skip("needs 9 GiB")
    rows = torch.empty(first_row + 2048, 2, 2, 256, dtype=torch.bfloat16, device=DEVICE)
    pools = {(0, "k"): rows[:, 0], (0, "v"): rows[:, 1]}
    table = np.arange(first_row // 32, len(rows) // 32)[:, None]
    results = []
    for backend in (GpuBackend(libraries=libraries), Backend()):
        torch.manual_seed(0)
        rows[first_row:].normal_()
        places = [(500, 1), (501, 1500)]
        spans = [Span(at, np.zeros(n, np.int32), 0, 0, table, table, 0) for at, n in places]
        batch = Batch(spans, Memory(32, pools, dict.fromkeys(pools, 0)), DEVICE)
        q, k, v = rows.new_empty(1501, 12, 256).normal_().split([8, 2, 2], 1)
        results.append((backend.attention(batch, 0, q, k, v, scale=0.2), rows[first_row:].clone()))
    torch.testing.assert_close(*results, atol=3e-2, rtol=3e-2)
