"""Fits a hazard function to recent absences: returns per second, among sessions still away.

The hazard is a prior curve over idle time, multiplied by one curve for each feature of a session.
The curves are fitted in turn, by Poisson regression. An absence that has not ended counts for as
long as it has lasted, so the fit also learns from sessions that never return.
"""

from math import inf

import numpy as np
from numpy.typing import NDArray

LEVELS = 12  # the values that a feature can take
_FIT_EVERY = 32  # absences between two fits, once there are many
_PRIOR = 8.0  # the returns that it takes to move a curve half way to what was observed
_SMOOTHING = 3.5  # buckets: the width of the Gaussian over which neighbouring buckets pool data

Curve = NDArray[np.float64]


class Hazard:
    """Owns a ring of sampled absences, and the curves fitted to them."""

    def __init__(self, edges: Curve, features: int, size: int, span: float) -> None:
        """Cover the idle times from the first of `edges` to the last.

        The ring holds `size` absences. Sampling is limited so that they cover at least `span`
        seconds, however busy the server is.
        """
        self._edges = edges
        self._starts = edges[:-1]
        self._widths = np.diff(edges)
        # With no data, a return gets less likely as time passes, which ranks sessions as LRU does.
        self._prior = 0.6 / (self._starts + self._widths / 2 + 20)
        buckets = np.arange(len(self._widths))
        self._smoothing = np.exp(-0.5 * ((buckets - buckets[:, None]) / _SMOOTHING) ** 2)
        self._curves = np.ones((features, LEVELS, len(buckets)))
        self._feature_numbers = np.arange(features)

        self._size = size
        self._features = np.zeros((features, size), np.intp)
        self._since = np.zeros(size)
        self._began = np.zeros(size)
        self._ended = np.zeros(size)
        self._returned = np.zeros(size, bool)
        self._count = 0  # of all absences ever sampled
        self._fits = 0
        self._next_fit = 4

        # A token bucket of samples.
        self._samples_per_second = size / span
        self._allowance = size / 2
        self._refilled_at = 0.0

    def rates(self, features: tuple[int, ...]) -> Curve:
        """Return the hazard in each bucket. Features that are left off the end have no effect."""
        curves = self._curves[self._feature_numbers[: len(features)], features]
        rates: Curve = self._prior * curves.prod(0)
        return rates

    def add(self, since: float, began: float, features: tuple[int, ...], now: float) -> int | None:
        """Offer an absence that has had its features from `began`. Return its number if sampled."""
        earned = max(0.0, now - self._refilled_at) * self._samples_per_second
        self._allowance = min(self._size / 2, self._allowance + earned)
        self._refilled_at = now
        if self._allowance < 1:
            return None
        if self._count >= self._next_fit:
            self._fit(self._fits % len(self._curves), now)
            self._fits += 1
            self._next_fit += min(_FIT_EVERY, 1 + self._count // 64)
        self._allowance -= 1
        row = self._count % self._size
        self._features[:, row] = features
        self._since[row] = since
        self._began[row] = began
        self._ended[row] = inf
        self._returned[row] = False
        self._count += 1
        return self._count - 1

    def end(self, number: int, now: float, returned: bool) -> None:
        if number < self._count - self._size:
            return  # the ring has overwritten it
        row = number % self._size
        self._ended[row] = now
        self._returned[row] = returned and now - self._since[row] < self._edges[-1]

    def _fit(self, feature: int, now: float) -> None:
        """Fit one feature's curves, holding the other features' fixed."""
        count = min(self._count, self._size)
        buckets = len(self._widths)
        # The idle times at which each absence's observation began and ended, and their buckets.
        since = self._since[:count]
        first = (self._began[:count] - since).clip(self._edges[0])
        last = (np.minimum(self._ended[:count], now) - since).clip(first)
        first_bucket = np.searchsorted(self._starts, first, "right") - 1
        last_bucket = np.searchsorted(self._starts, last, "right") - 1

        # One entry for each pair of an absence (`row`) and a `bucket` that it has touched.
        touched = last_bucket - first_bucket + 1
        row = np.repeat(np.arange(count), touched)
        first_entry = touched.cumsum() - touched
        bucket = np.arange(len(row)) - np.repeat(first_entry - first_bucket, touched)
        entered = np.maximum(first[row], self._edges[bucket])
        left = np.minimum(last[row], self._edges[bucket + 1])

        # The returns that the prior and the other features predict for each entry.
        predicted = (left - entered).clip(0) * self._prior[bucket]
        for other, curves in enumerate(self._curves):
            if other != feature:
                predicted *= curves.ravel()[(self._features[other] * buckets)[row] + bucket]

        # The curve is observed over expected returns, for each level of the feature and bucket.
        level_offset = self._features[feature, :count] * buckets
        return_cells = (level_offset + last_bucket)[self._returned[:count]]
        observed = np.bincount(return_cells, minlength=LEVELS * buckets).reshape(LEVELS, -1)
        expected = np.bincount(level_offset[row] + bucket, predicted, LEVELS * buckets)
        expected = expected.reshape(LEVELS, -1)
        # A bucket with little data of its own is pulled towards the ratio of its neighbours.
        observed_nearby = self._smooth(observed)
        expected_nearby = self._smooth(expected)
        # A level with little data is pulled towards the ratio of all levels together. Otherwise a
        # session that is the first to reach some level would rank below all the others.
        overall = (observed_nearby.sum(0) + 1) / (expected_nearby.sum(0) + 1)
        nearby = (observed_nearby + _PRIOR) / (expected_nearby + _PRIOR / overall)
        self._curves[feature] = (observed + 2 * _PRIOR) / (expected + 2 * _PRIOR / nearby)

    def _smooth(self, table: NDArray[np.intp]) -> Curve:
        # einsum, since a matrix product would go through BLAS and start its threads.
        smoothed: Curve = np.einsum("lb,bc->lc", table, self._smoothing)
        return smoothed
