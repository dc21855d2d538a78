"""Decides where a model's weights go, and refuses a model that cannot fit there."""

import logging
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch

from warmturn.errors import ModelError
from warmturn.models.checkpoint.packed import PackedOptions
from warmturn.models.footprint import Footprint
from warmturn.models.loading import resolve_device
from warmturn.runner.free_memory import free_host_memory, gpu_memory, host_room_for_weights
from warmturn.settings import QUANTIZATIONS, Settings, format_size
from warmturn.store import packed
from warmturn.store.disk import cache_folder

log = logging.getLogger(__name__)

# A smaller model is packed in about the time that it takes to check its files.
_LEAST_PACKED_BYTES = 128 << 20
_ALTERNATIVES_SHOWN = 4
# A footprint errs on the low side, and may be only this part of what the packed weights take.
_FOOTPRINT_FRACTION = 0.9
# The part of a GPU's free memory that a suggested offload leaves to weights. The cache needs some.
_WEIGHTS_FRACTION = 0.7


class _Need(NamedTuple):
    """The bytes of weights that go to one kind of memory, and the most that it can take."""

    memory: str  # for messages
    size: int
    room: int


def require_fit(footprint: Footprint, settings: Settings) -> None:
    """Raise if the weights cannot fit, saying what would.

    Here and below, `footprint` is that of all the tensor-parallel ranks together.
    """
    device = resolve_device(settings.device)
    if short := _shortage(footprint, settings, device):
        remedies = _remedies(footprint, settings, device) or ["a smaller model"]
        raise ModelError(
            f"{footprint.name} does not fit: its weights need at least {format_size(short.size)} "
            f"of {short.memory}, and there is room for {format_size(short.room)}. "
            f"Try {', or '.join(remedies)}"
        )


def require_room_for_tower(size: int, device: torch.device) -> None:
    """Raise if a vision tower's weights cannot fit beside the text model, which has been loaded."""
    if device.type in ("cpu", "mps"):
        room = host_room_for_weights(are_mapped=False)
    else:
        room, _ = gpu_memory(device)
    if size > room:
        raise ModelError(
            f"its weights need {format_size(size)} of memory on {device}, and the text model "
            f"leaves {format_size(room)}. Try --quantization, or a smaller model"
        )


def packed_options(footprint: Footprint, settings: Settings) -> PackedOptions | None:
    """Return how the native kernels should use the packed cache, or None if they should not."""
    size = footprint.total[settings.quantization]
    quota = _packed_quota(footprint, settings)
    if size > quota:
        if quota:
            log.info(
                "the weights (%s) exceed --packed-cache (%s), so they are packed at every start",
                format_size(size),
                format_size(quota),
            )
            packed.shrink(packed.models(cache_folder(settings.cache_dir)), quota)
        return None
    if size > (free := free_host_memory()):
        log.warning(
            "the weights (%s) exceed the free memory (%s), so replies will wait for the disk",
            format_size(size),
            format_size(free),
        )
    return PackedOptions(cache_folder(settings.cache_dir), quota)


def _packed_quota(footprint: Footprint, settings: Settings) -> int:
    """Return the packed cache's quota, or 0 for a model that would gain nothing from it."""
    # Packing floats is only a copy, which does not repay a second copy on disk.
    is_narrow = footprint.is_quantised or settings.quantization
    if not is_narrow or footprint.total[settings.quantization] < _LEAST_PACKED_BYTES:
        return 0
    if settings.packed_cache is not None:
        return settings.packed_cache
    if settings.disk_cache == 0:
        return 0
    try:
        return packed.default_quota(cache_folder(settings.cache_dir))
    except OSError:
        return 0  # opening the disk tier reports the folder


def _needs(footprint: Footprint, settings: Settings, device: torch.device) -> list[_Need]:
    """Return what the weights take of each memory. A setting that moves weights belongs here."""
    size = footprint.total[settings.quantization]
    if device.type not in ("cpu", "mps"):
        return _needs_with_gpu(footprint, settings, device)
    is_native = device.type == "cpu" and settings.kernels != "torch"
    is_mapped = is_native and size <= _packed_quota(footprint, settings)
    return [_Need("memory", size * _copies(settings, is_mapped), host_room_for_weights(is_mapped))]


