"""Spaces out work that holds the interpreter lock.

A step of the engine gives the lock up at every operator, and waits milliseconds to get it back from
a busy Python thread. So while one runs, every stream all but stops, however many cores are free.
"""

import time
from collections.abc import Callable
from threading import Lock

_SHARE = 0.25  # of the time, in the long run
_BURST_SECONDS = 0.2  # of work that may run back to back after a quiet spell

_REFUSALS_SHARE = 0.1
# About what a refusal costs, with its connection, and how fast its request is taken in.
_REFUSAL_SECONDS = 0.006
_BYTES_A_SECOND = 60e6
_LONGEST_REFUSAL_DELAY = 0.6  # so that anyone's refusal still comes within a second


class Pace:
    """An account of CPU time. Any thread may use it."""

    def __init__(self, share: float = _SHARE) -> None:
        self._share = share
        self._lock = Lock()
        self._paid_until = time.monotonic()

    def charge(self, seconds: float) -> None:
        """Count work that has just ended."""
        with self._lock:
            began = time.monotonic() - seconds
            self._paid_until = max(self._paid_until, began) + seconds / self._share

    def delay(self) -> float:
        """How many seconds the next piece of work should wait."""
        return max(0.0, self._paid_until - time.monotonic() - _BURST_SECONDS / self._share)


class Refusals:
    """Slows a client that retries in a tight loop, while replies are being generated.

    A refusal is quick, but taking in the same megabytes over and over keeps a core busy.
    """

    def __init__(self, engine_busy: Callable[[], bool]) -> None:
        self._engine_busy = engine_busy
        self._pace = Pace(_REFUSALS_SHARE)

    def delay(self, request_bytes: int) -> float:
        """Count a refusal, and return for how many seconds to hold it back."""
        if not self._engine_busy():
            return 0.0
        delay = self._pace.delay()
        if delay < _LONGEST_REFUSAL_DELAY:
            reading = min(request_bytes / _BYTES_A_SECOND, _BURST_SECONDS)
            self._pace.charge(_REFUSAL_SECONDS + reading)
        return min(delay, _LONGEST_REFUSAL_DELAY)
