"""Keeps the building of one prompt from starving the replies that are being generated.

A step of the engine releases the GIL at every tensor operation. If another Python thread is busy,
the step then waits milliseconds to get it back. So long work on a prompt has to sleep now and then.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

_PROMPT_SHARE = 1 / 3  # the fraction of the time for which all prompts together may hold the GIL
_SECONDS_BETWEEN_RESTS = 0.002
# Small requests never rest. The first work on each request is not charged, and after a quiet spell
# all requests together may do a burst of work before any of them rests.
_FREE_SECONDS = 0.01
_BURST_SECONDS = 0.1
# The tokenizer runs without the GIL but takes a core, so only this much of its time is free for one
# request. A whole context of real text needs less.
_FREE_UNLOCKED_SECONDS = 2.0


class GilShare:
    """Limits work on prompts to a share of the time with the GIL, as a token bucket does.

    It owns the account of that time, over all requests. Any thread may use it.
    """

    def __init__(self, engine_busy: Callable[[], bool]) -> None:
        self._engine_busy = engine_busy
        self._lock = Lock()
        # The time, on the monotonic clock, at which the work so far is back within the share.
        self._paid_until = 0.0

    def charge(self, seconds: float) -> float:
        """Count work that has just ended, and return for how many seconds to rest."""
        if not self._engine_busy():
            return 0.0
        with self._lock:
            now = time.monotonic()
            # However long it has been quiet, the credit for that is at most one burst.
            earliest = now - seconds - _BURST_SECONDS / _PROMPT_SHARE
            self._paid_until = max(self._paid_until, earliest) + seconds / _PROMPT_SHARE
            return max(0.0, self._paid_until - now)


class Pacer:
    """Paces the work on one request, which is all done on one thread.

    This base class never sleeps and never raises.
    """

    def pause(self) -> None:
        """Sleep if a rest is due, and raise RequestError if the work is no longer wanted.

        Long work must call this often.
        """

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Wrap a call that releases the GIL, so that its time is not charged."""
        yield


UNPACED = Pacer()


class SharingPacer(Pacer):
    """Charges one request's work to a `GilShare`, and rests for as long as that says.

    It owns the record of how much of the work has been charged. It counts elapsed time and not CPU
    time, because a thread may hold the GIL while it waits for a core.
    """

    def __init__(
        self, share: GilShare, check_wanted: Callable[[], None], rest: Callable[[float], object]
    ) -> None:
        self._share = share
        self._check_wanted = check_wanted
        self._rest = rest
        self._charged_until = time.monotonic() + _FREE_SECONDS
        self._free_unlocked_seconds = _FREE_UNLOCKED_SECONDS

    def pause(self) -> None:
        self._check_wanted()
        worked = time.monotonic() - self._charged_until
        if worked < _SECONDS_BETWEEN_RESTS:
            return
        if rest_seconds := self._share.charge(worked):
            self._rest(rest_seconds)
            self._check_wanted()
        self._charged_until = time.monotonic()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        free = min(time.monotonic() - began, self._free_unlocked_seconds)
        self._free_unlocked_seconds -= free
        self._charged_until += free
