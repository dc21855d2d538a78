"""The simulated hardware: how long steps and copies take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf

from warmturn.cache import TierConfig
from warmturn.core.commands import Command, Copied, Copy, Fault, Revoke
from warmturn.core.spec import StateClass, StateSpec


@dataclass(frozen=True)
class Machine:
    """Sustained rates a second. The defaults are assumptions for one H100 and an NVMe drive."""

    flops: float = 400e12
    memory_rate: float = 2.5e12
    host_rate: float = 25e9
    disk_rate: float = 3e9


@dataclass(frozen=True)
class Shape:
    """All that the simulator needs of a model."""

    name: str
    spec: StateSpec
    parameters: int  # that one token uses
    attention_flops: int  # for each token that a token attends to


class Timer:
    """A step takes as long as its FLOPs or its reads of memory, whichever is slower."""

    def __init__(self, shape: Shape, machine: Machine) -> None:
        self._token = 2 * shape.parameters / machine.flops
        self._pair = shape.attention_flops / machine.flops
        wide = all(part.dtype == "float32" for part in shape.spec.parts)
        self._weights = shape.parameters * (4 if wide else 2) / machine.memory_rate
        self._read = shape.spec.nbytes(StateClass.FULL) / machine.memory_rate

    def step(self, ranges: Iterable[tuple[int, int]]) -> float:
        """Seconds to compute these ranges of tokens together."""
        compute, memory = 0.0, self._weights
        for start, end in ranges:
            compute += (end - start) * (self._token + self._pair * (start + end) / 2)
            memory += end * self._read
        return max(compute, memory)


class TimedStore:
    """Answers copies as a store would. Each tier reads one object at a time, and writes one."""

    def __init__(self, lower: Sequence[TierConfig]) -> None:
        self._rates = [inf, *(tier.rate for tier in lower)]
        self._free: dict[tuple[int, bool], float] = {}  # by lane: when it has done all it has
        self._serials = count()
        self._order: list[tuple[float, int, Copy]] = []
        self._answers: dict[Copy, Copied] = {}

    def execute(self, commands: list[Command], now: float) -> None:
        for command in commands:
            if isinstance(command, Copy):
                lane = _lane(command)
                seconds = command.record.nbytes / self._rates[lane[0]]
                self._free[lane] = end = max(now, self._free.get(lane, now)) + seconds
                self._answers[command] = Copied(command, seconds)
                heappush(self._order, (end, next(self._serials), command))
            elif isinstance(command, Revoke) and command.copy in self._answers:
                self.hurry(command.copy)
                self._answers[command.copy] = Copied(command.copy, 0.0, Fault.SLOW)
                heappush(self._order, (now, next(self._serials), command.copy))

    def next_time(self) -> float:
        """When the next copy ends."""
        while self._order and self._order[0][2] not in self._answers:
            heappop(self._order)
        return self._order[0][0] if self._order else inf

    def due(self, now: float) -> Iterator[Copied]:
        while self.next_time() <= now:
            yield self._answers.pop(heappop(self._order)[2])

    def soonest(self, preferred: Iterable[Copy]) -> list[Copy]:
        """Those of `preferred` that have started, or else the next copy to end, if there is one."""
        started = [copy for copy in preferred if copy in self._answers]
        started.sort(key=lambda copy: (copy.record.start, copy.record.key))
        return started or ([self._order[0][2]] if self.next_time() < inf else [])

    def hurry(self, copy: Copy) -> Copied:
        """End a copy at once, and give its time back to its lane."""
        done = self._answers.pop(copy)
        self._free[_lane(copy)] -= done.seconds
        return done


def _lane(copy: Copy) -> tuple[int, bool]:
    """The lower of its two tiers, and whether that one is written."""
    return max(copy.source, copy.target), copy.target > copy.source
