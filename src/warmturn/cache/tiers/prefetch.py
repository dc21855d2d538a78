"""Decides when to load an evicted session back to the device, shortly before it is expected."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple
from weakref import WeakSet

from warmturn.cache.index.nodes import Visit
from warmturn.cache.policy.base import ExpectedReturn, Policy

_MARGIN = 4.0  # a prefetch must score this many times as much as the points that it evicts


class DuePrefetch(NamedTuple):
    visit: Visit
    position: int  # where its next turn will probably resume
    max_victim_score: float  # only points that score no more than this may be evicted for it


class Prefetcher:
    """Owns the timetable of expected returns."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._serials = count()
        self._timetable: list[tuple[float, int, ExpectedReturn, Visit]] = []  # a heap by time
        self._considered: WeakSet[Visit] = WeakSet()  # each visit is prefetched at most once

    @property
    def wake_time(self) -> float:
        return self._timetable[0][0] if self._timetable else inf

    def offloaded(self, visit: Visit, now: float) -> None:
        """Note that a visit's state is leaving the device for a lower tier."""
        if visit.is_active or visit in self._considered:
            return
        self._considered.add(visit)
        if expected := self._policy.expected_return(visit, now):
            heappush(self._timetable, (expected.time, next(self._serials), expected, visit))

    def due(self, now: float, victim_score: float) -> Iterator[DuePrefetch]:
        """Yield the prefetches that are due, and are worth evicting a point of `victim_score`."""
        while self._timetable and self._timetable[0][0] <= now:
            _, _, expected, visit = heappop(self._timetable)
            if not visit.followed and expected.score > _MARGIN * victim_score:
                yield DuePrefetch(visit, expected.position, expected.score / _MARGIN)
