"""Adds resume points to tiers and drops them, along with the full KV that they need.

Each tier is a whole prefix cache by itself: where it holds a point, it holds all the full KV before
that point, and it holds no KV that leads to no point.
"""

from bisect import bisect_right
from heapq import nlargest

import numpy as np

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.events import EventLog
from warmturn.cache.index.keys import kv_record, snapshot_records
from warmturn.cache.index.nodes import Node, Point, StoredObject, Visit
from warmturn.cache.index.tree import Tree, subtree
from warmturn.cache.pages import Handles, PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.snapshots import thin
from warmturn.cache.tiers.occupancy import PackedBytes
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import DEVICE, Record
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass

_FORKS_KEPT = 4  # on one path, thinning spares this many: the most often taken, then the deepest


class Residency:
    """Owns which tiers have each node's KV and each point's snapshot, and the pages for those."""

    def __init__(
        self,
        config: CacheConfig,
        tree: Tree,
        pool: PagePool,
        transfers: Transfers,
        costs: Costs,
        events: EventLog | None,
    ) -> None:
        self._layout = config.layout
        self._tree = tree
        self._pool = pool
        self._transfers = transfers
        self._costs = costs
        self._events = events
        self._durable_tiers = config.durable_tiers
        self._needs_snapshots = bool(config.layout.snapshot_kinds)
        self._object_tokens = config.object_tokens
        self._packed_tier = config.packed_tier
        # By tier, the oldest first: points that nobody is expected to resume from. Only a durable
        # tier has any. They are already written, so they stay until their room is needed.
        self.expendable: list[dict[Point, None]] = [{} for _ in config.tier_names]

    # Adding state

    def add_device_kv(self, node: Node, position: int, table: Handles) -> Point:
        """Have the device keep the full KV before `position`, sharing a sequence's pages for it."""
        point = self._tree.point(node, position)
        page_tokens = self._layout.page_tokens
        for short, end in self._nodes_short_of(point, DEVICE):
            # If the node's last page is only partly filled, the sequence's fuller one replaces it.
            first_block = short.kv_end[DEVICE] // page_tokens
            kept = first_block - short.start // page_tokens
            added = self._pool.retain(table[first_block : self._layout.blocks(end)])
            self._pool.release(short.pages[kept:])
            short.pages = np.concatenate((short.pages[:kept], added))
            short.computed_end = max(short.computed_end, end)
            for stored in self._packed_ranges_past(short, short.kv_end[DEVICE]):
                if stored.record.end <= end:
                    self._transfers.share_raw_pages(stored, self._rows_of(stored.record, table))
            self._set_kv_end(short, DEVICE, end)
        self._add(point, DEVICE, has_snapshot=False)
        return point

    def add_device_snapshot(self, point: Point, recurrent: Handles, window: Handles) -> None:
        """Give a point its snapshot. The caller's references to the pages pass to the point."""
        point.recurrent_pages = recurrent
        point.window_pages = window
        for stored in point.snapshot_objects:
            is_recurrent = stored.record.kind is StateClass.RECURRENT
            self._transfers.share_raw_pages(stored, recurrent if is_recurrent else window)
        self._add(point, DEVICE, has_snapshot=True)

    def move_pin(self, old: Point | None, new: Point | None) -> None:
        """Move an allocation's pin, which keeps the KV before a point on the device."""
        if old is not None:
            old.pins -= 1
            self._tree.dirty[DEVICE][old.node] = None
        if new is not None:
            new.pins += 1
            self._tree.dirty[DEVICE][new.node] = None

    def offload(self, point: Point, tier: int) -> None:
        """Add `point` to a lower tier, writing only what the tier lacks."""
        self._offload_kv(point, tier)
        with_snapshot = bool(point.resume_tiers) and self._costs.is_snapshot_worth_offloading(
            point.position, tier
        )
        if with_snapshot and tier not in point.resume_tiers:
            self._offload_snapshot(point, tier)
        self._add(point, tier, with_snapshot)

    def adopt_kv(
        self, node: Node, record: Record, first: int, tier: int, packed_bytes: PackedBytes
    ) -> Point:
        """Index a range that an earlier process left in `tier`. It ends where `node` does."""
        stored = self._transfers.object_for(record, node, first)
        self._transfers.occupancy.adopt(stored, tier, packed_bytes.get(record.key))
        node.kv_objects.append(stored)
        node.computed_end = record.end
        point = self._tree.point(node, record.end)
        self._offload_kv(point, tier)  # nothing is written, as the tier has all of it
        self._add(point, tier, has_snapshot=False)
        return point

    def adopt_snapshot(
        self, node: Node, records: list[Record], tier: int, packed_bytes: PackedBytes
    ) -> Point:
        """Index the parts of a snapshot that an earlier process left in `tier`."""
        point = self._tree.point(node, records[0].end)
        point.snapshot_objects = tuple(self._transfers.object_for(part, point) for part in records)
        for stored in point.snapshot_objects:
            self._transfers.occupancy.adopt(stored, tier, packed_bytes.get(stored.record.key))
        self._offload_kv(point, tier)  # nothing is written, as the tier has all of it
        self._add(point, tier, has_snapshot=True)
        return point

    def device_table(self, path: list[Node], end: int) -> Handles:
        """Return the block table for the first `end` positions of a path that is on the device."""
        blocks = self._layout.blocks(end)
        page_tokens = self._layout.page_tokens
        table = np.empty((blocks, self._layout.full_columns), np.int64)
        for node in path:
            if node.start >= end:
                break
            first = node.start // page_tokens
            pages = node.pages[: blocks - first]
            table[first : first + len(pages)] = pages
        return table

    def largest_object_lacking(self, point: Point, tier: int) -> int:
        """Return the size of the largest existing object of KV that `tier` lacks for `point`."""
        nodes = (node for node, _ in self._nodes_short_of(point, tier))
        objects = (stored for node in nodes for stored in node.kv_objects)
        sizes = (stored.record.nbytes for stored in objects if tier not in stored.wanted)
        return max(sizes, default=0)

    # Dropping state

    def drop(self, point: Point, tier: int) -> None:
        """Remove `point` from a tier, along with the full KV that no other point there needs."""
        self.drop_snapshot(point, tier)
        point.kv_tiers = point.kv_tiers.minus(tier)
        self.expendable[tier].pop(point, None)
        if not point.kv_tiers:
            self._tree.remove_point(point)
        # Cut the KV back towards the root, as far as the next point or branch that needs it.
        node = point.node
        while node.parent is not None and not node.children_with_kv[tier]:
            needed = _last_point_in(node, tier)
            if needed < node.kv_end[tier]:
                self._release_kv(node, tier, needed)
                self._set_kv_end(node, tier, needed)
            if needed > node.start:
                break
            node = node.parent

    def drop_snapshot(self, point: Point, tier: int) -> None:
        """Remove a point's snapshot from a tier, which goes on holding the KV before the point."""
        point.resume_tiers = point.resume_tiers.minus(tier)
        self._changed(point, tier)
        if tier != DEVICE:
            for stored in point.snapshot_objects:
                self._transfers.unwant(stored, tier)
        elif point.recurrent_pages is not None and point.window_pages is not None:
            for stored in point.snapshot_objects:
                self._transfers.pack_if_shared(stored)
            self._pool.release(point.recurrent_pages)
            self._pool.release(point.window_pages)
            point.recurrent_pages = None
            point.window_pages = None

    def discard(self, point: Point) -> None:
        """Drop a point that has proved useless, unless another prompt has made use of it."""
        if not point.pins and not point.forks:
            for tier in sorted(point.kv_tiers):
                self._expend(point, tier)

    def thin(self, visit: Visit) -> None:
        """In each tier, drop the points on a visit's path that are too dense for their age."""
        points = [point for node in visit.node.path() for point in node.points]
        forks = [(point.forks, point.position) for point in points if point.forks]
        # The hit is protected since it may be the end of another history, which will go on too.
        protected = {*visit.anchors, visit.hit_position}
        protected.update(position for _, position in nlargest(_FORKS_KEPT, forks))
        for tier, expendable in enumerate(self.expendable):
            in_tier = [point for point in points if tier in point.kv_tiers]
            if expendable:
                for point in in_tier:
                    if point.position in protected:
                        expendable.pop(point, None)
                in_tier = [point for point in in_tier if point not in expendable]
            resumable = [point.position for point in in_tier if tier in point.resume_tiers]
            kept = set(thin(resumable, visit.prompt_length, protected))
            for point in in_tier[:-1]:
                if point.position in kept or (tier == DEVICE and point.pins):
                    continue
                if self._needs_snapshots and tier in point.resume_tiers:
                    self._expend(point, tier)
                else:
                    self.drop(point, tier)  # a later point keeps its KV, so nothing is lost

    def abandon(self, visit: Visit, position: int) -> None:
        """Drop an ended visit's state past `position`, where a next turn has rewritten its tokens.

        Nothing is dropped unless that state is a leaf which no other request has used since.
        """
        node = visit.node
        if visit.is_active or node.visit is not visit or node.parent is None:
            return
        if node.start != position or node.ref_count or node.children or not position:
            return
        node.abandoned = True
        for tier in range(len(node.kv_end)):
            in_tier = [point for point in node.points if tier in point.kv_tiers]
            for point in in_tier:
                if not point.pins:
                    self._keep_kv_before(node, position, tier)
                    self._expend(point, tier)

    def lose(self, stored: StoredObject, tier: int, cause: Cause) -> None:
        """Handle the loss of an object from `tier`: drop the points that depend on it.

        The KV before it is kept. The lost positions are noted, to explain a later miss.
        """
        if tier not in stored.wanted:
            return
        if isinstance(stored.owner, Point):
            stored.owner.node.losses.setdefault(stored.owner.position, cause)
            self.drop_snapshot(stored.owner, tier)
            return
        start = stored.first
        if start:
            self._keep_kv_before(stored.owner, start, tier)
        nodes = list(subtree(stored.owner))
        for node in nodes:
            for position in self._resume_positions(node, tier):
                if position > start:
                    node.losses.setdefault(position, cause)
        for node in nodes:
            for point in node.points.copy():
                if point.position > start and tier in point.kv_tiers:
                    self.drop(point, tier)

    def forget_losses(self, leaf: Node, position: int) -> None:
        """A path has been computed again up to `position`, so old losses explain no new miss."""
        for node in leaf.path():
            if node.start < position:
                node.abandoned = False
            if node.losses:
                node.losses = {
                    lost: cause for lost, cause in node.losses.items() if lost > position
                }

    # Helpers

    def _expend(self, point: Point, tier: int) -> None:
        """Drop a point that nobody should need. A durable tier keeps it while there is room."""
        if tier in self._durable_tiers:
            self.expendable[tier][point] = None
        else:
            self.drop(point, tier)

    def _keep_kv_before(self, node: Node, position: int, tier: int) -> None:
        """Add a point without a snapshot, so that the KV before it outlasts the later points."""
        point = self._tree.point(node, position)
        self._add(point, tier, has_snapshot=False)
        self.expendable[tier].pop(point, None)

    def _resume_positions(self, node: Node, tier: int) -> list[int]:
        """Return where in `node` a tier can resume. If full KV is enough, only the last place."""
        if self._layout.replay_tokens is None:
            return [point.position for point in node.points if tier in point.resume_tiers]
        return [node.kv_end[tier]] if node.kv_end[tier] > node.start else []

    def _nodes_short_of(self, point: Point, tier: int) -> list[tuple[Node, int]]:
        """Return, from the top, each node whose KV in `tier` must grow for `point`, and how far."""
        short = []
        node = point.node
        end = point.position
        while node.parent is not None and node.kv_end[tier] < end:
            short.append((node, end))
            end = node.start
            node = node.parent
        short.reverse()
        return short

    def _offload_kv(self, point: Point, tier: int) -> None:
        self.expendable[tier].pop(point, None)
        short = self._nodes_short_of(point, tier)
        if not short:
            return
        table = None
        if DEVICE in point.kv_tiers:
            table = self.device_table(point.node.path(), point.node.kv_end[DEVICE])
        for node, end in short:
            self._offload_range(node, end, tier, table)

    def _offload_range(self, node: Node, end: int, tier: int, table: Handles | None) -> None:
        """Write a node's KV up to `end`: from the device's `table`, or else from another tier."""
        if node.kv_objects and not node.kv_objects[0].wanted:
            node.kv_objects.clear()  # the first began in an ancestor, which has dropped it
        start = node.kv_objects[-1].record.end if node.kv_objects else node.start
        while start < end:
            record = kv_record(node, start, self._range_end(node, start, end), self._layout)
            node.kv_objects.append(self._transfers.object_for(record, node))
            start = record.end
        for stored in node.kv_objects:
            if stored.first >= end:
                break
            if tier in stored.wanted:
                continue
            pages = None
            if table is not None and stored.record.end <= node.kv_end[DEVICE]:
                pages = self._rows_of(stored.record, table)
            self._transfers.want(stored, tier, pages)
        self._set_kv_end(node, tier, end)

    def _range_end(self, node: Node, start: int, end: int) -> int:
        """Return where to end a stored range of a node's KV: never among an image's tags."""
        tokens = node.tokens[start - node.start : end - node.start]
        length = min(len(tokens), self._object_tokens)
        length = self._tree.cut_before(tokens, length) or self._tree.cut_after(tokens, length)
        return start + length

    def _rows_of(self, record: Record, table: Handles) -> Handles:
        """Return the rows of a path's block table that hold a range of its full KV."""
        return table[record.start // self._layout.page_tokens : self._layout.blocks(record.end)]

    def _packed_ranges_past(self, node: Node, position: int) -> list[StoredObject]:
        """Return the packed tier's ranges of a node's full KV that end after `position`."""
        if self._packed_tier is None:
            return []
        first = bisect_right(node.kv_objects, position, key=lambda stored: stored.record.end)
        return [stored for stored in node.kv_objects[first:] if self._packed_tier in stored.wanted]

    def _offload_snapshot(self, point: Point, tier: int) -> None:
        if not any(stored.wanted for stored in point.snapshot_objects):
            records = snapshot_records(point.node, point.position, self._layout)
            point.snapshot_objects = tuple(
                self._transfers.object_for(record, point) for record in records
            )
        for stored in point.snapshot_objects:
            is_recurrent = stored.record.kind is StateClass.RECURRENT
            pages = point.recurrent_pages if is_recurrent else point.window_pages
            self._transfers.want(stored, tier, pages)

    def _release_kv(self, node: Node, tier: int, end: int) -> None:
        """Release the pages or objects that hold only a node's KV after `end`."""
        if tier == DEVICE:
            for stored in self._packed_ranges_past(node, end):
                self._transfers.pack_if_shared(stored)
            kept = 0
            if end > node.start:
                kept = self._layout.blocks(end) - node.start // self._layout.page_tokens
            self._pool.release(node.pages[kept:])
            node.pages = node.pages[:kept]
            return
        for stored in reversed(node.kv_objects):
            if stored.first < end:
                break
            self._transfers.unwant(stored, tier)
        while node.kv_objects and not node.kv_objects[-1].wanted:
            node.kv_objects.pop()

    def _set_kv_end(self, node: Node, tier: int, end: int) -> None:
        had_kv = node.kv_end[tier] > node.start
        has_kv = end > node.start
        node.kv_end[tier] = end
        if has_kv != had_kv and node.parent is not None:
            node.parent.children_with_kv[tier] += 1 if has_kv else -1
            self._tree.dirty[tier][node.parent] = None

    def _add(self, point: Point, tier: int, has_snapshot: bool) -> None:
        point.kv_tiers = point.kv_tiers.plus(tier)
        if has_snapshot or not self._needs_snapshots:
            point.resume_tiers = point.resume_tiers.plus(tier)
        self._changed(point, tier)

    def _changed(self, point: Point, tier: int) -> None:
        self._tree.dirty[tier][point.node] = None
        if self._events:
            self._events.point_changed(point)


def _last_point_in(node: Node, tier: int) -> int:
    """Return the position of a node's last point in `tier`, or the node's start if it has none."""
    for point in reversed(node.points):
        if tier in point.kv_tiers:
            return point.position
    return node.start
