"""The cache's dealings with the remote tier.

Other servers write to the remote store, and it evicts by itself, so the tree cannot index it.
Instead, each new prompt asks what the store has, and each ended turn asks what the store lacks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Point, Visit
from warmturn.cache.policy.base import Policy
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.residency import Residency
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import (
    DEVICE,
    CancelFind,
    Command,
    Copied,
    Copy,
    Fault,
    Find,
    Found,
    Record,
    Survey,
)
from warmturn.core.ledger import Ledger
from warmturn.core.spec import StateClass, Tokens


class LookupStatus(Enum):
    NOT_NEEDED = auto()
    PENDING = auto()
    ANSWERED = auto()
    # The store was too slow to answer, or was not asked because it had been too slow lately.
    UNANSWERED = auto()


@dataclass(slots=True, eq=False)
class RemoteLookup:
    """What the remote tier has for one prompt. `Remote` writes it."""

    status: LookupStatus = LookupStatus.NOT_NEEDED
    # The objects of the tier's deepest resume point on the prompt. The last one ends at the point.
    records: list[Record] = field(default_factory=list)


@dataclass(eq=False)
class _Upload:
    """One turn's resume points, on their way to the store."""

    points: list[Point]
    is_handover: bool
    copy_ids: set[int] | None = None  # those in flight; None until the store says what it lacks
    waiters: list[Callable[[], object]] = field(default_factory=list)


class Remote:
    """Owns the lookups and the uploads that are under way."""

    def __init__(
        self,
        config: CacheConfig,
        residency: Residency,
        transfers: Transfers,
        policy: Policy,
        costs: Costs,
        ledger: Ledger,
        commands: list[Command],
    ) -> None:
        self._config = config
        self._residency = residency
        self._transfers = transfers
        self._policy = policy
        self._costs = costs
        self._ledger = ledger
        self._commands = commands
        self._lookups: dict[int, tuple[RemoteLookup, float]] = {}  # by `Find` id, with a deadline
        self._surveys: dict[int, Visit] = {}  # by `Survey` id
        self._uploads: dict[Visit, _Upload] = {}
        self._writing: dict[bytes, int] = {}  # by key: the id of the copy that writes the object

    @property
    def busy(self) -> bool:
        return bool(self._uploads)

    @property
    def wake_time(self) -> float:
        return min((deadline for _, deadline in self._lookups.values()), default=inf)

    def look_up(self, lookup: RemoteLookup, find: Find, is_paused: bool, now: float) -> None:
        """Ask the store about a prompt, unless the tier is paused for having been slow."""
        if is_paused:
            lookup.status = LookupStatus.UNANSWERED
            return
        lookup.status = LookupStatus.PENDING
        self._lookups[find.id] = (lookup, now + self._config.patience)
        self._commands.append(find)

    def distrust(self, lookup: RemoteLookup) -> None:
        """A load of the lookup's objects has failed, so the prompt must do without them."""
        lookup.records = []

    def expire(self, now: float) -> bool:
        """Stop waiting for the lookups that are late. Return whether there were any."""
        late = [find_id for find_id, (_, deadline) in self._lookups.items() if deadline <= now]
        for find_id in late:
            self._commands.append(CancelFind(find_id))
            self.answered(Found(find_id, None))
        return bool(late)

    def upload(self, visit: Visit, tokens: Tokens, is_handover: bool, now: float) -> None:
        """Send the store those resume points on an ended turn's `tokens` that are worth it.

        In a handover, another server will decode the prompt. The point before the prompt's last
        token is then always sent, and none after it.
        """
        last = visit.prompt_length - 1 if is_handover else len(tokens)
        tier = self._config.remote_tier
        points = []
        for node in visit.node.path():
            for point in node.points:
                if DEVICE not in point.resume_tiers or point.position > last:
                    continue
                is_awaited = is_handover and point.position == last
                if is_awaited or self._policy.is_worth_offloading(point, tier, self._costs, now):
                    points.append(point)
        if points:
            positions = [point.position for point in points]
            survey = Survey(visit.node.root, tokens[: positions[-1]], positions)
            self._surveys[survey.id] = visit
            self._uploads[visit] = _Upload(points, is_handover)
            self._commands.append(survey)

    def when_uploaded(self, visit: Visit, done: Callable[[], object]) -> None:
        """Call `done` once a turn's uploads have ended, successfully or not."""
        if visit in self._uploads:
            self._uploads[visit].waiters.append(done)
        else:
            done()

    def answered(self, answer: Found) -> None:
        query_id, records = answer
        if query_id in self._surveys:
            upload = self._uploads[self._surveys.pop(query_id)]
            upload.copy_ids = self._start_copies(upload.points, records or [])
            self._end_finished_uploads()
        elif query_id in self._lookups:
            lookup, _ = self._lookups.pop(query_id)
            lookup.status = LookupStatus.UNANSWERED if records is None else LookupStatus.ANSWERED
            lookup.records = records or []
        else:
            return  # a lookup that has expired, and was counted then
        if records is None:
            self._ledger.faults["remote", Fault.SLOW] += 1

    def written(self, copy: Copy, done: Copied) -> None:
        """A copy to the store has ended. Several turns may have been waiting for it."""
        del self._writing[copy.record.key]
        is_handover = False
        for upload in self._uploads.values():
            if upload.copy_ids and copy.id in upload.copy_ids:
                upload.copy_ids.remove(copy.id)
                is_handover = is_handover or upload.is_handover
        if is_handover and not done.fault:
            size = copy.record.nbytes * self._config.ranks
            self._ledger.handovers.add("sent", size, done.seconds)
        self._end_finished_uploads()

    def _start_copies(self, points: list[Point], lacking: list[Record]) -> set[int]:
        """Copy those of the `lacking` objects that are still on the device. Return the ids."""
        on_device = {point.position: point for point in points if DEVICE in point.resume_tiers}
        if not on_device or not lacking:
            return set()
        layout = self._config.layout
        end = max(on_device)
        table = self._residency.device_table(on_device[end].node.path(), end)
        copy_ids = set()
        for record in lacking:
            pages = None
            if record.kind is StateClass.FULL and record.end <= end:
                pages = table[record.start // layout.page_tokens : layout.blocks(record.end)]
            elif point := on_device.get(record.end):
                is_window = record.kind is StateClass.WINDOW
                pages = point.window_pages if is_window else point.recurrent_pages
            if pages is None:
                continue
            if record.key not in self._writing:
                self._writing[record.key] = self._transfers.upload(record, pages).id
            copy_ids.add(self._writing[record.key])
        return copy_ids

    def _end_finished_uploads(self) -> None:
        finished = [visit for visit, upload in self._uploads.items() if upload.copy_ids == set()]
        for visit in finished:
            for done in self._uploads.pop(visit).waiters:
                done()
