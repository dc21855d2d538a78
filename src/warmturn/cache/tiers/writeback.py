"""Keeps the durable tier up to date, so that a restart or a crash loses little."""

from collections import deque
from math import inf
from weakref import WeakKeyDictionary

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Point, StoredObject, Visit
from warmturn.cache.index.tree import Tree
from warmturn.cache.policy.base import Policy
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.residency import Residency
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.request import Cause

_LONGEST_UNSAVED = 30.0  # seconds: a session that never pauses is still saved this often
_BACKLOG = 4096  # turns


class Writeback:
    """Owns the ended turns that one durable tier still lacks, and the budget for writing them.

    A turn is saved after a short delay, and not at all if its next turn comes first, since saving
    that one covers both.
    """

    def __init__(
        self,
        tier: int,
        config: CacheConfig,
        tree: Tree,
        residency: Residency,
        transfers: Transfers,
        policy: Policy,
        costs: Costs,
    ) -> None:
        self._tier = tier
        self._config = config
        self._tree = tree
        self._residency = residency
        self._transfers = transfers
        self._policy = policy
        self._costs = costs
        self._unsaved: deque[Visit] = deque(maxlen=_BACKLOG)
        # When the oldest unsaved turn of each visit's history ended.
        self._unsaved_since: WeakKeyDictionary[Visit, float] = WeakKeyDictionary()
        # A token bucket of bytes, and when it was last refilled. A save may take it below zero.
        self._credit = float(config.save_burst)
        self._refilled_at = 0.0

    @property
    def wake_time(self) -> float:
        if not self._unsaved:
            return inf
        has_credit_at = self._refilled_at + (1 - self._credit) / self._config.save_rate
        return max(has_credit_at, self._unsaved[0].last_active + self._config.save_delay)

    def turn_continued(self, previous: Visit, visit: Visit) -> None:
        """`visit` is the next turn after `previous`, and takes over what that left unsaved."""
        if previous in self._unsaved_since:
            self._unsaved_since[visit] = self._unsaved_since[previous]

    def turn_ended(self, visit: Visit, now: float) -> None:
        since = self._unsaved_since.setdefault(visit, visit.last_active)
        if visit.last_active - since > _LONGEST_UNSAVED and self._credit > 0:
            self._save(visit, now)
        else:
            self._unsaved.append(visit)

    def save_due(self, now: float) -> None:
        """Save the turns whose delay has passed with no next turn, while the credit lasts."""
        config = self._config
        earned = (now - self._refilled_at) * config.save_rate
        self._credit = min(self._credit + earned, config.save_burst)
        self._refilled_at = now
        while self._unsaved and self._credit > 0:
            if self._unsaved[0].last_active + config.save_delay > now:
                return
            visit = self._unsaved.popleft()
            if not visit.continued:
                self._save(visit, now)

    def save_all(self) -> None:
        """Save every point, whatever the credit. The most recently used go first."""
        self._unsaved.clear()
        recency = {node: (node.visit.last_active, node.end) for node in self._tree if node.visit}
        for node in sorted(recency, key=recency.__getitem__, reverse=True):
            for point in reversed(node.points):
                if self._is_in_faster_tier(point):
                    self._residency.offload(point, self._tier)

    def replace_vanished(self, vanished: list[StoredObject]) -> None:
        """Write again the points that needed these objects, which something else has deleted.

        Otherwise every later turn of their histories would be saved on top of a gap.
        """
        saved = [
            point
            for node in self._tree
            for point in node.points
            if self._tier in point.resume_tiers and self._is_in_faster_tier(point)
        ]
        for stored in vanished:
            self._residency.lose(stored, self._tier, Cause.DAMAGED)
        for point in saved:
            if self._tier not in point.resume_tiers:
                self._residency.offload(point, self._tier)

    def _save(self, visit: Visit, now: float) -> None:
        self._unsaved_since.pop(visit, None)
        wanted_bytes = self._transfers.occupancy.wanted_bytes
        for node in reversed(visit.node.path()):
            for point in reversed(node.points):
                if self._credit > 0 and self._is_worth_saving(point, now):
                    before = wanted_bytes[self._tier]
                    self._residency.offload(point, self._tier)
                    self._credit -= wanted_bytes[self._tier] - before
        self._residency.thin(visit)

    def _is_worth_saving(self, point: Point, now: float) -> bool:
        if self._tier in point.resume_tiers or not self._is_in_faster_tier(point):
            return False
        return self._policy.is_worth_offloading(point, self._tier, self._costs, now)

    def _is_in_faster_tier(self, point: Point) -> bool:
        return bool(point.kv_tiers.faster_than(self._tier))
