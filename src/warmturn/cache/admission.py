"""Takes a request from the queue to its first step: its hit, its memory and its loads."""

from math import inf

import numpy as np

from warmturn.cache.allocation import Hit, Lease
from warmturn.cache.eviction import Evictor
from warmturn.cache.growth import Progress
from warmturn.cache.index.nodes import Visit
from warmturn.cache.lookup import explain, find_hit
from warmturn.cache.restore import Restorer
from warmturn.cache.snapshots import place, snap
from warmturn.cache.state import Shared
from warmturn.cache.stats import Tally
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.commands import DEVICE, Copied, Fault
from warmturn.core.request import Cause, Handover

_NO_SLOT = -1  # a prefetch is a lease that never runs
_REST = 10.0  # seconds for which a tier is not read after it has kept a request waiting


class Admission:
    def __init__(
        self, shared: Shared, holdings: Holdings, evictor: Evictor, progress: Progress
    ) -> None:
        self._config, self._layout = shared.config, shared.config.layout
        self._pool, self._tree, self._transfers = shared.pool, shared.tree, shared.transfers
        self._costs, self._ledger = shared.costs, shared.ledger
        self._evictor, self._progress = evictor, progress
        self._restorer = Restorer(shared, holdings)
        self._resting = [0.0] * len(shared.config.source_names)  # by tier: until when
        self.admitted: dict[Lease, None] = {}

    def lookup(self, lease: Lease, now: float) -> Hit:
        tiers = sum(
            1 << tier for tier, until in enumerate(self._resting) if until <= now or not tier
        )
        return find_hit(lease, tiers, self._layout, self._costs)

    def admit(self, lease: Lease, hit: Hit, slot: int, chunk: int, now: float) -> bool:
        """Give the lease its hit and pages for all its tokens, unless it must wait for memory.

        It can run once `lease.loads` is empty. If a load fails, it is no longer admitted.
        """
        layout = self._layout
        captures = self._place(lease, hit)
        self._restorer.borrow(lease, hit)
        needed = self._restorer.pages_needed(hit, lease.length)
        needed += layout.window_pages(min(chunk, lease.length - hit.start)) + len(self.admitted)
        if not self._find_room(lease, needed, (len(captures) + 1) * layout.state_pages, now):
            self._restorer.give_back(lease)
            if self.admitted or lease.blocked_since is not None or not hit.position:
                return False
            # Not even an empty pool has room for both the hit and the request.
            lease.lost = (hit.start, Cause.EVICTED)
            return self.admit(lease, Hit(hit.path, 1, [0], hit.known), slot, chunk, now)
        self.admitted[lease] = None
        lease.hit, lease.slot, lease.position, lease.captures = hit, slot, hit.start, captures
        self._restorer.fill(lease, hit, lease.length)
        if hit.passed_over:
            self._costs.doubt_loads()
        if max(self._resting) > now:
            self._note_resting_tiers(lease)
        if lease.loads:
            recompute = self._costs.compute(hit.on_device, hit.start)
            lease.deadline = now + max(self._config.patience, recompute)
        else:
            self._begin(lease, hit)
        return True

    def prefetch(self, visit: Visit, position: int, price: float, now: float) -> None:
        """Load a visit's hit at `position`, if points that score under `price` make the room."""
        if visit.node.removed:
            return
        lease = Lease.of(visit, np.empty(0, np.int32), position + 1, self._layout)
        hit = self.lookup(lease, now)
        if hit.on_device == hit.position and hit.snapshot_tier == DEVICE:
            return
        self._restorer.borrow(lease, hit)
        needed = self._restorer.pages_needed(hit, hit.position + 1)
        self._evictor.store_ahead(needed, now, price)
        if needed > self._pool.free:
            self._restorer.give_back(lease)
            return
        self.admitted[lease] = None
        lease.node.leases += 1
        lease.hit, lease.deadline = hit, now + self._config.patience + 2 * hit.load_seconds
        self._restorer.fill(lease, hit, hit.position + 1)

    def suspend(self, lease: Lease, now: float, keep: bool = True) -> None:
        """Take a lease's memory back. With `keep`, where it stands becomes a resume point."""
        if not lease.admitted:
            return
        if not (lease.loads or lease.fault):
            lease.furthest = max(lease.furthest, lease.position)
            if keep:
                self._progress.capture(lease, lease.position, lease.slot, now)
        self._restorer.give_back(lease)
        del self.admitted[lease]
        lease.hit = lease.fault = None
        if lease.slot == _NO_SLOT:
            lease.node.leases -= 1
            self._tree.retire(lease.node)

    def loaded(self, done: Copied, now: float) -> None:
        """A copy has ended. If a lease waits for it, let the lease begin, or send it back."""
        lease = self._restorer.loading.get(done.copy)
        if lease is None or lease.hit is None:
            return
        del self._restorer.loading[done.copy]
        lease.loads.remove(done.copy)
        lease.fault = lease.fault or done.fault
        if done.copy.source == self._config.remote_tier:
            if done.fault:
                lease.offer = []
            elif lease.handover is Handover.RECEIVE:
                self._ledger.migration.add("received", done.copy.record.nbytes, done.seconds)
        if done.fault in (Fault.UNREAD, Fault.UNWRITTEN):
            self.rest(done.copy.source, now)  # the object stays, so it would be tried again at once
        if lease.loads:
            return  # even after a fault, so that one attempt finds all the damage
        if lease.fault:
            cause = Cause.DAMAGED if lease.fault is Fault.DAMAGED else Cause.SLOW_TIER
            self._give_up(lease, cause, now)
        else:
            self._begin(lease, lease.hit)

    @property
    def next_deadline(self) -> float:
        return min((lease.deadline for lease in self.admitted if lease.loads), default=inf)

    def expire(self, now: float) -> None:
        """Stop waiting for loads that are late, and rest their tiers."""
        for lease in [late for late in self.admitted if late.loads and late.deadline <= now]:
            for copy in lease.loads:
                self.rest(copy.source, now)
            self._give_up(lease, Cause.SLOW_TIER, now)

    def rest(self, tier: int, now: float) -> None:
        self._resting[tier] = now + _REST

    def is_resting(self, tier: int, now: float) -> bool:
        return self._resting[tier] > now

    def _note_resting_tiers(self, lease: Lease) -> None:
        """What only a resting tier holds is missed because that tier is slow."""
        every_tier = (1 << len(self._resting)) - 1
        best = find_hit(lease, every_tier, self._layout, self._costs)
        missed = max(best.start, best.passed_over)
        if lease.lost is None or lease.lost[0] < missed:
            lease.lost = (missed, Cause.SLOW_TIER)

    def _place(self, lease: Lease, hit: Hit) -> list[int]:
        if not lease.store:
            return []
        lease.fork = snap(lease.fork, (hit.position,), self._config.near)
        protected = lease.visit.anchors | {lease.fork}
        captures = place(
            hit.position, lease.visit.length, lease.marks, protected, self._config.interval
        )
        if lease.ahead_of:
            del captures[-1:]  # nobody will retry it
        if hit.start < hit.position:
            captures.insert(0, hit.position)  # keep the window that is being rebuilt
        return captures

    def _find_room(self, lease: Lease, needed: int, extra: int, now: float) -> bool:
        """Free the `needed` pages, and `extra` ones for snapshots if that can be done."""
        pool, wanted = self._pool, needed + extra
        if pool.free < wanted:
            unlocked = pool.count - self._locked((*self.admitted, lease))
            if needed > unlocked:
                lease.blocked_since = None
                return False
            wanted = min(wanted, unlocked)
            self._evictor.make_room(wanted, now)
        if pool.free < wanted and pool.leaving:
            if lease.blocked_since is None:
                lease.blocked_since = now
            if now - lease.blocked_since < self._config.patience:
                return False
            self._transfers.revoke_stores(wanted)
        lease.blocked_since = None
        return pool.free >= needed

    def _locked(self, leases: tuple[Lease, ...]) -> int:
        """How many pages the leases hold between them."""
        tables = [t for s in leases for t in (s.full, s.window, s.snapshot) if t is not None]
        if len(leases) == 1:
            return sum(table.size for table in tables)
        return len(np.unique(np.concatenate([table.ravel() for table in tables])))

    def _begin(self, lease: Lease, hit: Hit) -> None:
        self._restorer.finish(lease, hit)
        if lease.slot == _NO_SLOT:
            self._ledger.prefetched += hit.position - hit.on_device
            self.suspend(lease, 0.0, keep=False)
        elif lease.ahead_of:
            pass  # its tokens are counted as they are computed
        elif lease.tally is None:
            plan = explain(lease, hit, self._config.source_names)
            lease.visit.resumed = hit.position
            lease.tally = Tally(self._ledger, plan, lease.repeat)
            lease.reuse = lease.tally.reuse
            if lease.handover is Handover.RECEIVE:
                self._ledger.migration.received += hit.position == lease.length - 1
                self._ledger.migration.fallbacks += hit.position < lease.length - 1
        else:
            lease.tally.resumed(hit.start, self._config.source_names[hit.snapshot_tier])

    def _give_up(self, lease: Lease, cause: Cause, now: float) -> None:
        lease.lost = max(lease.lost or (0, cause), (lease.position, cause))
        self.suspend(lease, now)
