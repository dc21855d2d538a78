"""Sends each request at its time in the trace, once the request that it builds on has ended."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from warmturn.bench.client import Sample, Target, encode, first_model, send
from warmturn.bench.workload import Workload, ancestry
from warmturn.errors import ConfigError


@dataclass
class Replay:
    workload: Workload
    target: Target
    time_scale: float
    concurrency: int
    model: str = ""
    seconds: float = 0
    samples: dict[int, Sample] = field(default_factory=dict)  # by turn

    def run(self, advance: Callable[[], object] = lambda: None) -> None:
        """An interrupt ends it early, and keeps the samples so far."""
        with suppress(KeyboardInterrupt):
            asyncio.run(self._run(advance))

    async def _run(self, advance: Callable[[], object]) -> None:
        turns, slots = self.workload.turns, asyncio.Semaphore(self.concurrency)
        kin, tasks = ancestry(turns), list[asyncio.Task[None]]()

        async def one(index: int, due: float) -> None:
            if (source := kin[index].source) is not None:
                await tasks[source]
            async with slots:
                await self._send(http, index, due)
            self.seconds = time.monotonic() - started
            advance()

        async with self.target.connect() as http:
            self.model = self.target.model or await first_model(http)
            started = time.monotonic()
            try:
                async with asyncio.TaskGroup() as group:
                    for index, turn in enumerate(turns):
                        due = started + (turn.time - turns[0].time) * self.time_scale
                        await asyncio.sleep(due - time.monotonic())
                        tasks.append(group.create_task(one(index, due)))
            except* ConfigError as errors:
                raise errors.exceptions[0] from None

    async def _send(self, http: httpx.AsyncClient, index: int, due: float) -> None:
        # Only the bytes are kept while it is in flight: a list of ids takes ten times as much.
        fields = {"model": self.model, "temperature": 0} | self.target.extra
        content = encode(self.workload.body(self.workload.turns[index]) | fields)
        delay = max(0.0, time.monotonic() - due)
        sample = await send(http, self.workload.route, content, self.target.timeout)
        if sample.hopeless and all(other.error for other in self.samples.values()):
            raise ConfigError(f"{http.base_url}{self.workload.route}: {sample.error}")
        sample.delay = delay
        self.samples[index] = sample
