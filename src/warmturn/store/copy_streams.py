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

    def wait_for(self, mark: object) -> None:
        """Return once the work before the marker has run."""

    @contextmanager
    def current(self) -> Iterator[None]:
        """Run this thread's torch operations on the stream, and wait for them all at the end."""
        yield

    def transfer(self, target: Tensor, source: Tensor) -> None:
        """Copy flat bytes between the device and any memory, and return when that is done."""
        copy_bytes(target, source)


class CudaCopyStream(CopyStream):
    """Owns a CUDA stream for copies alone, so that they overlap the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # With a high priority, its short kernels do not queue behind the blocks of a long product.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def mark(self) -> object:
        return torch.cuda.current_stream(self._device).record_event()

    def wait_for(self, mark: object) -> None:
        # The thread waits, and not the stream, which would hold up the other threads' copies.
        assert isinstance(mark, torch.cuda.Event)
        mark.synchronize()

    @contextmanager
    def current(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.record_event().synchronize()

    def transfer(self, target: Tensor, source: Tensor) -> None:
        # The host tier is pinned, but the buffers of the disk and the remote store are not.
        if source.is_cpu and not source.is_pinned():
            pinned = _pinned_like(source)
            copy_bytes(pinned, source)
            self._copy(target, pinned)
        elif target.is_cpu and not target.is_pinned():
            pinned = _pinned_like(target)
            self._copy(pinned, source)
            copy_bytes(target, pinned)
        else:
            self._copy(target, source)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        with self.current():
            target.copy_(source, non_blocking=True)


def _pinned_like(data: Tensor) -> Tensor:
    """torch keeps pinned memory once it is freed, so only the first few of these are slow."""
    return torch.empty(len(data), dtype=torch.uint8, pin_memory=True)


def copy_stream_for(device: torch.device) -> CopyStream:
    """Return a new copy stream of the kind that `device` needs."""
    if device.type == "cuda":
        return CudaCopyStream(device)
    return CopyStream()


def use_device(device: torch.device) -> None:
    """Make `device` the calling thread's own. A new thread would otherwise use the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
