"""Chooses the weights that stay off the device, and replaces their modules."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warmturn.errors import ConfigError
from warmturn.models.layers import NEVER_QUANTISED, Experts, Linear, is_empty_linear, is_experts
from warmturn.ops.backend import Backend
from warmturn.ops.native import library
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.offload.backend import offloaded_backend, room_for
from warmturn.ops.offload.link import CudaLink, Link
from warmturn.ops.offload.prefetch import BUFFERS, Prefetcher
from warmturn.ops.weights import Weight
from warmturn.settings import format_size

log = logging.getLogger(__name__)

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class _Movable(NamedTuple):
    """A linear layer or a layer's experts, which could be offloaded."""

    name: str
    layer: int
    is_experts: bool
    size: int
    room: int  # its size with the padding between tensors


# The modules that share one block of host memory.
_Group = Sequence[_Movable]


class Prefetched(nn.Module):
    """Runs a module whose weights have to be copied to the device first."""

    def __init__(self, module: nn.Module, fetch: Callable[[], None]) -> None:
        super().__init__()
        self.module = module
        self.fetch = fetch

    def forward(self, *inputs: Tensor) -> Any:
        self.fetch()
        return self.module(*inputs)


class OnCpu(nn.Module):
    """Runs a module on the CPU, in a model that is on another device."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        return self.module(*(x.cpu() for x in inputs)).to(inputs[0].device)


def open_link(device: torch.device) -> Link:
    return CudaLink(device)


def require_offloading_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise ConfigError(
            f"weight_offload_size needs a CUDA device, and the device is {device}: leave it out"
        )


def cpu_backend_for(backend: Backend, dtype: torch.dtype) -> NativeBackend:
    """Return the back end that runs the experts of `backend`'s model on the CPU."""
    if isinstance(backend, NativeBackend):
        return backend
    compiled = library.load()
    if compiled is None:
        raise ConfigError(
            "cpu_experts runs on the native kernels, which need a C compiler: install gcc"
        )
    cpu_backend = NativeBackend(dtype, compiled)
    cpu_backend.bits = backend.bits
    return cpu_backend


def keep_experts_on_cpu(hf_model: nn.Module, backend: Backend, cpu_backend: Backend) -> None:
    """Replace the experts with ones that run on `cpu_backend`. `backend` counts their bytes."""
    backend.may_capture = False  # a graph would not run the CPU's part
    for name, module in list(hf_model.named_modules()):
        if is_experts(module):
            counted = cpu_backend.weight_bytes
            # Their biases were put on the device.
            hf_model.set_submodule(name, OnCpu(Experts(module.cpu(), cpu_backend)))
            backend.weight_bytes += cpu_backend.weight_bytes - counted


def offload_weights(hf_model: nn.Module, backend: Backend, mode: str, size: int) -> None:
    """Replace enough of the layers' matrices to save `size` bytes of the device's memory."""
    movable = _movable(hf_model, backend)
    if mode == "auto":
        # A step reads few of the experts, and prefetching would copy them all.
        mode = "uva" if any(module.is_experts for module in movable) else "prefetch"
    groups = _choose_in_place(movable, size) if mode == "uva" else _choose_layers(movable, size)
    link = open_link(backend.device)
    blocks = [link.pinned(_room(group)) for group in groups]
    prefetcher = Prefetcher(link, blocks) if mode == "prefetch" else None
    if prefetcher:
        backend.may_capture = False  # a graph would not issue the copies
    for index, (group, block) in enumerate(zip(groups, blocks, strict=True)):
        on_device = prefetcher.place_of(index) if prefetcher else link.mapped(block)
        offloaded = offloaded_backend(backend, block, on_device)
        for name, *_ in group:
            module = _replacement(hf_model.get_submodule(name), offloaded)
            if prefetcher:
                module = Prefetched(module, partial(prefetcher.use, index))
            hf_model.set_submodule(name, module)
        backend.weight_bytes += offloaded.weight_bytes
    log.info("%s of weights are in host memory (%s)", format_size(sum(map(len, blocks))), mode)


def _replacement(module: Any, backend: Backend) -> nn.Module:
    if is_experts(module):
        return Experts(module, backend)
    return Linear(backend.projection(module.weight, module.bias))


def _movable(hf_model: nn.Module, backend: Backend) -> list[_Movable]:
    """Return the matrices of the decoder layers, less routers and gates, which are small."""
    found = []
    module: Any
    for name, module in hf_model.named_modules():
        layer = _LAYER.search(name)
        if not layer or NEVER_QUANTISED.search(name) or is_empty_linear(module):
            continue
        weights: list[Weight]
        if isinstance(module, nn.Linear):
            weights = [backend.as_held(module.weight)]
        elif is_experts(module) and not isinstance(module, Experts):
            up = module.gate_up_proj if module.has_gate else module.up_proj
            weights = [backend.as_held(up), backend.as_held(module.down_proj)]
        else:
            continue
        size = sum(weight.nbytes for weight in weights)
        found.append(_Movable(name, int(layer[1]), is_experts(module), size, room_for(weights)))
    return found


def _choose_in_place(movable: Sequence[_Movable], size: int) -> list[_Group]:
    """Take the experts first: for each byte saved, a step reads the least of them."""
    chosen: list[_Group] = []
    saved = 0
    for module in sorted(movable, key=lambda module: not module.is_experts):
        chosen.append([module])
        saved += module.size
        if saved >= size:
            return chosen
    raise _too_much(size, saved, "uva")


def _choose_layers(movable: Sequence[_Movable], size: int) -> list[_Group]:
    """Take whole layers, evenly spread, so that those in between run during the copies."""
    by_layer = defaultdict(list)
    for module in movable:
        by_layer[module.layer].append(module)
    layers = [by_layer[layer] for layer in sorted(by_layer)]
    most_saved = 0
    for count in range(BUFFERS + 1, len(layers) + 1):
        chosen: list[_Group] = [layers[(i + 1) * len(layers) // count - 1] for i in range(count)]
        buffers = sum(max(map(_room, chosen[first::BUFFERS])) for first in range(BUFFERS))
        saved = sum(module.size for group in chosen for module in group) - buffers
        if saved >= size:
            return chosen
        most_saved = max(most_saved, saved)
    raise _too_much(size, most_saved, "prefetch")


def _room(group: _Group) -> int:
    return sum(module.room for module in group)


def _too_much(size: int, most: int, mode: str) -> ConfigError:
    return ConfigError(
        f"weight_offload_size is {format_size(size)}, "
        f"but {mode} can save at most {format_size(most)} ({most} bytes) of this model: lower it"
    )
