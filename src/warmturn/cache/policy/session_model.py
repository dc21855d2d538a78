"""What the default policy knows about each session, from which it predicts the session's return."""

from dataclasses import dataclass, field
from enum import IntEnum
from math import inf, log, log2
from weakref import WeakKeyDictionary

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Visit
from warmturn.cache.policy.hazard import LEVELS
from warmturn.cache.policy.return_model import Absence, ReturnModel
from warmturn.cache.policy.rewinds import RewindModel

_FEATURES = 8  # the length of what `_features` returns
_PAUSE = 120.0  # seconds: an absence this long is a pause, in which a person probably took part


class Sequel(IntEnum):
    """What has happened to a history since its last reply."""

    NONE = 0
    SIBLING = 1  # another prompt shared only its beginning
    REWOUND = 2  # a prompt went back into it
    REPLACED = 3  # its client gave the same session id to a quite different prompt
    CONTINUED = 4


@dataclass(slots=True, eq=False)
class SessionStats:
    """What a session had done up to one visit."""

    shared_prefix: int  # the tokens before this are shared with other sessions
    turns: int = 0
    turns_since_pause: int = 0
    # Running means of the logarithms of its absences: by stop reason, of all, and of its pauses.
    gap_by_stop: dict[int, float] = field(default_factory=dict)
    mean_gap: float | None = None
    mean_pause: float | None = None
    sequel: Sequel = Sequel.NONE
    absence: Absence | None = None  # None unless the session is away and may return here


