"""The simulator's step loop: the engine's, with a clock of its own in place of a model."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf

from warmturn.cache import Lease
from warmturn.core.layout import ceil_div
from warmturn.core.spec import Tokens
from warmturn.scheduler import Work
from warmturn.sim.machine import Shape, TimedStore, Timer
from warmturn.sim.result import Served
from warmturn.sim.setup import Setup, build, fits
from warmturn.sim.traces.trace import FILLER, Trace, Turn

_TICK = 0.1  # seconds between looks at requests that wait, as in the engine
_BATCH = 0.25  # seconds
_INSTANT = 1e-3  # the least that the clock moves for a timer


def loop_for(trace: Trace, shape: Shape, setup: Setup) -> "Loop":
    return (_Serial if setup.serial else _Timed)(trace, shape, setup)


@dataclass(slots=True)
class _Flight:
    turn: Turn
    prompt: int  # units, as the cache counts them
    reply: Tokens | None  # if the trace has it
    due: int  # tokens to generate
    done: int = 0
    first_token: float | None = None  # seconds after it came


class Loop(ABC):
    def __init__(self, trace: Trace, shape: Shape, setup: Setup) -> None:
        self.setup, self.unit = setup, trace.unit
        self.scheduler = build(trace, shape, setup)
        self.cache = self.scheduler.cache
        self.context = self.scheduler.config.capacity.context
        self.store, self.timer = TimedStore(self.cache.config.lower), Timer(shape, setup.machine)
        self.now = 0.0
        self.flights: dict[Lease, _Flight] = {}
        self.served: dict[Turn, Served] = {}
        self.refused: Counter[str] = Counter()
        self.worked = 0.0  # the seconds that its requests would each take alone

    @abstractmethod
    def serve(self, turn: Turn, next_arrival: float) -> None: ...

    @abstractmethod
    def run_until(self, limit: float) -> None: ...

    @abstractmethod
    def load(self, now: float) -> int:
        """What a router counts: the units of the requests that have not ended."""

    def alone(self, turn: Turn, cached: int) -> tuple[float, float]:
        """Seconds for a request's prefill and for its reply, if it had the machine to itself."""
        end = turn.length * self.unit
        prefill = self.timer.step([(min(cached * self.unit, end - 1), end)])
        return prefill, turn.reply * self.timer.step([(end, end + 1)])

    def add(self, turn: Turn) -> Lease | None:
        if not fits(turn, self.context):
            self.refused["too_long"] += 1
            return None
        lease = self.scheduler.add(turn.prompt(), self.now)
        reply = turn.units()[turn.length :] if turn.live else None
        due = min(turn.reply, (self.context - lease.length) * self.unit)
        self.flights[lease] = _Flight(turn, lease.length, reply, due)
        if turn.live and turn.live.cached is None:
            self.refuse(lease, "cancelled")
            return None
        return lease

    def finish(self, lease: Lease, next_arrival: float) -> None:
        flight = self.flights.pop(lease)
        turn = flight.turn
        if turn.live and turn.live.end <= next_arrival and not self.flights:
            # Nothing waits for it, so it ends when it really did: the policy sees the same ages.
            while self.now < turn.live.end:
                self.wait(turn.live.end)
                self.sync()
        if lease.reuse:
            self.served[turn] = Served(lease.reuse, flight.first_token)
            self.worked += sum(self.alone(turn, lease.reuse.cached_tokens))
        self.scheduler.finish(lease, turn.stop, self.now, keep=bool(turn.live and turn.live.kept))

    def refuse(self, lease: Lease, why: str) -> None:
        del self.flights[lease]
        self.refused[why] += 1
        self.scheduler.finish(lease, "cancelled", self.now)

    def schedule(self) -> list[Work]:
        step = self.scheduler.schedule(self.now)
        self.sync()
        return step

    def sync(self) -> None:
        self.store.execute(self.cache.drain(self.now), self.now)

    def deliver(self) -> None:
        for done in self.store.due(self.now):
            self.cache.copied(done, self.now)

    def wait(self, limit: float) -> None:
        """Move the clock to the next copy's end or timer, or else to `limit`."""
        timer = max(self.cache.wake_time(), self.now + _INSTANT)
        # Copies that no request waits for are answered in batches.
        copy = max(self.store.next_time(), self.now + (0 if self.flights else _BATCH))
        self.now = max(self.now, min(limit, timer, copy))
        self.deliver()

    def time_prefill(self, step: list[Work]) -> float:
        """Seconds to compute these spans. The cache learns of them, as it would from the engine."""
        ranges, unit = [(work.span.start, work.span.end) for work in step], self.unit
        seconds = self.timer.step((start * unit, end * unit) for start, end in ranges)
        if any(end - start > 1 for start, end in ranges):
            self.cache.costs.observe_prefill(ranges, seconds)
        return seconds

    def generate(self, lease: Lease, tokens: int) -> None:
        """Add to the reply. The last unit of a block trace's reply fills token by token."""
        flight = self.flights[lease]
        flight.done = min(flight.due, flight.done + tokens)
        for index in range(lease.length - flight.prompt, ceil_div(flight.done, self.unit)):
            lease.append(FILLER if flight.reply is None else int(flight.reply[index]))

    def is_over(self, lease: Lease) -> bool:
        flight = self.flights[lease]
        # A recorded request may have been cancelled in its prefill.
        end = flight.turn.live.reached if flight.turn.live else flight.prompt
        return flight.done == flight.due and lease.position >= min(end, flight.prompt)


