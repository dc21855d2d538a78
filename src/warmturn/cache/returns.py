"""Says when an idle session will come back, and so what holding its state is worth."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from math import inf

import numpy as np

from warmturn.cache.hazard import Curve, Hazard

# Age buckets, from a second to a few days.
EDGES = (0.0, *(1.6**power for power in range(27)))
_WIDTHS = np.diff(EDGES)
# Long absences are rare and decide most evictions, so from this edge on they have their own sample.
_LONG = 10


@dataclass(slots=True, eq=False)
class Absence:
    since: float
    traits: tuple[int, ...]
    entered: float = 0.0  # when it got these traits
    ended: bool = False
    samples: list[tuple[Hazard, int]] = field(default_factory=list)
    # The latest `ReturnModel.index`, with the curves behind it.
    index: tuple[float, float] = (0.0, -inf)
    curves: tuple[Curve, Curve] | None = None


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
        if now >= absence.index[1]:
            absence.curves = None
            expires = absence.since + EDGES[_bucket(now - absence.since) + 1]
            absence.index = self.index_at(absence, now), expires if expires > now else inf
        return absence.index

    def index_at(self, absence: Absence, time: float) -> float:
        away, held = self._curves(absence)
        at = _bucket(time - absence.since)
        return float(((away[at] - away[at + 1 :]) / (held[at + 1 :] - held[at] + 1e-300)).max())

    def chance(self, absence: Absence, now: float) -> float:
        """That the session comes back at all."""
        away, _ = self._curves(absence)
        return float(1 - away[-1] / away[_bucket(now - absence.since)])

    def peak(self, absence: Absence, now: float, chance: float) -> float | None:
        """When the next bucket begins in which a return has at least this chance."""
        away, _ = self._curves(absence)
        first = _bucket(now - absence.since) + 1
        likely = np.flatnonzero(away[first + 1 :] <= (1 - chance) * away[first:-1])
        return absence.since + EDGES[first + likely[0]] if likely.size else None

    def _curves(self, absence: Absence) -> tuple[Curve, Curve]:
        """By edge: the chance of still being away, and minus the expected seconds away after it."""
        if absence.curves is None:
            rates = np.concatenate(
                [part.rates(absence.traits) for part in (self._short, self._long)]
            )
            exposure = (rates * _WIDTHS).clip(1e-9, 3.0)
            away, held = np.ones(len(EDGES)), np.zeros(len(EDGES))
            away[1:] = np.exp(-exposure.cumsum())
            seconds = (away[:-1] - away[1:]) / exposure * _WIDTHS
            held[:-1] = -seconds[::-1].cumsum()[::-1]
            absence.curves = away, held
        return absence.curves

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