class SessionModel:
    """Owns each visit's `SessionStats`, and the two models that learn from all sessions.

    `returns` predicts when a session comes back, and `rewinds` where on its history it resumes.
    """

    def __init__(self, config: CacheConfig) -> None:
        self._unit_tokens = config.unit_tokens
        self.returns = ReturnModel(_FEATURES)
        self.rewinds = RewindModel()
        self._stats: WeakKeyDictionary[Visit, SessionStats] = WeakKeyDictionary()
        self._stop_levels: dict[str | None, int] = {}

    def request_arrived(
        self, visit: Visit, previous: Visit | None, matched: int, same_session: Visit | None
    ) -> list[Visit]:
        """Learn from a new request. Return the earlier visits whose predictions have changed."""
        stats = SessionStats(shared_prefix=matched)
        self._stats[visit] = stats
        now = visit.last_active
        changed = []
        if previous is not None and (before := self._stats_of(previous)):
            sequel = _sequel(previous, before, visit, matched)
            is_next_turn = sequel is not Sequel.SIBLING
            if is_next_turn:
                self._carry_over(previous, before, stats, now)
                stats.shared_prefix = min(before.shared_prefix, matched)
            if is_next_turn or previous.anchors:
                self._observe_rewind(previous, matched, sequel)
            if is_next_turn or before.sequel is Sequel.NONE:
                self._set_sequel(previous, before, sequel, now)
                changed.append(previous)
            before.shared_prefix = max(before.shared_prefix, matched)
        if same_session is not None:
            replaced = self._stats_of(same_session)
            if replaced and replaced.sequel in (Sequel.NONE, Sequel.SIBLING):
                stats.turns = max(stats.turns, replaced.turns)
                self._set_sequel(same_session, replaced, Sequel.REPLACED, now)
                changed.append(same_session)
        return changed

    def begin_absence(self, visit: Visit, now: float) -> None:
        """Start predicting an ended visit's return, unless its next turn has already come."""
        stats = self._stats_of(visit)
        assert stats is not None
        if stats.sequel is not Sequel.CONTINUED:
            stats.absence = self.returns.begin(visit.last_active, self._features(visit, stats), now)

    def return_rate(self, visit: Visit, now: float) -> tuple[float, float]:
        """Return the expected returns per second of holding a visit's state, and until when."""
        absence = self.absence(visit)
        return self.returns.index(absence, now) if absence else (0.0, inf)

    def absence(self, visit: Visit) -> Absence | None:
        stats = self._stats_of(visit)
        if stats is None:
            # It was found on disk after a restart, so nothing is known but its age.
            stats = SessionStats(shared_prefix=0, absence=Absence(visit.last_active, (0,)))
            self._stats[visit.idle_after or visit] = stats
        return stats.absence

    def _stats_of(self, visit: Visit) -> SessionStats | None:
        # Idle prefill is no turn of its own. Its state is worth what its session's return is.
        return self._stats.get(visit.idle_after or visit)

    def _carry_over(
        self, previous: Visit, before: SessionStats, stats: SessionStats, now: float
    ) -> None:
        """Fill a next turn's `stats` from those of the turn `before`, and the time between them."""
        seconds = 0.0 if previous.is_active else now - previous.last_active
        gap = log(1 + seconds)
        stop = self._stop_level(previous.stop)
        stats.turns = before.turns + 1
        stats.gap_by_stop = before.gap_by_stop.copy()
        stats.gap_by_stop[stop] = _blend(before.gap_by_stop.get(stop), gap, 0.3)
        stats.mean_gap = _blend(before.mean_gap, gap, 0.2)
        if seconds >= _PAUSE:
            stats.mean_pause = _blend(before.mean_pause, gap, 0.3)
            stats.turns_since_pause = 0
        else:
            stats.mean_pause = before.mean_pause
            stats.turns_since_pause = before.turns_since_pause + 1

    def _observe_rewind(self, previous: Visit, matched: int, sequel: Sequel) -> None:
        reply_end = previous.prompt_length + previous.reply_length - 1
        if previous.reply_length > 1 and matched >= reply_end:
            self.rewinds.observe_after_reply()
        elif sequel is not Sequel.SIBLING:
            self.rewinds.observe_distance(previous.prompt_length - 1 - matched)
        elif matched >= min(previous.anchors):
            self.rewinds.observe_at_anchor()

    def _set_sequel(self, visit: Visit, stats: SessionStats, sequel: Sequel, now: float) -> None:
        """End a visit's absence. If the session may still return, begin one with new features."""
        if stats.absence is not None:
            returned = sequel in (Sequel.REWOUND, Sequel.CONTINUED)
            self.returns.end(stats.absence, now, returned)
        stats.sequel = sequel
        stats.absence = None
        if not visit.is_active:
            self.begin_absence(visit, now)

    def _features(self, visit: Visit, stats: SessionStats) -> tuple[int, ...]:
        """Describe a session as small integers. A level of 0 means unknown, where that can be."""
        kind = int(stats.sequel)
        if visit.hints.subagent:
            kind += len(Sequel)
        stop = self._stop_level(visit.stop)
        gap_after_stop = stats.gap_by_stop.get(stop)
        return (
            kind,
            stop,
            0 if gap_after_stop is None else _level(1.5 * gap_after_stop - 1, least=1),
            0 if stats.mean_gap is None else _level(2 * stats.mean_gap - 1, least=1),
            0 if stats.mean_pause is None else _level(2 * (stats.mean_pause - 4), least=1),
            _level(log2(1 + stats.turns_since_pause)),
            _level(log2(1 + stats.turns)),
            _level(log2(1 + visit.reply_length * self._unit_tokens / 16)),
        )

    def _stop_level(self, stop: str | None) -> int:
        """Number the stop reasons as they first appear. Any beyond the limit share one level."""
        levels = self._stop_levels
        if stop not in levels and len(levels) < LEVELS - 1:
            levels[stop] = len(levels)
        return levels.get(stop, LEVELS - 1)


def _sequel(previous: Visit, before: SessionStats, visit: Visit, matched: int) -> Sequel:
    if previous.continued:
        return Sequel.CONTINUED
    own_tokens = previous.prompt_length - before.shared_prefix
    shares_most_of_them = 2 * (matched - before.shared_prefix) > own_tokens
    is_early_edit = visit.edits and 2 * matched < previous.prompt_length
    return Sequel.REWOUND if shares_most_of_them or is_early_edit else Sequel.SIBLING


def _blend(mean: float | None, value: float, weight: float) -> float:
    return value if mean is None else mean + weight * (value - mean)


def _level(value: float, least: int = 0) -> int:
    return min(max(int(value), least), LEVELS - 1)
