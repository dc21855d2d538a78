"""Copy streams: how background threads copy to and from the device while a step is running."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from warmturn.store.extents import copy_bytes


class CopyStream:
    """Copies on a device that runs all work in the order it was issued, from whichever thread."""

    def mark(self) -> object:
        """Return a marker of the device work issued so far. Call this on the step's thread."""
        return None

    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        """Copy once the work before the marker `after` has run, and return when that is done."""
        copy_bytes(target, source)

    @contextmanager
    def current(self, after: object) -> Iterator[None]:
        """Run this thread's torch operations as `copy` runs, and wait for them all at the end."""
        yield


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
            if target.device == source.device:
                target.copy_(source)
            else:
                _copy_planes(target, source)
        self._stream.record_event().synchronize()

    @contextmanager
    def current(self, after: object) -> Iterator[None]:
        assert isinstance(after, torch.cuda.Event)
        self._stream.wait_event(after)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.record_event().synchronize()


def _copy_planes(target: Tensor, source: Tensor) -> None:
    """Copy between the host and a GPU, one plane at a time.

    There are gaps between the planes, and torch would need a temporary to copy across them. A
    single plane is contiguous on both sides.
    """
    planes = zip(torch.atleast_2d(target), torch.atleast_2d(source), strict=True)
    for target_plane, source_plane in planes:
        target_plane.copy_(source_plane, non_blocking=True)


def copy_stream_for(device: torch.device) -> CopyStream:
    """Return a new copy stream of the kind that `device` needs."""
    if device.type == "cuda":
        return CudaCopyStream(device)
    return CopyStream()
