"""Takes an allocation from the queue to the device and back: its pages, its loads and its hit."""

from enum import Enum, auto
from math import inf

import numpy as np

from warmturn.cache.allocation import Allocation, Phase, Purpose
from warmturn.cache.causes import explain
from warmturn.cache.config import CacheConfig
from warmturn.cache.eviction import Evictor
from warmturn.cache.growth import Growth
from warmturn.cache.index.tier_set import TierSet
from warmturn.cache.index.tree import Tree
from warmturn.cache.lookup import Hit, find_hit
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.restore import Restorer
from warmturn.cache.sessions.sessions import Sessions
from warmturn.cache.snapshots import place, round_down_to
from warmturn.cache.stats import RequestStats
from warmturn.cache.tiers.packing import Packing
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import Copied, Copy, Fault
from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause, Handover, Loss
from warmturn.core.spec import StateClass

_PAUSE = 10.0  # seconds for which a tier is not read, after it has been late or has failed


class AdmitResult(Enum):
    ADMITTED = auto()
    # Its pages come free when some copies end, such as the offloads of what has been evicted.
    # After `CacheConfig.patience` seconds of this, the offloads are revoked.
    AWAITS_OFFLOADS = auto()
    # The pages that it needs are held by running sequences.
    NO_ROOM = auto()


