"""Logs how far each long prefill has come."""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warmturn.scheduler import Sequence
from warmturn.scheduler.images import awaited_images

log = logging.getLogger(__name__)

# The seconds between two lines about one prefill. One that takes less than this gets no line.
_INTERVAL = 5.0


class _Reading(NamedTuple):
    position: int
    time: float
    logged: float  # the time of the prefill's last line, or of its start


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
        position = sequence.allocation.position
        last = self._readings.get(sequence)
        if last is None:
            return _Reading(position, now, now)
        images = awaited_images(sequence) if sequence.prompt.images else []
        if images and sequence.prompt.images[images[0]].start <= sequence.planned:
            # The wait for the tower says nothing of the rate, which is measured anew after it.
            if now - last.logged < _INTERVAL:
                return _Reading(position, now, last.logged)
            _log(sequence, f"waiting for the vision tower, with {_images(len(images))} left")
            return _Reading(position, now, now)
        if position <= last.position:
            return _Reading(position, now, last.logged)  # it is waiting for its turn
        seconds = now - last.time
        if seconds < _INTERVAL:
            return last
        rate = (position - last.position) / seconds
        work_rate = self._work(last.position, position) / seconds
        left = _duration(self._work(position, sequence.length) / work_rate)
        besides = f", besides {_images(len(images))} for the vision tower" if images else ""
        _log(sequence, f"{rate:.0f} tokens/s, about {left} left{besides}")
        return _Reading(position, now, now)


def _log(sequence: Sequence, outlook: str) -> None:
    position = sequence.allocation.position
    log.info(
        "history %s | prefill %d of %d tokens (%d%%), %s",
        sequence.allocation.visit.history_id,
        position,
        sequence.length,
        100 * position // sequence.length,
        outlook,
    )


def _images(count: int) -> str:
    return "1 image" if count == 1 else f"{count} images"


def _duration(seconds: float) -> str:
    return f"{max(1, seconds):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
