"""The cache as a whole: where a lease begins and ends, and the exchange with the store.

In between, `admission` gives a lease its hit and `progress` follows it as it runs.
"""

from itertools import count
from math import inf

from warmturn.cache.admission import Admission
from warmturn.cache.config import CacheConfig
from warmturn.cache.eviction import Evictor
from warmturn.cache.holdings import Holdings
from warmturn.cache.keys import root_key
from warmturn.cache.kinship import Kinship, NamedSessions, kinship, recurs
from warmturn.cache.lease import Lease
from warmturn.cache.nodes import Visit
from warmturn.cache.placement import snap
from warmturn.cache.policy import Policy
from warmturn.cache.prefetch import Prefetcher
from warmturn.cache.progress import Progress
from warmturn.cache.recovery import Recovery
from warmturn.cache.remote import Remote
from warmturn.cache.saver import Saver
from warmturn.cache.shared import Shared
from warmturn.commands import DEVICE, Answer, Command, Copied, Delete, Fault, Found, Record
from warmturn.request import Prompt

_RESERVE = 16  # over a lower tier, one page in this many is kept free by storing ahead of need


class Cache:
    """Not thread-safe. It has no clock: callers pass the time, real or simulated."""

    def __init__(
        self, config: CacheConfig, policy: Policy | None = None, kind: type[Holdings] = Holdings
    ) -> None:
        self._shared = shared = Shared(config)
        self.config, self.layout, self.policy = config, config.layout, policy or Policy()
        self.ledger, self.costs, self.pool = shared.ledger, shared.costs, shared.pool
        self.tree, self.transfers = shared.tree, shared.transfers
        self.holdings = holdings = kind(shared)
        self._lineages, self._named = count(1), NamedSessions()
        self._prefetcher = Prefetcher(self.policy)
        self._evictor = Evictor(shared, holdings, self.policy, self._prefetcher)
        self.progress = Progress(shared, holdings, self._evictor)
        self.admission = Admission(shared, holdings, self._evictor, self.progress)
        self.remote = Remote(shared, holdings, self.policy)
        self._savers = [
            Saver(tier, shared, holdings, self.policy)
            for tier, lower in enumerate(config.lower, 1)
            if lower.durable
        ]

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
        replaces = min(previous.length, previous.node.end) if previous else 0
        node = self.tree.extend(node, matched, tokens[matched : length if prompt.store else 0])
        node.leases += 1
        anchors = frozenset(mark.position for mark in prompt.marks if mark.anchor)
        visit = Visit(node, length, now, anchors, prompt.hints, edits=kin is Kinship.EDITS)
        lease = Lease.of(visit, prompt.tokens, length, self.layout)
        lease.marks = tuple(mark.position for mark in prompt.marks)
        lease.store, lease.parted, visit.ahead_of = prompt.store, matched, ahead_of
        lease.repeat = prompt.repeat
        if previous and kin is not Kinship.STRANGER:
            lease.replaces, visit.lineage = replaces, previous.lineage
        visit.lineage = visit.lineage or next(self._lineages)
        if ahead_of:
            visit.history, visit.lineage = ahead_of.history, ahead_of.lineage
        elif prompt.store and prompt.repeat:
            # Its client may go on from any of the replies, so none of them follows another.
            self.policy.arrive(visit, None, matched, None)
        elif prompt.store:
            self._relate(lease, previous, kin)
        if prompt.store:
            self.tree.pass_through(visit)
        if self.config.remote:
            lease.handover = prompt.handover
            if not self.admission.is_resting(self.config.remote_tier, now):
                self.remote.ask(lease, self.admission.lookup(lease, now).start, now)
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
            for saver in self._savers:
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
        saves = (saver.wake_time for saver in self._savers)
        waits = self.admission.next_deadline, self.remote.wake_time
        return min(self._prefetcher.wake_time, *waits, *saves)

    def drain(self, now: float) -> list[Command]:
        """Do the background work that is due, and hand over every command so far."""
        if self.config.sources:
            self.admission.expire(now)
            if self.remote.expire(now):
                self.admission.rest(self.config.remote_tier, now)
        if self.config.lower:
            for saver in self._savers:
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
        else:
            self.copied(answer, now)

    def copied(self, done: Copied, now: float) -> None:
        copy, blob = done.copy, self.transfers.finish(done)
        if blob and done.fault is Fault.DAMAGED:
            self.holdings.lose(blob, copy.source)
        if blob and done.fault and copy.target != DEVICE:
            self.holdings.lose(blob, copy.target)
        if copy.target == self.config.remote_tier:
            self.remote.written(done)
        self.admission.loaded(done, now)

    def recover(self, tier: int, written: dict[Record, float]) -> None:
        """Index what an earlier process left in `tier`, given when each object was written."""
        recovery = Recovery(tier, self._shared, self.holdings)
        self._shared.commands.extend(Delete(tier, record.key) for record in recovery.run(written))

    def save_all(self) -> None:
        for saver in self._savers:
            saver.save_all()

    def _relate(self, lease: Lease, previous: Visit | None, kin: Kinship) -> None:
        visit, matched = lease.visit, lease.parted
        last = self._named.succeed(visit)
        elsewhere = last is not previous and kin is not Kinship.CONTINUES
        if last and elsewhere and recurs(last, matched, lease.tokens):
            # It parts from its own history at a place that another session has passed since.
            kin, visit.edits, last.followed = Kinship.STRANGER, False, True
            lease.replaces, visit.lineage = last.length, last.lineage
        if previous:
            if kin is not Kinship.STRANGER:
                previous.followed = (previous.ahead_of or previous).followed = True
            if kin is Kinship.CONTINUES:
                previous.continued, visit.unsaved_since = True, previous.unsaved_since
                if previous.length < min(visit.length, matched + self.config.near):
                    self.holdings.abandon(previous, matched)
            elif matched >= self.config.near:
                lease.fork = snap(matched, lease.marks, self.config.near)
        for earlier in self.policy.arrive(visit, previous, matched, last):
            self.tree.touch(earlier.node.path())