class Admission:
    """Owns the set of allocations that hold device pages, and which tiers are paused."""

    def __init__(
        self,
        config: CacheConfig,
        tree: Tree,
        pool: PagePool,
        transfers: Transfers,
        evictor: Evictor,
        restorer: Restorer,
        growth: Growth,
        sessions: Sessions,
        costs: Costs,
        packing: Packing,
        ledger: Ledger,
    ) -> None:
        self._config = config
        self._layout = config.layout
        self._tree = tree
        self._pool = pool
        self._transfers = transfers
        self._occupancy = transfers.occupancy
        self._evictor = evictor
        self._restorer = restorer
        self._growth = growth
        self._sessions = sessions
        self._costs = costs
        self._packing = packing
        self._ledger = ledger
        self.admitted: dict[Allocation, None] = {}  # those that are LOADING or READY, in order
        self._waiting_for_copy: dict[int, Allocation] = {}  # by the copy's id
        self._awaiting_offloads_since: dict[Allocation, float] = {}
        self._all_tiers = TierSet(range(len(config.source_names)))
        self._paused_until: dict[int, float] = {}  # by tier

    def lookup(self, allocation: Allocation, now: float) -> Hit:
        return find_hit(allocation.query(), self._readable_tiers(now), self._layout, self._costs)

    def admit(
        self, allocation: Allocation, hit: Hit, slot: int, step_tokens: int, now: float
    ) -> AdmitResult:
        """Give an allocation its hit, and pages for the full KV of all its tokens.

        Taking them all now means that prefills never preempt each other for full KV. Its window
        pages depend on `step_tokens`, the most tokens that it will compute in one step.
        """
        layout = self._layout
        length = allocation.tokens.length
        captures = self._plan_snapshots(allocation, hit)
        self._restorer.share(allocation, hit)
        needed = self._restorer.pages_needed(hit, length)
        needed += layout.window_pages(min(step_tokens, length - hit.compute_from))
        needed += len(self.admitted)  # so that each running sequence can get its next page
        for_snapshots = (len(captures) + 1) * layout.state_pages
        result = self._make_room(allocation, hit, needed, for_snapshots, now)
        if not self._still_has_packed_state(allocation, hit):
            self._restorer.release(allocation)
            return self.admit(allocation, self.lookup(allocation, now), slot, step_tokens, now)
        if result is not AdmitResult.ADMITTED:
            self._restorer.release(allocation)
            if result is AdmitResult.NO_ROOM and not self.admitted and hit.kv_reused:
                # Even an empty pool cannot hold both the hit and the request, so start cold.
                allocation.note_loss(Loss(hit.compute_from, Cause.EVICTED))
                return self.admit(allocation, Hit.miss(instead_of=hit), slot, step_tokens, now)
            return result

        self.admitted[allocation] = None
        allocation.admit(hit, slot, captures)
        copies = self._restorer.allocate(allocation, hit, length)
        if hit.skipped is not None:
            self._costs.load_was_skipped()
        if self._readable_tiers(now) != self._all_tiers:
            self._note_hit_in_paused_tier(allocation)
        recompute_seconds = self._costs.compute(hit.on_device, hit.compute_from)
        self._start(allocation, copies, now + max(self._config.patience, recompute_seconds), now)
        return AdmitResult.ADMITTED

    def prefetch(self, allocation: Allocation, max_victim_score: float, now: float) -> None:
        """Load a hit to the device, if that evicts only points that score low enough."""
        hit = self.lookup(allocation, now)
        if not hit.needs_load:
            return
        self._restorer.share(allocation, hit)
        needed = self._restorer.pages_needed(hit, hit.kv_reused + 1)
        self._evictor.free_ahead(needed, now, max_victim_score)
        if needed > self._pool.free or not self._still_has_packed_state(allocation, hit):
            self._restorer.release(allocation)
            return
        self.admitted[allocation] = None
        self._tree.retain(allocation.node)
        allocation.admit(hit, slot=None, captures=[])
        copies = self._restorer.allocate(allocation, hit, hit.kv_reused + 1)
        self._start(allocation, copies, now + self._config.patience + 2 * hit.load_seconds, now)

    def suspend(self, allocation: Allocation, now: float, keep: bool) -> None:
        """Take back an allocation's pages. With `keep`, its position becomes a resume point."""
        self._awaiting_offloads_since.pop(allocation, None)
        if allocation.phase is Phase.QUEUED:
            return
        if allocation.load is not None:
            for copy in allocation.load.copies.values():
                self._transfers.revoke(copy)
                del self._waiting_for_copy[copy.id]
        elif keep:
            assert allocation.slot is not None
            self._growth.save_point(allocation, allocation.position, allocation.slot, now)
        self._restorer.release(allocation)
        del self.admitted[allocation]
        allocation.return_to_queue()
        if allocation.purpose is Purpose.PREFETCH:
            self._tree.release(allocation.node)

    def waiting_for(self, copy: Copy) -> Allocation | None:
        """Return the allocation that waits for a load, unless it has stopped waiting."""
        return self._waiting_for_copy.get(copy.id)

    def loaded(self, copy: Copy, done: Copied, now: float) -> None:
        """A copy that an allocation waits for has ended. After its last, it runs or is requeued."""
        allocation = self._waiting_for_copy.pop(copy.id)
        load = allocation.copy_ended(copy.id, done.fault)
        is_remote = copy.source == self._config.remote_tier
        if is_remote and done.fault is None and self._receives_handover(allocation):
            size = copy.record.nbytes * self._config.ranks
            self._ledger.handovers.add("received", size, done.seconds)
        if done.fault in (Fault.UNREAD, Fault.UNWRITTEN):
            # The object is still in the tier, so without a pause it would be tried again at once.
            self.pause(copy.source, now)
        if load.copies:
            return  # wait even after a fault, so that one attempt finds all the damage
        if load.fault is None:
            self._become_ready(allocation, now)
        elif load.fault is Fault.DAMAGED:
            self._abort_load(allocation, Cause.DAMAGED, now)
        else:
            self._abort_load(allocation, Cause.SLOW_TIER, now)

    @property
    def next_deadline(self) -> float:
        """When the first pending load will be late, or infinity if there is none."""
        deadlines = (allocation.load.deadline for allocation in self.admitted if allocation.load)
        return min(deadlines, default=inf)

    def expire(self, now: float) -> None:
        """Stop waiting for the loads that are late, and pause their tiers.

        A pause of the packed tier would cost every idle session its state. So a load whose source
        was still waiting for room to be packed gets a second try first.
        """
        if not self._waiting_for_copy:
            return
        for allocation in list(self.admitted):
            if allocation.load is not None and allocation.load.deadline <= now:
                for copy in allocation.load.copies.values():
                    if allocation.loss is not None or not self._awaits_packing(copy):
                        self.pause(copy.source, now)
                self._abort_load(allocation, Cause.SLOW_TIER, now)

    def pause(self, tier: int, now: float) -> None:
        """Leave a lower tier out of lookups for a while."""
        self._paused_until[tier] = now + _PAUSE

    def is_paused(self, tier: int, now: float) -> bool:
        return tier not in self._readable_tiers(now)

    def _awaits_packing(self, copy: Copy) -> bool:
        return copy.source == self._config.packed_tier and not self._transfers.has_started(copy)

    def _readable_tiers(self, now: float) -> TierSet:
        tiers = self._all_tiers
        for tier, until in self._paused_until.items():
            if until > now:
                tiers = tiers.minus(tier)
        return tiers

    def _plan_snapshots(self, allocation: Allocation, hit: Hit) -> list[int]:
        if not allocation.prompt.cacheable:
            return []
        protected = set(allocation.visit.anchors)
        if allocation.link.fork is not None:
            # If the hit ends just before the fork, its point serves the fork too.
            fork = round_down_to(allocation.link.fork, (hit.kv_reused,), self._config.near)
            allocation.move_fork(fork)
            protected.add(fork)
        marks = [mark.position for mark in allocation.prompt.marks]
        for placed in allocation.prompt.images:
            # A later prompt may have another image here, or other text after this one.
            marks += [placed.start, placed.end]
        length = allocation.visit.prompt_length
        captures = place(hit.kv_reused, length, marks, protected, self._config.interval)
        if captures and allocation.purpose is Purpose.IDLE:
            captures.pop()  # the last one is for a retry, and nobody will retry this prompt
        if hit.compute_from < hit.kv_reused:
            captures.insert(0, hit.kv_reused)  # keep the window KV that is about to be rebuilt
        return captures

    def _make_room(
        self, allocation: Allocation, hit: Hit, needed: int, optional: int, now: float
    ) -> AdmitResult:
        """Free the `needed` pages, and as many of the `optional` ones as can be evicted."""
        pool = self._pool
        waiting_since = self._awaiting_offloads_since.pop(allocation, now)
        target = needed + optional
        if pool.free < target:
            if self._is_unpacking():
                return AdmitResult.AWAITS_OFFLOADS  # soon the packed form of that hit can go
            evictable = pool.count - _count_pages([*self.admitted, allocation])
            # The hit's packed state is evicted only if no running sequence will free any pages.
            besides_hit = evictable - self._packed_pages_of(hit)
            if needed > (besides_hit if self.admitted else evictable):
                return AdmitResult.NO_ROOM
            target = max(needed, min(target, besides_hit))
            self._evictor.free_soon(target, now)
        if self._config.packed_tier:
            # Packing takes free pages, so it must be done before the last of them are given out.
            with_room = target + self._occupancy.packed_pages.working_room
            self._evictor.pack_ahead(with_room, now)
            if self._transfers.is_packing:
                target = max(target, min(with_room, self._occupancy.pages_free_soon))
        if pool.free < target and (pool.freeing or self._occupancy.pages_free_soon > pool.free):
            if now - waiting_since < self._config.patience:
                self._awaiting_offloads_since[allocation] = waiting_since
                return AdmitResult.AWAITS_OFFLOADS
            self._transfers.revoke_offloads(target)
        return AdmitResult.ADMITTED if pool.free >= needed else AdmitResult.NO_ROOM

    def _is_unpacking(self) -> bool:
        loads = (allocation.load for allocation in self.admitted if allocation.load)
        copies = (copy for load in loads for copy in load.copies.values())
        return any(copy.source == self._config.packed_tier for copy in copies)

    def _packed_pages_of(self, hit: Hit) -> int:
        """Estimate how many device pages hold the packed state that a hit must load."""
        tier = self._config.packed_tier
        if tier is None:
            return 0
        tokens = sum(
            end - start for source, start, end in hit.kv_sources(hit.kv_reused) if source == tier
        )
        raw_bytes = self._layout.object_bytes(StateClass.FULL, tokens)
        if hit.snapshot_tier == tier:
            raw_bytes += self._layout.snapshot_bytes(hit.kv_reused)
        return self._packing.pages_when_packed(raw_bytes)

    def _still_has_packed_state(self, allocation: Allocation, hit: Hit) -> bool:
        """Whether making room on the device has spared the packed state that a hit must load."""
        tier = self._config.packed_tier
        if hit.point and hit.snapshot_tier == tier and tier not in hit.point.resume_tiers:
            return False
        return all(
            allocation.node.ancestor_at(end).kv_end[source] >= end
            for source, _, end in hit.kv_sources(hit.kv_reused)
            if source == tier
        )

    def _note_hit_in_paused_tier(self, allocation: Allocation) -> None:
        """What only a paused tier holds is missed because that tier is slow."""
        best = find_hit(allocation.query(), self._all_tiers, self._layout, self._costs)
        position = best.compute_from if best.skipped is None else best.skipped
        if allocation.loss is None or allocation.loss.position < position:
            allocation.note_loss(Loss(position, Cause.SLOW_TIER))

    def _start(
        self, allocation: Allocation, copies: list[Copy], deadline: float, now: float
    ) -> None:
        if not copies:
            self._become_ready(allocation, now)
            return
        allocation.begin_load(copies, deadline)
        for copy in copies:
            self._waiting_for_copy[copy.id] = allocation

    def _become_ready(self, allocation: Allocation, now: float) -> None:
        hit = allocation.hit
        assert hit is not None
        allocation.become_ready()
        self._restorer.finish(allocation, hit)
        if allocation.purpose is Purpose.PREFETCH:
            self._ledger.prefetched += hit.kv_reused - hit.on_device
            self.suspend(allocation, now, keep=False)  # the tree now holds what was loaded
        elif allocation.purpose is Purpose.REQUEST:
            self._count_hit(allocation, hit)

    def _count_hit(self, allocation: Allocation, hit: Hit) -> None:
        tier_names = self._config.memory_names
        if allocation.stats is not None:
            allocation.stats.resumed(hit.compute_from, tier_names[hit.snapshot_tier])
            return
        expected = explain(allocation, hit, tier_names)
        allocation.begin_stats(RequestStats(self._ledger, expected, allocation.prompt.repeat))
        self._sessions.hit(allocation.visit, hit.kv_reused)
        if hit.kv_reused:
            self._packing.observe_turn(hit.kv_reused, hit.computed_end, allocation.tokens.length)
        if self._receives_handover(allocation):
            if hit.kv_reused == allocation.tokens.length - 1:
                self._ledger.handovers.received += 1
            else:
                self._ledger.handovers.fallbacks += 1

    def _abort_load(self, allocation: Allocation, cause: Cause, now: float) -> None:
        """Send an allocation back to the queue, where its next lookup finds a shallower hit."""
        loss = Loss(allocation.position, cause)
        allocation.note_loss(loss if allocation.loss is None else max(loss, allocation.loss))
        self.suspend(allocation, now, keep=False)

    def _receives_handover(self, allocation: Allocation) -> bool:
        return self._config.remote is not None and allocation.prompt.handover is Handover.RECEIVE


def _count_pages(allocations: list[Allocation]) -> int:
    """Return how many distinct pages the allocations hold."""
    tables = [table for allocation in allocations for table in allocation.tables.all_pages()]
    if len(allocations) == 1:
        return sum(table.size for table in tables)
    return len(np.unique(np.concatenate([table.ravel() for table in tables])))