class _Serial(Loop):
    """Each request is served alone, and takes none of the clock's time."""

    def __init__(self, trace: Trace, shape: Shape, setup: Setup) -> None:
        super().__init__(trace, shape, setup)
        # For a router, requests do take time: a heap of when each would end, with its units.
        self._shadows: list[tuple[float, int]] = []
        self._shadow_units = 0
        self._prefilled = 0.0  # when its prefills would end, one after the other

    def load(self, now: float) -> int:
        while self._shadows and self._shadows[0][0] <= now:
            self._shadow_units -= heappop(self._shadows)[1]
        return self._shadow_units

    def serve(self, turn: Turn, next_arrival: float) -> None:
        self.run_until(turn.time)
        if (lease := self.add(turn)) is None:
            return
        flight, seconds = self.flights[lease], 0.0
        while True:
            if not (step := self.schedule()):
                seconds += self._hurry(lease)
                continue
            self.scheduler.complete(step, self.now)
            if flight.first_token is None:
                seconds += self.time_prefill(step)
            if step[0].span.logits:
                flight.first_token = flight.first_token or seconds
                self.generate(lease, 1 if turn.live else flight.due)
            if self.is_over(lease):
                break
        self.finish(lease, next_arrival)
        cached = lease.reuse.cached_tokens if lease.reuse else 0
        prefill, reply = self.alone(turn, cached)
        self._prefilled = max(turn.time, self._prefilled) + prefill
        heappush(self._shadows, (self._prefilled + reply, turn.length))
        self._shadow_units += turn.length

    def run_until(self, limit: float) -> None:
        self.sync()
        while self.now < limit and (limit < inf or self.cache.transfers.busy):
            self.wait(limit)
            self.sync()

    def _hurry(self, lease: Lease) -> float:
        """End the copies that `lease` waits for. Return the seconds that they would have taken."""
        seconds: dict[int, float] = {}  # tiers are read side by side
        copies = self.store.soonest(lease.loads)
        for copy in copies:
            done = self.store.hurry(copy)
            if copy in lease.loads:
                seconds[copy.source] = seconds.get(copy.source, 0.0) + done.seconds
            self.cache.copied(done, self.now)
        if not copies:
            self.now += _INSTANT
        return max(seconds.values(), default=0.0)


class _Timed(Loop):
    """Requests overlap. One pass of the loop stands for up to a unit's worth of decode steps."""

    def load(self, now: float) -> int:
        self.run_until(now)
        return sum(flight.prompt for flight in self.flights.values())

    def serve(self, turn: Turn, next_arrival: float) -> None:
        self.run_until(turn.time)
        full = len(self.scheduler.waiting) >= self.setup.max_queue
        if (lease := self.add(turn)) is not None and full:
            self.refuse(lease, "queue_full")

    def run_until(self, limit: float) -> None:
        while self.now < limit:
            for lease in self.scheduler.overdue(self.now):
                self.refuse(lease, "timed_out")
            if step := self.schedule():
                self._compute(step, limit)
            elif self.flights:
                self.wait(min(limit, self.now + _TICK))
            elif limit < inf or self.cache.transfers.busy:
                self.wait(limit)
            else:
                return

    def _compute(self, step: list[Work], limit: float) -> None:
        prefills: list[Work] = []
        decodes: list[Work] = []
        for work in step:
            replies = work.span.logits and len(work.span.tokens) == 1
            (decodes if replies and self.flights[work.lease].done else prefills).append(work)
        seconds = self.time_prefill(prefills) if prefills else 0.0
        tokens = 1
        if decodes:
            ends = [work.span.end * self.unit for work in decodes]
            each = self.timer.step((end - 1, end) for end in ends)
            if prefills:
                tokens += self.setup.decode_interval
            else:
                event = min(limit, self.store.next_time(), self.now + each * self.unit)
                flights = [self.flights[work.lease] for work in decodes]
                left = min(flight.due - flight.done for flight in flights)
                tokens += min(left - 1, int((event - self.now) / each))
            tokens = max(1, min(tokens, self.unit))
            seconds += each * tokens
        self.now += seconds
        # A decode's unit is computed only once the next one has begun.
        for work in decodes:
            self.generate(work.lease, tokens)
        grown = [work for work in decodes if work.lease.length > work.span.end]
        self.scheduler.complete(prefills + grown, self.now)
        for lease, span, _ in prefills:
            if span.logits:
                flight = self.flights[lease]
                flight.first_token = flight.first_token or self.now - flight.turn.time
                self.generate(lease, 1)
                # After a preemption, the unit that the reply was filling is now computed.
                if lease.length == lease.position:
                    self.generate(lease, self.unit)
        for work in step:
            if self.is_over(work.lease):
                self.finish(work.lease, limit)
        self.deliver()
