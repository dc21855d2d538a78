"""Notices a thread that has hung, as in a kernel or a driver."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread


class Watchdog:
    """Calls `hung` if the watched thread goes `seconds` without entering `resting`.

    It owns a thread of its own, on which it makes that call at most once.
    """

    def __init__(self, seconds: float, hung: Callable[[], object]) -> None:
        self._seconds = seconds
        self._hung = hung
        self._rests = 0
        self._resting = False
        self._closed = Event()
        Thread(target=self._watch, name="warmturn-watchdog", daemon=True).start()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """The watched thread is between two pieces of work, for however long."""
        self._resting = True
        try:
            yield
        finally:
            self._rests += 1
            self._resting = False

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        # It counts its own ticks, so that time in which the whole process was paused is left out.
        tick = min(1.0, self._seconds / 4)
        seen = self._rests
        busy = 0.0
        while not self._closed.wait(tick):
            has_rested = self._resting or self._rests != seen
            busy = 0.0 if has_rested else busy + tick
            seen = self._rests
            if busy >= self._seconds:
                self._hung()
                return
