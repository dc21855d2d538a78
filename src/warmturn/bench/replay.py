"""Sends each request at its time in the trace, but not before the one that it extends has ended."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from warmturn.bench.client import Sample, Target, encode, first_model, send
from warmturn.bench.workload import Workload
from warmturn.errors import ConfigError
from warmturn.sim.traces.prefixes import shared_prefixes


@dataclass
class Replay:
    """One run of a workload against a server. It owns the results, which `run` fills in."""

    workload: Workload
    target: Target
    time_scale: float
    concurrency: int
    model: str | None = None  # the model that is asked for, once the run has started
    seconds: float = 0  # from the start until the latest request ended
    samples: dict[int, Sample] = field(default_factory=dict)  # by the index of the turn

    def run(self, advance: Callable[[], object] = lambda: None) -> None:
        """Send the requests, and call `advance` after each. Ctrl-C keeps the samples so far."""
        with suppress(KeyboardInterrupt):
            asyncio.run(self._run(advance))

    async def _run(self, advance: Callable[[], object]) -> None:
        turns = self.workload.turns
        prefixes = shared_prefixes(turns)
        in_flight = asyncio.Semaphore(self.concurrency)
        tasks: list[asyncio.Task[None]] = []

        async def run_turn(index: int, due: float) -> None:
            # The shared prefix can be a hit only after the turn that first sent it has ended.
            source = prefixes[index].source
            if source is not None:
                await tasks[source]
            async with in_flight:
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
                        tasks.append(group.create_task(run_turn(index, due)))
            except* ConfigError as errors:
                raise errors.exceptions[0] from None

    async def _send(self, http: httpx.AsyncClient, index: int, due: float) -> None:
        # Keep only the encoded body while in flight. A list of token ids is ten times as large.
        fields = {"model": self.model, "temperature": 0} | self.target.extra
        content = encode(self.workload.body(self.workload.turns[index]) | fields)
        delay = max(0.0, time.monotonic() - due)
        sample = await send(http, self.workload.route, content, self.target.timeout)
        # Give up if this error would recur, unless the server has already served a request.
        if sample.fatal and all(other.error for other in self.samples.values()):
            raise ConfigError(f"{http.base_url}{self.workload.route}: {sample.error}")
        sample.delay = delay
        self.samples[index] = sample
