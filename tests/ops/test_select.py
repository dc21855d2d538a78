"""Which back end a GPU gets."""

import sys

import pytest
import torch

from warmturn.errors import ConfigError
from warmturn.ops.backend import Backend
from warmturn.ops.select import choose_backend

CUDA = torch.device("cuda")


def test_a_gpu_gets_the_fast_kernels_under_the_name_of_its_stored_state():
    pytest.importorskip("triton")
    from warmturn.ops.cuda.backend import GpuBackend

    default = choose_backend(CUDA, torch.bfloat16)
    assert (type(default), default.name) == (GpuBackend, "torch")
    assert default.activation_dtype == torch.bfloat16
    own = choose_backend(CUDA, torch.float32, kernels="triton")
    assert (type(own), own.name) == (GpuBackend, "triton")
    assert type(choose_backend(CUDA, torch.float32, kernels="torch")) is Backend
    assert type(choose_backend(torch.device("mps"), torch.float32)) is Backend


def test_without_triton_the_default_is_torch_and_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert type(choose_backend(CUDA, torch.float32)) is Backend
    (line,) = caplog.messages
    assert "fall back to torch" in line
    assert "pip install triton" in line


def test_the_triton_kernels_are_refused_without_cuda_or_triton(monkeypatch):
    with pytest.raises(ConfigError, match="need a CUDA device"):
        choose_backend(torch.device("cpu"), torch.float32, kernels="triton")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match="pip install triton"):
        choose_backend(CUDA, torch.float32, kernels="triton")
