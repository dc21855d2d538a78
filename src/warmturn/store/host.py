"""The host tier: stored objects in one allocation of RAM, which is pinned for a CUDA device."""

import weakref
from bisect import bisect_left

import torch
from torch import Tensor

from warmturn.core.commands import OBJECT_OVERHEAD, Record
from warmturn.store.extents import Extents
from warmturn.store.packing.codecs import Packed, State

# Objects are padded to a multiple of this. The cache charges each object as much on top of its
# size, so the padding never exceeds the budget.
_ALIGN = OBJECT_OVERHEAD

_Range = tuple[int, int]  # the start and end of some bytes of the tier's memory


class HostTier:
    """Owns the tier's memory, and the record of which bytes hold which stored object.

    The memory is allocated and pinned once, because pinning is slow and torch's pinned allocator
    rounds sizes up. An object that fits in no single gap is spread over several, so whatever fits
    the budget can be stored, however fragmented the free space is.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._block = torch.empty(capacity, dtype=torch.uint8)
        self._unpin = None
        if device.type == "cuda":
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(self._block.data_ptr(), capacity, 0))
            # Also for a tier that is never closed. If its memory were freed while still pinned,
            # CUDA would take whatever is next allocated at that address for the old pages.
            self._unpin = weakref.finalize(self, _unpin, self._block)
            self._unpin.atexit = False  # CUDA may be gone by then
        self._free_list = _FreeList(capacity - capacity % _ALIGN)
        self._objects: dict[bytes, tuple[Extents | Packed, list[_Range]]] = {}

    def buffer(self, record: Record) -> Extents:
        """Allocate the object's place in the tier, and return it for the caller to fill."""
        data, ranges = self._allocate(record.key, record.nbytes)
        self._objects[record.key] = (data, ranges)
        return data

    def discard(self, record: Record) -> None:
        self.delete(record.key)

    def read(self, record: Record) -> Extents | Packed:
        data, _ = self._objects[record.key]
        return data

    def write(self, record: Record, data: State) -> None:
        # Extents come from `buffer`, so their bytes are in the tier already.
        if isinstance(data, Tensor):
            self.buffer(record).fill(data)
        elif isinstance(data, Packed):
            assert isinstance(data.data, Tensor)
            place, ranges = self._allocate(record.key, data.nbytes)
            self._objects[record.key] = (data._replace(data=place), ranges)
            place.fill(data.data)

    def delete(self, key: bytes) -> None:
        if key in self._objects:
            _, ranges = self._objects.pop(key)
            for start, end in ranges:
                self._free_list.free(start, end)

    def close(self) -> None:
        if self._unpin:
            self._unpin()  # it runs only once

    def _allocate(self, key: bytes, nbytes: int) -> tuple[Extents, list[_Range]]:
        """Return a place for `nbytes`, after freeing any that this key already has."""
        self.delete(key)
        padding = -nbytes % _ALIGN
        ranges = self._free_list.allocate(nbytes + padding)
        parts = []
        remaining = nbytes
        for start, end in ranges:
            parts.append(self._block[start : min(end, start + remaining)])
            remaining -= end - start
        return Extents(parts), ranges


def _unpin(block: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(block.data_ptr())


class _FreeList:
    """Owns the list of gaps between the tier's objects."""

    def __init__(self, size: int) -> None:
        self._gaps: list[_Range] = [(0, size)]  # ascending, and never adjacent
        self._free_bytes = size

    def allocate(self, size: int) -> list[_Range]:
        """Allocate `size` bytes in as few ranges as possible.

        This uses up the largest gaps until the remainder fits in one, and then takes the smallest
        gap that the remainder fits in.
        """
        if size > self._free_bytes:
            raise MemoryError(f"the host tier has {self._free_bytes} bytes free, and needs {size}")
        self._free_bytes -= size
        by_length = sorted((end - start, start) for start, end in self._gaps)
        ranges = []
        remaining = size
        while remaining:
            best_fit = bisect_left(by_length, (remaining, 0))
            length, start = by_length.pop(min(best_fit, len(by_length) - 1))
            taken = min(remaining, length)
            index = bisect_left(self._gaps, (start, 0))
            if taken == length:
                del self._gaps[index]
            else:
                self._gaps[index] = (start + taken, start + length)
            ranges.append((start, start + taken))
            remaining -= taken
        return ranges

    def free(self, start: int, end: int) -> None:
        """Make a range a gap again, and merge it with the gaps that it touches."""
        self._free_bytes += end - start
        first = last = bisect_left(self._gaps, (start, end))
        if first > 0 and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
