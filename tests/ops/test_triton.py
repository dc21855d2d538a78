"""Convolutions and scans against torch: on a GPU if there is one, else in the interpreter."""

import numpy as np
import pytest
import torch

from warmturn.core.step import Capture, Span
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.reference.recurrent import Gates

triton = pytest.importorskip("triton")
from warmturn.ops.cuda import backend  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.usefixtures("interpreter")]

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
PAGE, SLOTS = 4, 16


def poisoned(rows, *shape, dtype=torch.float32):
    """A pool with gaps between its rows."""
    return torch.full((rows, 2, *shape), torch.nan, dtype=dtype, device=DEVICE)[:, 1]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def agree(run, tolerance=2e-5):
    """`run` returns an operator's output and its pools, NaN and all."""
    results = []
    for kernels in (backend.GpuBackend(checks=False), Backend()):
        torch.manual_seed(0)
        results.append(run(kernels))
    assert results[0][0].isfinite().all()
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, equal_nan=True)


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
