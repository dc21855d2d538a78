"""Remembers how the latest request for each value ended.

An engine learns only whether a value was there. The plug-ins look here afterwards, to count a hit
under its tier and a miss under its cause.
"""

from collections import OrderedDict
from collections.abc import Iterable
from threading import Lock
from typing import NamedTuple

from warmturn.core.commands import Fault
from warmturn.core.request import Cause, Loss

_MAX_OUTCOMES = 1 << 19  # at about 250 bytes each


class ValueOutcome(NamedTuple):
    """Which tier had a value when it was last seen, and any fault that has made it a miss since."""

    tier: str
    seen_ns: int
    fault: Fault | None = None


class RecentOutcomes:
    """Owns the latest outcome for each key, and drops the oldest ones when it is full.

    It is thread-safe, and never waits for I/O.
    """

    def __init__(self) -> None:
        self._latest: OrderedDict[bytes, ValueOutcome] = OrderedDict()
        self._lock = Lock()

    def get(self, key: bytes) -> ValueOutcome | None:
        return self._latest.get(key)

    def forget(self, key: bytes) -> None:
        with self._lock:
            self._latest.pop(key, None)

    def put(self, key: bytes, outcome: ValueOutcome) -> None:
        with self._lock:
            self._latest[key] = outcome
            self._latest.move_to_end(key)
            if len(self._latest) > _MAX_OUTCOMES:
                self._latest.popitem(last=False)


def loss_beyond(hit: int, values: Iterable[tuple[int, ValueOutcome | None]]) -> Loss | None:
    """Return how far past `hit` tokens a prompt would have hit without faults, and the cause.

    Each of `values` is the position at which one of the prompt's values ends, and its outcome.
    The earliest fault is the cause. If there was no fault, the result is None.
    """
    stored = [(end, outcome) for end, outcome in values if outcome and end > hit]
    faults = [(end, outcome.fault) for end, outcome in stored if outcome.fault]
    if not faults:
        return None
    _, first_fault = min(faults)
    cause = Cause.SLOW_TIER if first_fault is Fault.SLOW else Cause.DAMAGED
    return Loss(max(end for end, _ in stored), cause)
