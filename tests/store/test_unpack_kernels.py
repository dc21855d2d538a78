"""Triton's unpacking kernels: in the interpreter if there is no GPU, and compiled for an H100."""

import pytest
import torch

from warmturn.store.packing import codecs
from warmturn.store.packing.runs import Run

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.gpu]

EVERY_VARIANT = {(2, 3), (2, 4), (4, 3), (4, 4)}  # the bytes in a number, and the bits in a code


def cases(device):
    """Yield runs and their bytes, for both types and widths of code, and sizes that fit no tile."""
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.bfloat16, torch.float32):
        for lines, channels, spread in [(37, 7, 0), (128, 67, 0), (64, 128, 2), (128, 3, 2)]:
            values = torch.randn(2, 3, lines, channels, generator=generator)
            values = values[0] * (spread * values[1]).exp()
            values[:, 5, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
            raw = values.to(device, dtype).view(torch.uint8).view(-1)
            yield raw, [Run(n * len(raw) // 3, dtype, lines, channels) for n in range(3)]


@pytest.mark.usefixtures("interpreter")
def test_the_kernels_give_back_the_same_bytes_as_torch():
    from warmturn.store.packing import kernels

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    codec, reference = codecs.triton_codec(device), codecs.ExponentCodec(device)
    assert codec._unpacker is kernels.unpack_block
    seen = set()
    for raw, runs in cases(device):
        packed = codec.pack(raw, runs)
        assert torch.equal(reference.unpack(packed, len(raw)), raw)
        assert torch.equal(codec.unpack(packed, len(raw)), raw)
        seen.add((runs[0].dtype.itemsize, packed.blocks[0].bits))
    assert seen == EVERY_VARIANT


def test_the_trial_at_the_start_compiles_every_variant():
    codec = codecs.ExponentCodec(torch.device("cpu"))
    trials = codecs._trials(codec.device)
    seen = {(run.dtype.itemsize, codec.pack(raw, [run]).blocks[0].bits) for raw, run in trials}
    assert seen == EVERY_VARIANT


@pytest.mark.parametrize("kernel", [lambda arrays, block, into: into.zero_(), None])
def test_kernels_that_fail_their_trial_are_not_used(kernel, monkeypatch, caplog):
    monkeypatch.setattr("warmturn.store.packing.kernels.unpack_block", kernel)
    codec = codecs.triton_codec(torch.device("cpu"))
    raw, runs = next(cases("cpu"))
    assert torch.equal(codec.unpack(codec.pack(raw, runs), len(raw)), raw)
    assert "Triton failed" in caplog.text
