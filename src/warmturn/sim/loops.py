"""The simulator's step loops: the real scheduler and cache, with a clock in place of a model.

Lengths here are in the trace's units, each of which is `unit` real tokens. Replies are counted in
real tokens, since a reply may be shorter than one unit.
"""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf

from warmturn.core.layout import ceil_div
from warmturn.core.routing import Activity, Reach
from warmturn.core.spec import Tokens
from warmturn.scheduler import Scheduled, Sequence
from warmturn.sim.broadcasts import Broadcasts
from warmturn.sim.idle import RecordedIdlePrefill
from warmturn.sim.machine import Shape, Timer
from warmturn.sim.result import Served
from warmturn.sim.setup import Setup, build, executor_for, fits
from warmturn.sim.traces.trace import FILLER, Trace, Turn

# All in seconds.
_TICK = 0.1  # between looks at requests that wait, as in the engine
_ANSWER_BATCH = 0.25  # copies that no request waits for are answered together, this often
_INSTANT = 1e-3  # the least by which the clock moves


def loop_for(trace: Trace, shape: Shape, setup: Setup) -> "Loop":
    loop_type = _SerialLoop if setup.serial else ConcurrentLoop
    return loop_type(trace, shape, setup)


def _samples(item: Scheduled) -> bool:
    """Whether a span yields a token of the reply. One of a scored prompt has logits without."""
    return bool(item.span.logits) and item.span.end == item.sequence.length


@dataclass(slots=True)
class _Reply:
    """The progress of a request that has not ended."""

    turn: Turn
    prompt_length: int  # units
    units: Tokens | None  # of the reply, if the trace has them
    tokens_due: int
    tokens_done: int = 0
    first_token: float | None = None  # seconds after the request came


