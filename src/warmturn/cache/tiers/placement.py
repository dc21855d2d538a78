"""Decides to which lower tier an evicted point is written, if to any."""

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Point
from warmturn.cache.policy.base import Policy
from warmturn.cache.policy.costs import Costs


class Placement:
    """Weighs what a write costs against what it is expected to save. It owns nothing."""

    def __init__(self, config: CacheConfig, policy: Policy, costs: Costs) -> None:
        self._tiers = config.off_device_tiers
        self._policy = policy
        self._costs = costs

    def destination(self, point: Point, source: int, now: float) -> int | None:
        """Return the tier that should get a point which is leaving `source`, or None."""
        below = next((tier for tier in self._tiers if tier > source), None)
        if below is not None and self._policy.is_worth_offloading(point, below, self._costs, now):
            return below
        return None
