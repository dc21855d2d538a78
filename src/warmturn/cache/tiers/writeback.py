"""Keeps the durable tier current, so that a restart or a crash loses little."""

from collections import deque
from math import inf

from warmturn.cache.index.nodes import Blob, Point, Visit
from warmturn.cache.policy.base import Policy
from warmturn.cache.state import Shared
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.request import Cause

_LONGEST_UNSAVED = 30.0  # seconds: a session that never pauses is still saved this often
_BACKLOG = 4096  # turns


class Saver:
    def __init__(self, tier: int, shared: Shared, holdings: Holdings, policy: Policy) -> None:
        self._tier, self._config, self._costs = tier, shared.config, shared.costs
        self._tree, self._transfers = shared.tree, shared.transfers
        self._holdings, self._policy = holdings, policy
        self.unsaved: deque[Visit] = deque(maxlen=_BACKLOG)
        self._credit, self._credited = float(self._config.save_burst), 0.0

    @property
    def wake_time(self) -> float:
        if not self.unsaved:
            return inf
        funded = self._credited + (1 - self._credit) / self._config.save_rate
        return max(funded, self.unsaved[0].time + self._config.save_delay)

    def note(self, visit: Visit, now: float) -> None:
        """A turn has ended."""
        if visit.unsaved_since is None:
            visit.unsaved_since = visit.time
        if visit.time - visit.unsaved_since > _LONGEST_UNSAVED and self._credit > 0:
            self._save(visit, now)
        else:
            self.unsaved.append(visit)

    def save_due(self, now: float) -> None:
        """Save the turns that no next turn has overtaken, while the credit lasts."""
        config = self._config
        self._credit += (now - self._credited) * config.save_rate
        self._credit, self._credited = min(self._credit, config.save_burst), now
        while self.unsaved and self._credit > 0:
            if self.unsaved[0].time + config.save_delay > now:
                return
            if not (visit := self.unsaved.popleft()).continued:
                self._save(visit, now)

    def save_all(self) -> None:
        """Save every point, the most recently used first."""
        self.unsaved.clear()
        nodes = [(node.visit.time, node.end, node) for node in self._tree if node.visit]
        for _, _, node in sorted(nodes, key=lambda entry: entry[:2], reverse=True):
            for point in reversed(node.points):
                if self._is_above(point):
                    self._holdings.store(point, self._tier)

    def save_again(self, vanished: list[Blob]) -> None:
        """These objects are gone, and all that is written after them would be of no use."""
        saved = [
            point
            for node in self._tree
            for point in node.points
            if point.whole >> self._tier & 1 and self._is_above(point)
        ]
        for blob in vanished:
            self._holdings.lose(blob, self._tier, Cause.DAMAGED)
        for point in saved:
            if not point.whole >> self._tier & 1:
                self._holdings.store(point, self._tier)

    def _is_above(self, point: Point) -> bool:
        """Whether a faster tier holds the point."""
        faster = (1 << self._tier) - 1
        return bool(point.held & faster)

    def _save(self, visit: Visit, now: float) -> None:
        visit.unsaved_since = None
        wanted = self._transfers.wanted
        for node in reversed(visit.node.path()):
            for point in reversed(node.points):
                if self._credit > 0 and self._is_worth_saving(point, now):
                    before = wanted[self._tier]
                    self._holdings.store(point, self._tier)
                    self._credit -= wanted[self._tier] - before
        self._holdings.thin(visit)

    def _is_worth_saving(self, point: Point, now: float) -> bool:
        if not self._is_above(point) or point.whole >> self._tier & 1:
            return False
        return self._policy.stores(point, self._tier, self._costs, now)
