"""How background threads copy to and from the device, beside the step that is running."""

import numpy as np
import torch
from torch import Tensor


class Lane:
    """For a device whose work runs in the order in which it is issued, from whatever thread."""

    def mark(self) -> object:
        """On the step's thread: note the work so far, for `copy` to come after."""
        return None

    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        """Copy, and return when that is done."""
        target.copy_(source)


class CpuLane(Lane):
    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        # torch would start a second team of threads, which slows the step.
        np.copyto(target.numpy(), source.numpy())


class CudaLane(Lane):
    """Copies on a stream of their own, so that they overlap the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def mark(self) -> object:
        return torch.cuda.current_stream(self._device).record_event()

    def copy(self, target: Tensor, source: Tensor, after: object) -> None:
        assert isinstance(after, torch.cuda.Event)
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            # A plane is dense on both sides, so torch needs no temporary for it.
            planes = zip(target, source, strict=True) if target.dim() > 1 else [(target, source)]
            for into, plane in planes:
                into.copy_(plane, non_blocking=True)
        self._stream.record_event().synchronize()


def lane_for(device: torch.device) -> Lane:
    if device.type == "cuda":
        return CudaLane(device)
    return CpuLane() if device.type == "cpu" else Lane()
