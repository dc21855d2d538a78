"""The one place where the Triton kernels are launched, so that a tool can count or compile them."""

from typing import Any

import torch
from triton import next_power_of_2

MIN_TILE = 16  # the smallest size that `tl.dot` takes


def launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], **constants: Any
) -> None:
    """Run a kernel, whose first argument is a tensor. `constants` are fixed when it compiles."""
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def block_size(size: int) -> int:
    """Return the size of the smallest tile that holds `size` elements."""
    return max(MIN_TILE, int(next_power_of_2(size)))
