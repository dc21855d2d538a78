"""Records a function as a CUDA graph, and tells whether a function can be recorded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Work = Callable[[], Tensor]
# Turns work into a function that repeats it. Each result is valid until the next repeat of any.
Recorder = Callable[[Work], Work]


def cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share one pool of memory, so they must run one at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(work: Work) -> Work:
        with torch.cuda.device(device):
            # Compiling a kernel, or setting up cuBLAS for a stream, is not allowed in a capture.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            graph = torch.cuda.CUDAGraph()
            # Other threads go on copying state between tiers meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()

        def replay() -> Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return result

        return replay

    return record


class NeedsHost(Exception):
    """The work depends on values that a graph would freeze."""


class HostWatch(TorchFunctionMode):
    """Raises NeedsHost when a tensor's values reach the host, or decide a shape."""

    _NAMES = frozenset(
        {"__bool__", "__float__", "__index__", "__int__", "cpu", "item", "numpy", "tolist"}
        | {"bincount", "masked_select", "nonzero", "tensor", "unique", "unique_consecutive"}
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in self._NAMES:
            raise NeedsHost(name)
        return func(*args, **(kwargs or {}))
