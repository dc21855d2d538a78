"""Limits how much of the time the server's own Python code holds the GIL.

An engine step releases the GIL at every operator, and then waits milliseconds to get it back from a
busy Python thread. So while such a thread runs, generation all but stops, however many cores are
free.
"""

import time
from collections.abc import Callable
from threading import Lock

_DEFAULT_FRACTION = 0.25  # of the time that throttled work may take, in the long run
_BURST_SECONDS = 0.2  # of work that may run with no delay after a quiet spell

_REFUSAL_FRACTION = 0.1  # of the time that refused requests may take
# A refusal's cost is estimated as a fixed part, which covers its connection, plus the time that
# receiving its bytes takes.
_REFUSAL_SECONDS = 0.006
_RECEIVED_BYTES_PER_SECOND = 60e6
_MAX_REFUSAL_DELAY = 0.6  # so that any client still gets its error within a second


class CpuThrottle:
    """Keeps one kind of work to a fraction of the time. Any thread may use it.

    Callers `charge` it after each piece of work, and wait for its `delay` before the next. It owns
    the time by which the work so far will have been paid off.
    """

    def __init__(self, fraction: float = _DEFAULT_FRACTION) -> None:
        self._fraction = fraction
        self._lock = Lock()
        self._paid_off_at = time.monotonic()

    def charge(self, seconds: float) -> None:
        """Record `seconds` of work that has just ended."""
        with self._lock:
            began = time.monotonic() - seconds
            self._paid_off_at = max(self._paid_off_at, began) + seconds / self._fraction

    def delay(self) -> float:
        """Return how many seconds the next piece of work should wait."""
        debt = self._paid_off_at - time.monotonic()
        allowed_debt = _BURST_SECONDS / self._fraction
        return max(0.0, debt - allowed_debt)


class RefusalThrottle:
    """Delays error responses while the engine is busy, to slow a client that retries in a loop.

    Refusing a request is quick, but receiving the same megabytes over and over keeps a core busy.
    This owns one `CpuThrottle` for all refusals.
    """

    def __init__(self, engine_busy: Callable[[], bool]) -> None:
        self._engine_busy = engine_busy
        self._throttle = CpuThrottle(_REFUSAL_FRACTION)

    def delay(self, request_bytes: int) -> float:
        """Record a refused request, and return how many seconds its response should wait."""
        if not self._engine_busy():
            return 0.0
        delay = self._throttle.delay()
        if delay < _MAX_REFUSAL_DELAY:
            receiving_seconds = min(request_bytes / _RECEIVED_BYTES_PER_SECOND, _BURST_SECONDS)
            self._throttle.charge(_REFUSAL_SECONDS + receiving_seconds)
        return min(delay, _MAX_REFUSAL_DELAY)
