"""The default policy: one order for all classes, by expected compute saved per byte and second."""

from collections.abc import Iterator
from math import inf

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import FORK_MEMORY, Node, Point, Visit
from warmturn.cache.policy.base import Choice, Due, Policy, evictable
from warmturn.cache.policy.costs import Costs
from warmturn.cache.policy.session_model import Sessions
from warmturn.core.commands import DEVICE
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass

_WANTED = 1000.0  # the rate of return of a request that is already here
_TURNS, _TURN_SECONDS = 10, 30.0  # what a session that returns is taken to go on for
_LIKELY = 0.5  # the chance of a return within one age bucket that makes a session due


class ValuePolicy(Policy):
    """A point saves the tokens back to the point before it, for the returns that land on it.

    It costs its snapshot and, if it is the last on its branch, the full KV that only it needs.
    Tokens count alike at any depth: weighting them by attention's cost favours long histories, and
    recomputes more tokens in all.
    """

    def __init__(self, config: CacheConfig) -> None:
        self.sessions = Sessions(config)
        self.weigh(config.layout)

    def weigh(self, layout: Layout) -> None:
        """Take the sizes of state from this layout."""
        self._layout, self._token_bytes = layout, layout.token_bytes[StateClass.FULL]

    def arrive(
        self, visit: Visit, previous: Visit | None, matched: int, last: Visit | None
    ) -> list[Visit]:
        return self.sessions.arrive(visit, previous, matched, last)

    def finish(self, visit: Visit) -> None:
        self.sessions.finish(visit, visit.time)

    def choose(self, node: Node, tier: int, now: float) -> Choice | None:
        lowest, victim, expires = inf, None, inf
        for point, following, saved, size in self._stakes(node, tier):
            # A point that frees nothing is a place to which KV can be trimmed, when it is the last.
            if size and evictable(point, tier):
                rate, until = self.demand(point, following, now)
                expires = min(expires, until)
                if (score := rate * saved / size) <= lowest:
                    lowest, victim = score, point
        return None if victim is None else Choice(lowest, victim, expires)

    def demand(self, point: Point, following: int | None, now: float) -> tuple[float, float]:
        """Uses of a point for each second that it is held, and until when that is so."""
        visit = point.node.visit
        assert visit is not None
        rate, expires = (_WANTED, inf) if visit.stop is None else self.sessions.rate(visit, now)
        if rate:
            rewinds, anchored = self._shares(visit, point.position, following)
            # An anchor serves a session for many turns, which outweighs the wait for the next.
            rate = rate * rewinds + anchored * _TURNS / (1 / rate + _TURNS * _TURN_SECONDS)
        if point.forks:
            rate += point.popularity(now) / FORK_MEMORY
            expires = min(expires, now + max(FORK_MEMORY, now - point.forked_at) / 2)
        return rate, expires

    def chance(self, point: Point, following: int | None, now: float) -> float:
        """That a point is used at all, if it is kept."""
        visit = point.node.visit
        assert visit is not None
        absence = self.sessions.absence(visit)
        returns = self.sessions.returns.chance(absence, now) if absence else visit.stop is None
        rewinds, anchored = self._shares(visit, point.position, following)
        return returns * (rewinds + anchored * _TURNS) + point.popularity(now)

    def stores(self, point: Point, tier: int, costs: Costs, now: float) -> bool:
        above = (point.held & (1 << tier) - 1).bit_length() - 1
        for candidate, following, saved, size in self._stakes(point.node, above):
            if candidate is point:
                gain = costs.compute(point.position - saved, point.position)
                return self.chance(point, following, now) * gain >= costs.write(size, tier)
        return False

    def due(self, visit: Visit, now: float) -> Due | None:
        absence = self.sessions.absence(visit)
        peak = absence and self.sessions.returns.peak(absence, now, _LIKELY)
        if not peak:
            return None
        size = visit.length * self._token_bytes + self._layout.snapshot_bytes(visit.length)
        reply = visit.reply if self.sessions.rewinds.reply_share >= _LIKELY else 0
        return Due(peak[0], peak[1] * visit.length / size, visit.length - 1 + reply)

    def _shares(self, visit: Visit, position: int, following: int | None) -> tuple[float, float]:
        """The shares of a visit's returns that land on a point: by rewinds, and as an anchor."""
        rewinds, tip = self.sessions.rewinds, visit.length - 1
        share = rewinds.within(tip - position)
        if following is not None:
            share -= rewinds.within(tip - following) if position <= tip else share
        for anchor in visit.anchors:
            if position <= anchor < (following or inf):
                return share, rewinds.anchor_share
        return share, 0.0

    def _stakes(self, node: Node, tier: int) -> Iterator[tuple[Point, int | None, int, int]]:
        """Each point of a node, the next one's position, the tokens saved and the bytes held."""
        held = [point for point in node.points if point.held >> tier & 1]
        if not held:
            return
        layout, replay = self._layout, self._layout.replay_tokens
        resume, kept = _before(node, tier)
        followers = [*(point.position for point in held[1:]), _after(node, tier)]
        frees_kv = not node.branches[tier] and not (tier == DEVICE and held[-1].pins)
        for point, following in zip(held, followers, strict=True):
            at, whole = point.position, point.whole >> tier & 1
            size = layout.snapshot_bytes(at) if whole else 0
            saved = at - resume if whole else 0
            if frees_kv and point is held[-1]:
                size += max(1, (at - kept) * self._token_bytes)
                if replay is not None:
                    saved = max(0, (at if whole else at - replay) - max(resume, kept - replay))
            elif replay is not None:
                saved = min(saved, replay)
            yield point, following, saved, size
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
