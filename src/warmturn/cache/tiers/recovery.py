"""Rebuilds the tree from the objects that earlier processes left in a durable tier."""

from typing import NamedTuple

from warmturn.cache.index.keys import snapshot_records
from warmturn.cache.index.nodes import Node, Point
from warmturn.cache.index.tree import Tree
from warmturn.cache.tiers.occupancy import PackedBytes
from warmturn.cache.tiers.residency import Residency
from warmturn.core.ancestry import find_parents
from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass


class Recovered(NamedTuple):
    leaves: dict[Node, float]  # each ends a history, with the time of the last write for it
    unused: list[Record]  # the objects that the tree has no use for


class Recovery:
    """One pass over a tier's objects.

    Every key is computed again from the tokens, so no object can be mistaken for another path's.
    """

    def __init__(
        self, tier: int, packed_bytes: PackedBytes, layout: Layout, tree: Tree, residency: Residency
    ) -> None:
        self._tier = tier
        self._packed_bytes = packed_bytes
        self._layout = layout
        self._tree = tree
        self._residency = residency
        self._end_nodes: dict[Record, Node] = {}  # for each range of KV: a node at or below its end
        self._unused: dict[bytes, Record] = {}

    def run(self, written: dict[Record, float]) -> Recovered:
        """Index the objects, given when each was written."""
        self._unused = {record.key: record for record in written}
        times: dict[Point, float] = {}
        for record, parent in find_parents(filter(self._has_right_size, written)).items():
            before = self._tree.root(record.root) if parent is None else self._end_nodes[parent]
            if record.kind is StateClass.FULL:
                point = self._add_range(record, before)
            else:
                point = self._add_snapshot(record, before)
            if point:
                times[point] = max(written[record], times.get(point, written[record]))
        leaves = {}
        for point in times:
            node = point.node
            if not node.children and node not in leaves:
                leaves[node] = max(times[leaf_point] for leaf_point in node.points)
        self._drop_needless(list(times))
        return Recovered(leaves, list(self._unused.values()))

    def _has_right_size(self, record: Record) -> bool:
        return record.nbytes == self._layout.object_bytes(record.kind, record.end - record.start)

    def _add_range(self, record: Record, before: Node) -> Point | None:
        # Another server may have cut these tokens differently, so the tree may have some or all.
        node, first = self._tree.match(before, record.start, record.tokens)
        if first == record.end:
            self._end_nodes[record] = node
            return None
        node = self._tree.extend(node, first, record.tokens[first - record.start :])
        self._end_nodes[record] = node
        del self._unused[record.key]
        return self._residency.adopt_kv(node, record, first, self._tier, self._packed_bytes)

    def _add_snapshot(self, record: Record, before: Node) -> Point | None:
        """Add the snapshot that `record` is a part of, if all its parts are there."""
        node = before.ancestor_at(record.end)
        keys = [part.key for part in snapshot_records(node, record.end, self._layout)]
        if record.key not in keys or any(key not in self._unused for key in keys):
            return None
        if not all(self._has_right_size(self._unused[key]) for key in keys):
            return None
        parts = [self._unused.pop(key) for key in keys]
        return self._residency.adopt_snapshot(node, parts, self._tier, self._packed_bytes)

    def _drop_needless(self, points: list[Point]) -> None:
        """Drop the points that only marked the end of a range, where a later point keeps its KV."""
        for point in points:
            node = point.node
            is_last = point is node.points[-1] and not node.children_with_kv[self._tier]
            if not is_last and not point.resume_tiers:
                self._residency.drop(point, self._tier)
