"""The queue, admission and preemption.

A request waits in the queue for one of these reasons, which `Scheduler._admit` checks:

1. Every slot is taken, and no other tenant has to give one up. Each running sequence has a slot,
   so their number is the limit on running sequences, also for a model with no recurrent state.
2. The remote tier has not yet said what it has for the prompt.
3. A running sequence is about to compute or load the same prefix, so waiting makes it a hit.
4. The cache has no pages for it (`AdmitResult`): running sequences hold them, or evicted state is
   still being offloaded from them.
5. A request that was tried before it waits for pages, which ends this round of admission. The
   exception is a request that finds no room while its tenant is over its share of the pages. That
   one holds up only its own tenant's requests.
6. Its history is not on the device, and would evict that of a session in use (`sessions.py`). It is
   deferred, and holds up no other request.

Requests are not tried strictly by arrival. The tenant with the fewest running sequences goes first.
Within a tenant, the longer a request will take to load and prefill, the further back it is sorted
(`Scheduler.add`). With "fcfs" scheduling there is no such sorting, and no reason 6.

Admission is skipped while running sequences are short of pages, and for up to a second after it has
found no room. A request that waits past the queue timeout is refused, unless it has already run or
waits for reason 3. A wait for reason 6 does not count.

Before it is queued, an HTTP request may wait for a thread to prepare it (`server/preparation.py`).
Once admitted, a sequence still waits while its hit loads from a lower tier, and while its grammar's
mask is late. A prefill also waits for its part of the step's tokens, and for the decode-only steps
that come between two prefill steps (`batching.py`).
"""

from bisect import insort
from collections import deque
from collections.abc import Collection
from itertools import count
from math import inf
from typing import NamedTuple

from warmturn.cache import AdmitResult, CacheManager, Hit, Phase, Visit
from warmturn.core.commands import DEVICE
from warmturn.core.request import Prompt
from warmturn.core.step import DraftRoom
from warmturn.core.tokens import TokenBuffer, common_length
from warmturn.scheduler.batching import Batcher, Scheduled
from warmturn.scheduler.config import SchedulerConfig
from warmturn.scheduler.fairness import FairShare, by_tenant
from warmturn.scheduler.sequence import InFlight, Sequence, SequenceStatus
from warmturn.scheduler.sessions import SessionGate

# A request that must load or compute its history lets later ones with a cached history go first:
# for this many times the seconds that its load and prefill will take, up to a limit in seconds.
_YIELD_FACTOR = 10.0
_LONGEST_YIELD = 60.0
# After admission has found no room, it is tried again in this many seconds, or sooner if a sequence
# arrives or leaves.
_ADMISSION_PAUSE = 1.0


class _Leader(NamedTuple):
    """A running sequence that a waiting one lets go ahead on their shared prefix."""

    sequence: Sequence
    position: int  # the wait ends when it has loaded its hit and computed this far


