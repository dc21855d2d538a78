"""Sends each request at its time in the trace, but not before the one that it extends has ended.

In a closed loop, each request instead follows its session's last reply (`sim/closed_loop.py`).
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

import httpx

from warmturn.bench.client import Sample, Target, encode, first_model, send
from warmturn.bench.workload import Workload
from warmturn.errors import ConfigError
from warmturn.sim.closed_loop import Pacer
from warmturn.sim.traces.prefixes import shared_prefixes

# Sends the turn with this index, due at this many seconds into the run, and awaits its end.
_RunTurn = Callable[[int, float], Awaitable[None]]


@dataclass
class Replay:
    """One run of a workload against a server. It owns the results, which `run` fills in."""

    workload: Workload
    target: Target
    time_scale: float
    concurrency: int
    pacer: Pacer | None = None  # for a closed loop
    is_complete: bool = False  # it was not interrupted
    model: str | None = None  # the model that is asked for, once the run has started
    seconds: float = 0  # from the start until the latest request ended
    samples: dict[int, Sample] = field(default_factory=dict)  # by the index of the turn
    _started: float = 0

    def run(self, advance: Callable[[], object] = lambda: None) -> None:
        """Send the requests, and call `advance` after each. Ctrl-C keeps the samples so far."""
        with suppress(KeyboardInterrupt):
            asyncio.run(self._run(advance))

    async def _run(self, advance: Callable[[], object]) -> None:
        in_flight = asyncio.Semaphore(self.concurrency)

        async def run_turn(index: int, due: float) -> None:
            async with in_flight:
                await self._send(http, index, due)
            self.seconds = self._now()
            advance()

        async with self.target.connect() as http:
            self.model = self.target.model or await first_model(http)
            self._started = time.monotonic()
            try:
                async with asyncio.TaskGroup() as group:
                    if self.pacer is None:
                        await self._run_open(group, run_turn)
                    else:
                        await self._run_closed(group, run_turn, self.pacer)
            except* ConfigError as errors:
                raise errors.exceptions[0] from None
        self.is_complete = True

    async def _run_open(self, group: asyncio.TaskGroup, run_turn: _RunTurn) -> None:
        turns = self.workload.turns
        prefixes = shared_prefixes(turns)
        tasks: list[asyncio.Task[None]] = []

        async def run_after_source(index: int, due: float) -> None:
            # The shared prefix can be a hit only after the turn that first sent it has ended.
            source = prefixes[index].source
            if source is not None:
                await tasks[source]
            await run_turn(index, due)

        self._started = time.monotonic()  # finding the prefixes of a long trace takes seconds
        for index, turn in enumerate(turns):
            due = (turn.time - turns[0].time) * self.time_scale
            await asyncio.sleep(due - self._now())
            tasks.append(group.create_task(run_after_source(index, due)))

    async def _run_closed(self, group: asyncio.TaskGroup, run_turn: _RunTurn, pacer: Pacer) -> None:
        unanswered: set[int] = set()
        answered = asyncio.Event()

        async def run_and_report(index: int, due: float) -> None:
            await run_turn(index, due)
            pacer.ended(index, self._now())
            unanswered.remove(index)
            answered.set()

        while unanswered or pacer.next_time < inf:
            due = pacer.next_time
            if due <= self._now():
                index = pacer.take()
                unanswered.add(index)
                group.create_task(run_and_report(index, due))
                continue
            # A reply may make an earlier turn due.
            answered.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), due - self._now() if due < inf else None)

    def _now(self) -> float:
        return time.monotonic() - self._started

    async def _send(self, http: httpx.AsyncClient, index: int, due: float) -> None:
        # Keep only the encoded body while in flight. A list of token ids is ten times as large.
        fields = {"model": self.model, "temperature": 0} | self.target.extra
        content = encode(self.workload.body(self.workload.turns[index]) | fields)
        delay = max(0.0, self._now() - due)
        sample = await send(http, self.workload.route, content, self.target.timeout)
        # Give up if this error would recur, unless the server has already served a request.
        if sample.fatal and all(other.error for other in self.samples.values()):
            raise ConfigError(f"{http.base_url}{self.workload.route}: {sample.error}")
        sample.delay = delay
        sample.ended = self._now()
        self.samples[index] = sample
