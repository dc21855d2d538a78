"""Copy streams: how background threads copy to and from the device while a step is running."""

import numpy as np
import torch
from torch import Tensor


class CopyStream:
    """Copies on a device that runs all work in the order it was issued, from whichever thread."""

    def mark(self) -> object:
        """Return a marker of the device work issued so far. Call this on the step's thread."""
        return None

    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        """Copy once the work before the marker `after` has run, and return when that is done."""
        target.copy_(source)


class CpuCopyStream(CopyStream):
    """Copies through NumPy, since torch would start a second team of threads and slow the step."""

    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        np.copyto(target.numpy(), source.numpy())


class CudaCopyStream(CopyStream):
    """Owns a CUDA stream for copies alone, so that they overlap the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def mark(self) -> object:
        return torch.cuda.current_stream(self._device).record_event()

    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        assert isinstance(after, torch.cuda.Event)
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            # There are gaps between the planes, and torch would need a temporary to copy across
            # them. A single plane is contiguous on both sides.
            planes = zip(torch.atleast_2d(target), torch.atleast_2d(source), strict=True)
            for target_plane, source_plane in planes:
                target_plane.copy_(source_plane, non_blocking=True)
        self._stream.record_event().synchronize()


def copy_stream_for(device: torch.device) -> CopyStream:
    """Return a new copy stream of the kind that `device` needs."""
    if device.type == "cuda":
        return CudaCopyStream(device)
    if device.type == "cpu":
        return CpuCopyStream()
    return CopyStream()
