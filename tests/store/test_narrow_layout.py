"""The sizes of narrow state, and the rounding of snapshots in the pool."""

import random

import narrow
import numpy as np
import pytest
import torch

from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.ops.narrow import read_rows, write_rows
from warmturn.scheduler import divide
from warmturn.store.device_pool import DevicePool

CPU = torch.device("cpu")
FULL, WINDOW, RECURRENT = StateClass


def kv(shape, kind=FULL, layers=range(10)):
    return [Part(layer, name, kind, shape, "bfloat16") for layer in layers for name in "kv"]


def recurrent(scan, conv):
    return [
        Part(0, "conv", RECURRENT, conv, "float32"),
        Part(0, "scan", RECURRENT, scan, "float32"),
    ]


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(kv((3, 64)), id="SmolLM2-135M"),
        pytest.param(kv((5, 64)), id="SmolLM2-360M"),
        pytest.param(kv((8, 128)), id="Qwen3"),
        pytest.param([Part(0, "latent", FULL, (1, 576), "bfloat16")], id="latent"),
        pytest.param(kv((1, 512)) + kv((4, 256), WINDOW, range(10, 20)), id="shared rows"),
        pytest.param(kv((8, 128)) + kv((2, 64), FULL, range(10, 18)), id="a draft model"),
    ],
)
def test_the_same_budget_holds_nearly_twice_the_tokens(parts):
    spec = StateSpec(tuple(parts), window=128)
    exact, int8, fp8 = (
        divide(Layout(spec.narrowed(kind)), 2**32, 8, 512, 2**30).context
        for kind in ("auto", *narrow.KINDS)
    )
    assert int8 == fp8 > 1.88 * exact


@pytest.mark.parametrize("seed", range(20))
def test_no_part_of_a_narrow_row_overwrites_another(seed):
    rng, kind = random.Random(seed), narrow.KINDS[seed % 2]
    torch.manual_seed(seed)
    parts = [
        Part(layer, "k", FULL, (rng.randint(1, 3), rng.choice([1, 7, 16, 33, 64])), "float32")
        for layer in range(rng.randint(1, 6))
    ]
    pool = DevicePool(Layout(StateSpec(tuple(parts)).narrowed(kind), 4), 1, 0, CPU)
    values = {(part.layer, "k"): torch.randn(4, *part.shape) for part in parts}
    for key, x in values.items():
        write_rows(pool.tensors[key], slice(None), x)
    for key, x in values.items():
        read = read_rows(pool.tensors[key], torch.arange(4), torch.float32)
        assert torch.equal(read, narrow.rounded(x, kind))


def test_a_snapshot_takes_about_a_quarter_and_a_slot_no_less():
    spec = StateSpec((*kv((2, 256)), *recurrent((32, 128, 128), (3, 8192))))  # Qwen3-Next's
    exact, rounded = Layout(spec), Layout(spec.narrowed(snapshot_dtype="int8"))
    assert 0.25 < rounded.object_bytes(RECURRENT, 1) / exact.object_bytes(RECURRENT, 1) < 0.29
    assert rounded.state_pages < exact.state_pages / 3
    assert (rounded.slot_bytes, rounded.page_bytes) == (exact.slot_bytes, exact.page_bytes)


@pytest.mark.parametrize("shape", [(2, 16, 8), (3, 5, 7)])
def test_a_snapshot_is_rounded_once_and_the_slot_never(shape):
    spec = StateSpec((*kv((1, 4), layers=[1]), *recurrent(shape, (3, 5))))
    layout = Layout(spec.narrowed(snapshot_dtype="int8"), 4)
    pool = DevicePool(layout, 2 * layout.state_pages, 3, CPU)
    pool.poison()
    first, second = np.random.default_rng(0).permutation(2 * layout.state_pages).reshape(2, -1, 1)
    torch.manual_seed(0)
    scan, conv = pool.tensors[0, "scan"], pool.tensors[0, "conv"]
    live = torch.randn(shape) * torch.logspace(-20, 20, shape[1])[:, None]
    live[0, 0] = 0
    scan[0], conv[0] = live, torch.randn(3, 5)

    pool.save_state(0, first)
    pool.restore_state(1, first)
    assert torch.equal(scan[0], live)
    assert torch.equal(scan[1], narrow.rounded(live, "int8"))
    assert torch.equal(conv[1], conv[0])

    pool.save_state(1, second)
    pool.restore_state(2, second)
    assert torch.equal(scan[2], scan[1])


def test_only_state_that_is_rounded_is_named():
    dense, conv_only = kv((2, 8)), recurrent((2, 4, 4), (3, 8))[:1]
    names = [
        StateSpec(tuple(parts)).narrowed("fp8", "int8").approximations
        for parts in (dense, dense + conv_only, conv_only, recurrent((2, 4, 4), (3, 8)))
    ]
    assert names == [("kv_cache_fp8",), ("kv_cache_fp8",), (), ("snapshot_int8",)]
