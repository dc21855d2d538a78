"""Learns how soon sessions come back after a reply, and so how long one is worth waiting for."""

from collections import OrderedDict, defaultdict, deque
from math import inf

import numpy as np

from warmturn.cache import Visit

LONGEST_HOLD = 120.0  # seconds. A session that stays away longer counts as one that never returned.
_SAMPLES = 256  # the latest absences that are kept, for each reason that a reply stops
_FIRST_TOOL_SECONDS = 10.0  # a guess, for as long as no tool call has been timed


class Absences:
    """Owns the ended requests whose sessions may soon be back, and the lengths of past absences."""

    def __init__(self) -> None:
        self._away: OrderedDict[Visit, None] = OrderedDict()  # the longest away first
        self._seconds: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self.tokens = 0  # in the histories of those that are away

    def begin(self, visit: Visit, now: float) -> None:
        while self._away:
            oldest = next(iter(self._away))
            if now - oldest.last_active < LONGEST_HOLD:
                break
            self.end(oldest, now)
        self._away[visit] = None
        self.tokens += visit.prompt_length

    def end(self, visit: Visit, now: float) -> None:
        """The turn after `visit` has come, or is too late to count."""
        if visit in self._away:
            del self._away[visit]
            self.tokens -= visit.prompt_length
            seconds = now - visit.last_active
            self._seconds[visit.stop].append(seconds if seconds < LONGEST_HOLD else inf)

    def best_hold(self, stop: str | None, worth: float) -> float:
        """Return for how many seconds to hold a session whose reply stopped for this reason.

        Each second of the hold costs one second, and a return within it saves `worth` seconds. The
        result is the length that would have gained most over the recent absences.
        """
        samples = self._seconds.get(stop) or [_FIRST_TOOL_SECONDS if stop == "tool_use" else inf]
        absences = np.sort(np.array(samples))
        # The best hold ends just as some session returns, so only those lengths are tried.
        holds = absences[absences < inf]
        returned = np.arange(1, len(holds) + 1)
        seconds_held = holds.cumsum() + (len(absences) - returned) * holds
        gains = worth * returned - seconds_held
        if not len(holds) or gains.max() <= 0:
            return 0.0
        return float(holds[gains.argmax()])
