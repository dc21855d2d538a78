"""The cache as a whole: where a lease begins and ends, and the exchange with the store.

In between, `admission` gives a lease its hit and `progress` follows it as it runs.
"""

from math import inf

from warmturn.cache.admission import Admission
from warmturn.cache.allocation import Lease
from warmturn.cache.config import CacheConfig
from warmturn.cache.eviction import Evictor
from warmturn.cache.growth import Progress
from warmturn.cache.index.keys import root_key
from warmturn.cache.index.nodes import Visit
from warmturn.cache.policy.base import Policy
from warmturn.cache.sessions.sessions import Succession
from warmturn.cache.sessions.turns import Kinship, kinship
from warmturn.cache.state import Shared
from warmturn.cache.tiers.prefetch import Prefetcher
from warmturn.cache.tiers.recovery import Recovery
from warmturn.cache.tiers.remote import Remote
from warmturn.cache.tiers.residency import Holdings
from warmturn.cache.tiers.writeback import Saver
from warmturn.core.commands import DEVICE, Answer, Command, Copied, Fault, Found, Record, Vanished
from warmturn.core.request import Cause, Prompt

_RESERVE = 16  # over a lower tier, one page in this many is kept free by storing ahead of need


class CacheManager:
    """Not thread-safe. It has no clock: callers pass the time, real or simulated."""

    def __init__(
        self, config: CacheConfig, policy: Policy | None = None, kind: type[Holdings] = Holdings
    ) -> None:
        self._shared = shared = Shared(config)
        self.config, self.layout, self.policy = config, config.layout, policy or Policy()
        self.ledger, self.costs, self.pool = shared.ledger, shared.costs, shared.pool
        self.tree, self.transfers, self.surplus = shared.tree, shared.transfers, shared.surplus
        self.holdings = holdings = kind(shared)
        self._succession = Succession(shared, holdings, self.policy)
        self._prefetcher = Prefetcher(self.policy)
        self._evictor = Evictor(shared, holdings, self.policy, self._prefetcher)
        self.progress = Progress(shared, holdings, self._evictor)
        self.admission = Admission(shared, holdings, self._evictor, self.progress)
        self.remote = Remote(shared, holdings, self.policy)
        self._savers = {
            tier: Saver(tier, shared, holdings, self.policy) for tier in config.durable_tiers
        }

    def arrive(
        self, prompt: Prompt, now: float, ahead_of: Visit | None = None, known: int | None = None
    ) -> Lease:
        """Enter a prompt in the tree. From here on, eviction knows that its path is wanted.

        A prompt that is computed `ahead_of` a session's return takes over that session's outlook.
        If only its first `known` tokens are real, only those are entered.
        """
        tokens, length = prompt.tokens[:known], len(prompt.tokens)
        root = self.tree.root(root_key(self.config.fingerprint, prompt.salt, prompt.tenant))
        root.salt = None if prompt.tenant else prompt.salt
        node, matched = self.tree.match(root, 0, tokens)
        previous = node.visit
        kin = kinship(previous, matched, tokens, self.config) if previous else Kinship.STRANGER
        node = self.tree.extend(node, matched, tokens[matched : length if prompt.cacheable else 0])
        node.leases += 1
        anchors = frozenset(mark.position for mark in prompt.marks if mark.anchor)
        visit = Visit(node, length, now, anchors, prompt.hints, ahead_of=ahead_of)
        lease = Lease.of(visit, prompt.tokens, length, self.layout)
        lease.marks = tuple(mark.position for mark in prompt.marks)
        lease.store, lease.repeat = prompt.cacheable, prompt.repeat
        if known is None:
            visit.settled = max(lease.marks, default=length - 1)
        if ahead_of:
            visit.history, visit.history_id = ahead_of.history, ahead_of.history_id
            if prompt.cacheable:
                ahead_of.foreseen = length
        else:
            visit.transcript = prompt.transcript
            self._succession.link(lease, previous, matched, kin)
        if prompt.cacheable:
            self.tree.pass_through(visit)
        if self.config.remote:
            lease.handover = prompt.handover
            resting = self.admission.is_resting(self.config.remote_tier, now)
            self.remote.ask(lease, self.admission.lookup(lease, now).start, resting, now)
        return lease

    def release(self, lease: Lease, stop: str, now: float, keep: bool = True) -> None:
        """End a lease. `stop` says why its reply ended."""
        self.admission.suspend(lease, now, keep)
        visit = lease.visit
        visit.stop, visit.time, visit.reply = stop, now, lease.length - visit.length
        lease.node.leases -= 1
        # A later prompt may have grown its node: that part is the later one's.
        node = self.tree.prune(lease.node)
        self.tree.retire(node)
        if node.end > lease.inserted:
            node = self.tree.extend(node.holder(lease.inserted), lease.inserted, lease.buffer[:0])
        visit.node, visit.length = node, min(visit.length, node.end + 1)
        if lease.ahead_of:
            visit.stop, visit.time = lease.ahead_of.stop, lease.ahead_of.time
        elif lease.store:
            self.policy.finish(visit)
        if lease.store:
            for point in node.holder(lease.fork).points:
                if point.position == lease.fork:
                    point.count_fork(now)
            self.tree.pass_through(visit)
            self.holdings.thin(visit)
            self.tree.forget_losses(node, lease.furthest)
            for saver in self._savers.values():
                saver.note(visit, now)
            if self.config.remote and lease.reuse:
                self.remote.share(lease, now)
        self.tree.forget_ghosts()

    @property
    def busy(self) -> bool:
        """Whether any state is on its way between tiers."""
        return self.transfers.busy or self.remote.busy

    @property
    def awaits_stores(self) -> bool:
        """Whether pages or loads are held up until stores end."""
        return bool(self.pool.leaving) or self.admission.next_deadline < inf

    def wake_time(self) -> float:
        """When `drain` next has work that only the passing of time brings."""
        saves = (saver.wake_time for saver in self._savers.values())
        waits = self.admission.next_deadline, self.remote.wake_time
        return min(self._prefetcher.wake_time, *waits, *saves)

    def drain(self, now: float) -> list[Command]:
        """Do the background work that is due, and hand over every command so far."""
        if self.config.sources:
            self.admission.expire(now)
            if self.remote.expire(now):
                self.admission.rest(self.config.remote_tier, now)
        if self.config.lower:
            for saver in self._savers.values():
                saver.save_due(now)
            if self._prefetcher.wake_time <= now:
                for visit, position, price in self._prefetcher.due(now, self._evictor.price(now)):
                    self.admission.prefetch(visit, position, price, now)
            self._evictor.store_ahead(self.pool.count // _RESERVE, now)
            self._evictor.fit_lower_tiers(now)
            while dropped := self.transfers.start_ready():
                for done in dropped:
                    self.copied(done, now)
        commands = self._shared.commands.copy()
        self._shared.commands.clear()
        return commands

    def answered(self, answer: Answer, now: float) -> None:
        """Take whatever the store has answered."""
        if isinstance(answer, Found):
            self.remote.found(answer)
        elif isinstance(answer, Vanished):
            blobs = [self.transfers.vanished(key, answer.tier) for key in answer.keys]
            self._savers[answer.tier].save_again([blob for blob in blobs if blob])
        else:
            self.copied(answer, now)

    def copied(self, done: Copied, now: float) -> None:
        copy, blob = done.copy, self.transfers.finish(done)
        if blob and done.fault is Fault.DAMAGED:
            self.holdings.lose(blob, copy.source, Cause.DAMAGED)
        if blob and done.fault and copy.target != DEVICE:
            cause = Cause.SLOW_TIER if done.fault is Fault.SLOW else Cause.DAMAGED
            self.holdings.lose(blob, copy.target, cause)
        if copy.target == self.config.remote_tier:
            self.remote.written(done)
        self.admission.loaded(done, now)

    def recover(self, tier: int, written: dict[Record, float], foreign_bytes: int = 0) -> None:
        """Index what earlier processes left in `tier`, given when each object was written.

        `foreign_bytes` is what other models have there.
        """
        surplus = self.surplus[tier]
        surplus.foreign_bytes = foreign_bytes
        for record in Recovery(tier, self._shared, self.holdings).run(written):
            surplus.add_stray(record)

    def save_all(self) -> None:
        for saver in self._savers.values():
            saver.save_all()
