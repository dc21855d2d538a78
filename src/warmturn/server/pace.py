"""Spaces out work that holds the interpreter lock.

A step of the engine gives the lock up at every operator, and waits milliseconds to get it back from
a busy Python thread. So while one runs, every stream all but stops, however many cores are free.
"""

import time
from threading import Lock

_SHARE = 0.25  # of the time, in the long run
_BURST_SECONDS = 0.2  # of work that may run back to back after a quiet spell


class Pace:
    """An account of CPU time. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._paid_until = time.monotonic()

    def charge(self, seconds: float) -> None:
        """Count work that has just ended."""
        with self._lock:
            began = time.monotonic() - seconds
            self._paid_until = max(self._paid_until, began) + seconds / _SHARE

    def delay(self) -> float:
        """How many seconds the next piece of work should wait."""
        return max(0.0, self._paid_until - time.monotonic() - _BURST_SECONDS / _SHARE)
