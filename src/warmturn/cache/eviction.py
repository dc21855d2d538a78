"""Keeps every tier within its budget, in the order that the policy gives."""

from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from warmturn.cache.index.nodes import Node, Point
from warmturn.cache.policy.base import Policy
from warmturn.cache.state import Shared
from warmturn.cache.tiers.prefetch import Prefetcher
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.commands import DEVICE


class Ranking:
    """One tier's nodes by score. Only those that changed or expired are scored again."""

    def __init__(self, tier: int, changed: dict[Node, None], policy: Policy, slot: int) -> None:
        """`slot` tells its entries in `Node.ranks` from other rankings'."""
        self._tier, self._changed, self._policy, self._slot = tier, changed, policy, slot
        self._serials = count()
        self._limit = 256
        # An entry is outdated once its node has another serial.
        self._order: list[tuple[float, int, int, Point]] = []
        self._expiry: list[tuple[float, int, Node]] = []

    def lowest(self, now: float) -> Point | None:
        while self._expiry and self._expiry[0][0] <= now:
            _, serial, node = heappop(self._expiry)
            if node.ranks.get(self._slot) == serial:
                self._changed[node] = None
        for node in self._changed:
            self._rank(node, now)
        self._changed.clear()
        if len(self._order) + len(self._expiry) > self._limit:
            self._compact()
        while self._order:
            _, _, serial, point = self._order[0]
            if point.node.ranks.get(self._slot) == serial:
                return point
            heappop(self._order)
        return None

    @property
    def lowest_score(self) -> float:
        return self._order[0][0]

    def _rank(self, node: Node, now: float) -> None:
        choice = self._policy.choose(node, self._tier, now) if node.points else None
        if choice is None:
            node.ranks.pop(self._slot, None)
            return
        node.ranks[self._slot] = serial = next(self._serials)
        heappush(self._order, (choice.score, -choice.point.position, serial, choice.point))
        if choice.expires < inf:
            heappush(self._expiry, (choice.expires, serial, node))

    def _compact(self) -> None:
        self._order = [e for e in self._order if e[3].node.ranks.get(self._slot) == e[2]]
        self._expiry = [e for e in self._expiry if e[2].ranks.get(self._slot) == e[1]]
        heapify(self._order)
        heapify(self._expiry)
        self._limit = 256 + 4 * (len(self._order) + len(self._expiry))


class Evictor:
    def __init__(
        self, shared: Shared, holdings: Holdings, policy: Policy, prefetcher: Prefetcher
    ) -> None:
        self._pool, self._transfers, self._costs = shared.pool, shared.transfers, shared.costs
        self._holdings, self._policy, self._prefetcher = holdings, policy, prefetcher
        self._surplus = shared.surplus
        self._rankings = [
            Ranking(tier, nodes, policy, tier) for tier, nodes in enumerate(shared.tree.changed)
        ]

    def make_room(self, pages: int, now: float) -> None:
        """Evict until `pages` are free or will be when their stores end, if that can be done."""
        while self._pool.free + self._pool.leaving < pages and self._evict(DEVICE, now):
            pass

    def store_ahead(self, pages: int, now: float, price: float = inf) -> None:
        """Free `pages` ahead of need, from finished requests whose score is under `price`."""
        while self._pool.free + self._pool.leaving < pages:
            point = self._rankings[DEVICE].lowest(now)
            if point is None or point.node.visit is None or point.node.visit.stop is None:
                return
            if self._rankings[DEVICE].lowest_score > price:
                return
            self._evict(DEVICE, now)

    def price(self, now: float) -> float:
        """The score of what the device would give up next."""
        ranking = self._rankings[DEVICE]
        return 0.0 if ranking.lowest(now) is None else ranking.lowest_score

    def claim(self, pages: int, now: float) -> bool:
        """Free `pages` at once, giving up stores if they stand in the way."""
        if self._pool.free < pages:
            self.make_room(pages, now)
            if self._pool.free + self._pool.leaving >= pages:
                self._transfers.revoke_stores(pages)
        return self._pool.free >= pages

    def fit_lower_tiers(self, now: float) -> None:
        transfers = self._transfers
        for tier in range(1, len(self._rankings)):
            self._shed_surplus(tier)
            while transfers.wanted[tier] > transfers.capacity[tier] and self._evict(tier, now):
                self._shed_surplus(tier)

    def _shed_surplus(self, tier: int) -> None:
        """Surplus is worth less than anything else in the folder, other models' files too."""
        transfers, surplus = self._transfers, self._surplus[tier]
        room = transfers.capacity[tier] - surplus.foreign_bytes
        while transfers.wanted[tier] + surplus.stray_bytes > room:
            if transfers.delete_stray(tier):
                continue
            if not surplus.points:
                return
            self._holdings.drop(next(iter(surplus.points)), tier)

    def _evict(self, tier: int, now: float) -> bool:
        point = self._rankings[tier].lowest(now)
        if point is None:
            return False
        below = tier + 1
        if below < len(self._rankings) and self._policy.stores(point, below, self._costs, now):
            self._holdings.store(point, below)
            if tier == DEVICE and point.node.visit and not point.node.branches[tier]:
                self._prefetcher.watch(point.node.visit, now)
        if tier == DEVICE and point.pins:
            self._holdings.drop_snapshot(point, tier)
        else:
            self._holdings.drop(point, tier)
        return True
