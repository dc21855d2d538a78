"""The memory in which packed weights live."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_REGION = 64 << 20  # the least that the arena maps at a time
_CACHE_LINE = 64

# Writes packed weights into the zeroed bytes that it is given.
Pack = Callable[[Tensor], None]


class PackedMemory(Protocol):
    """Where the native back end gets the bytes of its packed weights."""

    def obtain(self, key: str | None, size: int, pack: Pack) -> Tensor:
        """Return `size` bytes that `pack` has written, now or earlier, aligned to a cache line.

        For one checkpoint, equal keys mean equal bytes. Bytes without a key cannot be kept.
        """
        ...


class Arena:
    """Hands out memory for weights, and owns the unused rest of its latest mapping.

    It asks for huge pages: each decode step reads every weight, and would otherwise miss the TLB.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def obtain(self, key: str | None, size: int, pack: Pack) -> Tensor:
        packed = self.take(size)
        pack(packed)
        return packed

    def take(self, size: int) -> Tensor:
        """Return `size` zeroed bytes. A region is unmapped once no tensor from it is left."""
        if size > len(self._free):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            region = mmap.mmap(-1, max(size, _REGION) + 2 * _HUGE_PAGE, flags)
            with suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(region, dtype=torch.uint8)
            to_huge_page = -whole.data_ptr() % _HUGE_PAGE
            self._free = whole[to_huge_page:]
        taken = self._free[:size]
        to_cache_line = -size % _CACHE_LINE
        self._free = self._free[size + to_cache_line :]
        return taken
