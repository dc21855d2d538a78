"""The back end of matrices that are kept in host memory."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from warmturn.ops.backend import Backend, read_matrix
from warmturn.ops.cuda.products import GpuProducts
from warmturn.ops.quantized import Format
from warmturn.ops.weights import Rows, Source, Weight

# Each tensor starts where one from torch's allocator could, so cuBLAS chooses the same kernels.
_ALIGNMENT = 512
_MOST_TENSORS = 8  # of a `Quantized`, if its codes are in two planes
_CODES_AT_ONCE = 8  # each row is padded to a multiple of this many codes


def room_for(weights: Iterable[Weight]) -> int:
    """Return enough bytes for an `OffloadedBackend` to hold weights from `as_held`."""
    total = 0
    for weight in weights:
        for part in weight.parts():
            source = part.source
            padding = _ALIGNMENT
            if isinstance(source.format, Format):
                padding *= _MOST_TENSORS
                if source.inputs % _CODES_AT_ONCE:
                    padding += source.outputs * _CODES_AT_ONCE
                if source.format.reordered:
                    padding += source.inputs * torch.int64.itemsize
            total += source.nbytes + source.experts * padding
    return total


class OffloadedBackend(Backend):
    """Multiplies exactly as `Backend` does, by matrices that it lays end to end in host memory.

    Its products read them at the same offsets of `on_device`. That is either the host memory as the
    device sees it, or a buffer that the caller fills before it runs a product.
    """

    def __init__(self, model_backend: Backend, host: Tensor, on_device: Tensor) -> None:
        super().__init__()
        self.bits = model_backend.bits
        self.device = model_backend.device
        self._host = host
        self._on_device = on_device
        self._used = 0

    def _read(self, source: Source, expert: int) -> Rows:
        matrix = read_matrix(source, expert, torch.device("cpu"))
        if isinstance(matrix, Tensor):
            return self._keep(matrix)
        columns = None if matrix.columns is None else self._keep(matrix.columns)
        return replace(matrix.map_rows(self._keep), columns=columns)

    def _keep(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the host memory, and return the view of it that products read."""
        on_host, on_device = self._allocate(tuple(tensor.shape), tensor.dtype)
        on_host.copy_(tensor)
        return on_device

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the next free bytes as a tensor of the host, and as one of the device."""
        place = slice(self._used, self._used + prod(shape) * dtype.itemsize)
        self._used = place.stop + -place.stop % _ALIGNMENT
        on_host = self._host[place].view(dtype).view(shape)
        return on_host, self._on_device[place].view(dtype).view(shape)


class _OffloadedGpuBackend(OffloadedBackend, GpuProducts):
    """The same, with the layouts and the kernels of a GPU's back end."""

    def __init__(self, model_backend: GpuProducts, host: Tensor, on_device: Tensor) -> None:
        super().__init__(model_backend, host, on_device)
        self.chooser = model_backend.chooser


def offloaded_backend(model_backend: Backend, host: Tensor, on_device: Tensor) -> OffloadedBackend:
    """Return a back end whose products have the same bits as those of `model_backend`."""
    if isinstance(model_backend, GpuProducts):
        return _OffloadedGpuBackend(model_backend, host, on_device)
    return OffloadedBackend(model_backend, host, on_device)
