"""The device pages behind the packed tier, which shares the pool with raw state.

An object that the packed tier wants has one or both of two forms:

- It is *packed* into pages of its own.
- It is *shared*: the device still holds the same state raw, and the object refers to those pages.
  That takes no room, so an object is packed only when the raw state is dropped.

After a load, an object has both forms. Its packed form is then a *duplicate*, which saves packing
it again, but is given up before any state is lost.
"""

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import StoredObject
from warmturn.cache.pages import Handles, PagePool
from warmturn.core.layout import ceil_div
from warmturn.core.spec import PageTable, StateClass


class PackedPages:
    """Owns the references to pages that the packed tier's objects hold. `Transfers` drives it."""

    def __init__(self, config: CacheConfig, pool: PagePool) -> None:
        layout = config.layout
        self._pool = pool
        self._page_bytes = layout.page_bytes
        self.packed: dict[StoredObject, Handles] = {}  # a write's pages are here from its start
        self.shared: dict[StoredObject, Handles] = {}
        self.duplicates: dict[StoredObject, None] = {}  # the oldest first
        self.being_written = 0  # pages
        # The free pages with which any one object can be packed.
        largest = max(
            layout.object_bytes(StateClass.FULL, config.object_tokens),
            layout.object_bytes(StateClass.WINDOW, layout.spec.window),
            layout.state_bytes,
        )
        self.working_room = self.pages_for(largest)

    def pages_for(self, nbytes: int) -> int:
        return ceil_div(nbytes, self._page_bytes)

    def begin_write(self, stored: StoredObject) -> PageTable | None:
        """Return pages with room for the raw object, or None if the write must wait for them."""
        pages = self.pages_for(stored.record.nbytes)
        # Leave some pages free for the running sequences.
        is_enough_under_way = self.being_written and self.being_written + pages > self._pool.free
        if pages > self._pool.free or is_enough_under_way:
            return None
        self.packed[stored] = self._pool.allocate(pages, 1).ravel()
        self.being_written += pages
        return self._pool.resolve(self.packed[stored])

    def end_write(self, stored: StoredObject, nbytes: int | None) -> None:
        """Keep the pages that the object's `nbytes` fill, or none if the write has failed."""
        pages = self.packed.pop(stored)
        self.being_written -= len(pages)
        kept = self.pages_for(nbytes or 0)
        self._pool.release(pages[kept:])
        if nbytes is not None:
            self.packed[stored] = pages[:kept]
            if stored in self.shared:
                self.duplicates[stored] = None

    def release_packed(self, stored: StoredObject) -> None:
        self._pool.release(self.packed.pop(stored))
        self.duplicates.pop(stored, None)

    def share(self, stored: StoredObject, raw_pages: Handles, is_packed: bool) -> None:
        if stored not in self.shared:
            # A copy, since `raw_pages` may be a view of a block table that will change.
            self.shared[stored] = self._pool.retain(raw_pages.copy())
            if is_packed:
                self.duplicates[stored] = None

    def release_shared(self, stored: StoredObject) -> None:
        if stored in self.shared:
            self._pool.release(self.shared.pop(stored))
            self.duplicates.pop(stored, None)
