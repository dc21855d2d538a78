"""Gives a sequence the state of its hit: shared from the device, or loaded from below."""

import numpy as np

from warmturn.cache.allocation import Hit, Lease
from warmturn.cache.index.nodes import Node
from warmturn.cache.lookup import sources
from warmturn.cache.pages import Handles, no_pages
from warmturn.cache.state import Shared
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.commands import DEVICE, ClonePages, Copy, Record, RestoreState
from warmturn.core.spec import StateClass
from warmturn.core.step import PageTable


class Restorer:
    def __init__(self, shared: Shared, holdings: Holdings) -> None:
        self._layout, self._pool, self._tree = shared.config.layout, shared.pool, shared.tree
        self._transfers, self._commands, self._holdings = (
            shared.transfers,
            shared.commands,
            holdings,
        )
        self._remote = shared.config.remote_tier
        self.loading: dict[Copy, Lease] = {}

    def borrow(self, lease: Lease, hit: Hit) -> None:
        """Take hold of all that the device has of the hit, so that making room spares it."""
        if hit.on_device:
            lease.full = self._pool.share(self._holdings.table(hit.path, hit.on_device))
            point = self._tree.point(lease.node, hit.on_device)
            self._holdings.hold(point, lease.full)
            self._holdings.pin(lease, point)
        if hit.point and hit.point.state is not None and hit.point.window is not None:
            lease.snapshot = self._pool.share(hit.point.state)
            lease.window = self._pool.share(hit.point.window)

    def pages_needed(self, hit: Hit, length: int) -> int:
        """New pages that `fill` takes for a sequence of `length` tokens."""
        layout = self._layout
        pages = (layout.blocks(length) - hit.on_device // layout.page_tokens) * layout.full_columns
        if hit.snapshot_tier == DEVICE:
            return pages + layout.window_columns
        return pages + layout.state_pages + self._window_rows(hit.position) * layout.window_columns

    def fill(self, lease: Lease, hit: Hit, length: int) -> None:
        """Complete the borrowed tables with pages of the sequence's own, and start its loads."""
        layout = self._layout
        rows = layout.blocks(length) - hit.on_device // layout.page_tokens
        lease.full = self._branch(lease.full, hit.on_device, rows)
        has_snapshot = hit.point or hit.snapshot_tier != DEVICE
        lease.window_start = layout.window_start(hit.start) if has_snapshot else hit.start
        if hit.snapshot_tier == DEVICE:
            partial = len(lease.window) and hit.start % layout.page_tokens
            lease.window = self._branch(lease.window, hit.start, 1 if partial else 0)
        else:
            lease.snapshot = self._pool.take(layout.state_pages, 1)
            lease.window = self._pool.take(self._window_rows(hit.start), layout.window_columns)
            parts = [record for record in lease.offer if record.kind is not StateClass.FULL]
            for record in [blob.record for blob in hit.point.blobs] if hit.point else parts:
                table = lease.window if record.kind is StateClass.WINDOW else lease.snapshot
                pages = self._pool.resolve(table)
                self._load(lease, record, hit.snapshot_tier, pages, record.start, record.end)
        for tier, first, last in sources(hit.reach, hit.tiers, hit.position):
            if tier != DEVICE:
                self._load_range(lease, hit.path, tier, first, last)

    def finish(self, lease: Lease, hit: Hit) -> None:
        """All has arrived: put it in the tree for others, and in the sequence's slot."""
        loaded = hit.on_device < hit.position or hit.snapshot_tier != DEVICE
        # The tree lacks the tokens of a prompt that opted out of being stored.
        if loaded and hit.position <= lease.inserted:
            point = self._tree.point(lease.node, hit.position)
            self._holdings.hold(point, lease.full)
            self._holdings.pin(lease, point)
            if lease.snapshot is not None and not point.whole & 1 << DEVICE:
                state, window = self._pool.share(lease.snapshot), self._pool.share(lease.window)
                self._holdings.keep_snapshot(point, state, window)
        if self._layout.state_pages and lease.slot >= 0:
            pages = None if lease.snapshot is None else self._pool.resolve(lease.snapshot)
            self._commands.append(RestoreState(lease.slot, pages))
        self._drop_snapshot(lease)

    def give_back(self, lease: Lease) -> None:
        """Let go of everything that the lease holds on the device."""
        for copy in lease.loads:
            self._transfers.revoke(copy)
            del self.loading[copy]
        lease.loads.clear()
        self._drop_snapshot(lease)
        self._pool.drop(lease.full)
        self._pool.drop(lease.window)
        lease.full = no_pages(self._layout.full_columns)
        lease.window = no_pages(self._layout.window_columns)
        self._holdings.pin(lease, None)

    def _drop_snapshot(self, lease: Lease) -> None:
        if lease.snapshot is not None:
            self._pool.drop(lease.snapshot)
            lease.snapshot = None

    def _window_rows(self, position: int) -> int:
        layout = self._layout
        return layout.blocks(position) - layout.window_start(position) // layout.page_tokens

    def _branch(self, shared: Handles, end: int, rows: int) -> Handles:
        """Follow a table that is filled up to `end` with new `rows`, copying a part-filled page."""
        own = self._pool.take(rows, shared.shape[1])
        if len(shared) and end % self._layout.page_tokens:
            last, shared = shared[-1:], shared[:-1]
            if last.size:
                resolve = self._pool.resolve
                self._commands.append(ClonePages(resolve(last), resolve(own[:1])))
                self._pool.drop(last)
        return np.concatenate((shared, own))

    def _load_range(self, lease: Lease, path: list[Node], tier: int, first: int, last: int) -> None:
        # An extent that a split left in several nodes is read once, as far as this path shares it.
        spans: dict[Record, tuple[int, int]] = {}
        if tier == self._remote:
            for part in lease.offer:
                if part.kind is StateClass.FULL:
                    spans[part] = part.start, part.end
        else:
            for node in path:
                if node.end > first and node.start < last:
                    for blob in node.extents:
                        spans[blob.record] = blob.first, min(blob.record.end, node.end)
        table, size = self._pool.resolve(lease.full), self._layout.page_tokens
        for record, (start, end) in spans.items():
            start, end = max(first, start), min(last, end)
            if start < end:
                self._load(lease, record, tier, table[start // size : -(-end // size)], start, end)

    def _load(
        self, lease: Lease, record: Record, tier: int, pages: PageTable, first: int, last: int
    ) -> None:
        copy = self._transfers.load(record, tier, pages, first, last)
        lease.loads.add(copy)
        self.loading[copy] = lease
