"""The device pages that one sequence holds."""

import numpy as np

from warmturn.cache.pages import Handles, PagePool, no_pages
from warmturn.core.commands import ClonePages, Command
from warmturn.core.layout import Layout
from warmturn.core.spec import PageTable


class BlockTables:
    """Owns a sequence's block tables, and one reference to each page in them.

    The pages of a hit are shared with the tree. A sequence writes only to pages of its own, so a
    shared page that is partly filled is copied first.
    """

    __slots__ = ("_commands", "_layout", "_pool", "full", "recurrent", "window", "window_start")

    def __init__(self, layout: Layout, pool: PagePool, commands: list[Command]) -> None:
        self._layout = layout
        self._pool = pool
        self._commands = commands
        self.full = no_pages(layout.full_columns)  # row 0 is the block of position 0
        self.window = no_pages(layout.window_columns)  # row 0 is the block of `window_start`
        self.window_start = 0
        # The hit's recurrent snapshot, from admission until it has been copied to a slot.
        self.recurrent: Handles | None = None

    def page_ids(self) -> tuple[PageTable, PageTable]:
        """Return the tables of full and window KV, as a forward pass takes them."""
        return self._pool.resolve(self.full), self._pool.resolve(self.window)

    def all_pages(self) -> list[Handles]:
        tables = [self.full, self.window]
        return tables if self.recurrent is None else [*tables, self.recurrent]

    # Starting from a hit

    def share_full(self, pages: Handles) -> None:
        self.full = self._pool.retain(pages)

    def share_snapshot(self, recurrent: Handles, window: Handles) -> None:
        self.recurrent = self._pool.retain(recurrent)
        self.window = self._pool.retain(window)

    def allocate_full(self, shared_end: int, length: int) -> None:
        """Add pages for `length` tokens after the shared ones, which reach `shared_end`."""
        rows = self._layout.blocks(length) - shared_end // self._layout.page_tokens
        self.full = self._append_own_rows(self.full, shared_end, rows)

    def continue_window(self, window_start: int, position: int) -> None:
        """Make the shared window, which may be empty, writable from `position` on."""
        self.window_start = window_start
        ends_inside_page = len(self.window) and position % self._layout.page_tokens
        self.window = self._append_own_rows(self.window, position, 1 if ends_inside_page else 0)

    def allocate_snapshot(self, position: int) -> tuple[Handles, Handles]:
        """Allocate pages into which to load the snapshot at `position`: recurrent, and window."""
        layout = self._layout
        self.window_start = layout.window_start(position)
        self.recurrent = self._pool.allocate(layout.state_pages, 1)
        self.window = self._pool.allocate(layout.window_rows(position), layout.window_columns)
        return self.recurrent, self.window

    def release_recurrent(self) -> None:
        if self.recurrent is not None:
            self._pool.release(self.recurrent)
            self.recurrent = None

    # Running

    def pages_to_grow(self, end: int) -> int:
        """Return how many more pages it needs to compute up to `end`."""
        full_rows, window_rows = self._missing_rows(end)
        return full_rows * self._layout.full_columns + window_rows * self._layout.window_columns

    def grow(self, end: int) -> None:
        full_rows, window_rows = self._missing_rows(end)
        if full_rows:
            added = self._pool.allocate(full_rows, self._layout.full_columns)
            self.full = np.concatenate((self.full, added))
        if window_rows:
            added = self._pool.allocate(window_rows, self._layout.window_columns)
            self.window = np.concatenate((self.window, added))

    def slide_window(self, position: int) -> None:
        """Release the window pages that the token at `position` no longer sees."""
        layout = self._layout
        start = layout.window_start(position)
        if layout.window_columns and start > self.window_start:
            passed = start // layout.page_tokens - self.window_start // layout.page_tokens
            self._pool.release(self.window[:passed])
            self.window = self.window[passed:]
            self.window_start = start

    def window_at(self, position: int) -> Handles:
        """Return the window pages that a snapshot at `position` needs."""
        layout = self._layout
        origin = self.window_start // layout.page_tokens
        first = layout.window_start(position) // layout.page_tokens
        return self.window[first - origin : layout.blocks(position) - origin]

    def release_all(self) -> None:
        self.release_recurrent()
        self._pool.release(self.full)
        self._pool.release(self.window)
        self.full = no_pages(self._layout.full_columns)
        self.window = no_pages(self._layout.window_columns)

    def _missing_rows(self, end: int) -> tuple[int, int]:
        layout = self._layout
        blocks = layout.blocks(end)
        full_rows = max(0, blocks - len(self.full))
        if not layout.window_columns:
            return full_rows, 0
        window_blocks = blocks - self.window_start // layout.page_tokens
        return full_rows, max(0, window_blocks - len(self.window))

    def _append_own_rows(self, shared: Handles, end: int, rows: int) -> Handles:
        """Append new rows to a shared table that is filled up to `end`.

        If its last row is only partly filled, the first new row replaces it with a copy.
        """
        pool = self._pool
        own = pool.allocate(rows, shared.shape[1])
        if len(shared) and end % self._layout.page_tokens:
            last_row = shared[-1:]
            shared = shared[:-1]
            if last_row.size:
                self._commands.append(ClonePages(pool.resolve(last_row), pool.resolve(own[:1])))
                pool.release(last_row)
        return np.concatenate((shared, own))
