"""Puts points into tiers and takes them out, with the full KV that they need.

Each tier is a whole prefix cache: where it holds a point, it holds all the KV before it.
"""

from heapq import nlargest

import numpy as np

from warmturn.cache.allocation import Lease
from warmturn.cache.index.events import Notices
from warmturn.cache.index.keys import extent_record, snapshot_records
from warmturn.cache.index.nodes import Blob, Node, Point, Visit
from warmturn.cache.index.tree import subtree
from warmturn.cache.pages import Handles
from warmturn.cache.snapshots import thin
from warmturn.cache.state import Shared
from warmturn.core.commands import DEVICE
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass

_FORKS_KEPT = 4  # on one path: those taken most often, then the deepest


class Holdings:
    def __init__(self, shared: Shared) -> None:
        self._layout, self._costs = shared.config.layout, shared.costs
        self._pool, self._tree, self._transfers = shared.pool, shared.tree, shared.transfers
        self._surplus, self._durable = shared.surplus, shared.config.durable_tiers
        self.notices: Notices | None = None
        token_bytes = self._layout.token_bytes[StateClass.FULL]
        self._extent_tokens = max(1, shared.config.object_bytes // max(1, token_bytes))

    def table(self, path: list[Node], end: int) -> Handles:
        """The device's pages for the first `end` positions of `path`, which it must hold."""
        blocks, size = self._layout.blocks(end), self._layout.page_tokens
        table = np.empty((blocks, self._layout.full_columns), np.int64)
        for node in path:
            if node.start >= end:
                break
            first = node.start // size
            pages = node.pages[: blocks - first]
            table[first : first + len(pages)] = pages
        return table

    def hold(self, point: Point, table: Handles) -> None:
        """Hold `point` on the device, sharing from a sequence's `table` the KV that is missing."""
        size = self._layout.page_tokens
        for node, end in self._short(point, DEVICE):
            # The node's last page is replaced if it is only partly filled.
            block = node.reach[DEVICE] // size
            kept = block - node.start // size
            added = self._pool.share(table[block : self._layout.blocks(end)])
            self._pool.drop(node.pages[kept:])
            node.pages = np.concatenate((node.pages[:kept], added))
            node.known = max(node.known, end)
            self._tree.set_reach(node, DEVICE, end)
        self._mark(point, DEVICE, whole=not self._layout.snapshot_kinds)

    def pin(self, lease: Lease, point: Point | None) -> None:
        """Move the lease's pin."""
        for pinned, change in ((lease.pin, -1), (point, 1)):
            if pinned is not None:
                pinned.pins += change
                self._tree.changed[DEVICE][pinned.node] = None
        lease.pin = point

    def thin(self, visit: Visit) -> None:
        """Give up, in each tier, the points on a visit's path that its tip has left behind."""
        points = [point for node in visit.node.path() for point in node.points]
        forks = nlargest(_FORKS_KEPT, ((p.forks, p.position) for p in points if p.forks))
        # The visit may be a fork from the end of a history that will go on too.
        protected = {*visit.anchors, visit.resumed, *(position for _, position in forks)}
        for tier, surplus in enumerate(self._surplus):
            held = [point for point in points if point.held >> tier & 1]
            if surplus.points:
                for point in held:
                    if point.position in protected:
                        surplus.points.pop(point, None)
                held = [point for point in held if point not in surplus.points]
            whole = [point.position for point in held if point.whole >> tier & 1]
            kept = set(thin(whole, visit.length, protected))
            for point in held[:-1]:
                if point.position in kept or (tier == DEVICE and point.pins):
                    continue
                if self._layout.snapshot_kinds and point.whole >> tier & 1:
                    self._give_up(point, tier)
                else:
                    self.drop(point, tier)  # later points keep its KV, so nothing is lost

    def abandon(self, visit: Visit, position: int) -> None:
        """Give up an ended visit's last node, if no prompt shares it past `position`."""
        node = visit.node
        if visit.stop is None or node.visit is not visit or node.parent is None:
            return
        if node.start != position or node.leases or node.children or not position:
            return
        node.abandoned = True
        for tier in range(len(node.reach)):
            for point in [p for p in node.points if p.held >> tier & 1 and not p.pins]:
                self._keep_kv(node, position, tier)
                self._give_up(point, tier)

    def _give_up(self, point: Point, tier: int) -> None:
        """Nobody is expected to resume here. What was saved still stays while there is room."""
        if tier in self._durable:
            self._surplus[tier].points[point] = None
        else:
            self.drop(point, tier)

    def _keep_kv(self, node: Node, position: int, tier: int) -> None:
        """Have a tier go on holding the KV that it has before `position`, whatever goes after."""
        point = self._tree.point(node, position)
        self._mark(point, tier, whole=not self._layout.snapshot_kinds)
        self._surplus[tier].points.pop(point, None)

    def keep_snapshot(self, point: Point, state: Handles, window: Handles) -> None:
        point.state, point.window = state, window
        self._mark(point, DEVICE, whole=True)

    def store(self, point: Point, tier: int, snapshot: bool = True) -> None:
        """Hold `point` in a lower tier, writing only what the tier lacks."""
        self._surplus[tier].points.pop(point, None)
        if short := self._short(point, tier):
            table = None
            if point.held & 1 << DEVICE:
                table = self.table(point.node.path(), point.position)
            for node, end in short:
                self._store_range(node, end, tier, table)
        snapshot = snapshot and bool(point.whole) and self._costs.keeps_window(point.position, tier)
        if snapshot and not point.whole >> tier & 1:
            if not any(blob.wanted for blob in point.blobs):
                records = snapshot_records(point.node, point.position, self._layout)
                point.blobs = tuple(self._transfers.blob(record, point) for record in records)
            for blob in point.blobs:
                pages = point.state if blob.record.kind is StateClass.RECURRENT else point.window
                self._transfers.store(blob, tier, pages)
        self._mark(point, tier, snapshot or not self._layout.snapshot_kinds)

    def drop(self, point: Point, tier: int) -> None:
        self.drop_snapshot(point, tier)
        point.held &= ~(1 << tier)
        self._surplus[tier].points.pop(point, None)
        node: Node | None = point.node
        if not point.held:
            point.node.points.remove(point)
            self._tree.retire(point.node)
        while node is not None and node.parent is not None and not node.branches[tier]:
            needed = next(
                (p.position for p in reversed(node.points) if p.held >> tier & 1), node.start
            )
            self._trim(node, tier, needed)
            node = node.parent if needed == node.start else None

    def drop_snapshot(self, point: Point, tier: int) -> None:
        point.whole &= ~(1 << tier)
        self._note(point, tier)
        if tier != DEVICE:
            for blob in point.blobs:
                self._transfers.release(blob, tier)
        elif point.state is not None and point.window is not None:
            self._pool.drop(point.state)
            self._pool.drop(point.window)
            point.state = point.window = None

    def lose(self, blob: Blob, tier: int, cause: Cause) -> None:
        """Take in that `tier` lacks `blob`: drop what depends on it, and keep what comes before."""
        if not blob.wanted >> tier & 1:
            return
        if isinstance(blob.owner, Point):
            blob.owner.node.losses.setdefault(blob.owner.position, cause)
            self.drop_snapshot(blob.owner, tier)
            return
        home, start = blob.owner, blob.first
        if start:
            self._keep_kv(home, start, tier)
        nodes = list(subtree(home))
        for node in nodes:
            for position in self._resumable(node, tier):
                if position > start:
                    node.losses.setdefault(position, cause)
        for node in nodes:
            for point in [p for p in node.points if p.position > start and p.held >> tier & 1]:
                self.drop(point, tier)

    def _resumable(self, node: Node, tier: int) -> list[int]:
        """Where in a node `tier` can resume. If full KV is enough, the last such place."""
        if self._layout.replay_tokens is None:
            return [point.position for point in node.points if point.whole >> tier & 1]
        return [node.reach[tier]] if node.reach[tier] > node.start else []

    def _short(self, point: Point, tier: int) -> list[tuple[Node, int]]:
        """The nodes whose KV in `tier` stops short of `point`, from the top, and how far to go."""
        short, node, end = [], point.node, point.position
        while node.parent is not None and node.reach[tier] < end:
            short.append((node, end))
            node, end = node.parent, node.start
        return short[::-1]

    def _store_range(self, node: Node, end: int, tier: int, table: Handles | None) -> None:
        if node.extents and not node.extents[0].wanted:
            node.extents.clear()  # it began in an ancestor, which has let it go
        start = node.extents[-1].record.end if node.extents else node.start
        for first in range(start, end, self._extent_tokens):
            last = min(end, first + self._extent_tokens)
            record = extent_record(node, first, last, self._layout)
            node.extents.append(self._transfers.blob(record, node))
        for blob in node.extents:
            record, pages = blob.record, None
            if blob.first >= end:
                break
            if blob.wanted >> tier & 1:
                continue
            if table is not None and record.end <= end:
                size = self._layout.page_tokens
                pages = table[record.start // size : self._layout.blocks(record.end)]
            self._transfers.store(blob, tier, pages)
        self._tree.set_reach(node, tier, end)

    def _trim(self, node: Node, tier: int, end: int) -> None:
        if end >= node.reach[tier]:
            return
        if tier == DEVICE:
            first = node.start // self._layout.page_tokens
            kept = self._layout.blocks(end) - first if end > node.start else 0
            self._pool.drop(node.pages[kept:])
            node.pages = node.pages[:kept]
        else:
            for blob in reversed(node.extents):
                if blob.first < end:
                    break
                self._transfers.release(blob, tier)
            while node.extents and not node.extents[-1].wanted:
                node.extents.pop()
        self._tree.set_reach(node, tier, end)

    def _mark(self, point: Point, tier: int, whole: bool) -> None:
        point.held |= 1 << tier
        point.whole |= whole << tier
        self._note(point, tier)

    def _note(self, point: Point, tier: int) -> None:
        self._tree.changed[tier][point.node] = None
        if self.notices:
            self.notices.changed[point] = None
