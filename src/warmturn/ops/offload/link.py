"""The link between host memory and a GPU: all that weight offload asks of CUDA."""

import ctypes
import mmap
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from warmturn.errors import ConfigError
from warmturn.settings import format_size

_PORTABLE_AND_MAPPED = 0x1 | 0x2  # flags of cudaHostRegister


class Stream(Protocol):
    """Runs work in the order in which it was issued, some time later."""

    def record_event(self) -> Any: ...

    def wait_event(self, event: Any) -> None: ...


class Link(Protocol):
    """What `CudaLink` does. Tests have one whose copies are late."""

    @property
    def compute(self) -> Stream:
        """The stream of the calling thread's kernels."""

    @property
    def copies(self) -> Stream: ...

    def pinned(self, size: int) -> Tensor:
        """Return bytes of host memory that the device can reach while this link lives."""

    def mapped(self, pinned: Tensor) -> Tensor:
        """Return the same bytes as a tensor of the device, with no copy."""

    def buffer(self, size: int) -> Tensor:
        """Return bytes of the device's memory, for `copy` to write."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Issue a copy from pinned memory on the stream `copies`."""


class CudaLink:
    """Implements `Link`. It owns the stream for copies, and the pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned: list[Tensor] = []
        self.copies = torch.cuda.Stream(device)
        # At exit the system unpins the memory, and CUDA may have been shut down already.
        weakref.finalize(self, _unpin, device, self._pinned).atexit = False

    @property
    def compute(self) -> Stream:
        return torch.cuda.current_stream(self._device)

    def pinned(self, size: int) -> Tensor:
        # torch's own pinned allocator rounds a size up to a power of two. Whole pages are mapped,
        # since two registered ranges may not share one.
        size += -size % mmap.PAGESIZE
        region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        host = torch.frombuffer(region, dtype=torch.uint8)
        with torch.cuda.device(self._device):
            runtime = torch.cuda.cudart()
            status = int(runtime.cudaHostRegister(host.data_ptr(), size, _PORTABLE_AND_MAPPED))
        if status:
            total = format_size(size + sum(map(len, self._pinned)))
            raise ConfigError(
                f"cannot pin {total} for weight_offload: CUDA error {status}. "
                "Free some host RAM, or lower weight_offload_size"
            )
        self._pinned.append(host)
        return host

    def mapped(self, pinned: Tensor) -> Tensor:
        # On some systems, such as WSL, the device knows these bytes by another address.
        address = ctypes.c_uint64()
        with torch.cuda.device(self._device):
            status = ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2(
                ctypes.byref(address), ctypes.c_void_p(pinned.data_ptr()), 0
            )
        if status:
            raise ConfigError(
                f"{self._device} cannot read host memory in place (CUDA error {status}): "
                "set weight_offload to prefetch"
            )
        view = torch.as_tensor(_DeviceBytes(address.value, len(pinned), self), device=self._device)
        # The weights are written later, so a copy would hold only zeros.
        assert view.data_ptr() == address.value, "torch copied the mapped memory"
        return view

    def buffer(self, size: int) -> Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        # Otherwise, once it is freed, torch could hand it out while a copy is still writing it.
        buffer.record_stream(self.copies)
        return buffer

    def copy(self, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self.copies):
            target.copy_(source, non_blocking=True)


class _DeviceBytes:
    """Describes memory to torch, whose tensor then keeps this object, and so the link, alive."""

    def __init__(self, address: int, size: int, owner: CudaLink) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),  # torch refuses memory that is marked as read-only
        }


def _unpin(device: torch.device, pinned: list[Tensor]) -> None:
    torch.cuda.synchronize(device)  # a copy for the next forward pass may be reading it
    for host in pinned:
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
