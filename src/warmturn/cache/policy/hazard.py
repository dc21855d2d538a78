"""Fits a hazard (returns a second, among sessions that are still away) to recent absences.

It is a prior curve over idle age, times one curve for each trait of a session. The curves are
fitted in turn by Poisson regression. Absences that have not ended count for as long as they have
lasted, so sessions that never return are learned from too.
"""

from math import inf

import numpy as np
from numpy.typing import NDArray

LEVELS = 12  # values that a trait can take
_FIT_EVERY = 32  # absences, once there are many
_PRIOR = 8.0  # returns that it takes to move a curve half way
_BLUR = 3.5  # buckets

Curve = NDArray[np.float64]


class Hazard:
    """Covers the ages between its first and last edge. Trait 0 carries the common curve."""

    def __init__(self, edges: Curve, traits: int, size: int, span: float) -> None:
        """Keep `size` absences, sampled so that they cover `span` seconds on however busy a day."""
        self.edges, self._size, self._rate = edges, size, size / span
        self._starts, self._widths = edges[:-1], np.diff(edges)
        # With no data, a return gets less likely as time passes, which ranks as LRU does.
        self._prior = 0.6 / (self._starts + self._widths / 2 + 20)
        buckets = np.arange(len(self._widths))
        self._blur = np.exp(-0.5 * ((buckets - buckets[:, None]) / _BLUR) ** 2)
        self._factors = np.ones((traits, LEVELS, len(buckets)))
        self._each = np.arange(traits)
        self._traits = np.zeros((traits, size), np.intp)
        self._since, self._entered, self._ended = np.zeros((3, size))
        self._returned = np.zeros(size, bool)
        self._count = self._fits = 0
        self._next_fit = 4
        self._allowance, self._allowed = size / 2, 0.0

    def rates(self, traits: tuple[int, ...]) -> Curve:
        rates: Curve = self._prior * self._factors[self._each[: len(traits)], traits].prod(0)
        return rates

    def add(self, since: float, entered: float, traits: tuple[int, ...], now: float) -> int | None:
        """Sample an absence that has had its traits from `entered`. Return its number, if taken."""
        earned = max(0.0, now - self._allowed) * self._rate
        self._allowance, self._allowed = min(self._size / 2, self._allowance + earned), now
        if self._allowance < 1:
            return None
        if self._count >= self._next_fit:
            self._fit(self._fits % len(self._factors), now)
            self._fits += 1
            self._next_fit += min(_FIT_EVERY, 1 + self._count // 64)
        self._allowance -= 1
        row = self._count % self._size
        self._traits[:, row], self._returned[row] = traits, False
        self._since[row], self._entered[row], self._ended[row] = since, entered, inf
        self._count += 1
        return self._count - 1

    def end(self, number: int, now: float, returned: bool) -> None:
        if number >= self._count - self._size:
            row = number % self._size
            self._ended[row] = now
            self._returned[row] = returned and now - self._since[row] < self.edges[-1]

    def _fit(self, trait: int, now: float) -> None:
        """Fit one trait's curves, given the others'."""
        count, buckets = min(self._count, self._size), len(self._widths)
        since = self._since[:count]
        first = (self._entered[:count] - since).clip(self.edges[0])
        last = (np.minimum(self._ended[:count], now) - since).clip(first)
        # One entry for each bucket that an absence has touched.
        low, high = (np.searchsorted(self._starts, age, "right") - 1 for age in (first, last))
        spans = high - low + 1
        rows = np.repeat(np.arange(count), spans)
        bucket = np.arange(len(rows)) - np.repeat(spans.cumsum() - spans - low, spans)
        starts, ends = self.edges[bucket], self.edges[bucket + 1]
        seconds = np.minimum(last[rows], ends) - np.maximum(first[rows], starts)
        expected = seconds.clip(0) * self._prior[bucket]
        for other, factors in enumerate(self._factors):
            if other != trait:
                expected *= factors.ravel()[(self._traits[other] * buckets)[rows] + bucket]
        cells = self._traits[trait, :count] * buckets
        seen = np.bincount((cells + high)[self._returned[:count]], minlength=LEVELS * buckets)
        foreseen = np.bincount(cells[rows] + bucket, expected, LEVELS * buckets)
        seen, foreseen = seen.reshape(LEVELS, -1), foreseen.reshape(LEVELS, -1)
        # A bucket with little data of its own leans on its neighbours.
        around = (_mix(seen, self._blur) + _PRIOR) / (_mix(foreseen, self._blur) + _PRIOR)
        self._factors[trait] = (seen + 2 * _PRIOR) / (foreseen + 2 * _PRIOR / around)


def _mix(table: NDArray[np.intp], weights: Curve) -> Curve:
    mixed: Curve = np.einsum("lb,bc->lc", table, weights)  # not BLAS, which would start threads
    return mixed
