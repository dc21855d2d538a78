"""Tells a listener which resume points each tier has gained and lost."""

from typing import NamedTuple

from warmturn.cache.index.nodes import Point
from warmturn.core.spec import Tokens


class Place(NamedTuple):
    root: bytes
    salt: str | None  # None if no request has named it since the start, or if it is a tenant's
    runs: list[Tokens]  # the tokens before the point, in pieces that nothing will change


class Notice(NamedTuple):
    serial: int  # the same for one point's notices
    tier: int
    place: Place | None  # None if the point has left the tier


class Notices:
    """Only whole points are told of: KV without its snapshot cannot be resumed."""

    def __init__(self) -> None:
        self.changed: dict[Point, None] = {}
        self._told: dict[Point, tuple[int, int]] = {}  # a serial, and the tiers
        self._serial = 0

    def take(self) -> list[Notice]:
        """Gains come first, so that blocks which a lost point shares with a new one never go."""
        gains, losses = [], []
        for point in self.changed:
            self._serial += 1
            serial, told = self._told.pop(point, (self._serial, 0))
            if point.whole:
                self._told[point] = serial, point.whole
            for tier in range((told | point.whole).bit_length()):
                if (point.whole & ~told) >> tier & 1:
                    gains.append(Notice(serial, tier, _place(point)))
                elif (told & ~point.whole) >> tier & 1:
                    losses.append(Notice(serial, tier, None))
        self.changed.clear()
        return gains + losses


def _place(point: Point) -> Place:
    runs = [node.tokens[: point.position - node.start] for node in point.node.path()]
    return Place(point.node.root, point.node.holder(0).salt, runs)
