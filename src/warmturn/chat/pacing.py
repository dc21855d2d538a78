"""Keeps the building of one prompt from starving the replies that are being written.

A step of the engine gives up the interpreter lock at every operator, and then waits milliseconds to
get it back from a busy Python thread. So long work has to sleep now and then.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

_SHARE = 1 / 3  # of the time, for all prompts together
_STRETCH_SECONDS = 0.002  # of work between two rests
# Small requests never rest: each has some time of its own, and more after a quiet spell.
_OWN_SECONDS = 0.01
_BURST_SECONDS = 0.1
# The tokenizer needs no lock, but it takes a core. A context of real text needs less than this.
_UNLOCKED_SECONDS = 2.0


class LockShare:
    """The account of the time for which prompts have held the lock. Any thread may use it."""

    def __init__(self, engine_busy: Callable[[], bool]) -> None:
        self._engine_busy = engine_busy
        self._lock = Lock()
        self._paid_until = 0.0  # on the monotonic clock

    def charge(self, seconds: float) -> float:
        """Count work that has just ended, and return for how many seconds to rest."""
        if not self._engine_busy():
            return 0.0
        with self._lock:
            now = time.monotonic()
            earliest = now - seconds - _BURST_SECONDS / _SHARE
            self._paid_until = max(self._paid_until, earliest) + seconds / _SHARE
            return max(0.0, self._paid_until - now)


class Pacer:
    """Paces the work on one request, which is done on one thread. This one never interrupts it."""

    def pause(self) -> None:
        """Call often. It may sleep, and it raises RequestError once the work is not wanted."""

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Surrounds a call that releases the interpreter lock."""
        yield


UNPACED = Pacer()


class SharingPacer(Pacer):
    """It counts elapsed time: a thread may hold the lock while it waits for a core."""

    def __init__(
        self, share: LockShare, check_wanted: Callable[[], None], rest: Callable[[float], object]
    ) -> None:
        self._share = share
        self._check_wanted = check_wanted
        self._rest = rest
        self._counted_until = time.monotonic() + _OWN_SECONDS
        self._unlocked_left = _UNLOCKED_SECONDS

    def pause(self) -> None:
        self._check_wanted()
        worked = time.monotonic() - self._counted_until
        if worked < _STRETCH_SECONDS:
            return
        if seconds := self._share.charge(worked):
            self._rest(seconds)
            self._check_wanted()
        self._counted_until = time.monotonic()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        excused = min(time.monotonic() - began, self._unlocked_left)
        self._unlocked_left -= excused
        self._counted_until += excused
