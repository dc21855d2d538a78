"""Reference-counted device pages, behind handles that notice reuse."""

import numpy as np
from numpy.typing import NDArray

from warmturn.core.commands import Command, Poison
from warmturn.core.step import PageTable
from warmturn.errors import StaleHandleError

# A handle is a page's id in the low 32 bits, under a generation that changes when it is freed.
Handles = NDArray[np.int64]
_ID = (1 << 32) - 1


def no_pages(columns: int) -> Handles:
    return np.empty((0, columns), np.int64)


class PagePool:
    """A page is free once no holder and no copy in flight refers to it.

    No array of handles that is passed in names a page twice.
    """

    def __init__(self, count: int, poison: list[Command] | None = None) -> None:
        self.count = self.free = count
        # Pages that only copies hold: they are free as soon as those end.
        self.leaving = 0
        self._poison = poison
        # Last in, first out: neighbours stay together, and untouched memory stays untouched.
        self._stack = np.arange(count - 1, -1, -1, dtype=np.int64)
        self._handles = np.arange(count, dtype=np.int64)
        self.holders = np.zeros(count, np.int32)
        self.copies = np.zeros(count, np.int32)

    def resolve(self, handles: Handles) -> PageTable:
        ids = handles & _ID
        if np.count_nonzero(self._handles[ids] != handles):
            raise StaleHandleError("a page was used after it was freed")
        return ids

    def take(self, rows: int, columns: int) -> Handles:
        """Allocate a table whose columns each run through ascending pages."""
        count = rows * columns
        if count > self.free:
            raise MemoryError(f"{count} pages were asked of a pool with {self.free} free")
        ids = np.sort(self._stack[self.free - count : self.free])
        self.free -= count
        self.holders[ids] = 1
        return self._handles[ids].reshape(columns, rows).T

    def share(self, handles: Handles) -> Handles:
        if handles.size:
            self.holders[self.resolve(handles)] += 1
        return handles

    def drop(self, handles: Handles) -> None:
        if not handles.size:
            return
        ids = self.resolve(handles.ravel("F"))
        self.holders[ids] = left = self.holders[ids] - 1
        ids = ids[left == 0]
        if ids.size:
            idle = ids[self.copies[ids] == 0]
            self.leaving += ids.size - idle.size
            self._release(idle)

    def begin_copy(self, handles: Handles) -> PageTable:
        ids = self.resolve(handles)
        self.copies[ids] += 1
        return ids

    def end_copy(self, pages: PageTable) -> None:
        ids = pages.ravel("F")
        self.copies[ids] = left = self.copies[ids] - 1
        ids = ids[(left | self.holders[ids]) == 0]
        self.leaving -= ids.size
        self._release(ids)

    def _release(self, ids: PageTable) -> None:
        self._handles[ids] += _ID + 1
        self._stack[self.free : self.free + ids.size] = ids[::-1]
        self.free += ids.size
        if self._poison is not None and ids.size:
            self._poison.append(Poison(ids))
