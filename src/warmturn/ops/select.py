"""Chooses the back end for a device. Only this module knows all of the back ends."""

from importlib.util import find_spec

import torch

from warmturn.errors import ConfigError
from warmturn.ops.backend import Arithmetic, Backend, CpuBackend
from warmturn.ops.native import library
from warmturn.ops.native.backend import NativeBackend


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    arithmetic: Arithmetic | None = None,
    kernels: str = "auto",
) -> Backend:
    """Return the back end that `kernels` names, or with "auto" the default one for the device.

    `arithmetic` is a choice among torch's CPU kernels, so with "auto" it rules out the C kernels.
    """
    backend = _new_backend(device, dtype, arithmetic, kernels)
    backend.device = device
    return backend


def _new_backend(
    device: torch.device, dtype: torch.dtype, arithmetic: Arithmetic | None, kernels: str
) -> Backend:
    if kernels == "triton":
        return _triton_backend(device)
    if device.type != "cpu":
        if kernels == "native":
            raise ConfigError(f"the native kernels run on a CPU, not on {device}")
        return Backend()
    if kernels == "native" or (kernels == "auto" and not arithmetic):
        if compiled := library.load():
            return NativeBackend(dtype, compiled)
        if kernels == "native":
            raise ConfigError("the native kernels need a C compiler, such as gcc or clang")
    return CpuBackend(dtype, arithmetic)


def _triton_backend(device: torch.device) -> Backend:
    if device.type != "cuda":
        raise ConfigError(f"the triton kernels need a CUDA device, and the device is {device}")
    if find_spec("triton") is None:
        raise ConfigError("the triton kernels need the cuda extra: pip install triton")
    # Imported here because triton is an optional dependency.
    from warmturn.ops.cuda.backend import TritonBackend

    return TritonBackend()
