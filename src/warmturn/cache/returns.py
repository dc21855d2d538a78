"""Learns when idle sessions come back.

The hazard (returns a second, among sessions that are still away) is a curve over idle age, times
one curve for each of the session's traits. The curves are fitted in turn, by Poisson regression, to
a sample of recent absences. Those that have not ended count too, for as long as they have lasted.
"""

from bisect import bisect_right
from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import NDArray

# Age buckets, from a second to a few days. The last one has no end.
EDGES = (0.0, *(1.6**power for power in range(27)))
LEVELS = 12  # values that a trait can take
_STARTS, _WIDTHS = np.array(EDGES[:-1]), np.diff(EDGES)
_SAMPLE = 8192
_SAMPLE_RATE = 2.0  # absences a second, so that the sample spans an hour however busy the server is
_FIT_EVERY = 24  # absences
_PRIOR = 3.0  # how many returns it takes to move a curve half way from its prior

Curve = NDArray[np.float64]


@dataclass(slots=True, eq=False)
class Absence:
    since: float
    traits: tuple[int, ...]
    row: int = -1  # in the sample
    # Worked out when first needed: by bucket, the chance of still being away at its start, and the
    # expected seconds away before that.
    away: Curve | None = None
    held: Curve | None = None
    index: tuple[float, float] = (0.0, -inf)


class ReturnModel:
    def __init__(self, traits: int) -> None:
        # Until there is data, a return is less likely the longer it takes, which ranks like LRU.
        self._prior = 0.6 / (_STARTS + _WIDTHS / 2 + 20)
        # Trait 0 is the same for all, and carries the common curve.
        self._factors = np.ones((traits + 1, LEVELS, len(_WIDTHS)))
        self._traits = np.zeros((traits + 1, _SAMPLE), np.intp)
        self._since, self._entered = np.zeros(_SAMPLE), np.zeros(_SAMPLE)
        self._ended = np.zeros(_SAMPLE)
        self._returned = np.zeros(_SAMPLE, bool)
        self._rows: list[Absence] = []
        self._count = 0
        self._allowance, self._allowed = float(_SAMPLE), 0.0

    def begin(self, since: float, traits: tuple[int, ...], now: float) -> Absence:
        """A session has been away from `since`, and has had these traits from `now`."""
        absence = Absence(since, (0, *traits))
        self._allowance = min(_SAMPLE / 2, self._allowance + (now - self._allowed) * _SAMPLE_RATE)
        self._allowed = now
        if self._allowance >= 1:
            self._allowance -= 1
            self._sample(absence, now)
        return absence

    def end(self, absence: Absence, now: float, returned: bool) -> None:
        """The session came back, or its traits changed."""
        if absence.row >= 0:
            self._ended[absence.row], self._returned[absence.row] = now, returned
            absence.row = -1

    def index(self, absence: Absence, now: float) -> tuple[float, float]:
        """The most returns per second held that any plan to hold it gives, and until when."""
        if now < absence.index[1]:
            return absence.index
        away, held = self._curves(absence)
        bucket = _bucket(now - absence.since)
        gained = (away[bucket] - away[bucket + 1 :]) / (held[bucket + 1 :] - held[bucket] + 1e-12)
        expires = absence.since + EDGES[bucket + 1]
        absence.index = float(gained.max()), expires if expires > now else inf
        return absence.index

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
        if absence.away is None or absence.held is None:
            factors = self._factors[range(len(absence.traits)), absence.traits]
            exposure = np.clip(self._prior * factors.prod(0) * _WIDTHS, 1e-9, 3.0)
            absence.away = away = np.exp(-np.concatenate(([0], exposure.cumsum())))
            seconds = (away[:-1] - away[1:]) / exposure * _WIDTHS
            absence.held = np.concatenate(([0], seconds.cumsum()))
        return absence.away, absence.held

    def _sample(self, absence: Absence, now: float) -> None:
        absence.row = row = self._count % _SAMPLE
        self._count += 1
        if row < len(self._rows):
            self._rows[row].row = -1
        self._rows[row : row + 1] = [absence]
        self._traits[:, row] = absence.traits
        self._since[row], self._entered[row], self._ended[row] = absence.since, now, inf
        self._returned[row] = False
        if self._count % _FIT_EVERY == 0:
            self._fit(self._count // _FIT_EVERY % len(self._factors), now)

    def _fit(self, trait: int, now: float) -> None:
        """Fit one trait's curves, given the others'."""
        count, buckets = len(self._rows), len(_WIDTHS)
        since = self._since[:count]
        first, last = self._entered[:count] - since, np.minimum(self._ended[:count], now) - since
        # One entry for each bucket that an absence has touched.
        low, high = (np.searchsorted(_STARTS, age, "right") - 1 for age in (first, last))
        spans = high - low + 1
        rows = np.repeat(np.arange(count), spans)
        bucket = np.arange(len(rows)) - np.repeat(spans.cumsum() - spans - low, spans)
        starts = _STARTS[bucket]
        seconds = np.minimum(last[rows], starts + _WIDTHS[bucket]) - np.maximum(first[rows], starts)
        expected = seconds.clip(0) * self._prior[bucket]
        cells = self._traits[:, rows] * buckets + bucket
        for other, factors in enumerate(self._factors):
            if other != trait:
                expected *= factors.ravel()[cells[other]]
        returns = (self._traits[trait, :count] * buckets + high)[self._returned[:count]]
        seen = _smooth(np.bincount(returns, minlength=LEVELS * buckets))
        foreseen = _smooth(np.bincount(cells[trait], expected, LEVELS * buckets))
        # A bucket with little data of its own leans on its level's other buckets.
        overall = (seen.sum(1, keepdims=True) + _PRIOR) / (foreseen.sum(1, keepdims=True) + _PRIOR)
        self._factors[trait] = (seen + _PRIOR) / (foreseen + _PRIOR / overall)


def _bucket(age: float) -> int:
    return min(bisect_right(EDGES, max(0.0, age)), len(_WIDTHS)) - 1


def _smooth(cells: NDArray[np.generic]) -> Curve:
    table = cells.reshape(LEVELS, -1).astype(float)
    smooth = table.copy()
    smooth[:, 1:] += 0.3 * table[:, :-1]
    smooth[:, :-1] += 0.3 * table[:, 1:]
    return smooth
