"""The default policy: one order for all classes, by expected compute saved per byte and second."""

from collections.abc import Iterator
from math import inf

from warmturn.cache.config import CacheConfig
from warmturn.cache.costs import Costs
from warmturn.cache.nodes import FORK_MEMORY, Node, Point, Visit
from warmturn.cache.policy import Choice, Due, Policy, evictable
from warmturn.cache.sessions import Sessions
from warmturn.commands import DEVICE
from warmturn.spec import StateClass

_WANTED = 1000.0  # the rate of return of a request that is already here
_LIKELY = 0.5  # the chance of a return within one age bucket that makes a session due


class ValuePolicy(Policy):
    """A point saves the tokens back to the point before it, for the returns that land on it.

    It costs its snapshot and, if it is the last on its branch, the full KV that only it needs.
    """

    def __init__(self, config: CacheConfig) -> None:
        self._config, self._layout = config, config.layout
        self._token_bytes = self._layout.token_bytes[StateClass.FULL]
        self.sessions = Sessions(config)

    def arrive(self, visit: Visit, previous: Visit | None, matched: int) -> list[Visit]:
        return self.sessions.arrive(visit, previous, matched)

    def finish(self, visit: Visit) -> None:
        self.sessions.finish(visit, visit.time)

    def choose(self, node: Node, tier: int, now: float) -> Choice | None:
        visit = node.visit
        assert visit is not None
        if not any(evictable(point, tier) for point in node.points):
            return None
        rate, expires = self.rate(visit, now)
        lowest, victim = inf, None
        for point, share, saved, size in self._stakes(node, tier):
            uses = rate * share
            if point.forks:
                uses += point.popularity(now) / FORK_MEMORY
                expires = min(expires, now + max(FORK_MEMORY, now - point.forked_at) / 2)
            score = uses * saved / size
            if score <= lowest and evictable(point, tier):
                lowest, victim = score, point
        return None if victim is None else Choice(lowest, victim, expires)

    def rate(self, visit: Visit, now: float) -> tuple[float, float]:
        """Returns for each second that a visit's state is held, and until when that is so."""
        return (_WANTED, inf) if visit.stop is None else self.sessions.rate(visit, now)

    def stores(self, point: Point, tier: int, costs: Costs, now: float) -> bool:
        visit = point.node.visit
        assert visit is not None
        absence = self.sessions.absence(visit)
        chance = self.sessions.returns.chance(absence, now) if absence else visit.stop is None
        above = max(above for above in range(tier) if point.held >> above & 1)
        for candidate, share, saved, size in self._stakes(point.node, above):
            if candidate is point:
                uses = chance * share + point.popularity(now)
                return uses * saved * costs.prefill.cost > size * costs.load[tier].cost
        return False

    def due(self, visit: Visit, now: float) -> Due | None:
        absence = self.sessions.absence(visit)
        time = absence and self.sessions.returns.peak(absence, now, _LIKELY)
        if not time:
            return None
        size = visit.length * self._token_bytes + self._layout.snapshot_bytes(visit.length)
        rate, _ = self.sessions.rate(visit, time + 1e-3)
        return Due(time, rate * self._config.work(0, visit.length) / size)

    def share(self, visit: Visit, position: int, following: int | None) -> float:
        """Of a visit's returns, those that resume at `position` if the next point is `following`."""
        rewinds, tip = self.sessions.rewinds, visit.length - 1
        share = rewinds.within(tip - position)
        if following is not None and position <= tip:
            share -= rewinds.within(tip - following)
        elif following is not None:
            share = 0.0
        if any(position <= at < (following or inf) for at in visit.anchors):
            share += rewinds.anchor_share
        return share

    def _stakes(self, node: Node, tier: int) -> Iterator[tuple[Point, float, float, int]]:
        """For each point of a node: its share of returns, the work it saves, the bytes it holds."""
        layout, visit, work = self._layout, node.visit, self._config.work
        assert visit is not None
        replay = layout.replay_tokens
        held = [point for point in node.points if point.held >> tier & 1]
        resume, kept = _before(node, tier)
        for index, point in enumerate(held):
            at, whole = point.position, point.whole >> tier & 1
            following = held[index + 1].position if index + 1 < len(held) else _after(node, tier)
            size = layout.snapshot_bytes(at) if whole else 0
            saved = work(resume, at) if whole else 0.0
            if (
                point is held[-1]
                and not node.branches[tier]
                and not (tier == DEVICE and point.pins)
            ):
                size += (at - kept) * self._token_bytes
                if replay is not None:
                    saved = work(max(resume, kept - replay), at if whole else at - replay)
            elif replay is not None:
                saved = min(saved, work(max(0, at - replay), at))
            if size:
                yield point, self.share(visit, at, following), max(0.0, saved), size
            elif not (tier == DEVICE and point.pins):
                # It frees nothing, and is kept as a place to which KV can be trimmed.
                yield point, 1.0, inf, 1
            resume, kept = at if whole else resume, at


def _before(node: Node, tier: int) -> tuple[int, int]:
    """Above a node: the nearest resume point, and how far other points keep the KV."""
    kept = None
    while node.parent is not None:
        node = node.parent
        if kept is None and node.branches[tier] > 1:
            kept = node.end
        for point in reversed(node.points):
            if kept is None and point.held >> tier & 1:
                kept = point.position
            if point.whole >> tier & 1:
                return point.position, kept or 0
    return 0, kept or 0


def _after(node: Node, tier: int) -> int | None:
    """Below a node, on its latest visit's path: the nearest resume point."""
    while node.branches[tier] and node.onward is not None:
        node = node.onward
        for point in node.points:
            if point.whole >> tier & 1:
                return point.position
    return None
