"""The cache as the scheduler sees it: a lease's life, from arrival to release."""

from bisect import insort
from collections.abc import Iterable
from math import inf

import numpy as np

from warmturn.cache.config import CacheConfig
from warmturn.cache.costs import Costs
from warmturn.cache.eviction import Evictor
from warmturn.cache.holdings import Holdings
from warmturn.cache.keys import root_key
from warmturn.cache.lease import Hit, Lease
from warmturn.cache.ledger import Ledger
from warmturn.cache.lookup import explain, find_hit
from warmturn.cache.nodes import Visit
from warmturn.cache.pages import PagePool, no_pages
from warmturn.cache.placement import place
from warmturn.cache.policy import Policy
from warmturn.cache.prefetch import Prefetcher
from warmturn.cache.recovery import Recovery
from warmturn.cache.restore import Restorer
from warmturn.cache.saver import Saver
from warmturn.cache.transfers import Transfers
from warmturn.cache.tree import Tree
from warmturn.commands import DEVICE, Command, Copied, Delete, Fault, Record, SaveState
from warmturn.plan import Capture
from warmturn.request import Cause, Prompt
from warmturn.spec import Tokens

_NO_SLOT = -1  # a prefetch is a lease that never runs
_REST = 10.0  # seconds for which a tier is not read after a load from it timed out
_RESERVE = 16  # over a lower tier, one page in this many is kept free by storing ahead of need


