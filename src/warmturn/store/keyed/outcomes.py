"""What became of the values that the storage was lately asked for, so that a miss has its cause."""

from collections import OrderedDict
from collections.abc import Iterable
from threading import Lock
from typing import NamedTuple

from warmturn.core.commands import Fault
from warmturn.core.request import Cause, Loss

_REMEMBERED = 1 << 19  # values, at about 250 bytes each


class Outcome(NamedTuple):
    """The tier that had a value when it was last seen, and what has kept it from us since."""

    tier: str
    seen_ns: int
    fault: Fault | None = None


class Outcomes:
    """By a value's key. Thread-safe, and never waits for I/O."""

    def __init__(self) -> None:
        self._latest: OrderedDict[bytes, Outcome] = OrderedDict()
        self._lock = Lock()

    def get(self, key: bytes) -> Outcome | None:
        return self._latest.get(key)

    def forget(self, key: bytes) -> None:
        with self._lock:
            self._latest.pop(key, None)

    def put(self, key: bytes, outcome: Outcome) -> None:
        with self._lock:
            self._latest[key] = outcome
            self._latest.move_to_end(key)
            if len(self._latest) > _REMEMBERED:
                self._latest.popitem(last=False)


def loss_beyond(hit: int, values: Iterable[tuple[int, Outcome | None]]) -> Loss | None:
    """What a tier's faults cost a prompt, given where each of its values ends."""
    stored = [(end, outcome) for end, outcome in values if outcome and end > hit]
    faults = [(end, outcome.fault) for end, outcome in stored if outcome.fault]
    if not faults:
        return None
    _, first = min(faults)
    cause = Cause.SLOW_TIER if first is Fault.SLOW else Cause.DAMAGED
    return Loss(max(end for end, _ in stored), cause)
