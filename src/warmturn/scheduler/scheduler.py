"""Admission, the token budget and preemption."""

from bisect import insort
from collections import deque
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from warmturn.cache import CacheManager, Lease
from warmturn.cache.allocation import Hit
from warmturn.cache.index.nodes import Visit
from warmturn.cache.index.tree import common_length
from warmturn.core.commands import DEVICE
from warmturn.core.layout import ceil_div
from warmturn.core.request import Prompt
from warmturn.core.step import Capture, Span
from warmturn.scheduler.budget import Capacity
from warmturn.scheduler.fairness import Shares, by_tenant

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
    """A sequence is its lease. It decodes when one token is left to compute, else it prefills.

    With none left, it sits out until its next token has been chosen.
    """

    def __init__(self, config: SchedulerConfig, cache: CacheManager) -> None:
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
        self._shares = Shares(cache.layout, config.capacity.pages)
        self._span_limits: dict[Lease, int] = {}  # for requests whose longer spans have failed

    def add(self, prompt: Prompt, now: float, ahead_of: Visit | None = None) -> Lease:
        lease = self.cache.arrive(prompt, now, ahead_of)
        lease.tenant = prompt.tenant
        self._shares.arrived(lease)
        lease.turn, self._admit_at = now, -inf
        if self.running:
            hit = self._admission.lookup(lease, now)
            cold = hit.load_seconds + self.cache.costs.compute(hit.start, lease.length)
            lease.turn += min(_YIELD * cold, _LONGEST_YIELD, self.config.queue_timeout / 4)
        insort(self.waiting, lease, key=lambda waiting: waiting.turn)
        return lease

    def put_first(self, lease: Lease) -> None:
        """Move a waiting request to the head of the queue."""
        self.waiting.remove(lease)
        lease.turn = -inf
        self.waiting.insert(0, lease)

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
        self._shares.left(lease)
        self._span_limits.pop(lease, None)
        self.cache.release(lease, stop, now, keep)

    def retry(self, lease: Lease, now: float, span_limit: int | None = None) -> None:
        """Call in place of `complete` for a span that may have been computed in part.

        KV past a sequence's position is never read, and is written again. Recurrent state is
        updated in place, so that is thrown away, and the sequence goes back to its last point.
        """
        if span_limit:
            self._span_limits[lease] = span_limit
        if self.cache.layout.state_pages:
            self._admission.suspend(lease, now, keep=False)
            self._requeue(lease)

    def schedule(self, now: float) -> list[Work]:
        """Plan a step. Carry out the cache's commands, run the spans, then call `complete`."""
        for lease in [lease for lease in reversed(self.running) if not lease.admitted]:
            self._requeue(lease)  # its load failed
        if not self._grow_decodes(now) and not self._starved and now >= self._admit_at:
            self._admit(now)
        step = self._plan(now)
        while self._starved and not step and len(self.running) > 1:
            self._preempt(self._next_to_preempt(), now)
            step = self._plan(now)
        if step:
            self._shares.stepped()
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
                self._preempt(self._next_to_preempt(), now)
        return len(self.running) < before

    def _admit(self, now: float) -> None:
        """Each tenant's requests go in the order of their turns, the neediest tenant's first."""
        if not (self._slots or self._shares.contested):
            return
        queues = {tenant: deque(leases) for tenant, leases in by_tenant(self.waiting).items()}
        while queues:
            tenant = self._shares.neediest(queues, self.running)
            giver = None if self._slots else self._shares.slot_giver(tenant, self.running)
            if not (self._slots or giver):
                return
            lease = queues[tenant].popleft()
            if not queues[tenant]:
                del queues[tenant]
            if lease.asking or self._follows(lease):
                continue
            hit = self._admission.lookup(lease, now)
            if self._find_leader(lease, hit):
                continue
            if not giver and self._start(lease, hit, now):
                continue
            if giver := giver or self._page_giver(lease):
                self._start_in_place_of(giver, lease, now)
                return  # the queue has changed
            if lease.blocked_since is not None or self._shares.is_owed_pages(lease, self.running):
                return  # pages that come free are for this request
            queues.pop(tenant, None)

    def _start(self, lease: Lease, hit: Hit, now: float) -> bool:
        """Give a waiting request a free slot, unless it must wait for pages."""
        if not self._admission.admit(lease, hit, self._slots[-1], self.config.step_tokens, now):
            if self.running and lease.blocked_since is None:
                self._admit_at = now + _RETRY  # running requests hold the pages
            return False
        self._slots.pop()
        self.waiting.remove(lease)
        self.running.append(lease)
        self._shares.admitted(lease)
        return True

    def _start_in_place_of(self, giver: Lease | None, lease: Lease, now: float) -> None:
        """Preempt other tenants' requests for as long as `lease` needs and is owed their room."""
        while giver:
            self._displace(giver, now)
            if self._start(lease, self._admission.lookup(lease, now), now):
                return
            giver = self._page_giver(lease)

    def _page_giver(self, lease: Lease) -> Lease | None:
        if lease.blocked_since is not None:
            return None  # its pages come free when some stores end
        return self._shares.page_giver(lease, self.running)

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
        ready = [lease for lease in self.running if not lease.loads and _left(lease)]
        decodes = [lease for lease in ready if _decodes(lease)]
        if decodes and self._decode_steps < config.decode_interval:
            self._decode_steps += 1
            ready = decodes
        elif len(decodes) < len(ready):
            self._decode_steps = 0
        tenants = self._shares.step_order(ready, config.step_tokens)
        budget = config.step_tokens
        step: list[Work] = []
        for index, leases in enumerate(tenants):
            share = ceil_div(budget, len(tenants) - index)
            planned = self._plan_tenant(leases, share, scratch, now)
            budget -= sum(len(work.span.tokens) for work in planned)
            step += planned
        return step

    def _plan_tenant(
        self, ready: list[Lease], tokens: int, scratch: list[int], now: float
    ) -> list[Work]:
        step: list[Work] = []
        for lease in ready:
            if _decodes(lease) and len(step) < tokens:
                step += self._work(lease, 1, scratch, now)
        prefills = [lease for lease in ready if not _decodes(lease)]
        if not prefills:
            return step
        # Short prefills go first, but the oldest is sure of half of what the decodes leave.
        budget, oldest = tokens - len(step), prefills[0]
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
        tokens = min(tokens, self._span_limits.get(lease, tokens))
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

    def _next_to_preempt(self) -> Lease:
        return self._shares.over_page_share(self.running) or self.running[-1]

    def _displace(self, lease: Lease, now: float) -> None:
        self._shares.displaced(lease)
        self._preempt(lease, now)

    def _preempt(self, lease: Lease, now: float) -> None:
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
