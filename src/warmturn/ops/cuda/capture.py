"""Captures a forward pass as a CUDA graph, and detects one that cannot be captured."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Forward = Callable[[], object]
# Captures a forward pass, and returns the function that replays it.
Capturer = Callable[[Forward], Forward]

# torch's allocators may still refer to a graph whose capture has failed, so it is never freed.
_failed_graphs: list[object] = []


def cuda_capturer(device: torch.device) -> Capturer:
    """Return a capturer whose graphs share one pool of memory, and so must run one at a time."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def capture(forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        with _alone_on(stream):
            # cuBLAS sets up a workspace for each new stream, which must not be in the graph's pool.
            forward()
            stream.synchronize()
            _record(graph, pool, forward)

        def replay() -> None:
            with torch.cuda.device(device):
                graph.replay()

        return replay

    return capture


@contextmanager
def _alone_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work on `stream`, after all earlier work and before all later work, even if it fails."""
    collects_garbage = gc.isenabled()
    gc.disable()  # freeing an old graph or event would spoil the capture
    try:
        torch.cuda.synchronize(stream.device)
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    finally:
        if collects_garbage:
            gc.enable()
        torch.cuda.synchronize(stream.device)


def _record(graph: torch.cuda.CUDAGraph, pool: Any, forward: Forward) -> None:
    """Capture on the current stream. `torch.cuda.graph` would stay on it after an error."""
    # The mode lets other threads go on copying state between tiers during the capture.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        forward()
    except BaseException:
        with suppress(RuntimeError):  # the first error is the one that names the cause
            _end_capture(graph, pool)
        raise
    _end_capture(graph, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End a capture. If CUDA has voided it, torch raises before it has tidied up, so do that."""
    try:
        graph.capture_end()
    except RuntimeError:
        _failed_graphs.append(graph)
        # An allocator that is still recording gives no memory back to the driver.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        # Only a capture that ends well takes the random generator out of its capturing state.
        with suppress(RuntimeError):
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device="cuda")
            finally:
                trivial.capture_end()
        raise


class NotCapturable(Exception):
    """The forward pass uses values on the host, which a graph would freeze at their first value."""


class HostSyncDetector(TorchFunctionMode):
    """Raises NotCapturable when a tensor's values go to or from the host, or decide a shape.

    A real capture would refuse most of these too, but it records an upload without complaint.
    """

    _READS = frozenset(
        {"__bool__", "__float__", "__index__", "__int__", "cpu", "item", "numpy", "tolist"}
        | {"bincount", "masked_select", "nonzero", "unique", "unique_consecutive"}
    )
    _MOVES = frozenset({"copy_", "cuda", "to"})

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        tensors = [value for value in args if isinstance(value, Tensor)]
        if name in self._READS and any(map(self._is_on_device, tensors)):
            raise NotCapturable(f"an operator reads values on the host, with {name}")
        result = func(*args, **(kwargs or {}))
        if name in self._MOVES and len(set(map(self._is_on_device, [*tensors, result]))) > 1:
            raise NotCapturable("an operator copies between the host and the device")
        return result

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._device.type
