"""Eviction by value: the point that saves the least computation for its memory goes first.

    score = expected uses per second * tokens that one use saves / bytes that the point holds

- The uses come from what `session_model.py` has learned: how soon the point's session will return,
  and how likely it is to resume at this point and not at another. Forks add to them: those are
  other prompts that have diverged from the path at this point.
- The tokens saved are those between the point and the resume point before it.
- The bytes are its snapshot and, if it is the last point on its branch, the full KV that only it
  needs. So one score ranks all three classes of state.

A model with window KV but no recurrent state can resume without a snapshot, by replaying some
tokens over the full KV. Its snapshots then save only that replay.

Tokens count alike at any depth. Weighting them by the cost of attention favours long histories, and
recomputes more tokens overall.
"""

from collections.abc import Iterator
from math import inf

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import FORK_MEMORY, Node, Point, Visit
from warmturn.cache.policy.base import ExpectedReturn, Policy, Victim, is_evictable
from warmturn.cache.policy.costs import Costs
from warmturn.cache.policy.session_model import SessionModel
from warmturn.core.commands import DEVICE
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass

_ACTIVE_RATE = 1000.0  # the uses per second that a waiting or running request counts for
# A session that returns is assumed to go on for this many turns, of this many seconds each.
_TURNS = 10
_TURN_SECONDS = 30.0
_LIKELY = 0.5  # the probability from which a prefetch counts on something happening
# The assumed probability that a tool call comes back with other white space or argument order.
_CALL_REWRITTEN = 0.25

# A point, the position of the next point on its path, the tokens it saves, and the bytes it holds.
_Stake = tuple[Point, int | None, int, int]


