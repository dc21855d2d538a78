"""The remote tier, which other workers write and the store itself evicts from.

So the tree cannot index it. Each new prompt asks what it has, and each finished turn what it lacks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from warmturn.cache.allocation import Lease
from warmturn.cache.index.nodes import Point, Visit
from warmturn.cache.policy.base import Policy
from warmturn.cache.state import Shared
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.commands import DEVICE, Copied, Copy, Fault, Find, Found, Record, Survey
from warmturn.core.request import Handover
from warmturn.core.spec import StateClass


@dataclass(eq=False)
class _Sharing:
    """One turn's points, on their way to the store."""

    points: list[Point]
    handover: bool
    copies: set[Copy] | None = None  # None until the store has said what it lacks
    waiters: list[Callable[[], object]] = field(default_factory=list)


class Remote:
    def __init__(self, shared: Shared, holdings: Holdings, policy: Policy) -> None:
        self._config, self._tier = shared.config, shared.config.remote_tier
        self._commands, self._transfers = shared.commands, shared.transfers
        self._ledger, self._costs = shared.ledger, shared.costs
        self._holdings, self._policy = holdings, policy
        self._finds: dict[Find, Lease] = {}
        self._surveys: dict[Survey, Visit] = {}
        self._sharing: dict[Visit, _Sharing] = {}
        self._writing: dict[bytes, Copy] = {}

    @property
    def busy(self) -> bool:
        return bool(self._sharing)

    @property
    def wake_time(self) -> float:
        return min((lease.deadline for lease in self._finds.values()), default=inf)

    def ask(self, lease: Lease, local: int, resting: bool, now: float) -> None:
        """Hold a lease back until the store says whether it can resume deeper than `local`."""
        limit = lease.reusable
        if limit - local < (1 if lease.handover else self._config.near):
            return
        if resting:
            lease.unanswered = True
        else:
            find = Find(lease.node.root, lease.tokens[:limit], local)
            lease.asking, lease.deadline = True, now + self._config.patience
            self._finds[find] = lease
            self._commands.append(find)

    def expire(self, now: float) -> bool:
        """Stop waiting for answers that are late. Return whether there were any."""
        late = [find for find, lease in self._finds.items() if lease.deadline <= now]
        for find in late:
            find.late = True
            self.found(Found(find, None))
        return bool(late)

    def share(self, lease: Lease, now: float) -> None:
        """Offer the store the points of an ended turn that are worth their bytes."""
        visit, sends = lease.visit, lease.handover is Handover.SEND
        last = visit.length - 1 if sends else lease.inserted
        points = [
            point
            for node in visit.node.path()
            for point in node.points
            if point.whole & 1 << DEVICE
            and point.position <= last
            and (
                (sends and point.position == last)
                or self._policy.stores(point, self._tier, self._costs, now)
            )
        ]
        if points:
            positions = [point.position for point in points]
            survey = Survey(visit.node.root, lease.tokens[: positions[-1]], positions)
            self._surveys[survey], self._sharing[visit] = visit, _Sharing(points, sends)
            self._commands.append(survey)

    def when_shared(self, visit: Visit | None, done: Callable[[], object]) -> None:
        """Call `done` once a turn's writes have ended, well or not."""
        if visit in self._sharing:
            self._sharing[visit].waiters.append(done)
        else:
            done()

    def found(self, answer: Found) -> None:
        question, records = answer
        if isinstance(question, Survey):
            sharing = self._sharing[self._surveys.pop(question)]
            sharing.copies = self._write(sharing.points, records or [])
            self._settle()
        elif lease := self._finds.pop(question, None):
            lease.asking, lease.offer = False, records or []
            lease.unanswered = records is None
        else:
            return  # it was late, and has been counted
        if records is None:
            self._ledger.faults["remote", Fault.SLOW] += 1

    def written(self, done: Copied) -> None:
        copy = self._writing.pop(done.copy.record.key)
        waiting = [each for each in self._sharing.values() if each.copies and copy in each.copies]
        if not done.fault and any(each.handover for each in waiting):
            self._ledger.migration.add("sent", copy.record.nbytes, done.seconds)
        for sharing in waiting:
            assert sharing.copies is not None
            sharing.copies.remove(copy)
        self._settle()

    def _write(self, points: list[Point], lacking: list[Record]) -> set[Copy]:
        """Start copying those of the objects that the device still has."""
        kept = {point.position: point for point in points if point.whole & 1 << DEVICE}
        if not (kept and lacking):
            return set()
        end, layout, copies = max(kept), self._config.layout, set()
        table = self._holdings.table(kept[end].node.path(), end)
        for record in lacking:
            pages = None
            if record.kind is StateClass.FULL and record.end <= end:
                pages = table[record.start // layout.page_tokens : layout.blocks(record.end)]
            elif point := kept.get(record.end):
                pages = point.window if record.kind is StateClass.WINDOW else point.state
            if pages is not None:
                if record.key not in self._writing:
                    self._writing[record.key] = self._transfers.share(record, pages)
                copies.add(self._writing[record.key])
        return copies

    def _settle(self) -> None:
        for visit in [visit for visit, each in self._sharing.items() if each.copies == set()]:
            for done in self._sharing.pop(visit).waiters:
                done()
