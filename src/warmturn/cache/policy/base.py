"""What the cache asks of an eviction policy, and the baseline policy that goes by age alone."""

from abc import ABC, abstractmethod
from math import inf
from typing import NamedTuple

from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.policy.costs import Costs
from warmturn.core.commands import DEVICE


class Victim(NamedTuple):
    """The point that a node would lose first. The lowest score in a tier is evicted next."""

    score: float
    point: Point
    expires: float = inf  # when the score must be computed again, even if the node is unchanged


class ExpectedReturn(NamedTuple):
    """When to load a session ahead of its next turn, and the score that it will have then."""

    time: float
    score: float
    position: int  # where it will probably resume


class Policy(ABC):
    """Scores resume points. A policy reads the tree, and never changes it.

    Only `choose_victim` must be implemented. By default a policy learns nothing, offloads every
    victim to the tier below, and prefetches nothing.
    """

    @abstractmethod
    def choose_victim(self, node: Node, tier: int, now: float) -> Victim | None:
        """Return the lowest-scoring point of `node` that `is_evictable` in `tier`, if any."""

    def request_arrived(
        self, visit: Visit, previous: Visit | None, matched: int, same_session: Visit | None
    ) -> list[Visit]:
        """Learn from a new request. Return the earlier visits whose scores it has changed.

        `previous` is the latest visit that shares `matched` tokens with it. `same_session` is the
        latest visit for which the client gave the same session id.
        """
        return []

    def request_ended(self, visit: Visit) -> None:  # noqa: B027
        """Learn from a request that has ended."""

    def is_worth_offloading(self, point: Point, tier: int, costs: Costs, now: float) -> bool:
        """Whether to write a point, which a faster tier has, to `tier`."""
        return True

    def prefers_packing(self, raw_score: float, packed_score: float, overhead: float) -> bool:
        """Whether to make room by packing one point, and not by evicting a packed one.

        For each byte that is freed, unpacking costs `overhead` times as much as that eviction.
        """
        return True

    def return_chance(self, point: Point, seconds: float, now: float) -> float:
        """Return the chance that some prompt passes through `point` in the next `seconds`."""
        return 1.0

    def expected_return(self, visit: Visit, now: float) -> ExpectedReturn | None:
        """Say when a session that is leaving the device will be back, if that can be predicted."""
        return None


class LruPolicy(Policy):
    """Evicts the least recently used history first, from its end backwards."""

    def choose_victim(self, node: Node, tier: int, now: float) -> Victim | None:
        visit = node.visit
        assert visit is not None
        score = inf if visit.is_active else visit.last_active
        for point in reversed(node.points):
            if is_evictable(point, tier):
                return Victim(score, point)
        return None


def is_evictable(point: Point, tier: int) -> bool:
    """Whether evicting `point` would take anything out of `tier`."""
    if tier == DEVICE and point.pins:
        # A running sequence needs the KV before the point, but not the point's snapshot.
        return point.recurrent_pages is not None
    return tier in point.kv_tiers
