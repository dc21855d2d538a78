"""What eviction asks of a policy, and the baseline that answers by age alone."""

from math import inf
from typing import NamedTuple

from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.policy.costs import Costs
from warmturn.core.commands import DEVICE


class Choice(NamedTuple):
    """The point that a node would give up first. The lowest score in a tier goes first."""

    score: float
    point: Point
    expires: float = inf  # when the score must be worked out again


class Due(NamedTuple):
    """When to load a session ahead of its return, and the score that it will have then."""

    time: float
    score: float
    position: int  # where it will probably resume


class Policy:
    """Least recently used, from the tip of a history back, with every victim sent a tier down."""

    def arrive(
        self, visit: Visit, previous: Visit | None, matched: int, last: Visit | None
    ) -> list[Visit]:
        """A request came, sharing `matched` tokens with `previous`. `last` had its session id.

        Return the visits that must be ranked again.
        """
        return []

    def finish(self, visit: Visit) -> None:
        """A request ended."""

    def choose(self, node: Node, tier: int, now: float) -> Choice | None:
        assert node.visit is not None
        for point in reversed(node.points):
            if evictable(point, tier):
                return Choice(inf if node.visit.stop is None else node.visit.time, point)
        return None

    def stores(self, point: Point, tier: int, costs: Costs, now: float) -> bool:
        """Whether a point is worth writing to `tier`."""
        return True

    def due(self, visit: Visit, now: float) -> Due | None:
        """When to bring back a session that has left the device, if its return can be foreseen."""
        return None


def evictable(point: Point, tier: int) -> bool:
    """A running request pins the KV before its latest point, but not that point's snapshot."""
    if tier == DEVICE and point.pins:
        return point.state is not None
    return bool(point.held >> tier & 1)
