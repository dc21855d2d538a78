"""The device's pages, which are freed by reference counting.

No caller frees a page directly. The pool does so when the last reference to it goes. There are
four kinds of reference:

- An allocation's block tables (`block_tables.py`). They release window pages as the window moves
  on, and all their pages when the sequence ends or is preempted.
- The tree's cached KV and snapshots (`tiers/residency.py`). Their pages are released when the
  resume points that need them are evicted, thinned out, or rewritten by a next turn.
- The packed tier's objects (`tiers/packed_pages.py`), until they are deleted.
- An offload in flight (`tiers/transfers.py`), until it ends or is revoked.
"""

import numpy as np
from numpy.typing import NDArray

from warmturn.core.commands import Command, Poison
from warmturn.core.spec import PageTable
from warmturn.errors import StaleHandleError

# A handle is `generation * _GENERATION + page id`. A page's generation goes up each time that it is
# freed, so a handle that is used after that is caught, even if the page has been allocated again.
Handles = NDArray[np.int64]
_GENERATION = 2**32
_ID_MASK = _GENERATION - 1


def no_pages(columns: int) -> Handles:
    return np.empty((0, columns), np.int64)


class PagePool:
    """Owns the free list, and each page's reference counts and generation.

    An array of handles that is passed in must not name a page twice.
    """

    def __init__(self, count: int, poison_commands: list[Command] | None = None) -> None:
        """With `poison_commands`, a `Poison` is added to that list for the pages that are freed."""
        self.count = count
        self.free = count
        # How many pages only offloads refer to. They will be free as soon as those end.
        self.freeing = 0
        # By page: its references from block tables and the tree, and those from offloads.
        self.ref_counts = np.zeros(count, np.int32)
        self.offload_counts = np.zeros(count, np.int32)
        self._poison_commands = poison_commands
        # The first `free` entries are the free pages. Using them last in, first out keeps
        # neighbouring pages together, and leaves memory that is never needed untouched.
        self._stack = np.arange(count - 1, -1, -1, dtype=np.int64)
        self._handles = np.arange(count, dtype=np.int64)  # each page's current one

    def resolve(self, handles: Handles) -> PageTable:
        """Return the page ids of the handles. Raise if any of them is stale."""
        ids = handles & _ID_MASK
        if np.count_nonzero(self._handles[ids] != handles):
            raise StaleHandleError("a page was used after it was freed")
        return ids

    def allocate(self, rows: int, columns: int) -> Handles:
        """Return a block table of new pages: a row for each block of tokens, `columns` wide.

        The ids ascend in each column, so that kernels find long runs of neighbouring pages.
        """
        count = rows * columns
        if count > self.free:
            raise MemoryError(f"{count} pages were asked of a pool with {self.free} free")
        ids = np.sort(self._stack[self.free - count : self.free])
        self.free -= count
        self.ref_counts[ids] = 1
        return self._handles[ids].reshape(columns, rows).T

    def retain(self, handles: Handles) -> Handles:
        """Add a reference to each page, and return the same handles."""
        if handles.size:
            self.ref_counts[self.resolve(handles)] += 1
        return handles

    def release(self, handles: Handles) -> None:
        """Remove a reference from each page, and free the pages that nothing refers to any more."""
        if not handles.size:
            return
        ids = self.resolve(handles.ravel("F"))
        remaining = self.ref_counts[ids] - 1
        self.ref_counts[ids] = remaining
        unreferenced = ids[remaining == 0]
        if unreferenced.size:
            unused = unreferenced[self.offload_counts[unreferenced] == 0]
            self.freeing += unreferenced.size - unused.size
            self._return_to_free_list(unused)

    def begin_offload(self, handles: Handles) -> PageTable:
        """Keep the pages from being reused until `end_offload`, and return their ids."""
        ids = self.resolve(handles)
        self.offload_counts[ids] += 1
        return ids

    def end_offload(self, pages: PageTable) -> None:
        ids = pages.ravel("F")
        remaining = self.offload_counts[ids] - 1
        self.offload_counts[ids] = remaining
        unused = ids[remaining + self.ref_counts[ids] == 0]
        self.freeing -= unused.size
        self._return_to_free_list(unused)

    def _return_to_free_list(self, ids: PageTable) -> None:
        self._handles[ids] += _GENERATION
        self._stack[self.free : self.free + ids.size] = ids[::-1]
        self.free += ids.size
        if self._poison_commands is not None and ids.size:
            self._poison_commands.append(Poison(ids))