class Loop(ABC):
    """One simulated worker. It owns the clock, its requests' progress, and their results."""

    def __init__(self, trace: Trace, shape: Shape, setup: Setup) -> None:
        self._setup = setup
        self._unit = trace.unit
        self._scheduler = build(trace, shape, setup)
        self.cache = self._scheduler.cache
        self._idle = RecordedIdlePrefill(self._scheduler)
        self._executor = executor_for(self.cache.config.lower, trace, shape, setup)
        self.load_seconds = self._executor.load_seconds
        self._timer = Timer(shape, setup.machine)
        self._broadcasts = Broadcasts(shape, setup.step_tokens)
        self._now = 0.0
        self.ended: list[Turn] = []  # served or refused. A closed loop takes them from here.
        self._replies: dict[Sequence, _Reply] = {}
        self.served: dict[Turn, Served] = {}
        self.refused: Counter[str] = Counter()
        self.work_seconds = 0.0  # the sum of the times that its requests would each take alone
        # The requests that have not ended, as of the last call of `load`.
        self.running: dict[Turn, Sequence] = {}
        self.activity = Activity()
        self._salts: set[str] = set()  # of all the requests that it has taken

    @abstractmethod
    def serve(self, turn: Turn, next_arrival: float) -> None:
        """Take a request. No other arrives, at any worker, before `next_arrival`."""

    @abstractmethod
    def run_until(self, limit: float) -> None:
        """Advance the clock to `limit`, or if that is infinite, until all work is done."""

    @abstractmethod
    def load(self, now: float) -> int:
        """Return what a router counts as load: the units of the requests that have not ended."""

    def reaches(self, turn: Turn) -> dict[str, Reach]:
        """Return how many real tokens of a prompt each memory holds."""
        if turn.salt not in self._salts:
            return {}  # in a large fleet, this saves most of the searches
        reaches = self.cache.reaches(turn.prompt().tokens, turn.salt)
        return {
            name: Reach(announced * self._unit, resumable * self._unit)
            for name, (announced, resumable) in reaches.items()
        }

    def _begin_running(self, turn: Turn, sequence: Sequence) -> None:
        self.running[turn] = sequence
        self.activity.began(turn.length * self._unit)

    def _end_running(self, turn: Turn, now: float) -> None:
        allocation = self.running.pop(turn).allocation
        cached = allocation.reuse.cached_tokens * self._unit if allocation.reuse else 0
        history_id = allocation.visit.history_id
        self.activity.ended(turn.length * self._unit, cached, history_id, now - turn.time, now)

    def _seconds_alone(self, turn: Turn, cached: int) -> tuple[float, float]:
        """Return the seconds for a request's prefill and for its reply, on an idle machine."""
        end = turn.length * self._unit
        prefill = self._timer.step([(min(cached * self._unit, end - 1), end)])
        return prefill, turn.reply * self._timer.step([(end, end + 1)])

    def _add(self, turn: Turn) -> Sequence | None:
        """Queue a request. Return None if it is refused."""
        context = self._scheduler.config.capacity.context
        if not fits(turn, context):
            self.refused["too_long"] += 1
            self.ended.append(turn)
            return None
        self._salts.add(turn.salt)
        sequence = self._scheduler.add(turn.prompt(), self._now)
        units = turn.units()[turn.length :] if turn.recorded else None
        tokens_due = min(turn.reply, (context - sequence.length) * self._unit)
        self._replies[sequence] = _Reply(turn, sequence.length, units, tokens_due)
        if turn.recorded and turn.recorded.cached is None:
            self._refuse(sequence, "cancelled")  # on the recorded server, it never ran
            return None
        return sequence

    def _finish(self, sequence: Sequence, next_arrival: float) -> None:
        reply = self._replies.pop(sequence)
        turn = reply.turn
        is_as_recorded = self._setup.closed_loop is None and not self._replies
        if turn.recorded and turn.recorded.end <= next_arrival and is_as_recorded:
            # Nothing waits for it, so it ends when it really did: the policy sees the same ages.
            while self._now < turn.recorded.end:
                self._wait(turn.recorded.end)
                self._send_commands()
        if reuse := sequence.allocation.reuse:
            self.served[turn] = Served(reuse, reply.first_token, self._now)
            self.work_seconds += sum(self._seconds_alone(turn, reuse.cached_tokens))
        # A block trace does not say what a reply was, so no later prompt could match its state.
        keep = turn.recorded is not None and turn.recorded.kept
        self._scheduler.finish(sequence, turn.stop, self._now, keep)
        self.ended.append(turn)
        self._idle.offer(turn, sequence.allocation.visit)
        if not self._replies:
            self._idle.run(self._next_idle_step, self._now)

    def _next_idle_step(self) -> list[Scheduled]:
        """Plan a step of idle prefill. The copies that it has to wait for end at once."""
        while not (step := self._schedule()) and (copies := self._executor.soonest(())):
            for copy in copies:
                self.cache.answered(self._executor.end_now(copy), self._now)
        return step

    def _refuse(self, sequence: Sequence, reason: str) -> None:
        self.ended.append(self._replies.pop(sequence).turn)
        self.refused[reason] += 1
        self._scheduler.finish(sequence, "cancelled", self._now)

    def _schedule(self) -> list[Scheduled]:
        step = self._scheduler.schedule(self._now)
        self._send_commands()
        return step

    def _send_commands(self) -> None:
        self._executor.execute(self.cache.take_commands(self._now), self._now)

    def _deliver_answers(self) -> None:
        for answer in self._executor.due(self._now):
            self.cache.answered(answer, self._now)

    def _wait(self, limit: float) -> None:
        """Move the clock to the next copy's end or the cache's next timer, but not past `limit`."""
        timer = max(self.cache.wake_time(), self._now + _INSTANT)
        earliest_answer = self._now if self._replies else self._now + _ANSWER_BATCH
        answer = max(self._executor.next_time(), earliest_answer)
        self._now = max(self._now, min(limit, timer, answer))
        self._deliver_answers()

    def _time_prefill(self, step: list[Scheduled]) -> float:
        """Return the seconds to compute these spans, and tell the cache, as the engine would."""
        ranges = [(item.span.start, item.span.end) for item in step]
        seconds = self._timer.step((start * self._unit, end * self._unit) for start, end in ranges)
        self.cache.observe_prefill(ranges, seconds)
        for start, end in ranges:
            sent = self._broadcasts.of_prefill(start * self._unit, end * self._unit)
            self.cache.ledger.broadcast.update(sent)
        return seconds

    def _generate(self, sequence: Sequence, tokens: int) -> None:
        """Add real tokens to a reply. A unit is appended to the sequence as soon as it is begun."""
        reply = self._replies[sequence]
        reply.tokens_done = min(reply.tokens_due, reply.tokens_done + tokens)
        appended = sequence.length - reply.prompt_length
        for index in range(appended, ceil_div(reply.tokens_done, self._unit)):
            sequence.append(FILLER if reply.units is None else int(reply.units[index]))

    def _is_over(self, sequence: Sequence) -> bool:
        reply = self._replies[sequence]
        prefill_end = reply.prompt_length
        if reply.turn.recorded:
            # A recorded request may have been cancelled in its prefill.
            prefill_end = min(prefill_end, reply.turn.recorded.reached)
        is_prefilled = sequence.allocation.position >= prefill_end
        return is_prefilled and reply.tokens_done == reply.tokens_due


