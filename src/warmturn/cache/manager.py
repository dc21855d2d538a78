"""The one way into the cache."""

from collections.abc import Callable, Iterable
from math import inf

import numpy as np

from warmturn.cache.admission import Admission, AdmitResult
from warmturn.cache.allocation import Allocation, Purpose
from warmturn.cache.block_tables import BlockTables
from warmturn.cache.config import CacheConfig
from warmturn.cache.eviction import Evictor
from warmturn.cache.growth import Growth
from warmturn.cache.index.events import EventLog, PointEvent, reaches_of
from warmturn.cache.index.keys import root_key
from warmturn.cache.index.nodes import Visit
from warmturn.cache.index.tree import Tree
from warmturn.cache.lookup import Hit
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.base import Policy
from warmturn.cache.policy.costs import Costs
from warmturn.cache.restore import Restorer
from warmturn.cache.sessions.sessions import Link, Sessions
from warmturn.cache.snapshots import round_down_to
from warmturn.cache.tiers.census import count_bytes
from warmturn.cache.tiers.occupancy import PackedBytes
from warmturn.cache.tiers.packing import Packing
from warmturn.cache.tiers.placement import Placement
from warmturn.cache.tiers.prefetch import DuePrefetch, Prefetcher
from warmturn.cache.tiers.recovery import Recovery
from warmturn.cache.tiers.remote import Remote
from warmturn.cache.tiers.residency import Residency
from warmturn.cache.tiers.transfers import Transfers
from warmturn.cache.tiers.writeback import Writeback
from warmturn.cache.working_set import WorkingSet
from warmturn.core.commands import DEVICE, Answer, Command, Copied, Fault, Find, Found, Record
from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause, Handover, Prompt
from warmturn.core.routing import Reach
from warmturn.core.spec import StateClass, Tokens
from warmturn.core.step import Capture
from warmturn.core.tokens import TokenBuffer