class Cache:
    """Not thread-safe. It has no clock: callers pass the time, real or simulated."""

    def __init__(self, config: CacheConfig, policy: Policy | None = None) -> None:
        self.config, self.layout = config, config.layout
        self.policy = policy or Policy()
        self.ledger, self.costs = Ledger(), Costs(config)
        self._commands: list[Command] = []
        self.pool = PagePool(config.pages, self._commands if config.poison else None)
        self.tree = Tree(config, self.pool)
        self.transfers = Transfers(config, self.pool, self.ledger, self.costs, self._commands)
        self.holdings = Holdings(config, self.pool, self.tree, self.transfers, self.costs)
        parts = (self.tree, self.transfers, self.holdings)
        self._prefetcher = Prefetcher(self.policy)
        self._evictor = Evictor(self.pool, *parts, self.policy, self._prefetcher)
        self._restorer = Restorer(config, self.pool, *parts, self._commands)
        self._savers = [
            Saver(tier, config, *parts, self.policy)
            for tier, low in enumerate(config.lower, 1)
            if low.durable
        ]
        self._resting = [0.0] * len(config.tier_names)  # until when
        self.admitted: dict[Lease, None] = {}

    # A lease's life

    def arrive(self, prompt: Prompt, now: float) -> Lease:
        """Enter a prompt in the tree. From here on, eviction knows that its path is wanted."""
        tokens, length = prompt.tokens, len(prompt.tokens)
        root = self.tree.root(root_key(self.config.fingerprint, prompt.salt))
        node, matched = self.tree.match(root, 0, tokens)
        previous = node.visit
        node = self.tree.extend(node, matched, tokens[matched:])
        anchors = frozenset(mark.position for mark in prompt.marks if mark.anchor)
        visit = Visit(node, length, now, anchors, prompt.hints)
        marks = tuple(mark.position for mark in prompt.marks)
        replaces = fork = 0
        if previous is not None:
            if previous.length - matched <= min(self.config.slack, previous.length // 4):
                previous.continued, visit.unsaved_since = True, previous.unsaved_since
            elif matched >= self.config.near:
                fork = self._snap(matched, marks)
            if 2 * matched >= previous.length:
                replaces = previous.length
        for earlier in self.policy.arrive(visit, previous, matched):
            self.tree.touch(earlier.node.path())
        node.leases += 1
        self.tree.pass_through(visit)
        lease = self._lease(visit, tokens, length)
        lease.marks, lease.replaces, lease.fork = marks, replaces, fork
        return lease

    def lookup(self, lease: Lease, now: float) -> Hit:
        tiers = sum(
            1 << tier for tier, until in enumerate(self._resting) if until <= now or not tier
        )
        limit = min(lease.inserted, lease.length - 1)
        return find_hit(lease.node.path(), limit, tiers, self.layout, self.costs)

    def admit(self, lease: Lease, hit: Hit, slot: int, chunk: int, now: float) -> bool:
        """Give the lease its hit and pages for all its tokens, unless it must wait for memory.

        It can run once `lease.loads` is empty. If a load fails, it is no longer admitted.
        """
        layout = self.layout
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
        if lease.loads:
            recompute = self.costs.compute(hit.on_device, hit.start)
            lease.deadline = now + max(self.config.patience, recompute)
        else:
            self._begin(lease, hit)
        return True

    def capture_for(self, leader: Lease, position: int) -> int:
        """Have a running prefill leave a point at or just before `position`. Return where."""
        position = self._snap(position, leader.captures)
        if position not in leader.captures:
            insort(leader.captures, position)
        return position

    def grow(self, lease: Lease, end: int, now: float) -> bool:
        """Give the lease pages to compute up to `end`, if there are any to be had."""
        layout = self.layout
        blocks = layout.blocks(end)
        full = max(0, blocks - len(lease.full))
        window = blocks - lease.window_start // layout.page_tokens - len(lease.window)
        window = max(0, window) if layout.window_columns else 0
        if not (full or window):
            return True
        pages = full * layout.full_columns + window * layout.window_columns
        if (
            self.pool.free < pages
            and len(self.admitted) == 1
            and not self._evictor.claim(pages, now)
        ):
            self.holdings.pin(lease, None)  # the tree's copy of its KV is all that is left to free
        if not self._evictor.claim(pages, now):
            return False
        if full:
            lease.full = np.concatenate((lease.full, self.pool.take(full, layout.full_columns)))
        if window:
            added = self.pool.take(window, layout.window_columns)
            lease.window = np.concatenate((lease.window, added))
        return True

    def advance(self, lease: Lease, end: int, captures: Iterable[Capture], now: float) -> None:
        """The state has reached `end`: keep the points passed, and free what left the window."""
        lease.position = end
        for position, slot in captures:
            self._capture(lease, position, slot, now)
            lease.captures.remove(position)
        if end < lease.length and self.layout.replay_tokens is not None:
            self._publish(lease, end)  # here KV is of use to others without any snapshot
        start = self.layout.window_start(end)
        if self.layout.window_columns and start > lease.window_start:
            size = self.layout.page_tokens
            passed = start // size - lease.window_start // size
            self.pool.drop(lease.window[:passed])
            lease.window, lease.window_start = lease.window[passed:], start

    def suspend(self, lease: Lease, now: float, keep: bool = True) -> None:
        """Take a lease's memory back. With `keep`, where it stands becomes a resume point."""
        if not lease.admitted:
            return
        if keep and not lease.loads:
            self._capture(lease, lease.position, lease.slot, now)
        if not lease.loads:
            lease.furthest = max(lease.furthest, lease.position)
        self._restorer.give_back(lease)
        del self.admitted[lease]
        lease.hit = None

    def release(self, lease: Lease, stop: str, now: float, keep: bool = True) -> None:
        """End a lease. `stop` says why its reply ended."""
        self.suspend(lease, now, keep)
        visit = lease.visit
        visit.stop, visit.time, visit.reply = stop, now, lease.length - visit.length
        lease.node.leases -= 1
        visit.node = node = self.tree.prune(lease.node)
        for point in node.holder(lease.fork).points:
            if point.position == lease.fork:
                point.count_fork(now)
        self.policy.finish(visit)
        self.tree.pass_through(visit)
        self.holdings.thin(visit)
        self.tree.retire(node)
        self.tree.forget_ghosts()
        for saver in self._savers:
            saver.note(visit, now)

    # The store's side

    @property
    def awaits_stores(self) -> bool:
        """Whether pages or loads are held up until stores end."""
        return bool(self.pool.leaving or self._restorer.loading)

    def wake_time(self) -> float:
        """When `drain` next has work that only the passing of time brings."""
        deadlines = (lease.deadline for lease in self.admitted if lease.loads)
        saves = (saver.wake_time for saver in self._savers)
        return min(self._prefetcher.wake_time, *deadlines, *saves, inf)

    def drain(self, now: float) -> list[Command]:
        """Do the background work that is due, and hand over every command so far."""
        if self.config.lower:
            for lease in [late for late in self.admitted if late.loads and late.deadline <= now]:
                for copy in lease.loads:
                    self._resting[copy.source] = now + _REST
                self._give_up(lease, Cause.SLOW_TIER, now)
            for saver in self._savers:
                saver.save_due(now)
            if self._prefetcher.wake_time <= now:
                for visit in self._prefetcher.due(now, self._evictor.price(now)):
                    self._prefetch(visit, now)
            self._evictor.store_ahead(self.pool.count // _RESERVE, now)
            self._evictor.fit_lower_tiers(now)
            while dropped := self.transfers.start_ready():
                for done in dropped:
                    self.copied(done, now)
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def copied(self, done: Copied, now: float) -> None:
        """Take the store's answer to a copy."""
        copy, blob = done.copy, self.transfers.finish(done)
        if done.fault is Fault.DAMAGED:
            self.holdings.lose(blob, copy.source)
        if done.fault and copy.target != DEVICE:
            self.holdings.lose(blob, copy.target)
        lease = self._restorer.loading.get(copy)
        if lease is None or lease.hit is None:
            return
        if done.fault:
            cause = Cause.SLOW_TIER if done.fault is Fault.SLOW else Cause.DAMAGED
            self._give_up(lease, cause, now)
            return
        del self._restorer.loading[copy]
        lease.loads.remove(copy)
        if not lease.loads:
            self._begin(lease, lease.hit)

    def recover(self, tier: int, written: dict[Record, float]) -> None:
        """Index what an earlier process left in `tier`, given when each object was written."""
        recovery = Recovery(tier, self.layout, self.tree, self.transfers, self.holdings)
        self._commands.extend(Delete(tier, record.key) for record in recovery.run(written))

    def save_all(self) -> None:
        for saver in self._savers:
            saver.save_all()

    def _snap(self, position: int, others: Iterable[int]) -> int:
        """One of `others` that lies just before `position`, or else `position` itself."""
        near = (other for other in others if 0 <= position - other < self.config.near)
        return max(near, default=position)

    def _place(self, lease: Lease, hit: Hit) -> list[int]:
        lease.fork = self._snap(lease.fork, (hit.position,))
        protected = lease.visit.anchors | {lease.fork}
        captures = place(
            hit.position, lease.visit.length, lease.marks, protected, self.config.interval
        )
        if hit.start < hit.position:
            captures.insert(0, hit.position)  # keep the window that is being rebuilt
        return captures

    def _find_room(self, lease: Lease, needed: int, extra: int, now: float) -> bool:
        """Free the `needed` pages, and `extra` ones for snapshots if that can be done."""
        pool, wanted = self.pool, needed + extra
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
            if now - lease.blocked_since < self.config.patience:
                return False
            self.transfers.revoke_stores(wanted)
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
            self.ledger.prefetched += hit.position - hit.on_device
            self.suspend(lease, 0.0, keep=False)
        elif lease.reuse is None:
            lease.reuse = explain(lease, hit, self.config.tier_names)
            self.ledger.admit(lease.reuse)
        elif lease.furthest > hit.start:
            self.ledger.computed[Cause.PREEMPTED] += lease.furthest - hit.start

    def _prefetch(self, visit: Visit, now: float) -> None:
        length = min(visit.node.end, visit.length + visit.reply)
        lease = self._lease(visit, np.empty(0, np.int32), length + 1)
        hit = self.lookup(lease, now)
        if hit.on_device == hit.position and hit.snapshot_tier == DEVICE:
            return
        self._restorer.borrow(lease, hit)
        needed = self._restorer.pages_needed(hit, hit.position + 1)
        if needed < self.pool.count // 2 and not self.admitted:
            self._evictor.store_ahead(needed, now)
        if needed > self.pool.free:
            self._restorer.give_back(lease)
            return
        self.admitted[lease] = None
        lease.hit, lease.deadline = hit, now + self.config.patience + 2 * hit.load_seconds
        self._restorer.fill(lease, hit, hit.position + 1)

    def _lease(self, visit: Visit, tokens: Tokens, length: int) -> Lease:
        tables = no_pages(self.layout.full_columns), no_pages(self.layout.window_columns)
        return Lease(visit, tokens, length, visit.node, min(length, visit.node.end), *tables)

    def _give_up(self, lease: Lease, cause: Cause, now: float) -> None:
        lease.lost = max(lease.lost or (0, cause), (lease.position, cause))
        self.suspend(lease, now)

    def _publish(self, lease: Lease, position: int) -> bool:
        """Share the lease's full KV up to `position`, and pin it there."""
        assert lease.hit is not None
        if position < max(1, lease.hit.position):
            return False  # nothing yet, or a window that is only partly rebuilt
        if position > lease.inserted:
            node, matched = self.tree.match(
                lease.node, lease.inserted, lease.tokens[lease.inserted : position]
            )
            node = self.tree.extend(node, matched, lease.tokens[matched:position])
            lease.node.leases -= 1
            node.leases += 1
            lease.node = lease.visit.node = node
            lease.inserted = position
            self.tree.pass_through(lease.visit)
        point = self.tree.point(lease.node, position)
        self.holdings.hold(point, lease.full)
        self.holdings.pin(lease, point)
        return True

    def _capture(self, lease: Lease, position: int, slot: int, now: float) -> None:
        layout = self.layout
        if not self._publish(lease, position) or lease.pin is None or lease.pin.whole & 1 << DEVICE:
            return
        if not self._evictor.claim(layout.state_pages, now):
            return
        state = self.pool.take(layout.state_pages, 1)
        if layout.state_pages:
            self._commands.append(SaveState(slot, self.pool.resolve(state)))
        first = lease.window_start // layout.page_tokens
        start = layout.window_start(position) // layout.page_tokens
        window = lease.window[start - first : layout.blocks(position) - first]
        self.holdings.keep_snapshot(lease.pin, state, self.pool.share(window))