class _SerialLoop(Loop):
    """Serves each request alone, in none of the clock's time."""

    def __init__(self, trace: Trace, shape: Shape, setup: Setup) -> None:
        super().__init__(trace, shape, setup)
        # A router needs a load even so. This heap has the time at which each request would really
        # end, and its number among those served.
        self._would_end: list[tuple[float, int, Turn]] = []
        self._numbers = count()
        self._prefills_would_end = 0.0  # if they ran one after the other

    def load(self, now: float) -> int:
        while self._would_end and self._would_end[0][0] <= now:
            end, _, turn = heappop(self._would_end)
            self._end_running(turn, end)
        return self.activity.running // self._unit

    def serve(self, turn: Turn, next_arrival: float) -> None:
        self.run_until(turn.time)
        sequence = self._add(turn)
        if sequence is None:
            return
        self._run_to_end(sequence)
        self._finish(sequence, next_arrival)
        reuse = sequence.allocation.reuse
        prefill, decode = self._seconds_alone(turn, reuse.cached_tokens if reuse else 0)
        self._prefills_would_end = max(turn.time, self._prefills_would_end) + prefill
        heappush(self._would_end, (self._prefills_would_end + decode, next(self._numbers), turn))
        self._begin_running(turn, sequence)

    def run_until(self, limit: float) -> None:
        self._send_commands()
        while self._now < limit and (limit < inf or self.cache.busy):
            self._wait(limit)
            self._send_commands()

    def _run_to_end(self, sequence: Sequence) -> None:
        reply = self._replies[sequence]
        seconds = 0.0
        while True:
            step = self._schedule()
            if not step:
                seconds += self._end_awaited_copies(sequence)
                continue
            self._scheduler.update(step, self._now)
            if reply.first_token is None:
                seconds += self._time_prefill(step)
            if _samples(step[0]):
                if reply.first_token is None:
                    reply.first_token = seconds
                self._generate(sequence, 1 if reply.turn.recorded else reply.tokens_due)
            if self._is_over(sequence):
                return

    def _end_awaited_copies(self, sequence: Sequence) -> float:
        """End now the copies that a sequence waits for. Return how long its loads would take."""
        load = sequence.allocation.load
        loads = dict(load.copies) if load else {}
        copies = self._executor.soonest(loads.values())
        if not copies:
            self._now += _INSTANT
        seconds_by_tier: dict[int, float] = {}  # tiers are read side by side
        for copy in copies:
            answer = self._executor.end_now(copy)
            if copy.id in loads:
                seconds_by_tier[copy.source] = seconds_by_tier.get(copy.source, 0) + answer.seconds
            self.cache.answered(answer, self._now)
        return max(seconds_by_tier.values(), default=0.0)


