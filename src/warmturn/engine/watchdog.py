"""Notices a thread that has hung, as in a kernel or a driver."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread


class Watchdog:
    """Calls `hung`, once and on its own thread, after `seconds` in which the other never rests."""

    def __init__(self, seconds: float, hung: Callable[[], object]) -> None:
        self._seconds, self._hung = seconds, hung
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
            busy = 0.0 if self._resting or self._rests != seen else busy + tick
            seen = self._rests
            if busy >= self._seconds:
                self._hung()
                return
