"""The GPU's convolutions and scans against torch: on a GPU if there is one, else interpreted."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from scans import RULES, Scanned, assert_all_close, mixed_history, span

from warmturn.core.scan_buffers import ENTRIES
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory

pytest.importorskip("triton")
import fla_scans

from warmturn.ops.cuda import recurrent, recurrent_triton
from warmturn.ops.cuda.backend import GpuBackend
from warmturn.ops.cuda.choice import mismatch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("interpreter")]
slow = pytest.mark.slow

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="too large for the interpreter")
# A rule, its state and its key heads.
PUBLISHED = [
    ("plain decay", (64, 128, 64), 8),  # Nemotron 3 Nano
    ("delta", (32, 128, 128), 16),  # Qwen3.5-9B
    ("delta by channel", (24, 128, 128), 24),  # Kimi K3 on four ranks
]


def triton_backend():
    """Without the trials, so that a wrong kernel fails a test and does not fall back."""
    return GpuBackend(libraries=False, checks=False)


@slow
@pytest.mark.parametrize("width", [2, 4])
def test_conv_over_several_tiles_of_tokens_and_channels(width):
    def run(backend):
        torch.manual_seed(0)
        states = torch.full((8, 2, width - 1, 260), torch.nan, device=DEVICE)[:, 1]
        states[[5, 2, 3]] = torch.randn(3, width - 1, 260).to(DEVICE)
        taps, bias = torch.randn(width, 260).to(DEVICE), torch.randn(260).to(DEVICE)
        mixed = [span(7, 1, 5), span(0, 35, 2, (1, 7), (17, 1)), span(3, 2, 3)]
        outputs = []
        for spans, tokens in [(mixed, 38), ([span(35, 1, 2), span(8, 1, 5)], 2)]:
            x = torch.randn(tokens, 270).to(DEVICE, torch.float16)[:, 10:]
            batch = Batch(spans, Memory(4, {}, {}), DEVICE)
            outputs.append(backend.conv(batch, states, x, taps, bias))
        return [*outputs, states]

    assert_all_close(run(triton_backend()), run(Backend()))


@slow
@pytest.mark.parametrize("rule", RULES)
def test_scan_with_a_buffer(rule):
    # One rule has two tiles of columns, each with counts of its own.
    shape = (2, 6, 34 if rule == "delta" else 18)
    found = mixed_history(Scanned(triton_backend(), rule, shape, 1, [5, 2], True, DEVICE), 3)
    expected = mixed_history(Scanned(Backend(), rule, shape, 1, [5, 2], False, DEVICE), 3)
    assert_all_close(found, expected)


@slow
def test_a_buffer_fills_up_before_the_state_is_written():
    scanned = Scanned(triton_backend(), "delta", (1, 6, 8), 1, [3], True, DEVICE)
    plain = Scanned(Backend(), "delta", (1, 6, 8), 1, [3], False, DEVICE)
    first_state = scanned.states[3].clone()
    for position in range(ENTRIES + 1):
        assert torch.equal(scanned.states[3], first_state)
        step = span(position, 1, 3)
        assert_all_close([scanned.step(step)], [plain.step(step)])
    assert_all_close([scanned.states], [plain.states])


@slow
def test_a_missing_library_and_a_wrong_kernel_fall_back_with_a_line(monkeypatch, caplog):
    def chosen():
        backend = GpuBackend()
        Scanned(backend, "delta", (1, 6, 8), 1, [3], True, DEVICE).step(span(0, 2, 3))
        return backend.chooser.chosen["scan"]

    def forgets_captures(batch, *arguments):
        spans = [span(s.start, len(s.tokens), s.slot) for s in batch.spans]
        return right(Batch(spans, batch.memory, batch.device), *arguments)

    def missing():
        raise ModuleNotFoundError("No module named 'fla'")

    right = recurrent_triton.scan
    monkeypatch.setattr(GpuBackend, "_may_use_fla", lambda *_: True)
    monkeypatch.setattr(recurrent, "_FLA_TRIAL_TOKENS", 6)
    monkeypatch.setattr(recurrent, "_FLA_SCAN", recurrent.Candidate("fla", missing))
    with caplog.at_level(logging.WARNING):
        assert chosen() == {"Triton"}
        monkeypatch.setattr(recurrent_triton, "scan", forgets_captures)
        assert chosen() == {"torch"}
    assert "scan falls back to Triton: fla is missing" in caplog.messages[0]
    assert "Triton is wrong" in caplog.messages[1]


@slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU runs it at published shapes")
def test_the_real_fla_in_the_interpreter():
    """In a process of its own: once fla is imported, transformers would use it too.

    Kimi's rule takes longer than the others together. Run `fla_scans.py` by itself for all three.
    """
    rules = ["plain decay", "delta"]
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, fla_scans.__file__, *rules], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines() == [f"{rule}: right" for rule in rules]


@needs_gpu
@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize(("rule", "shape", "key_heads"), PUBLISHED)
def test_triton_at_published_shapes(rule, shape, key_heads, buffered):
    found = Scanned(triton_backend(), rule, shape, key_heads, [5, 2], buffered, DEVICE)
    expected = Scanned(Backend(), rule, shape, key_heads, [5, 2], False, DEVICE)
    assert_all_close(mixed_history(found, 40), mixed_history(expected, 40), 1e-4)


@needs_gpu
def test_a_slot_past_two_to_the_31_values():
    if torch.cuda.mem_get_info(DEVICE)[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    far = torch.empty(9, 2**28, device=DEVICE)[:, :1024].unflatten(1, (1, 32, 32))
    outputs = []
    for backend, states in [(triton_backend(), far), (Backend(), torch.empty_like(far))]:
        scanned = Scanned(backend, "delta", (1, 32, 32), 1, [], device=DEVICE)
        scanned.states = states.fill_(1)
        outputs.append([scanned.step(span(0, 5, 8)), states])
    assert_all_close(*outputs)


@needs_gpu
@pytest.mark.parametrize(("rule", "shape", "key_heads"), PUBLISHED)
def test_fla_at_published_shapes_neither_waits_nor_compiles(rule, shape, key_heads, monkeypatch):
    pytest.importorskip("fla")
    import triton

    backend = GpuBackend()
    backend.activation_dtype = torch.bfloat16
    found = Scanned(backend, rule, shape, key_heads, [5, 2, 3], True, DEVICE)
    expected = Scanned(Backend(), rule, shape, key_heads, [5, 2, 3], False, DEVICE)
    outputs = [[scanned.step(span(0, 2, 3))] for scanned in (found, expected)]
    assert backend.chooser.chosen["scan"] == {"flash-linear-attention"}

    def without_waiting(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return GpuBackend.scan(backend, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    compiled = []
    backend.scan = backend.channel_scan = without_waiting
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    for scanned, results in zip((found, expected), outputs, strict=True):
        results += fla_scans.long_history(scanned, 5001)
    assert not [compilation["repr"] for compilation in compiled]
    assert mismatch(*outputs, torch.bfloat16) is None
