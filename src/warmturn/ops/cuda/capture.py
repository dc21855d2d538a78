"""Captures a forward pass as a CUDA graph, and detects one that cannot be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Forward = Callable[[], Tensor]
# Captures a forward pass, and returns the function that replays it. A replay's result is valid
# until the next replay of any graph from the same capturer.
Capturer = Callable[[Forward], Forward]


def cuda_capturer(device: torch.device) -> Capturer:
    """Return a capturer whose graphs share one pool of memory, and so must run one at a time."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def capture(forward: Forward) -> Forward:
        with torch.cuda.device(device):
            # Run once first: compiling a kernel or setting up cuBLAS is illegal in a capture.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                forward()
            graph = torch.cuda.CUDAGraph()
            # The mode lets other threads go on copying state between tiers during the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = forward()

        def replay() -> Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return result

        return replay

    return capture


class NotCapturable(Exception):
    """The forward pass uses values on the host, which a graph would freeze at their first value."""


class HostSyncDetector(TorchFunctionMode):
    """Raises NotCapturable when a tensor's values go to or from the host, or decide a shape."""

    _NAMES = frozenset(
        {"__bool__", "__float__", "__index__", "__int__", "cpu", "item", "numpy", "tolist"}
        | {"bincount", "masked_select", "nonzero", "tensor", "unique", "unique_consecutive"}
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name in self._NAMES:
            raise NotCapturable(name)
        return func(*args, **(kwargs or {}))
