"""Chooses the back end for a device. Only this module knows all of the back ends."""

import logging
from importlib import import_module
from importlib.util import find_spec

import torch

from warmturn.errors import ConfigError
from warmturn.ops.backend import Arithmetic, Backend, CpuBackend
from warmturn.ops.native import library
from warmturn.ops.native.backend import NativeBackend

log = logging.getLogger(__name__)

_INSTALL = "pip install triton"


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    arithmetic: Arithmetic | None = None,
    kernels: str = "auto",
) -> Backend:
    """Return the back end that `kernels` names, or with "auto" the default one for the device.

    `arithmetic` is a choice among torch's CPU kernels, so with "auto" it rules out the C kernels.
    """
    require_kernels(device, kernels)
    backend = _new_backend(device, dtype, arithmetic, kernels)
    backend.device = device
    return backend


def require_kernels(device: torch.device, kernels: str) -> None:
    """Raise ConfigError if the kernels with this name cannot run on the device."""
    instead = "or set kernels to auto"
    if kernels == "triton" and device.type != "cuda":
        raise ConfigError(
            f"the triton kernels need a CUDA device, and the device is {device}: choose one, "
            + instead
        )
    if kernels == "triton" and find_spec("triton") is None:
        raise ConfigError("the triton kernels need the cuda extra: pip install triton")
    if kernels == "native" and device.type != "cpu":
        raise ConfigError(
            f"the native kernels run on a CPU, not on {device}: set device to cpu, {instead}"
        )
    if kernels == "native" and not library.load():
        raise ConfigError(f"the native kernels need a C compiler: install gcc or clang, {instead}")


def _new_backend(
    device: torch.device, dtype: torch.dtype, arithmetic: Arithmetic | None, kernels: str
) -> Backend:
    if device.type == "cuda" and kernels != "torch":  # torch calls a ROCm device "cuda" too
        return _gpu_backend(dtype, kernels)
    if device.type != "cpu":
        return Backend()
    wants_native = kernels == "native" or (kernels == "auto" and not arithmetic)
    if wants_native and (compiled := library.load()):
        return NativeBackend(dtype, compiled)
    return CpuBackend(dtype, arithmetic)


def _gpu_backend(dtype: torch.dtype, kernels: str) -> Backend:
    """Return the back end for a GPU. It needs Triton, so without that "auto" gives torch's."""
    try:
        import_module("triton")
    except ImportError as error:
        if kernels == "triton":
            raise ConfigError(f"Triton cannot be imported ({error}): {_INSTALL}") from error
        log.warning(
            "The GPU kernels fall back to torch, which is many times slower: Triton is missing "
            "(%s). To use them: %s",
            error,
            _INSTALL,
        )
        return Backend()
    from warmturn.ops.cuda.backend import GpuBackend  # here, because it imports Triton

    backend = GpuBackend(libraries=kernels == "auto")
    backend.activation_dtype = dtype
    return backend