class ValuePolicy(Policy):
    """Owns the model of sessions, and turns its predictions into scores."""

    def __init__(self, config: CacheConfig) -> None:
        self.model = SessionModel(config)
        self.use_sizes(config.layout)

    def use_sizes(self, layout: Layout) -> None:
        """Take the sizes of KV and snapshots from this layout."""
        self._layout = layout
        self._token_bytes = layout.token_bytes[StateClass.FULL]

    def request_arrived(
        self, visit: Visit, previous: Visit | None, matched: int, same_session: Visit | None
    ) -> list[Visit]:
        return self.model.request_arrived(visit, previous, matched, same_session)

    def request_ended(self, visit: Visit) -> None:
        self.model.begin_absence(visit, visit.last_active)

    def choose_victim(self, node: Node, tier: int, now: float) -> Victim | None:
        victim = None
        lowest = inf
        expires = inf
        for point, following, saved, size in self._stakes(node, tier):
            # Evicting a point that frees no bytes would gain nothing.
            if not size or not is_evictable(point, tier):
                continue
            rate, valid_until = self.use_rate(point, following, now)
            expires = min(expires, valid_until)
            score = rate * saved / size
            if score <= lowest:
                lowest = score
                victim = point
        return None if victim is None else Victim(lowest, victim, expires)

    def is_worth_offloading(self, point: Point, tier: int, costs: Costs, now: float) -> bool:
        source = max(point.kv_tiers.faster_than(tier))
        for candidate, following, saved, size in self._stakes(point.node, source):
            if candidate is point:
                if size == self._layout.snapshot_bytes(point.position):
                    # Only the snapshot is at stake. Earlier ones may have left this tier already,
                    # and a prompt would fall back on those wherever they are.
                    saved = min(saved, point.position - _previous_resume_position(point))
                seconds_saved = costs.compute(point.position - saved, point.position)
                expected_gain = self.expected_uses(point, following, now) * seconds_saved
                return expected_gain >= costs.write(size, tier)
        return False

    def return_chance(self, point: Point, seconds: float, now: float) -> float:
        visit = point.node.visit
        assert visit is not None
        return min(1.0, self._chance(visit, now, seconds) + point.popularity(now))

    def prefers_packing(self, raw_score: float, packed_score: float, overhead: float) -> bool:
        return raw_score * overhead <= packed_score

    def expected_return(self, visit: Visit, now: float) -> ExpectedReturn | None:
        absence = self.model.absence(visit)
        peak = None if absence is None else self.model.returns.peak(absence, now, _LIKELY)
        if peak is None:
            return None
        time, rate = peak
        length = visit.prompt_length
        size = length * self._token_bytes + self._layout.snapshot_bytes(length)
        position = length - 1
        if self.model.rewinds.after_reply >= _LIKELY:
            position += visit.reply_length
        return ExpectedReturn(time, rate * length / size, position)

    def use_rate(self, point: Point, following: int | None, now: float) -> tuple[float, float]:
        """Return a point's expected uses per second held, and until when that estimate holds."""
        visit = point.node.visit
        assert visit is not None
        if visit.is_active:
            rate, expires = _ACTIVE_RATE, inf
        else:
            rate, expires = self.model.return_rate(visit, now)
        if rate:
            by_rewind, by_anchor = self._landing_chances(visit, point.position, following)
            # An anchor is used in each of the session's turns. It is held while the session is
            # away, and for the length of those turns.
            anchor_uses = by_anchor * _TURNS
            anchor_seconds = 1 / rate + _TURNS * _TURN_SECONDS
            rate = rate * by_rewind + anchor_uses / anchor_seconds
        if point.forks:
            rate += point.popularity(now) / FORK_MEMORY
            expires = min(expires, now + max(FORK_MEMORY, now - point.forked_at) / 2)
        return rate, expires

    def expected_uses(self, point: Point, following: int | None, now: float) -> float:
        """Return how often a point would be used if it were kept for good."""
        visit = point.node.visit
        assert visit is not None
        returns = self._chance(visit, now, inf)
        by_rewind, by_anchor = self._landing_chances(visit, point.position, following)
        return returns * (by_rewind + by_anchor * _TURNS) + point.popularity(now)

    def _chance(self, visit: Visit, now: float, seconds: float) -> float:
        """Return the chance that a visit's session is back within `seconds`."""
        if absence := self.model.absence(visit):
            return self.model.returns.chance(absence, now, seconds)
        return 1.0 if visit.is_active else 0.0

    def _landing_chances(
        self, visit: Visit, position: int, following: int | None
    ) -> tuple[float, float]:
        """Return the chances that a session's next turn resumes from the point at `position`.

        It does if it diverges between that point and the `following` one. The first chance is for
        an ordinary next turn or a rewind (a prompt that goes back into its own history), and the
        second for a prompt that goes back to an anchor.
        """
        rewinds = self.model.rewinds
        last = visit.prompt_length - 1
        by_rewind = rewinds.within(last - position)
        if following is not None:
            if position <= last:
                by_rewind -= rewinds.within(last - following)
            elif position == visit.call_boundary:
                by_rewind *= _CALL_REWRITTEN
            else:
                by_rewind = 0.0  # of the other points inside the reply, only the last is ever used
        end = inf if following is None else following
        for anchor in visit.anchors:
            if position <= anchor < end:
                return by_rewind, rewinds.at_anchor
        return by_rewind, 0.0

    def _stakes(self, node: Node, tier: int) -> Iterator[_Stake]:
        """Yield what would be lost and freed by evicting each of a node's points from `tier`."""
        points = [point for point in node.points if tier in point.kv_tiers]
        if not points:
            return
        replay = self._layout.replay_tokens
        # Without a point, a prompt would resume at `fallback`, and KV would stay up to `kv_kept`.
        fallback, kv_kept = _above(node, tier)
        followers: list[int | None] = [point.position for point in points[1:]]
        followers.append(_next_resume_position(node, tier))
        last = points[-1]
        # The point before a tool call is seldom used, and goes before the end of its reply does.
        # So the end is valued as if that point were not there.
        call_boundary = node.visit.call_boundary if node.visit else None
        last_frees_kv = not node.children_with_kv[tier] and not (tier == DEVICE and last.pins)
        for point, following in zip(points, followers, strict=True):
            position = point.position
            resumes = tier in point.resume_tiers
            size = self._layout.snapshot_bytes(position) if resumes else 0
            saved = position - fallback if resumes else 0
            if last_frees_kv and point is last:
                size += max(1, (position - kv_kept) * self._token_bytes)
                if replay is not None:
                    # Such a model can also resume from full KV alone, by replaying some tokens.
                    with_point = position if resumes else position - replay
                    without_point = max(fallback, kv_kept - replay)
                    saved = max(0, with_point - without_point)
            elif replay is not None:
                saved = min(saved, replay)  # the KV stays, so the snapshot only saves the replay
            yield point, following, saved, size
            kv_kept = position
            if resumes and position != call_boundary:
                fallback = position


def _above(node: Node, tier: int) -> tuple[int, int]:
    """Return the nearest resume position above `node`, and how far others keep the KV above it."""
    kv_kept = None
    while node.parent is not None:
        node = node.parent
        if kv_kept is None and node.children_with_kv[tier] > 1:
            kv_kept = node.end
        for point in reversed(node.points):
            if kv_kept is None and tier in point.kv_tiers:
                kv_kept = point.position
            if tier in point.resume_tiers:
                return point.position, kv_kept or 0
    return 0, kv_kept or 0


def _previous_resume_position(point: Point) -> int:
    """Return the nearest position before `point` at which any tier can resume."""
    node = point.node
    while node.parent is not None:
        for earlier in reversed(node.points):
            if earlier.position < point.position and earlier.resume_tiers:
                return earlier.position
        node = node.parent
    return 0


def _next_resume_position(node: Node, tier: int) -> int | None:
    """Return the nearest resume position below `node`, on the path of its latest visit."""
    while node.children_with_kv[tier] and node.visited_child is not None:
        node = node.visited_child
        for point in node.points:
            if tier in point.resume_tiers:
                return point.position
    return None