class ConcurrentLoop(Loop):
    """Lets requests overlap. One pass of the loop simulates up to a unit's worth of decodes."""

    @property
    def now(self) -> float:
        return self._now

    @property
    def has_requests(self) -> bool:
        return bool(self._replies)

    def load(self, now: float) -> int:
        self.run_until(now)
        return self.activity.running // self._unit

    def serve(self, turn: Turn, next_arrival: float) -> None:
        self.run_until(turn.time)
        is_full = len(self._scheduler.waiting) >= self._setup.max_queue
        sequence = self._add(turn)
        if sequence is not None and is_full:
            self._refuse(sequence, "queue_full")
        elif sequence is not None:
            self._begin_running(turn, sequence)

    def run_until(self, limit: float) -> None:
        while self._now < limit:
            if self._replies:
                self.run_once(limit)
                continue
            self._send_commands()
            if limit == inf and not self.cache.busy:
                return
            self._wait(limit)

    def run_once(self, limit: float) -> None:
        """Make one pass of the loop, which has requests. No other arrives before `limit`."""
        for sequence in self._scheduler.timed_out(self._now):
            self._end_running(self._replies[sequence].turn, self._now)
            self._refuse(sequence, "timed_out")
        if step := self._schedule():
            self._run(step, limit)
        elif self._replies:
            self._wait(min(limit, self._now + _TICK))

    def _run(self, step: list[Scheduled], limit: float) -> None:
        prefills: list[Scheduled] = []
        decodes: list[Scheduled] = []
        for item in step:
            has_begun = self._replies[item.sequence].tokens_done > 0
            if has_begun and item.span.logits and len(item.span.tokens) == 1:
                decodes.append(item)
            else:
                prefills.append(item)
        if prefills and decodes:
            self._now += self._prefill_and_decode(prefills, decodes)
        elif prefills:
            self._now += self._time_prefill(prefills)
        else:
            self._now += self._decode(decodes, limit)

        # A decode's unit counts as computed only once the next unit has been begun.
        completed = [item for item in decodes if item.sequence.length > item.span.end]
        self._scheduler.update(prefills + completed, self._now)
        for item in prefills:
            if _samples(item):
                self._end_prefill(item.sequence)
        for item in step:
            if self._is_over(item.sequence):
                self._end_running(self._replies[item.sequence].turn, self._now)
                self._finish(item.sequence, limit)
        self._deliver_answers()

    def _prefill_and_decode(self, prefills: list[Scheduled], decodes: list[Scheduled]) -> float:
        """Simulate the engine's steps for these prefills, and return their seconds.

        The decodes share each of those steps, and get `decode_interval` of their own after it.
        """
        self._time_prefill(prefills)
        ranges = [(item.span.start * self._unit, item.span.end * self._unit) for item in prefills]
        decode_ranges = self._decode_ranges(decodes)
        together = self._timer.step(ranges + decode_ranges)
        if self._scheduler.config.decode_interval:
            steps = 1  # the scheduler itself plans the decode-only steps, as for a recording
        else:
            # The budget is in whole units, so these spans may be more than one real step's worth.
            tokens = sum(end - start for start, end in ranges)
            prefill_steps = max(1.0, tokens / self._setup.step_tokens)
            steps = round(prefill_steps * (1 + self._setup.decode_interval))
        steps = min(steps, self._unit)
        for item in decodes:
            self._generate(item.sequence, steps)
        return together + (steps - 1) * self._timer.step(decode_ranges)

    def _decode(self, decodes: list[Scheduled], limit: float) -> float:
        """Simulate the decode steps until something else can happen. Return their seconds."""
        step_seconds = self._timer.step(self._decode_ranges(decodes))
        unit_end = self._now + step_seconds * self._unit
        next_event = min(limit, self._executor.next_time(), unit_end)
        replies = [self._replies[item.sequence] for item in decodes]
        fewest_left = min(reply.tokens_due - reply.tokens_done for reply in replies)
        steps = min(fewest_left, 1 + int((next_event - self._now) / step_seconds))
        steps = max(1, min(steps, self._unit))
        for item in decodes:
            self._generate(item.sequence, steps)
        return step_seconds * steps

    def _decode_ranges(self, decodes: list[Scheduled]) -> list[tuple[int, int]]:
        """Return the one real token that each decode computes in a step."""
        ends = [item.span.end * self._unit for item in decodes]
        return [(end - 1, end) for end in ends]

    def _end_prefill(self, sequence: Sequence) -> None:
        reply = self._replies[sequence]
        if reply.first_token is None:
            reply.first_token = self._now - reply.turn.time
        self._generate(sequence, 1)
        if not sequence.uncomputed:
            # It was preempted, and has now recomputed the unit that it was filling. Begin the next.
            self._generate(sequence, self._unit)
