"""The host tier: objects in one block of RAM, pinned if the device is a CUDA one."""

from bisect import bisect_left

import torch
from torch import Tensor

from warmturn.core.commands import OBJECT_OVERHEAD, Record
from warmturn.store.extents import Extents

# Objects are padded to a multiple of this, which the cache's count of each one covers.
_ALIGN = OBJECT_OVERHEAD

_Range = tuple[int, int]  # the start and end of some bytes of the block


class HostTier:
    """Pinning is slow and torch's pinned allocator rounds sizes up, so the block is pinned once.

    An object that no gap can hold is spread over several. So every byte lies in the block, and
    whatever fits the budget can be stored, however the free room is cut up.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._block = torch.empty(capacity, dtype=torch.uint8)
        self._pinned = device.type == "cuda"
        if self._pinned:
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(self._block.data_ptr(), capacity, 0))
        self._room = _FreeRoom(capacity - capacity % _ALIGN)
        self._objects: dict[bytes, tuple[Extents, list[_Range]]] = {}

    def buffer(self, record: Record) -> Extents:
        self.delete(record.key)
        ranges = self._room.take(record.nbytes + -record.nbytes % _ALIGN)
        parts, left = [], record.nbytes
        for start, end in ranges:
            parts.append(self._block[start : min(end, start + left)])
            left -= end - start
        data = Extents(parts)
        self._objects[record.key] = (data, ranges)
        return data

    def discard(self, record: Record) -> None:
        self.delete(record.key)

    def read(self, record: Record) -> Extents:
        return self._objects[record.key][0]

    def write(self, record: Record, data: Tensor | Extents) -> None:
        # Extents come from `buffer`, and so are in place already.
        if isinstance(data, Tensor):
            self.buffer(record).fill(data)

    def delete(self, key: bytes) -> None:
        if key in self._objects:
            _, ranges = self._objects.pop(key)
            for start, end in ranges:
                self._room.give_back(start, end)

    def close(self) -> None:
        if self._pinned:
            self._pinned = False
            torch.cuda.cudart().cudaHostUnregister(self._block.data_ptr())


class _FreeRoom:
    """The gaps between the block's objects."""

    def __init__(self, size: int) -> None:
        self._gaps: list[_Range] = [(0, size)]  # ascending, and never adjacent
        self._free = size

    def take(self, size: int) -> list[_Range]:
        """As few ranges as can hold `size` bytes.

        The largest gaps are used up until one can hold the rest, and then the smallest that can.
        """
        if size > self._free:
            raise MemoryError(f"the host tier has {self._free} bytes free, and needs {size}")
        self._free -= size
        by_length = sorted((end - start, start) for start, end in self._gaps)
        ranges = []
        while size:
            index = min(bisect_left(by_length, (size, 0)), len(by_length) - 1)
            length, start = by_length.pop(index)
            taken = min(size, length)
            at = bisect_left(self._gaps, (start, 0))
            if taken == length:
                del self._gaps[at]
            else:
                self._gaps[at] = (start + taken, start + length)
            ranges.append((start, start + taken))
            size -= taken
        return ranges

    def give_back(self, start: int, end: int) -> None:
        self._free += end - start
        first = last = bisect_left(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
