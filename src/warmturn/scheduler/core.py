"""Admission, the token budget and preemption."""

from bisect import insort
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from warmturn.cache import Cache, Lease
from warmturn.cache.lease import Hit
from warmturn.cache.nodes import Visit
from warmturn.cache.tree import common_length
from warmturn.commands import DEVICE
from warmturn.plan import Capture, Span
from warmturn.request import Prompt
from warmturn.scheduler.budget import Capacity

# A request that must load or compute its history yields to later ones whose history is resident:
# for this many times the seconds that its own will take, but never for longer than the limit.
_YIELD, _LONGEST_YIELD = 10.0, 60.0
# Idle prefill goes in steps of this many seconds, so that it soon gives way, or this many tokens.
_IDLE_STEP, _IDLE_TOKENS = 0.1, 16
_RETRY = 1.0  # seconds


@dataclass(frozen=True)
class SchedulerConfig:
    capacity: Capacity
    step_tokens: int
    decode_interval: int = 0
    queue_timeout: float = inf


class Work(NamedTuple):
    lease: Lease
    span: Span
    captures: tuple[Capture, ...]  # the points that the span passes or ends at


class Scheduler:
    """A sequence is its lease. It decodes when one token is left to compute, else it prefills."""

    def __init__(self, config: SchedulerConfig, cache: Cache) -> None:
        self.config, self.cache = config, cache
        self._admission, self._progress = cache.admission, cache.progress
        self.waiting: list[Lease] = []  # in the order of their turns
        self.running: list[Lease] = []  # oldest first
        self._slots = list(reversed(range(config.capacity.running)))
        # A waiting request may follow a running one, up to a position on their shared prefix.
        self._leaders: dict[Lease, tuple[Lease, int]] = {}
        self._decode_steps = 0  # since the last prefill
        self._admit_at = -inf  # when to look at the queue again, unless a request comes or goes
        self._starved = False  # a running prefill found no pages

    def add(self, prompt: Prompt, now: float, ahead_of: Visit | None = None) -> Lease:
        lease = self.cache.arrive(prompt, now, ahead_of)
        lease.turn, self._admit_at = now, -inf
        if self.running:
            hit = self._admission.lookup(lease, now)
            cold = hit.load_seconds + self.cache.costs.compute(hit.start, lease.length)
            lease.turn += min(_YIELD * cold, _LONGEST_YIELD, self.config.queue_timeout / 4)
        insort(self.waiting, lease, key=lambda waiting: waiting.turn)
        return lease

    def overdue(self, now: float) -> list[Lease]:
        """The requests that have waited too long for their first step. The caller ends them."""
        late = (
            lease for lease in self.waiting if now - lease.visit.time > self.config.queue_timeout
        )
        # One that follows a leader is being served.
        return [
            lease for lease in late if not (lease.reuse or lease.ahead_of or lease in self._leaders)
        ]

    def finish(self, lease: Lease, stop: str, now: float, keep: bool = True) -> None:
        """End a request, wherever it is. Without `keep`, its state is not trusted to be saved."""
        if lease in self.running:
            self._vacate(lease)
        else:
            self.waiting.remove(lease)
            self._leaders.pop(lease, None)
        self._admit_at = -inf
        self.cache.release(lease, stop, now, keep)

    def schedule(self, now: float) -> list[Work]:
        """Plan a step. Carry out the cache's commands, run the spans, then call `complete`."""
        for lease in [lease for lease in reversed(self.running) if not lease.admitted]:
            self._requeue(lease)  # its load failed
        if not self._grow_decodes(now) and not self._starved and now >= self._admit_at:
            self._admit(now)
        step = self._plan(now)
        while self._starved and not step and len(self.running) > 1:
            self._preempt(now)
            step = self._plan(now)
        return step

    def make_room(
        self, step: list[Work], wanted: list[int], now: float
    ) -> dict[Lease, tuple[int, int]]:
        """Let the decodes of a step without captures run ahead, by up to `wanted` tokens each.

        Return how far each may, within the budget, and a spare slot for its recurrent state.
        """
        capacity, resolve = self.config.capacity, self.cache.pool.resolve
        spare, budget = (
            list(range(capacity.running, capacity.slots)),
            self.config.step_tokens - len(step),
        )
        recurrent, granted = bool(self.cache.layout.state_pages), {}
        for (lease, span, _), count in zip(step, wanted, strict=True):
            count = min(count, budget)
            if count and (spare or not recurrent) and self._grow(lease, span.end + count, now):
                span.full, span.window = resolve(lease.full), resolve(lease.window)
                granted[lease] = (count, spare.pop() if recurrent else lease.slot)
                budget -= count
        return granted

    def complete(self, step: list[Work], now: float) -> None:
        for lease, span, captures in step:
            self._progress.advance(lease, span.end, captures, now)

    def _grow_decodes(self, now: float) -> bool:
        """Find each decode its next page, preempting the youngest if need be. Say if it did."""
        before = len(self.running)
        for lease in self.running.copy():
            while _decodes(lease) and not self._grow(lease, lease.length, now):
                self._preempt(now)
        return len(self.running) < before

    def _admit(self, now: float) -> None:
        for lease in self.waiting.copy():
            if not self._slots:
                return
            if lease.asking or self._follows(lease):
                continue
            hit = self._admission.lookup(lease, now)
            if self._find_leader(lease, hit):
                continue
            if not self._admission.admit(lease, hit, self._slots[-1], self.config.step_tokens, now):
                if self.running and lease.blocked_since is None:
                    self._admit_at = now + _RETRY  # running requests hold the pages
                return
            self._slots.pop()
            self.waiting.remove(lease)
            self.running.append(lease)

    def _follows(self, lease: Lease) -> bool:
        if lease in self._leaders:
            leader, position = self._leaders[lease]
            if leader.admitted and (leader.loads or leader.position < position):
                return True
            del self._leaders[lease]
        return False

    def _find_leader(self, lease: Lease, hit: Hit) -> bool:
        """Wait for a running request that is about to load or compute the same prefix."""
        near = self.cache.config.near
        for leader in self.running:
            if leader.hit is None or _decodes(leader) or leader.node.root != lease.node.root:
                continue
            if not leader.store:
                continue
            shared = common_length(
                leader.tokens, lease.tokens[: lease.inserted][: lease.length - 1]
            )
            computed = max(leader.position, leader.hit.position)
            if shared - max(hit.start, computed - near + 1) >= near:
                self._leaders[lease] = (leader, self._progress.capture_for(leader, shared))
                return True
            if leader.loads and min(shared, hit.position) - hit.reach[DEVICE] >= near:
                self._leaders[lease] = (leader, 0)
                return True
        return False

    def _plan(self, now: float) -> list[Work]:
        config = self.config
        scratch = list(range(config.capacity.running, config.capacity.slots))
        self._starved = False
        ready = [lease for lease in self.running if not lease.loads]
        step: list[Work] = []
        for lease in ready:
            if _decodes(lease) and len(step) < config.step_tokens:
                step += self._work(lease, 1, scratch, now)
        prefills = [lease for lease in ready if not _decodes(lease)]
        if step and self._decode_steps < config.decode_interval:
            self._decode_steps += 1
            return step
        if not prefills:
            return step
        self._decode_steps = 0
        # Short prefills go first, but the oldest is sure of half of what the decodes leave.
        budget, oldest = config.step_tokens - len(step), prefills[0]
        reserved = min(_left(oldest), (budget + 1) // 2)
        for lease in sorted(prefills, key=_left):
            reserved = 0 if lease is oldest else reserved
            if budget > reserved:
                work = self._work(lease, budget - reserved, scratch, now)
                budget -= sum(len(item.span.tokens) for item in work)
                step += work
        return step

    def _work(self, lease: Lease, tokens: int, scratch: list[int], now: float) -> list[Work]:
        """The lease's next span, if it has the pages. It ends early if capture slots run out."""
        start, recurrent = lease.position, bool(self.cache.layout.state_pages)
        if lease.ahead_of:
            quick = int(_IDLE_STEP / self.cache.costs.compute(start, start + 1))
            tokens = min(tokens, max(_IDLE_TOKENS, quick))
        end = min(lease.length, start + tokens)
        inner = [position for position in lease.captures if position < end]
        if recurrent and len(inner) > len(scratch):
            end, inner = inner[len(scratch)], inner[: len(scratch)]
        if not self._grow(lease, end, now):
            self._starved = True
            return []
        assert lease.hit is not None
        taken = tuple(Capture(at, scratch.pop() if recurrent else lease.slot) for at in inner)
        resolve = self.cache.pool.resolve
        span = Span(
            start=start,
            tokens=lease.tokens[start:end],
            logits=int(end == lease.length and not lease.ahead_of),
            slot=lease.slot,
            full=resolve(lease.full),
            window=resolve(lease.window),
            window_start=lease.window_start,
            captures=taken if recurrent else (),
            full_kept=lease.hit.position,
        )
        last = (Capture(end, lease.slot),) if end in lease.captures else ()
        return [Work(lease, span, taken + last)]

    def _grow(self, lease: Lease, end: int, now: float) -> bool:
        return self._progress.grow(lease, end, len(self._admission.admitted) == 1, now)

    def _preempt(self, now: float) -> None:
        lease = self.running[-1]
        self._admission.suspend(lease, now)
        self.cache.ledger.preemptions += 1
        self._requeue(lease)

    def _requeue(self, lease: Lease) -> None:
        self._vacate(lease)
        lease.turn = -inf
        self.waiting.insert(0, lease)

    def _vacate(self, lease: Lease) -> None:
        self.running.remove(lease)
        self._slots.append(lease.slot)
        self._admit_at = -inf


def _left(lease: Lease) -> int:
    return lease.length - lease.position


def _decodes(lease: Lease) -> bool:
    return lease.admitted and not lease.loads and _left(lease) == 1
