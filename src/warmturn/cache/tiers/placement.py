"""Decides to which lower tier an evicted point is written, if to any.

A point normally goes to the next tier down. But if a slower tier would take it as well, all that
the nearer one adds is a quicker load, and only if the session returns before that tier has evicted
it again. When this is not worth the write, the point skips the nearer tier. It is then not written
at all if the slower tier has it already, as the disk often does.
"""

from math import exp, inf

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Point
from warmturn.cache.policy.base import Policy
from warmturn.cache.policy.costs import Costs
from warmturn.core.spec import StateClass

# A point's pages stay in use until it is written, and a request may be waiting for them. So a write
# that skips a tier may take at most this fraction of `CacheConfig.patience`.
_LONGEST_WRITE = 1 / 8


class _Turnover:
    """Measures how long a tier keeps what is written to it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._has_evicted = False
        # The mean age of its bytes, if each write displaces a random part of them, and as of when.
        self._age = 0.0
        self._written_at: float | None = None

    def seconds(self, now: float) -> float:
        """Return about how long a new write will stay. That is for good, until the tier is full."""
        if not self._has_evicted or self._written_at is None:
            return inf
        return self._age + now - self._written_at

    def wrote(self, size: int, now: float) -> None:
        if self._written_at is not None:
            self._age += now - self._written_at
        self._age *= exp(-size / self._capacity)
        self._written_at = now

    def evicted(self) -> None:
        self._has_evicted = True


class Placement:
    """Weighs what a write costs against what it is expected to save.

    It owns a measure of how long each tier keeps its state.
    """

    def __init__(self, config: CacheConfig, policy: Policy, costs: Costs) -> None:
        self._config = config
        self._policy = policy
        self._costs = costs
        self._turnovers = {
            tier: _Turnover(config.lower[tier - 1].capacity) for tier in config.off_device_tiers
        }

    def destination(self, point: Point, source: int, now: float) -> int | None:
        """Return the tier that should get a point which is leaving `source`, or None."""
        if source in self._turnovers:
            self._turnovers[source].evicted()
        below = [tier for tier in self._turnovers if tier > source]
        if not below:
            return None
        tier = below[0]
        if not self._policy.is_worth_offloading(point, tier, self._costs, now):
            return None
        if len(below) > 1 and self._should_skip(point, tier, below[1], now):
            tier = below[1]
        self._turnovers[tier].wrote(self._bytes_lacking(point, tier), now)
        return tier

    def _should_skip(self, point: Point, near: int, far: int, now: float) -> bool:
        """Whether a point should go to the `far` tier without passing through the `near` one."""
        costs = self._costs
        near_bytes = self._bytes_lacking(point, near)
        far_bytes = self._bytes_lacking(point, far)
        if far_bytes * costs.load[far].seconds > _LONGEST_WRITE * self._config.patience:
            return False
        chance = self._policy.return_chance(point, self._turnovers[near].seconds(now), now)
        slower_by = max(0.0, costs.load[far].seconds - costs.load[near].seconds)  # for each byte
        # What skipping is expected to cost: a slower load, and perhaps a further write to `far`.
        cost = chance * near_bytes * slower_by
        if not self._policy.is_worth_offloading(point, far, costs, now):
            cost += costs.write(far_bytes, far)  # it would not have gone that far otherwise
        elif far not in point.resume_tiers:
            # It would have, unless a next turn had come first and taken a newer snapshot.
            cost += chance * costs.write(self._config.layout.snapshot_bytes(point.position), far)
        return cost < costs.write(near_bytes, near)

    def _bytes_lacking(self, point: Point, tier: int) -> int:
        """Return how much of a point's snapshot, and of the full KV before it, `tier` lacks."""
        layout = self._config.layout
        node = point.node
        while node.parent is not None and node.kv_end[tier] == node.start:
            node = node.parent
        size = max(0, point.position - node.kv_end[tier]) * layout.token_bytes[StateClass.FULL]
        if point.resume_tiers and tier not in point.resume_tiers:
            size += layout.snapshot_bytes(point.position)
        return size
