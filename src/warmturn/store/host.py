"""The host tier: objects in one block of RAM, pinned if the device is a CUDA one."""

from bisect import bisect_left

import torch
from torch import Tensor

from warmturn.commands import Record

_ALIGN = 256  # no more than the overhead that the cache counts for each object


class HostTier:
    """Pinning is slow and torch's pinned allocator rounds sizes up, so the block is pinned once."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._block = torch.empty(capacity, dtype=torch.uint8)
        self._pinned = device.type == "cuda"
        if self._pinned:
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(self._block.data_ptr(), capacity, 0))
        self._gaps = [(0, capacity)]  # start and end, ascending
        self._objects: dict[bytes, tuple[Tensor, tuple[int, int] | None]] = {}

    def buffer(self, record: Record) -> Tensor:
        self.delete(record.key)
        size = -(-record.nbytes // _ALIGN) * _ALIGN
        fits = [(end - start, start, end) for start, end in self._gaps if end - start >= size]
        data, place = None, None
        if fits and size:
            _, start, end = min(fits)
            index = bisect_left(self._gaps, (start, end))
            self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
            data, place = self._block[start : start + record.nbytes], (start, start + size)
        if data is None:  # the room is there, but in pieces
            data = torch.empty(record.nbytes, dtype=torch.uint8)
        self._objects[record.key] = (data, place)
        return data

    def read(self, record: Record) -> Tensor:
        return self._objects[record.key][0]

    def write(self, record: Record, data: Tensor) -> None:
        kept = self._objects.get(record.key)
        if kept is None or kept[0] is not data:
            self.buffer(record).numpy()[:] = data.numpy()

    def delete(self, key: bytes) -> None:
        _, place = self._objects.pop(key, (None, None))
        if place is None:
            return
        start, end = place
        first = last = bisect_left(self._gaps, place)
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]

    def close(self) -> None:
        if self._pinned:
            self._pinned = False
            torch.cuda.cudart().cudaHostUnregister(self._block.data_ptr())
