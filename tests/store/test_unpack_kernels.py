"""Triton's unpacking kernels: in the interpreter if there is no GPU, and compiled for an H100."""

import os
import subprocess
import sys

import pytest
import torch

from warmturn.store.packing import codecs
from warmturn.store.packing.runs import Run

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.gpu]


def cases(device):
    """Yield runs and their bytes, for both types and widths of code, and sizes that fit no tile."""
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.bfloat16, torch.float32):
        for lines, channels, spread in [(37, 7, 0), (129, 67, 0), (64, 128, 2), (51, 3, 2)]:
            values = torch.randn(2, 3, lines, channels, generator=generator)
            values = values[0] * (spread * values[1]).exp()
            values[:, 5, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
            raw = values.to(device, dtype).view(torch.uint8).view(-1)
            yield raw, [Run(n * len(raw) // 3, dtype, lines, channels) for n in range(3)]


def run():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    from warmturn.store.packing import kernels

    codec, reference = codecs.triton_codec(device), codecs.ExponentCodec(device)
    assert codec._unpacker is kernels.unpack_block
    for raw, runs in cases(device):
        packed = codec.pack(raw, runs)
        assert torch.equal(reference.unpack(packed, len(raw)), raw)
        assert torch.equal(codec.unpack(packed, len(raw)), raw)
        print(f"{runs[0].dtype.itemsize}-{packed.blocks[0].bits}")


def compile_for_h100():
    from ops.test_triton_compile import compile_only

    from warmturn.store.packing import kernels

    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **constants: compile_only(kernel, grid, arguments, **constants)
    )
    codec = codecs.ExponentCodec(torch.device("cpu"), kernels.unpack_block)
    for raw, runs in list(cases("cpu"))[1::6]:  # one of each type, and of each width of code
        codec.unpack(codec.pack(raw, runs), len(raw))


def in_a_process(function, folder, interpret):
    """Return what a function prints. Triton chooses its interpreter when it is first imported."""
    env = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(folder)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, function.__name__]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return set(done.stdout.split())


def test_the_kernels_give_back_the_same_bytes_as_torch(tmp_path):
    seen = in_a_process(run, tmp_path, interpret=not torch.cuda.is_available())
    assert seen == {"2-3", "2-4", "4-3", "4-4"}


def test_the_kernels_compile_for_sm_90(tmp_path):
    seen = in_a_process(compile_for_h100, tmp_path, interpret=False)
    assert seen == {"unpack_numbers", "restore_escapes"}


@pytest.mark.parametrize("kernel", [lambda arrays, block, into: into.zero_(), None])
def test_kernels_that_fail_their_trial_are_not_used(kernel, monkeypatch, caplog):
    monkeypatch.setattr("warmturn.store.packing.kernels.unpack_block", kernel)
    codec = codecs.triton_codec(torch.device("cpu"))
    raw, runs = next(cases("cpu"))
    assert torch.equal(codec.unpack(codec.pack(raw, runs), len(raw)), raw)
    assert "Triton failed" in caplog.text


if __name__ == "__main__":
    globals()[sys.argv[1]]()
