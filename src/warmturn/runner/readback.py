"""Waits for one step's results, and not for a later step that the device already has."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Moment:
    """The time at which a device gets through the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.monotonic()
        self._event: Any = None  # other devices' results are read as soon as they are asked for
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event(
                torch.cuda.Event(enable_timing=True)
            )

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """The device must have passed both moments."""
        if self._event is None:
            return self._host_time - earlier._host_time
        milliseconds: float = earlier._event.elapsed_time(self._event)
        return milliseconds / 1000


class Readback:
    """Owns some small tensors on their way to the host. They travel in one transfer."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        self._tensors = tensors
        self._bytes = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
        if device.type == "cuda":
            # The copy takes its place in the stream now, ahead of the next step's kernels.
            pinned = torch.empty(len(self._bytes), dtype=torch.uint8, device="cpu", pin_memory=True)
            self._bytes = pinned.copy_(self._bytes, non_blocking=True)
        self.arrived = Moment(device)

    def wait(self) -> list[list[Any]]:
        """Return each tensor's values. This is a step's only wait for the device."""
        self.arrived.wait()
        parts = self._bytes.cpu().split([tensor.nbytes for tensor in self._tensors])
        # Each part is cloned because a view must be aligned for its type.
        return [
            part.clone().view(tensor.dtype).view(tensor.shape).tolist()
            for part, tensor in zip(parts, self._tensors, strict=True)
        ]
