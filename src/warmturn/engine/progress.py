"""Logs how far each long prefill has come."""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warmturn.scheduler import Sequence

log = logging.getLogger(__name__)

# The seconds between two lines about one prefill. One that takes less than this gets no line.
_INTERVAL = 5.0


class _Reading(NamedTuple):
    position: int
    time: float


class PrefillProgress:
    """Owns, for each running prefill, the reading from which its next line measures the rate."""

    def __init__(self, work: Callable[[int, int], float]) -> None:
        """`work` gives the cost of the tokens between two positions. Later tokens cost more."""
        self._work = work
        self._readings: dict[Sequence, _Reading] = {}

    def observe(self, running: Iterable[Sequence], now: float) -> None:
        """Call this just before each step."""
        self._readings = {
            sequence: self._advance(sequence, now)
            for sequence in running
            if sequence.uncomputed > 1 and sequence.is_ready and not sequence.is_idle_work
        }

    def _advance(self, sequence: Sequence, now: float) -> _Reading:
        """Log a line if one is due, and return the reading to keep."""
        current = _Reading(sequence.allocation.position, now)
        last = self._readings.get(sequence)
        if last is None or current.position <= last.position:
            return current  # it has just started, or is waiting for its turn
        if now - last.time < _INTERVAL:
            return last
        seconds = now - last.time
        work_rate = self._work(last.position, current.position) / seconds
        log.info(
            "history %s | prefill %d of %d tokens (%d%%), %.0f tokens/s, about %s left",
            sequence.allocation.visit.history_id,
            current.position,
            sequence.length,
            100 * current.position // sequence.length,
            (current.position - last.position) / seconds,
            _duration(self._work(current.position, sequence.length) / work_rate),
        )
        return current


def _duration(seconds: float) -> str:
    return f"{max(1, seconds):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
