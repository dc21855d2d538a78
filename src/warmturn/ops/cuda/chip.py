"""What tiles and splits depend on in a GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    processors: int  # NVIDIA's multiprocessors, or AMD's compute units
    shared_memory: int  # the most bytes that one program may have
    capability: tuple[int, int] | None  # NVIDIA's compute capability, or None for another maker


# What is assumed of any other device, such as the CPU under Triton's interpreter. Tiles that suit
# it fit every GPU that is supported.
least_chip = Chip(processors=2, shared_memory=64 * 1024, capability=None)


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return least_chip
    return _read_chip(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _read_chip(index: int) -> Chip:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Chip(properties.multi_processor_count, least_chip.shared_memory, None)
    capability = (properties.major, properties.minor)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", least_chip.shared_memory)
    return Chip(properties.multi_processor_count, shared_memory, capability)
