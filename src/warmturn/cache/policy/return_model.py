"""Predicts when an idle session will come back, and so what holding its state is worth."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from warmturn.cache.policy.hazard import Hazard

# The edges of the buckets of idle time, from milliseconds to a few days.
EDGES = (
    0.0,
    *(1.6**power for power in range(-9, 3, 3)),
    *(1.6**power for power in range(3, 9)),
    *(1.6**9 * 1.3**power for power in range(31)),
)
_WIDTHS = np.diff(EDGES)
_UPPER_TRIANGLE = np.triu(np.ones((len(_WIDTHS), len(_WIDTHS))))
# Long absences are rare but decide most evictions. So from this edge on they are sampled and fitted
# separately, or the many short ones would crowd them out.
_LONG = 11
_MOST_EXPOSURE = 3.0  # of one bucket, so that none makes a return more than 95% sure
_FORECAST_LIFE = 120.0  # seconds, at least


class Forecast(NamedTuple):
    """One absence's future, by bucket of idle time."""

    still_away: list[float]  # the chance that the session is still away when the bucket begins
    indices: list[float]  # see `ReturnModel.index`
    stale_at: float  # when it must be computed again, from what has been learned since


@dataclass(slots=True, eq=False)
class Absence:
    """A time in which a session is away and its features stay the same. `ReturnModel` writes it."""

    since: float  # when the session's last reply ended
    features: tuple[int, ...]
    began: float = 0.0  # when it got these features
    ended: bool = False
    samples: list[tuple[Hazard, int]] = field(default_factory=list)  # where it was sampled
    forecast: Forecast | None = None


class ReturnModel:
    """Owns the fitted hazards of short and long absences."""

    def __init__(self, features: int) -> None:
        edges = np.array(EDGES)
        # The extra feature is the same for all sessions, and carries the curve that they share.
        self._short = Hazard(edges[: _LONG + 1], features + 1, size=1024, span=300)
        self._long = Hazard(edges[_LONG:], features + 1, size=3072, span=3 * 3600)
        self._not_yet_long: deque[Absence] = deque()

    def begin(self, since: float, features: tuple[int, ...], now: float) -> Absence:
        """A session has been away from `since`, and has these features from `now`."""
        self._sample_long_absences(now)
        absence = Absence(since, (0, *features), now)
        if now - since < EDGES[_LONG]:
            self._sample(self._short, absence, now)
            self._not_yet_long.append(absence)
        else:
            self._sample(self._long, absence, now)
        return absence

    def end(self, absence: Absence, now: float, returned: bool) -> None:
        """The session has returned, or else its features have changed."""
        self._sample_long_absences(now)
        absence.ended = True
        for hazard, number in absence.samples:
            hazard.end(number, now, returned)

    def index(self, absence: Absence, now: float) -> tuple[float, float]:
        """Return the expected returns per second of holding a session's state, and until when.

        This is the Gittins index: the best rate over every choice of how long to keep holding. It
        looks ahead, so a session that is not due yet, but soon will be, does not look worthless.
        """
        bucket = _bucket(now - absence.since)
        bucket_end = absence.since + EDGES[bucket + 1]
        expires = bucket_end if bucket_end > now else inf  # the last bucket never ends
        return self._forecast(absence, now).indices[bucket], expires

    def chance(self, absence: Absence, now: float, seconds: float) -> float:
        """Return the chance that the session comes back within `seconds`, which may be infinite."""
        still_away = self._forecast(absence, now).still_away
        idle = now - absence.since
        return 1 - still_away[_bucket(idle + seconds) + 1] / still_away[_bucket(idle)]

    def peak(self, absence: Absence, now: float, chance: float) -> tuple[float, float] | None:
        """Find the next time from which the session has this `chance` of returning soon.

        Return that time and the index then, or None if there is no such time.
        """
        still_away, indices, _ = self._forecast(absence, now)
        for bucket in range(_bucket(now - absence.since) + 1, len(indices) - 2):
            # "Soon" is within three buckets, with half of the chance in the first.
            within_three = still_away[bucket + 3] <= (1 - chance) * still_away[bucket]
            within_one = still_away[bucket + 1] <= (1 - chance / 2) * still_away[bucket]
            if within_three and within_one:
                return absence.since + EDGES[bucket], indices[bucket]
        return None

    def _forecast(self, absence: Absence, now: float) -> Forecast:
        if absence.forecast is None or now >= absence.forecast.stale_at:
            rates = self._short.rates(absence.features), self._long.rates(absence.features)
            exposure = np.minimum(np.concatenate(rates) * _WIDTHS + 1e-9, _MOST_EXPOSURE)
            still_away = np.ones(len(EDGES))
            still_away[1:] = np.exp(-exposure.cumsum())
            # Row a, column b is for holding from the start of bucket a to the end of bucket b.
            returns = _UPPER_TRIANGLE * (still_away[:-1] - still_away[1:])
            seconds = (returns * (_WIDTHS / exposure)).cumsum(1)
            indices = (returns.cumsum(1) / (seconds + 1e-300)).max(1)
            stale_at = now + max(_FORECAST_LIFE, now - absence.since)
            absence.forecast = Forecast(still_away.tolist(), indices.tolist(), stale_at)
        return absence.forecast

    def _sample_long_absences(self, now: float) -> None:
        while self._not_yet_long and now - self._not_yet_long[0].since >= EDGES[_LONG]:
            absence = self._not_yet_long.popleft()
            if not absence.ended:
                self._sample(self._long, absence, now)

    def _sample(self, hazard: Hazard, absence: Absence, now: float) -> None:
        number = hazard.add(absence.since, absence.began, absence.features, now)
        if number is not None:
            absence.samples.append((hazard, number))


def _bucket(idle_seconds: float) -> int:
    return min(bisect_right(EDGES, max(0.0, idle_seconds)), len(_WIDTHS)) - 1