class CacheManager:
    """Decides what state is kept, and where. It owns the cache's parts, the ledger and an outbox.

    A sequence's calls come in this order:

        arrive -> lookup -> admit -> (grow -> advance)... -> release

    `suspend` takes it back to before `lookup`. Around each step, the caller carries out the
    commands from `take_commands`, and passes their answers to `answered`.

    The cache has no tensor, thread or clock. One thread uses it and passes in the time, so the
    simulator can run it unchanged.
    """

    _residency_type: type[Residency] = Residency  # `ExternalCacheManager` has another

    def __init__(self, config: CacheConfig, policy: Policy) -> None:
        self.config = config
        self.ledger = Ledger()
        layout = config.layout
        ledger = self.ledger
        commands: list[Command] = []
        costs = Costs(config)
        events = EventLog(config.packed_tier) if config.report_events else None
        pool = PagePool(config.pages, commands if config.poison else None)
        tree = Tree(config, pool)
        packing = Packing(config, costs)
        transfers = Transfers(config, pool, costs, packing, ledger, commands)
        residency = self._residency_type(config, tree, pool, transfers, costs, events)
        writebacks = {
            tier: Writeback(tier, config, tree, residency, transfers, policy, costs)
            for tier in config.durable_tiers
        }
        sessions = Sessions(config, tree, residency, policy, writebacks.values())
        prefetcher = Prefetcher(policy)
        placement = Placement(config, policy, costs)
        self.working_set = WorkingSet(config, tree, costs)  # for the scheduler
        evictor = Evictor(
            config,
            tree,
            pool,
            residency,
            transfers,
            prefetcher,
            policy,
            placement,
            packing,
            self.working_set,
        )
        restorer = Restorer(config, pool, residency, transfers, commands)
        growth = Growth(layout, tree, pool, residency, evictor, sessions, ledger, commands)
        self._admission = Admission(
            config,
            tree,
            pool,
            transfers,
            evictor,
            restorer,
            growth,
            sessions,
            costs,
            packing,
            ledger,
        )
        self._remote = Remote(config, residency, transfers, policy, costs, ledger, commands)
        # The outbox: what has been decided since the last `take_commands`.
        self._commands = commands
        self._costs = costs
        self._events = events
        self._pool = pool
        self._tree = tree
        self._transfers = transfers
        self._residency = residency
        self._writebacks = writebacks
        self._sessions = sessions
        self._prefetcher = prefetcher
        self._evictor = evictor
        self._growth = growth

    # A sequence's life

    def arrive(
        self, prompt: Prompt, tokens: TokenBuffer, now: float, idle_after: Visit | None = None
    ) -> Allocation:
        """Add a prompt's tokens to the tree, so that its path is evicted last while it waits.

        `tokens` is the sequence's buffer, which begins as the prompt. With `idle_after`, the prompt
        is the engine's own work on behalf of that ended request, and counts as no request.
        """
        last_mark = max((mark.position for mark in prompt.marks), default=tokens.length - 1)
        allocation = self._enter(prompt, prompt.tokens, tokens, last_mark, now, idle_after)
        if self.config.remote:
            self._ask_remote_tier(allocation, now)
        return allocation

    def lookup(self, allocation: Allocation, now: float) -> Hit:
        """Find the best place to resume. The hit is valid only until the cache next changes."""
        return self._admission.lookup(allocation, now)

    def admit(
        self, allocation: Allocation, hit: Hit, slot: int, step_tokens: int, now: float
    ) -> AdmitResult:
        """Give a sequence its hit and its pages, if there is room.

        It can run once its allocation is READY. If a load fails, the allocation is QUEUED again.
        `step_tokens` is the most tokens that it will compute in one step.
        """
        return self._admission.admit(allocation, hit, slot, step_tokens, now)

    def request_snapshot(self, allocation: Allocation, position: int) -> int:
        """Have a prefill take a snapshot at `position`, or just before it. Return where."""
        position = round_down_to(position, allocation.captures, self.config.near)
        allocation.add_capture(position)
        return position

    def grow(self, allocation: Allocation, end: int, now: float) -> bool:
        """Give a sequence pages to compute up to `end`. Return False if there are too few."""
        is_alone = len(self._admission.admitted) == 1
        return self._growth.grow(allocation, end, is_alone, now)

    def advance(
        self, allocation: Allocation, end: int, captures: Iterable[Capture], now: float
    ) -> None:
        """The model has computed a sequence up to `end`, and has taken these snapshots."""
        self._growth.advance(allocation, end, captures, now)

    def save_call_boundary(self, allocation: Allocation, capture: Capture, now: float) -> None:
        """Keep a snapshot where a tool call may begin, in place of the reply's last such snapshot.

        If the model has gone past that position, call this before `advance` slides the window.
        """
        is_near_prompt = capture.position - len(allocation.prompt.tokens) < self.config.near
        if self.config.layout.snapshot_kinds and not is_near_prompt:
            self._growth.save_call_boundary(allocation, capture, now)

    def suspend(self, allocation: Allocation, now: float, keep: bool = True) -> None:
        """Take back a sequence's pages. With `keep`, its state is first saved as a resume point."""
        self._admission.suspend(allocation, now, keep)

    def release(self, allocation: Allocation, stop: str, now: float, keep: bool = True) -> None:
        """End a sequence for good. `stop` is why its reply ended, and `keep` as for `suspend`."""
        self._admission.suspend(allocation, now, keep)
        # If the reply ended at its boundary, that point is now the end of the reply as well.
        if stop != "tool_use" and allocation.visit.call_boundary != allocation.position:
            self._growth.drop_call_boundary(allocation)
        node = self._tree.release(allocation.node, prune=True)
        if node.end > allocation.inserted:
            # A later prompt has extended the node, and those tokens are not this sequence's.
            node = self._tree.split_at(node, allocation.inserted)
        cacheable = allocation.prompt.cacheable
        self._sessions.end(allocation.visit, node, allocation.tokens.length, stop, cacheable, now)
        if cacheable:
            self._keep_ended_turn(allocation, now)
        self._tree.forget_ghosts()

    # The exchange with the runner

    def take_commands(self, now: float) -> list[Command]:
        """Do the background work that is due, and return all commands since the last call."""
        if self.config.sources:
            self._admission.expire(now)
            if self._remote.expire(now):
                self._admission.pause(self.config.remote_tier, now)
        if self.config.lower:
            self._maintain_lower_tiers(now)
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def answered(self, answer: Answer, now: float) -> None:
        if isinstance(answer, Copied):
            self._copied(answer, now)
        elif isinstance(answer, Found):
            self._remote.answered(answer)
        else:
            vanished = [self._transfers.vanished(key, answer.tier) for key in answer.keys]
            in_use = [stored for stored in vanished if stored is not None]
            self._writebacks[answer.tier].replace_vanished(in_use)

    def wake_time(self) -> float:
        """Return when `take_commands` must next be called, even if nothing else happens."""
        times = [self._prefetcher.wake_time, self._admission.next_deadline, self._remote.wake_time]
        times += [writeback.wake_time for writeback in self._writebacks.values()]
        return min(times)

    @property
    def busy(self) -> bool:
        """Whether any state is on its way between tiers."""
        return self._transfers.busy or self._remote.busy

    @property
    def awaits_copies(self) -> bool:
        """Whether any pages or loads are held up until copies end."""
        frees_pages = (
            self._pool.freeing or self._transfers.occupancy.pages_free_soon > self._pool.free
        )
        return bool(frees_pages) or self._admission.next_deadline < inf

    def when_uploaded(self, visit: Visit, done: Callable[[], object]) -> None:
        """Call `done` once an ended request's writes to the remote tier are over."""
        self._remote.when_uploaded(visit, done)

    # Start and shutdown

    def recover(
        self,
        tier: int,
        written: dict[Record, float],
        foreign_bytes: int = 0,
        packed_bytes: PackedBytes | None = None,
    ) -> None:
        """Index what earlier processes left in a durable tier, given when each object was written.

        `foreign_bytes` is the size of other models' files there, and `packed_bytes` that of each
        packed object's state.
        """
        packed_bytes = packed_bytes or {}
        recovery = Recovery(tier, packed_bytes, self.config.layout, self._tree, self._residency)
        recovered = recovery.run(written)
        self._sessions.add_recovered(recovered.leaves)
        self._transfers.occupancy.adopt_orphans(tier, recovered.unused, packed_bytes, foreign_bytes)

    def save_all(self) -> None:
        """Start writing everything that the durable tier lacks."""
        for writeback in self._writebacks.values():
            writeback.save_all()

    # Costs and reports

    def prefill_seconds(self, start: int, end: int) -> float:
        """Estimate the time to compute positions `start` to `end` of a sequence."""
        return self._costs.compute(start, end)

    def observe_prefill(self, ranges: list[tuple[int, int]], seconds: float) -> None:
        """Learn from a forward pass over these ranges of positions, unless all are decodes."""
        if any(end - start > 1 for start, end in ranges):
            self._costs.observe_prefill(ranges, seconds)

    def reaches(self, tokens: Tokens, salt: str) -> dict[str, Reach]:
        """Return how much of a prompt each memory holds, as KV events would tell a router."""
        root = self._tree.roots.get(root_key(self.config.fingerprint, salt))
        if root is None:
            return {}
        leaf, matched = self._tree.match(root, 0, tokens)
        return reaches_of(leaf, matched, len(tokens) - 1, self.config)

    def bytes_held(self, tenant: str | None = None) -> dict[tuple[str, StateClass], int]:
        """Return the cached bytes by tier name and class, for one tenant or for all.

        Pages that only running sequences hold are left out.
        """
        return count_bytes(self.config, self._tree, self._transfers, tenant)

    @property
    def admitted_count(self) -> int:
        """How many allocations hold device pages, prefetches included."""
        return len(self._admission.admitted)

    def take_events(self) -> list[PointEvent]:
        """Return the changes to resume points since the last call, with `config.report_events`."""
        return self._events.take() if self._events else []

    # Helpers

    def _enter(
        self,
        prompt: Prompt,
        real_tokens: Tokens,
        tokens: TokenBuffer,
        next_turn_prefix: int,
        now: float,
        idle_after: Visit | None = None,
    ) -> Allocation:
        """Add `real_tokens`, which are the prompt's or all but its last, and begin a visit."""
        key = root_key(self.config.fingerprint, prompt.salt, prompt.tenant)
        # KV events are public, so they never name the salt of a tenant.
        root = self._tree.root(key, None if prompt.tenant else prompt.salt)
        node, matched = self._tree.match(root, 0, real_tokens)
        match = self._sessions.match(node, matched, real_tokens)
        new_tokens = real_tokens[matched:] if prompt.cacheable else real_tokens[:0]
        node = self._tree.extend(node, matched, new_tokens)
        self._tree.retain(node)
        if idle_after is not None:
            visit = self._sessions.begin_idle(prompt, node, idle_after, next_turn_prefix, now)
            return Allocation(Purpose.IDLE, prompt, tokens, visit, Link(), self._new_tables())
        visit, link = self._sessions.begin(prompt, node, match, next_turn_prefix, now)
        return Allocation(Purpose.REQUEST, prompt, tokens, visit, link, self._new_tables())

    def _new_tables(self) -> BlockTables:
        return BlockTables(self.config.layout, self._pool, self._commands)

    def _ask_remote_tier(self, allocation: Allocation, now: float) -> None:
        """Ask whether the remote tier has a deeper hit than the local tiers, if there could be."""
        local = self._admission.lookup(allocation, now).compute_from
        least_gain = 1 if allocation.prompt.handover else self.config.near
        if allocation.reusable - local >= least_gain:
            find = Find(allocation.node.root, allocation.tokens.ids[: allocation.reusable], local)
            is_paused = self._admission.is_paused(self.config.remote_tier, now)
            self._remote.look_up(allocation.remote, find, is_paused, now)

    def _keep_ended_turn(self, allocation: Allocation, now: float) -> None:
        """Thin the points on an ended turn's path, and offer the rest to disk and remote tiers."""
        visit = allocation.visit
        fork = allocation.link.fork
        if fork is not None:
            for point in visit.node.ancestor_at(fork).points:
                if point.position == fork:
                    point.count_fork(now)
        self._residency.thin(visit)
        self._residency.forget_losses(visit.node, allocation.furthest)
        for writeback in self._writebacks.values():
            writeback.turn_ended(visit, now)
        if self.config.remote and allocation.reuse is not None:
            tokens = allocation.tokens.ids[: allocation.inserted]
            self._remote.upload(visit, tokens, allocation.prompt.handover is Handover.SEND, now)

    def _maintain_lower_tiers(self, now: float) -> None:
        for writeback in self._writebacks.values():
            writeback.save_due(now)
        if self._prefetcher.wake_time <= now:
            for prefetch in self._prefetcher.due(now, self._evictor.next_victim_score(now)):
                self._prefetch(prefetch, now)
        self._evictor.keep_reserve(now)
        self._evictor.fit_lower_tiers(now)
        # One copy's failure can doom others, or make room for them.
        while failures := self._transfers.start_ready():
            for failure in failures:
                self._copied(failure, now)

    def _prefetch(self, prefetch: DuePrefetch, now: float) -> None:
        visit = prefetch.visit
        if visit.node.removed:
            return
        position = prefetch.position
        if position < visit.node.end:
            node = visit.node.ancestor_at(position)
            position = node.start + self._tree.cut_before(node.tokens, position - node.start)
        # The visit's path is in the tree already, so only the number of these tokens matters.
        prompt = Prompt(np.zeros(position + 1, np.int32))
        tokens = TokenBuffer(prompt.tokens)
        allocation = Allocation(Purpose.PREFETCH, prompt, tokens, visit, Link(), self._new_tables())
        self._admission.prefetch(allocation, prefetch.max_victim_score, now)

    def _copied(self, done: Copied, now: float) -> None:
        copy, stored = self._transfers.finish(done)
        if stored is not None and done.fault is not None:
            if done.fault is Fault.DAMAGED:
                self._residency.lose(stored, copy.source, Cause.DAMAGED)
            if copy.target != DEVICE:
                cause = Cause.DAMAGED
                if done.fault is Fault.SLOW:
                    # Packing is given up only for lack of room.
                    is_packing = copy.target == self.config.packed_tier
                    cause = Cause.EVICTED if is_packing else Cause.SLOW_TIER
                self._residency.lose(stored, copy.target, cause)
        if copy.target == self.config.remote_tier:
            self._remote.written(copy, done)
        elif allocation := self._admission.waiting_for(copy):
            if done.fault is not None and copy.source == self.config.remote_tier:
                self._remote.distrust(allocation.remote)
            self._admission.loaded(copy, done, now)
