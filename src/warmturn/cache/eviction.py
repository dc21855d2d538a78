"""Keeps every local tier within its budget. A remote store does its own eviction.

The next victim in a tier is the point with the lowest score from the policy, and of equal scores
the one at the highest token position. `policy/value.py` has the default policy's score, under which
the points of waiting and running requests normally go last. A victim is offloaded to the tier below
if the policy finds that worthwhile, and is then dropped.

Any point whose eviction would free bytes can be a victim. But a running sequence pins its latest
point on the device, and a pinned point loses only its snapshot, never the KV before it.

Eviction runs when a sequence needs pages, or a lower tier is over its budget. With a lower tier, it
also runs ahead of need, to keep some of the device's pages free (`CacheManager.take_commands`).

A durable tier first deletes what is worth nothing. That is the files that the tree does not use
(orphans), and then the points that were thinned out or rewritten (expendable points).
"""

from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from warmturn.cache.index.nodes import Node, Point
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.base import Policy
from warmturn.cache.tiers.placement import Placement
from warmturn.cache.tiers.prefetch import Prefetcher
from warmturn.cache.tiers.residency import Residency
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import DEVICE

_LEAST_HEAP_LIMIT = 256  # entries


class Ranking:
    """Owns one tier's heap of nodes by score. Only changed or expired nodes are scored again.

    Outdated entries are left in the heaps, and skipped when they come up. An entry is outdated once
    its node has another serial number.
    """

    def __init__(self, tier: int, dirty: dict[Node, None], policy: Policy, key: int) -> None:
        """`key` tells this ranking's entries in `Node.rank_serials` from those of others."""
        self._tier = tier
        self._dirty = dirty
        self._policy = policy
        self._key = key
        self._serials = count()
        self._by_score: list[tuple[float, int, int, Point]] = []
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
            score, _, serial, point = self._by_score[0]
            if point.node.rank_serials.get(self._key) == serial:
                return point, score
            heappop(self._by_score)
        return None

    def _score(self, node: Node, now: float) -> None:
        victim = self._policy.choose_victim(node, self._tier, now) if node.points else None
        if victim is None:
            node.rank_serials.pop(self._key, None)
            return
        serial = next(self._serials)
        node.rank_serials[self._key] = serial
        heappush(self._by_score, (victim.score, -victim.point.position, serial, victim.point))
        if victim.expires < inf:
            heappush(self._by_expiry, (victim.expires, serial, node))

    def _drop_outdated(self) -> None:
        self._by_score = [
            (score, tie_break, serial, point)
            for score, tie_break, serial, point in self._by_score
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


class Evictor:
    """Owns a `Ranking` for each local tier, and evicts in its order."""

    def __init__(
        self,
        tree: Tree,
        pool: PagePool,
        residency: Residency,
        transfers: Transfers,
        prefetcher: Prefetcher,
        policy: Policy,
        placement: Placement,
    ) -> None:
        self._pool = pool
        self._residency = residency
        self._transfers = transfers
        self._prefetcher = prefetcher
        self._policy = policy
        self._placement = placement
        self._rankings = [
            Ranking(tier, dirty, policy, key=tier) for tier, dirty in enumerate(tree.dirty)
        ]

    def free_soon(self, pages: int, now: float) -> None:
        """Evict until `pages` are free or will be once their offloads end, if that is possible."""
        while self._pool.free + self._pool.freeing < pages:
            if not self._evict(DEVICE, now):
                return

    def free_now(self, pages: int, now: float) -> bool:
        """Free `pages` at once, revoking offloads if need be. Return whether that was possible."""
        if self._pool.free < pages:
            self.free_soon(pages, now)
            if self._pool.free + self._pool.freeing >= pages:
                self._transfers.revoke_offloads(pages)
        return self._pool.free >= pages

    def free_ahead(self, pages: int, now: float, max_score: float = inf) -> None:
        """Like `free_soon`, but for pages that nothing needs yet.

        It stops at a point that a waiting or running request uses, or that scores over `max_score`.
        """
        while self._pool.free + self._pool.freeing < pages:
            lowest = self._rankings[DEVICE].lowest(now)
            if lowest is None:
                return
            point, score = lowest
            visit = point.node.visit
            if visit is None or visit.is_active or score > max_score:
                return
            self._evict(DEVICE, now)

    def next_victim_score(self, now: float) -> float:
        """Return the score of what the device would evict next, or 0 if it has nothing."""
        lowest = self._rankings[DEVICE].lowest(now)
        return 0.0 if lowest is None else lowest[1]

    def fit_lower_tiers(self, now: float) -> None:
        """Evict from each lower tier until it is within its budget, the fastest tier first."""
        transfers = self._transfers
        for tier in range(DEVICE + 1, len(self._rankings)):
            self._delete_worthless(tier)
            while transfers.wanted_bytes[tier] > transfers.capacity[tier]:
                if not self._evict(tier, now):
                    break
                self._delete_worthless(tier)

    def _delete_worthless(self, tier: int) -> None:
        """Delete orphans and expendable points while the tier is full.

        Other models' files count towards being full here, so that those outlast worthless files.
        """
        transfers = self._transfers
        orphans = transfers.orphans[tier]
        expendable = self._residency.expendable[tier]
        room = transfers.capacity[tier] - orphans.foreign_bytes
        while transfers.wanted_bytes[tier] + orphans.size > room:
            if transfers.delete_orphan(tier):
                continue
            if not expendable:
                return
            self._residency.drop(next(iter(expendable)), tier)

    def _evict(self, tier: int, now: float) -> bool:
        """Evict one point. Return whether there was one."""
        lowest = self._rankings[tier].lowest(now)
        if lowest is None:
            return False
        point, _ = lowest
        below = self._placement.destination(point, tier, now)
        if below is not None:
            self._residency.offload(point, below)
            node = point.node
            if tier == DEVICE and node.visit and not node.children_with_kv[DEVICE]:
                self._prefetcher.offloaded(node.visit, now)
        if tier == DEVICE and point.pins:
            self._residency.drop_snapshot(point, tier)  # a running sequence needs its KV
        else:
            self._residency.drop(point, tier)
        return True
