"""Says when an idle session will come back, and so what holding its state is worth."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from warmturn.cache.policy.hazard import Hazard

# Age buckets, from a few seconds to a few days.
EDGES = (0.0, *(1.6**power for power in range(3, 9)), *(1.6**9 * 1.3**power for power in range(31)))
_WIDTHS = np.diff(EDGES)
_AHEAD = np.triu(np.ones((len(_WIDTHS), len(_WIDTHS))))
# Long absences are rare and decide most evictions, so from this edge on they have their own sample.
_LONG = 7
_MOST_EXPOSURE = 3.0  # no bucket makes a return more than 95% sure
_FRESH = 120.0  # seconds


@dataclass(slots=True, eq=False)
class Absence:
    since: float
    traits: tuple[int, ...]
    entered: float = 0.0  # when it got these traits
    ended: bool = False
    samples: list[tuple[Hazard, int]] = field(default_factory=list)
    outlook: "Outlook | None" = None


class Outlook(NamedTuple):
    """By bucket: the chance of still being away when it begins, and the index during it."""

    away: list[float]
    indices: list[float]
    stale_at: float  # when it must be drawn again from what has been learned since


class ReturnModel:
    def __init__(self, traits: int) -> None:
        edges = np.array(EDGES)
        self._short = Hazard(edges[: _LONG + 1], traits + 1, size=1024, span=300)
        self._long = Hazard(edges[_LONG:], traits + 1, size=3072, span=3 * 3600)
        self._young: deque[Absence] = deque()

    def begin(self, since: float, traits: tuple[int, ...], now: float) -> Absence:
        """A session has been away from `since`, and has had these traits from `now`."""
        self._age(now)
        absence = Absence(since, (0, *traits), now)
        if now - since < EDGES[_LONG]:
            self._sample(self._short, absence, now)
            self._young.append(absence)
        else:
            self._sample(self._long, absence, now)
        return absence

    def end(self, absence: Absence, now: float, returned: bool) -> None:
        """The session came back, or its traits changed."""
        self._age(now)
        absence.ended = True
        for hazard, number in absence.samples:
            hazard.end(number, now, returned)

    def index(self, absence: Absence, now: float) -> tuple[float, float]:
        """The most returns per second held that any plan to hold it gives, and until when.

        This is the Gittins index: it looks ahead, so a session that is not due yet is not cheap.
        """
        at = _bucket(now - absence.since)
        expires = absence.since + EDGES[at + 1]
        return self._outlook(absence, now).indices[at], expires if expires > now else inf

    def chance(self, absence: Absence, now: float) -> float:
        """That the session comes back at all."""
        away = self._outlook(absence, now).away
        return 1 - away[-1] / away[_bucket(now - absence.since)]

    def peak(self, absence: Absence, now: float, chance: float) -> tuple[float, float] | None:
        """The start and index of the next bucket from which a return has this chance soon."""
        away, index, _ = self._outlook(absence, now)
        for at in range(_bucket(now - absence.since) + 1, len(index) - 2):
            # Of three buckets that hold the chance between them, the first must have a fair part.
            if (
                away[at + 3] <= (1 - chance) * away[at]
                and away[at + 1] <= (1 - chance / 2) * away[at]
            ):
                return absence.since + EDGES[at], index[at]
        return None

    def _outlook(self, absence: Absence, now: float) -> Outlook:
        if absence.outlook is None or now >= absence.outlook.stale_at:
            rates = self._short.rates(absence.traits), self._long.rates(absence.traits)
            exposure = np.minimum(np.concatenate(rates) * _WIDTHS + 1e-9, _MOST_EXPOSURE)
            away = np.ones(len(EDGES))
            away[1:] = np.exp(-exposure.cumsum())
            # Row a, column b: holding from the start of bucket a to the end of bucket b.
            returns = _AHEAD * (away[:-1] - away[1:])
            seconds = (returns * (_WIDTHS / exposure)).cumsum(1)
            index = (returns.cumsum(1) / (seconds + 1e-300)).max(1)
            stale_at = now + max(_FRESH, now - absence.since)
            absence.outlook = Outlook(away.tolist(), index.tolist(), stale_at)
        return absence.outlook

    def _age(self, now: float) -> None:
        while self._young and now - self._young[0].since >= EDGES[_LONG]:
            if not (absence := self._young.popleft()).ended:
                self._sample(self._long, absence, now)

    def _sample(self, hazard: Hazard, absence: Absence, now: float) -> None:
        number = hazard.add(absence.since, absence.entered, absence.traits, now)
        if number is not None:
            absence.samples.append((hazard, number))


def _bucket(age: float) -> int:
    return min(bisect_right(EDGES, max(0.0, age)), len(_WIDTHS)) - 1
