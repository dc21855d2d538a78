"""Rebuilds the tree from the objects that an earlier process left in a tier."""

from warmturn.cache.holdings import Holdings
from warmturn.cache.keys import extent_record, snapshot_records
from warmturn.cache.nodes import Node, Point, Visit
from warmturn.cache.shared import Shared
from warmturn.commands import Record
from warmturn.spec import StateClass


class Recovery:
    """Every key is worked out again from the tokens, so no object is trusted for another path."""

    def __init__(self, tier: int, shared: Shared, holdings: Holdings) -> None:
        self._tier, self._layout = tier, shared.config.layout
        self._tree, self._transfers, self._holdings = shared.tree, shared.transfers, holdings
        # By key: a range of full KV, and a node at or below its end.
        self._ranges: dict[bytes, tuple[Record, Node]] = {}
        self._unused: dict[bytes, Record] = {}

    def run(self, written: dict[Record, float]) -> list[Record]:
        """Index objects, given when each was written. Return those that belong nowhere."""
        self._unused = {record.key: record for record in written}
        times: dict[Point, float] = {}
        for record in sorted(written, key=lambda r: (r.kind is not StateClass.FULL, r.start)):
            add = self._add_range if record.kind is StateClass.FULL else self._add_snapshot
            if record.key in self._unused and (point := add(record)):
                times[point] = max(written[record], times.get(point, written[record]))
        for point, time in sorted(times.items(), key=lambda entry: entry[1], reverse=True):
            node, visit = point.node, Visit(point.node, point.position, time, stop="restart")
            while node.parent is not None and node.visit is None:
                node.visit, node = visit, node.parent
        for point in times:
            inner = point is not point.node.points[-1] or point.node.branches[self._tier]
            if inner and not point.whole:
                self._holdings.drop(point, self._tier)
        return list(self._unused.values())

    def _locate(self, record: Record, position: int) -> Node | None:
        if position == 0:
            return self._tree.root(record.root)
        parent, node = self._ranges.get(record.parent, (None, None))
        if parent is None or node is None or not parent.start < position <= parent.end:
            return None
        return node.holder(position)

    def _add_range(self, record: Record) -> Point | None:
        node = self._locate(record, record.start)
        if node is None or not 0 < len(record.tokens) == record.end - record.start:
            return None
        node, matched = self._tree.match(node, record.start, record.tokens)
        if matched > record.start:
            return None  # another process has cut the same tokens differently
        node = self._tree.extend(node, record.start, record.tokens)
        if extent_record(node, record.start, record.end, self._layout).key != record.key:
            return None
        blob = self._transfers.blob(self._unused.pop(record.key), node)
        self._transfers.adopt(blob, self._tier)
        node.extents.append(blob)
        node.known = record.end
        self._ranges[record.key] = (record, node)
        point = self._tree.point(node, record.end)
        self._holdings.store(point, self._tier, snapshot=False)
        return point

    def _add_snapshot(self, record: Record) -> Point | None:
        node = self._locate(record, record.end)
        if node is None or node.parent is None:
            return None
        keys = [part.key for part in snapshot_records(node, record.end, self._layout)]
        if not keys or any(key not in self._unused for key in keys):
            return None
        point = self._tree.point(node, record.end)
        point.blobs = tuple(self._transfers.blob(self._unused.pop(key), point) for key in keys)
        for blob in point.blobs:
            self._transfers.adopt(blob, self._tier)
        point.whole |= 1 << self._tier
        self._holdings.store(point, self._tier)
        return point
