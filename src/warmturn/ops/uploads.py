"""Sends small arrays to the device without waiting for it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# Each array begins at a multiple of 16 bytes. Triton compiles anew for a pointer that does not.
_ALIGNED_VALUES = 2


def staging(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return new host memory from which `device` can copy while the host goes on.

    torch keeps pinned memory from being reused until the copies from it have finished. So the
    caller may drop it at once, even while an earlier step still runs, but must not write it again.
    """
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(arrays: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """Return the arrays as contiguous int64 tensors on `device`. They travel in one transfer."""
    sources = [np.asarray(array, np.int64, order="C") for array in arrays]
    if device.type == "cpu":
        return [torch.from_numpy(source) for source in sources]
    sizes = [source.size + -source.size % _ALIGNED_VALUES for source in sources]
    *starts, total = accumulate(sizes, initial=0)
    if device.type == "cuda":
        on_host = staging(total, torch.int64, device)
        values = on_host.numpy()
    else:
        values = np.empty(total, np.int64)
        on_host = torch.from_numpy(values)
    for start, source in zip(starts, sources, strict=True):
        values[start : start + source.size] = source.ravel()
    # Only CUDA and ROCm keep the source of an unfinished copy alive. The meta device stands in
    # for them when launches are counted.
    on_device = on_host.to(device, non_blocking=device.type in ("cuda", "meta"))
    return [
        on_device[start : start + source.size].view(source.shape)
        for start, source in zip(starts, sources, strict=True)
    ]
