"""Orders one tier's resume points by the policy's scores."""

from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from warmturn.cache.index.nodes import Node, Point
from warmturn.cache.policy.base import Policy
from warmturn.cache.working_set import WorkingSet

_LEAST_HEAP_LIMIT = 256  # entries
# The score that is reported for a held point. It is finite, so that it can be weighed by a cost.
HELD_SCORE = 1e30


class Ranking:
    """Owns one tier's heap of nodes by score. Only changed or expired nodes are scored again.

    Outdated entries are left in the heaps, and skipped when they come up. An entry is outdated once
    its node has another serial number.
    """

    def __init__(
        self,
        tier: int,
        dirty: dict[Node, None],
        policy: Policy,
        key: int,
        working_set: WorkingSet | None = None,
    ) -> None:
        """`key` tells this ranking's entries in `Node.rank_serials` from those of others."""
        self._tier = tier
        self._dirty = dirty
        self._policy = policy
        self._key = key
        self._working_set = working_set
        self._serials = count()
        self._by_score: list[tuple[bool, float, int, int, Point]] = []
        self._by_expiry: list[tuple[float, int, Node]] = []
        self._heap_limit = _LEAST_HEAP_LIMIT

    def lowest(self, now: float) -> tuple[Point, float] | None:
        """Return the next victim and its score, or None if nothing can be evicted."""
        while self._by_expiry and self._by_expiry[0][0] <= now:
            _, serial, node = heappop(self._by_expiry)
            if node.rank_serials.get(self._key) == serial:
                self._dirty[node] = None
        for node in self._dirty:
            self._score(node, now)
        self._dirty.clear()
        if len(self._by_score) + len(self._by_expiry) > self._heap_limit:
            self._drop_outdated()
        while self._by_score:
            is_held, score, _, serial, point = self._by_score[0]
            if point.node.rank_serials.get(self._key) == serial:
                return point, HELD_SCORE if is_held else score
            heappop(self._by_score)
        return None

    def _score(self, node: Node, now: float) -> None:
        victim = self._policy.choose_victim(node, self._tier, now) if node.points else None
        if victim is None:
            node.rank_serials.pop(self._key, None)
            return
        serial = next(self._serials)
        node.rank_serials[self._key] = serial
        score, point, expires = victim
        held_until = self._working_set.spared_until(point, self._tier) if self._working_set else now
        is_held = held_until > now
        heappush(self._by_score, (is_held, score, -point.position, serial, point))
        if is_held:
            expires = min(expires, held_until)
        if expires < inf:
            heappush(self._by_expiry, (expires, serial, node))

    def _drop_outdated(self) -> None:
        self._by_score = [
            (is_held, score, tie_break, serial, point)
            for is_held, score, tie_break, serial, point in self._by_score
            if point.node.rank_serials.get(self._key) == serial
        ]
        self._by_expiry = [
            (expires, serial, node)
            for expires, serial, node in self._by_expiry
            if node.rank_serials.get(self._key) == serial
        ]
        heapify(self._by_score)
        heapify(self._by_expiry)
        self._heap_limit = _LEAST_HEAP_LIMIT + 4 * (len(self._by_score) + len(self._by_expiry))