def _copies(settings: Settings, is_mapped: bool) -> int:
    """Return how many times the host holds a weight. Ranks that map one file share its memory."""
    return 1 if is_mapped else settings.layer_split


def _needs_with_gpu(footprint: Footprint, settings: Settings, device: torch.device) -> list[_Need]:
    size = footprint.total[settings.quantization]
    ranks = settings.tensor_parallel_size
    offloaded = min(settings.weight_offload_size, size // ranks)  # from each GPU
    on_device = size // ranks - offloaded
    pinned = offloaded * settings.world_size
    experts = 0
    if settings.cpu_experts and footprint.experts is None:
        on_device = 0  # it may be nearly all experts. It is checked again once that is known.
    elif settings.cpu_experts and footprint.experts:
        experts = footprint.experts[settings.quantization]
        on_device -= experts // ranks
    free, _ = gpu_memory(device)
    needs = [_Need(f"memory on {device}", on_device, free)]
    if pinned:
        needs.append(_Need("pinned host memory", pinned, free_host_memory()))
    if experts:
        is_mapped = size <= _packed_quota(footprint, settings)
        on_host = experts * _copies(settings, is_mapped) + pinned
        needs.append(_Need("host memory", on_host, host_room_for_weights(is_mapped)))
    return needs


def _shortage(footprint: Footprint, settings: Settings, device: torch.device) -> _Need | None:
    needs = _needs(footprint, settings, device)
    return next((need for need in needs if need.size > need.room), None)


def _remedies(footprint: Footprint, settings: Settings, device: torch.device) -> list[str]:
    """Return the changes to the command line with which the weights would fit."""
    remedies = []
    for quantization in QUANTIZATIONS:
        if not _shortage(footprint, replace(settings, quantization=quantization), device):
            size = footprint.total[quantization]
            remedies.append(f"--quantization {quantization} ({format_size(size)})")
    gibibytes = ceil(footprint.total[settings.quantization] / _FOOTPRINT_FRACTION / 2**30)
    if not _shortage(footprint, replace(settings, packed_cache=gibibytes << 30), device):
        remedies.append(f"--packed-cache {gibibytes}GiB")
    if device.type == "cuda":
        remedies += _more_gpus(footprint, settings, device)
        remedies += _offload_remedies(footprint, settings, device)
    fitting = []
    for name, size in sorted(footprint.alternatives.items(), key=lambda item: -item[1]):
        other = replace(footprint, total=dict.fromkeys(footprint.total, size))
        if not _shortage(other, settings, device):
            fitting.append(f"{name} ({format_size(size)})")
    return remedies + fitting[:_ALTERNATIVES_SHOWN]


def _more_gpus(footprint: Footprint, settings: Settings, device: torch.device) -> list[str]:
    """Suggest the fewest of this machine's GPUs that would do. Most models allow powers of two."""
    size = 2 * settings.tensor_parallel_size
    while size * settings.layer_split <= torch.cuda.device_count():
        if not _shortage(footprint, replace(settings, tensor_parallel_size=size), device):
            return [f"--tensor-parallel-size {size}"]
        size *= 2
    return []


def _offload_remedies(footprint: Footprint, settings: Settings, device: torch.device) -> list[str]:
    remedies = []
    has_experts = footprint.experts and footprint.experts[settings.quantization]
    if has_experts and not _shortage(footprint, replace(settings, cpu_experts=True), device):
        remedies.append("--cpu-experts")
    need, *_ = _needs_with_gpu(footprint, settings, device)
    if need.size > need.room:
        excess = settings.weight_offload_size + need.size - need.room * _WEIGHTS_FRACTION
        gibibytes = ceil(excess / 2**30)
        offloaded = replace(settings, weight_offload_size=gibibytes << 30)
        if not _shortage(footprint, offloaded, device):
            remedies.append(f"--weight-offload-size {gibibytes}GiB")
    return remedies
