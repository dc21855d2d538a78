"""Links requests into sessions, and says what is known of each one that is away."""

from dataclasses import dataclass, field
from enum import IntEnum
from math import inf, log, log2

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Visit
from warmturn.cache.policy.hazard import LEVELS
from warmturn.cache.policy.return_model import Absence, ReturnModel
from warmturn.cache.policy.rewinds import RewindModel

_TRAITS = 8
_PAUSE = 120.0  # seconds: an absence this long is a pause, in which a person probably took part


class Branch(IntEnum):
    """What has happened to a history since its last reply."""

    OPEN = 0
    SIBLING = 1  # another prompt shared its head
    REWOUND = 2  # a prompt went back into it
    LEFT = 3  # its client said that a quite different prompt is the same session
    CONTINUED = 4


@dataclass(slots=True, eq=False)
class History:
    """What a session has done up to one visit."""

    floor: int  # the tokens before this are not the session's own
    turns: int = 0
    # Running means of the logarithms of its absences: by stop reason, of all, and of its pauses.
    gaps: dict[int, float] = field(default_factory=dict)
    mean_gap: float | None = None
    mean_pause: float | None = None
    run: int = 0  # turns since its last pause
    branch: Branch = Branch.OPEN
    absence: Absence | None = None


class Sessions:
    def __init__(self, config: CacheConfig) -> None:
        self._config = config
        self.returns, self.rewinds = ReturnModel(_TRAITS), RewindModel()
        self._stops: dict[str | None, int] = {}

    def arrive(
        self, visit: Visit, previous: Visit | None, matched: int, last: Visit | None
    ) -> list[Visit]:
        """Take in a new request. Return the earlier visits whose outlook it has changed."""
        visit.history = history = History(matched)
        changed = []
        if previous is not None and previous.history is not None:
            before, now = previous.history, visit.time
            own = previous.length - before.floor
            branch = Branch.CONTINUED
            if not previous.continued:
                rewound = 2 * (matched - before.floor) > own or (
                    visit.edits and 2 * matched < previous.length
                )
                branch = Branch.REWOUND if rewound else Branch.SIBLING
            if branch is not Branch.SIBLING:
                self._follow(previous, visit)
                history.floor = min(before.floor, matched)
            if branch is not Branch.SIBLING or previous.anchors:
                self._observe_rewind(previous, matched, branch)
            if branch is not Branch.SIBLING or before.branch is Branch.OPEN:
                self._change(previous, branch, now)
                changed.append(previous)
            before.floor = max(before.floor, matched)
        if last and last.history and last.history.branch <= Branch.SIBLING:
            history.turns = max(history.turns, last.history.turns)
            self._change(last, Branch.LEFT, visit.time)
            changed.append(last)
        return changed

    def finish(self, visit: Visit, now: float) -> None:
        history = visit.history
        assert history is not None
        if history.branch is not Branch.CONTINUED:
            history.absence = self.returns.begin(visit.time, self._traits(visit, history), now)

    def rate(self, visit: Visit, now: float) -> tuple[float, float]:
        """Returns per second for which the visit's state is held, and until when that is so."""
        absence = self.absence(visit)
        return self.returns.index(absence, now) if absence else (0.0, inf)

    def absence(self, visit: Visit) -> Absence | None:
        if visit.history is None:  # found in storage after a restart
            visit.history = History(0, absence=Absence(visit.time, (0,)))
        return visit.history.absence

    def _follow(self, previous: Visit, visit: Visit) -> None:
        before, history = previous.history, visit.history
        assert before is not None and history is not None
        history.turns = before.turns + 1
        seconds = 0.0 if previous.stop is None else visit.time - previous.time
        gap, stop = log(1 + seconds), self._stop_level(previous.stop)
        history.gaps = before.gaps | {stop: _blend(before.gaps.get(stop), gap, 0.3)}
        history.mean_gap = _blend(before.mean_gap, gap, 0.2)
        history.mean_pause, history.run = before.mean_pause, before.run + 1
        if seconds >= _PAUSE:
            history.mean_pause, history.run = _blend(before.mean_pause, gap, 0.3), 0

    def _observe_rewind(self, previous: Visit, matched: int, branch: Branch) -> None:
        distance = previous.length - 1 - matched
        if previous.reply > 1 and matched >= previous.length + previous.reply - 1:
            self.rewinds.observe_reply()
        elif branch is not Branch.SIBLING:
            self.rewinds.observe(distance)
        elif matched >= min(previous.anchors):
            self.rewinds.observe_anchor()

    def _change(self, visit: Visit, branch: Branch, now: float) -> None:
        history = visit.history
        assert history is not None
        if history.absence is not None:
            self.returns.end(history.absence, now, branch in (Branch.REWOUND, Branch.CONTINUED))
        history.branch, history.absence = branch, None
        if visit.stop is not None:
            self.finish(visit, now)

    def _traits(self, visit: Visit, history: History) -> tuple[int, ...]:
        unit, stop = self._config.unit_tokens, self._stop_level(visit.stop)
        return (
            history.branch + len(Branch) * visit.hints.subagent,
            stop,
            _level(1.5 * history.gaps[stop] - 1, 1) if stop in history.gaps else 0,
            0 if history.mean_gap is None else _level(2 * history.mean_gap - 1, 1),
            0 if history.mean_pause is None else _level(2 * (history.mean_pause - 4), 1),
            _level(log2(1 + history.run)),
            _level(log2(1 + history.turns)),
            _level(log2(1 + visit.reply * unit / 16)),
        )

    def _stop_level(self, stop: str | None) -> int:
        if stop not in self._stops and len(self._stops) < LEVELS - 1:
            self._stops[stop] = len(self._stops)
        return self._stops.get(stop, LEVELS - 1)


def _blend(mean: float | None, value: float, weight: float) -> float:
    return value if mean is None else mean + weight * (value - mean)


def _level(value: float, least: int = 0) -> int:
    return min(max(int(value), least), LEVELS - 1)