class Scheduler:
    """Owns the sequences, the queue and the slots."""

    def __init__(self, config: SchedulerConfig, cache: CacheManager) -> None:
        self.config = config
        self.cache = cache
        self.waiting: list[Sequence] = []  # by `queue_time`
        self.running: list[Sequence] = []  # in the order of admission
        self._ids = count()
        self._free_slots = list(reversed(range(config.capacity.running)))
        self._leaders: dict[Sequence, _Leader] = {}  # by the waiting sequence
        self._admission_paused_until: float | None = None
        self._fairness = FairShare(cache.config.layout, config.capacity.pages)
        self._batcher = Batcher(config, cache, self._fairness)
        # Under "fcfs" it is told of no sequence, and so defers none.
        self._gate = SessionGate(config, cache.working_set)

    def add(
        self,
        prompt: Prompt,
        now: float,
        max_tokens: int | None = None,
        idle_after: Visit | None = None,
    ) -> Sequence:
        """Queue a prompt. With `idle_after`, it is the engine's own work for that ended request."""
        tokens = TokenBuffer(prompt.tokens)
        allocation = self.cache.arrive(prompt, tokens, now, idle_after)
        max_length = self.config.capacity.context
        if max_tokens is not None:
            max_length = min(max_length, tokens.length + max_tokens)
        sequence = Sequence(
            id=next(self._ids),
            prompt=prompt,
            tokens=tokens,
            allocation=allocation,
            max_length=max_length,
            is_idle_work=idle_after is not None,
            arrived_at=now,
            queue_time=now,
        )
        if self.config.scheduling == "sessions":
            if not sequence.is_idle_work:
                self._gate.arrived(sequence, now)
            if self.running:
                sequence.queue_time += self._yield_seconds(sequence, now)
        self._fairness.arrived(sequence)
        insort(self.waiting, sequence, key=lambda waiting: waiting.queue_time)
        self._admission_paused_until = None
        return sequence

    def schedule(self, now: float) -> list[Scheduled]:
        """Plan a step. The caller carries out the cache's commands, runs it, then calls `update`.

        The result is empty if nothing can run now.
        """
        self._requeue_failed_loads()
        preempted = self._grow_decodes(now)
        if not preempted and not self._batcher.lacked_pages:
            self._admit(now)
        step = self._batcher.plan(self.running, now)
        while not step and self._batcher.lacked_pages and len(self.running) > 1:
            self._preempt(self._next_to_preempt(), now)
            step = self._batcher.plan(self.running, now)
        if step:
            self._fairness.stepped()
        return step

    def schedule_ahead(
        self, in_flight: list[Scheduled], taken_slots: Collection[int], now: float
    ) -> list[Scheduled]:
        """Plan the step after one that is still running, as if none of its replies will stop.

        The cache still stands before that step. So nothing is preempted: if that is called for,
        the result is empty, and the caller uses `schedule` once it has called `update`. The
        new step's snapshots use none of the `taken_slots`.
        """
        if not all(map(self._can_plan_past, in_flight)):
            return []
        rows = 0
        for sequence, span, _ in in_flight:
            sequence.in_flight = InFlight(span.end, -1 - rows if span.logits else None)
            rows += span.logits
        try:
            return self._plan_ahead(taken_slots, now)
        finally:
            for item in in_flight:
                item.sequence.in_flight = None

    def reserve_drafts(
        self, step: list[Scheduled], wanted: list[int], now: float
    ) -> dict[Sequence, DraftRoom]:
        """See `Batcher.reserve_drafts`."""
        return self._batcher.reserve_drafts(step, wanted, now)

    def update(self, step: list[Scheduled], now: float) -> None:
        """The model has computed these spans."""
        for sequence, span, captures in step:
            self.cache.advance(sequence.allocation, span.end, captures, now)

    def retry(self, sequence: Sequence, now: float, max_span: int | None = None) -> None:
        """Call this, and not `update`, for a span whose forward pass failed part of the way.

        KV past a sequence's position is never read, so it is simply written again. Recurrent state
        is updated in place and is now unreliable, so the sequence goes back to its last snapshot.
        """
        if max_span is not None:
            sequence.max_span = max_span
        if self.cache.config.layout.state_pages:
            self.cache.suspend(sequence.allocation, now, keep=False)
            self._requeue(sequence)

    def finish(self, sequence: Sequence, stop: str, now: float, keep: bool = True) -> None:
        """End a waiting or running sequence. Without `keep`, its latest state is not cached."""
        if sequence.status is SequenceStatus.RUNNING:
            self._free_slot(sequence)
        else:
            self.waiting.remove(sequence)
            self._leaders.pop(sequence, None)
        sequence.status = SequenceStatus.FINISHED
        self._admission_paused_until = None
        self._fairness.left(sequence)
        self.cache.release(sequence.allocation, stop, now, keep)
        self._gate.ended(sequence, now)

    def drain(self) -> None:
        """No more requests will be added. Those that were deferred start as soon as they can."""
        self._gate.drain()

    def move_to_front(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._queue_at_front(sequence)

    def timed_out(self, now: float) -> list[Sequence]:
        """Return the requests that have waited too long for a first step. The caller ends them.

        A deferral was the scheduler's own choice, so a request's wait counts from the end of that.
        """
        deadline = now - self.config.queue_timeout
        return [
            sequence
            for sequence in self.waiting
            if sequence.arrived_at < deadline
            and self._gate.last_deferred(sequence) < deadline
            and sequence.allocation.reuse is None
            and not sequence.is_idle_work
            and sequence not in self._leaders  # its prefix is being computed, so it is being served
        ]

    # Planning ahead

    def _can_plan_past(self, item: Scheduled) -> bool:
        sequence, span, _ = item
        if sequence.is_scoring or sequence.owner is not None:
            return False
        if sequence.prompt.blend is not None and span.start < len(sequence.prompt.tokens):
            return False
        # Two long spans of window KV at once would evict for pages that the first is about to free.
        goes_on_prefilling = sequence.length - span.end > 1
        return not (goes_on_prefilling and self.cache.config.layout.window_columns)

    def _plan_ahead(self, taken_slots: Collection[int], now: float) -> list[Scheduled]:
        self._requeue_failed_loads()
        for sequence in self.running:
            if sequence.is_decoding and not self._grow_decode(sequence, now):
                return []
        if self._batcher.lacked_pages or not self._admit(now, may_preempt=False):
            return []
        step = self._batcher.plan(self.running, now, taken_slots)
        if step:
            self._fairness.stepped()
        return step

    # Admission

    def _requeue_failed_loads(self) -> None:
        for sequence in self.running[::-1]:
            if sequence.allocation.phase is Phase.QUEUED:
                self._requeue(sequence)

    def _yield_seconds(self, sequence: Sequence, now: float) -> float:
        """Return for how long a new request lets later ones go first."""
        hit = self.cache.lookup(sequence.allocation, now)
        seconds = hit.load_seconds + self.cache.prefill_seconds(hit.compute_from, sequence.length)
        return min(_YIELD_FACTOR * seconds, _LONGEST_YIELD, self.config.queue_timeout / 4)

    def _admit(self, now: float, may_preempt: bool = True) -> bool:
        """Start waiting sequences: the neediest tenant's first, and each tenant's in order.

        Return False if it had to stop because it may not preempt.
        """
        if self._admission_paused_until is not None and now < self._admission_paused_until:
            return True
        if not self.waiting or not (self._free_slots or self._fairness.is_contested):
            return True
        queues = {tenant: deque(queue) for tenant, queue in by_tenant(self.waiting).items()}
        while queues:
            tenant = self._fairness.neediest(queues, self.running)
            slot_victim = None
            if not self._free_slots:
                slot_victim = self._fairness.victim_for_slot(tenant, self.running)
                if slot_victim is None:
                    return True  # reason 1
            sequence = queues[tenant].popleft()
            if not queues[tenant]:
                del queues[tenant]
            if sequence.allocation.awaits_remote_lookup:
                continue  # reason 2
            if self._still_follows_leader(sequence):
                continue  # reason 3
            if self._gate.defers(sequence, self.running, now):
                continue  # reason 6
            hit = self.cache.lookup(sequence.allocation, now)
            if self._follow_leader(sequence, hit):
                continue  # reason 3

            if slot_victim is not None:
                if may_preempt:
                    self._start_in_place_of(slot_victim, sequence, now)
                return may_preempt  # the victim has joined the queue, so `queues` is out of date
            result = self._start(sequence, hit, now)
            if result is AdmitResult.ADMITTED:
                continue

            # It waits for pages: reason 4 for this sequence, and reason 5 for those behind it.
            if result is AdmitResult.AWAITS_OFFLOADS:
                return True
            if page_victim := self._fairness.victim_for_pages(sequence, self.running):
                if may_preempt:
                    self._start_in_place_of(page_victim, sequence, now)
                else:
                    self._admission_paused_until = None  # so that `schedule` tries again at once
                return may_preempt
            if self._fairness.is_owed_pages(sequence, self.running):
                return True
            queues.pop(tenant, None)  # its tenant is over its share, so go on with the others
        return True

    def _start(self, sequence: Sequence, hit: Hit, now: float) -> AdmitResult:
        """Give a waiting sequence a free slot, if the cache has pages for it."""
        slot = self._free_slots[-1]
        result = self.cache.admit(sequence.allocation, hit, slot, self.config.longest_span, now)
        if result is AdmitResult.ADMITTED:
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.status = SequenceStatus.RUNNING
            sequence.slot = self._free_slots.pop()
            self._fairness.admitted(sequence)
            self._gate.admitted(sequence)
        elif result is AdmitResult.NO_ROOM and self.running:
            self._admission_paused_until = now + _ADMISSION_PAUSE
        return result

    def _start_in_place_of(self, victim: Sequence | None, sequence: Sequence, now: float) -> None:
        """Preempt other tenants' sequences for as long as `sequence` needs and is owed the room."""
        while victim is not None:
            self._fairness.displaced(victim)
            self._preempt(victim, now)
            hit = self.cache.lookup(sequence.allocation, now)
            if self._start(sequence, hit, now) is not AdmitResult.NO_ROOM:
                return
            victim = self._fairness.victim_for_pages(sequence, self.running)

    def _follow_leader(self, sequence: Sequence, hit: Hit) -> bool:
        """Look for a running sequence that is about to compute or load the same prefix.

        If there is one, have `sequence` wait for it, and return True.
        """
        near = self.cache.config.near
        allocation = sequence.allocation
        reusable = sequence.tokens.ids[: min(allocation.inserted, allocation.reusable)]
        for leader in self.running:
            leading = leader.allocation
            # Not `is_decoding`, which would count a last prefill span that is still in flight.
            has_prefilled = leader.is_ready and leader.uncomputed == 1
            if leading.hit is None or has_prefilled or not leader.prompt.cacheable:
                continue
            if leading.node.root != allocation.node.root:
                continue  # another tenant's or salt's state is never shared
            shared = common_length(leader.tokens.ids, reusable)
            # The leader can take a snapshot only at a position that it has not passed yet.
            is_still_ahead = shared > max(leading.position, leading.hit.kv_reused)
            if is_still_ahead and shared - hit.compute_from >= near:
                if shared > leader.planned:
                    position = self.cache.request_snapshot(leading, shared)
                else:
                    position = leader.planned  # too late for that: use those of the step in flight
                self._leaders[sequence] = _Leader(leader, position)
                return True
            both_load = min(shared, hit.kv_reused) - hit.kv_end[DEVICE]
            if leading.phase is Phase.LOADING and both_load >= near:
                self._leaders[sequence] = _Leader(leader, position=0)
                return True
        return False

    def _still_follows_leader(self, sequence: Sequence) -> bool:
        leader = self._leaders.get(sequence)
        if leader is None:
            return False
        leading = leader.sequence.allocation
        if leading.phase is Phase.LOADING:
            return True
        if leading.phase is Phase.READY and leading.position < leader.position:
            return True
        del self._leaders[sequence]
        return False

    # Preemption

    def _grow_decodes(self, now: float) -> bool:
        """Give each decode a page for its next token. Return whether that took a preemption."""
        running_before = len(self.running)
        for sequence in self.running.copy():
            # The sequence itself may be preempted, and then it is no longer decoding.
            while sequence.is_decoding:
                if self._grow_decode(sequence, now):
                    break
                self._preempt(self._next_to_preempt(), now)
        return len(self.running) < running_before

    def _grow_decode(self, sequence: Sequence, now: float) -> bool:
        return self.cache.grow(sequence.allocation, sequence.planned + 1, now)

    def _next_to_preempt(self) -> Sequence:
        """Return the youngest sequence of a tenant that is over its share, or else of all."""
        return self._fairness.over_page_share(self.running) or self.running[-1]

    def _preempt(self, sequence: Sequence, now: float) -> None:
        """Cache a running sequence's state like an ended one's, and put it back in the queue."""
        self.cache.suspend(sequence.allocation, now)
        self.cache.ledger.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._free_slot(sequence)
        sequence.status = SequenceStatus.WAITING
        self._queue_at_front(sequence)
        self._admission_paused_until = None

    def _queue_at_front(self, sequence: Sequence) -> None:
        sequence.queue_time = -inf  # so that no later arrival is sorted before it
        self.waiting.insert(0, sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
