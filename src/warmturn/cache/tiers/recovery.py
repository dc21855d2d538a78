"""Rebuilds the tree from the objects that earlier processes left in a tier."""

from warmturn.cache.index.keys import snapshot_records
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.state import Shared
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.ancestry import find_parents
from warmturn.core.commands import Record
from warmturn.core.spec import StateClass


class Recovery:
    """Every key is worked out again from the tokens, so no object is trusted for another path."""

    def __init__(self, tier: int, shared: Shared, holdings: Holdings) -> None:
        self._tier, self._layout = tier, shared.config.layout
        self._tree, self._transfers, self._holdings = shared.tree, shared.transfers, holdings
        self._ends: dict[Record, Node] = {}  # for each range of full KV, a node at or below its end
        self._unused: dict[bytes, Record] = {}

    def run(self, written: dict[Record, float]) -> list[Record]:
        """Index objects, given when each was written. Return those that the tree has no use for."""
        self._unused = {record.key: record for record in written}
        times: dict[Point, float] = {}
        for record, parent in find_parents(filter(self._has_its_size, written)).items():
            before = self._tree.root(record.root) if parent is None else self._ends[parent]
            if record.kind is StateClass.FULL:
                point = self._add_range(record, before)
            else:
                point = self._add_snapshot(record, before)
            if point:
                times[point] = max(written[record], times.get(point, written[record]))
        self._add_visits(times)
        for point in times:
            inner = point is not point.node.points[-1] or point.node.branches[self._tier]
            if inner and not point.whole:
                self._holdings.drop(point, self._tier)
        return list(self._unused.values())

    def _has_its_size(self, record: Record) -> bool:
        return record.nbytes == self._layout.object_bytes(record.kind, record.end - record.start)

    def _add_range(self, record: Record, before: Node) -> Point | None:
        # Another server may have cut these tokens differently, so the tree may have some or all.
        node, first = self._tree.match(before, record.start, record.tokens)
        if first == record.end:
            self._ends[record] = node
            return None
        node = self._tree.extend(node, first, record.tokens[first - record.start :])
        self._ends[record] = node
        blob = self._transfers.blob(self._unused.pop(record.key), node)
        blob.first = first
        self._transfers.adopt(blob, self._tier)
        node.extents.append(blob)
        node.known = record.end
        point = self._tree.point(node, record.end)
        self._holdings.store(point, self._tier, snapshot=False)
        return point

    def _add_snapshot(self, record: Record, before: Node) -> Point | None:
        node = before.holder(record.end)
        keys = [part.key for part in snapshot_records(node, record.end, self._layout)]
        if record.key not in keys or any(key not in self._unused for key in keys):
            return None
        if not all(self._has_its_size(self._unused[key]) for key in keys):
            return None
        point = self._tree.point(node, record.end)
        point.blobs = tuple(self._transfers.blob(self._unused.pop(key), point) for key in keys)
        for blob in point.blobs:
            self._transfers.adopt(blob, self._tier)
        point.whole |= 1 << self._tier
        self._holdings.store(point, self._tier)
        return point

    def _add_visits(self, times: dict[Point, float]) -> None:
        """Each leaf is a history, as recent as the last write that was for it alone.

        Only a leaf may end a visit. A visit that ended at a shared point, such as the system
        prompt's, would make any prompt that passes there look like its next turn.
        """
        visits = []
        for leaf in {point.node: None for point in times if not point.node.children}:
            time = max(times[point] for point in leaf.points)
            visits.append(Visit(leaf, leaf.end, time, stop="restart"))
        for visit in sorted(visits, key=lambda visit: visit.time, reverse=True):
            node: Node | None = visit.node
            onward = None
            while node is not None and node.parent is not None and node.visit is None:
                node.visit, node.onward = visit, onward
                onward, node = node, node.parent
