"""Brings a session back to the device shortly before it is expected."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from math import inf

from warmturn.cache.index.nodes import Visit
from warmturn.cache.policy.base import Due, Policy

_MARGIN = 4.0  # how many times its score must exceed that of what it would push out


class Prefetcher:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._serials = count()
        self._watched: list[tuple[float, int, Due, Visit]] = []

    @property
    def wake_time(self) -> float:
        return self._watched[0][0] if self._watched else inf

    def watch(self, visit: Visit, now: float) -> None:
        """A visit's state is leaving the device for a lower tier. Each is fetched once at most."""
        if not visit.watched and visit.stop is not None:
            visit.watched = True
            if due := self._policy.due(visit, now):
                heappush(self._watched, (due.time, next(self._serials), due, visit))

    def due(self, now: float, price: float) -> Iterator[tuple[Visit, int, float]]:
        """The visits that are due and worth over `price`: each with its position and own price."""
        while self._watched and self._watched[0][0] <= now:
            _, _, due, visit = heappop(self._watched)
            if not visit.followed and due.score > _MARGIN * price:
                yield visit, due.position, due.score / _MARGIN
