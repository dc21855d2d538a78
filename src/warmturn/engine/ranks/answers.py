"""Joins the ranks' answers to a command into the one answer that the cache expects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Lock

from warmturn.core.commands import (
    DEVICE,
    Answer,
    Command,
    Copied,
    Copy,
    Delete,
    Fault,
    Found,
    Survey,
    Vanished,
)
from warmturn.store.parts import largest_packed

# If ranks fail differently, the first of these is the copy's fault. Damage has the source deleted,
# and the next two pause the tier, so none of them may hide behind a milder one.
_FAULTS = (Fault.DAMAGED, Fault.UNREAD, Fault.UNWRITTEN, Fault.SLOW)


@dataclass
class _PendingCopy:
    copy: Copy
    answers: list[Copied] = field(default_factory=list)


class AnswerJoiner:
    """Owns the commands that some rank has yet to answer, and the parts that must be deleted.

    The cache knows only whole objects. When it is told that one is not in a tier, some ranks may
    still have their parts there. Those are deleted ahead of the cache's next commands, and so
    before it can write the object again.
    """

    def __init__(self, ranks: int, report: Callable[[Answer], None]) -> None:
        self._ranks = ranks
        self._report = report
        self._lock = Lock()
        self._copies: dict[int, _PendingCopy] = {}  # by id
        self._surveys: dict[int, list[Found]] = {}  # by id
        self._leftovers: list[Delete] = []

    def expect(self, commands: Sequence[Command]) -> list[Command]:
        """Note the commands that are about to be sent, and return all that is to be sent."""
        with self._lock:
            for command in commands:
                if isinstance(command, Copy):
                    self._copies[command.id] = _PendingCopy(command)
                elif isinstance(command, Survey):
                    self._surveys[command.id] = []
            leftovers = self._leftovers
            self._leftovers = []
        return [*leftovers, *commands]

    def add(self, answer: Answer) -> None:
        """Take one rank's answer, from any thread."""
        with self._lock:
            joined: Answer | None = answer
            if isinstance(answer, Copied):
                joined = self._copied(answer)
            elif isinstance(answer, Vanished):
                self._vanished(answer)
            elif answer.query_id in self._surveys:  # a `Find` is answered by rank 0 alone
                joined = self._surveyed(answer)
            # Under the lock, so that the cache hears of a rank's answers in their order.
            if joined is not None:
                self._report(joined)

    def _copied(self, answer: Copied) -> Copied | None:
        copy_id = answer.copy_id
        self._copies[copy_id].answers.append(answer)
        if len(self._copies[copy_id].answers) < self._ranks:
            return None
        pending = self._copies.pop(copy_id)
        copy = pending.copy
        seconds = max(part.seconds for part in pending.answers)
        faults = {part.fault for part in pending.answers}
        if fault := next((fault for fault in _FAULTS if fault in faults), None):
            if None in faults and copy.target != DEVICE:
                self._leftovers.append(Delete(copy.target, copy.record.key))
            return Copied(copy_id, seconds, fault)
        sizes = [part.packed_bytes for part in pending.answers]
        moved_bytes = sum(size or copy.record.nbytes for size in sizes)
        return Copied(copy_id, seconds, None, largest_packed(sizes), moved_bytes)

    def _vanished(self, answer: Vanished) -> None:
        # Another rank may have noticed first, and the cache may be writing the object again.
        copies = (pending.copy for pending in self._copies.values())
        being_written = {copy.record.key for copy in copies if copy.target == answer.tier}
        self._leftovers += [
            Delete(answer.tier, key) for key in answer.keys if key not in being_written
        ]

    def _surveyed(self, answer: Found) -> Found | None:
        """The store lacks an object if it lacks any rank's part."""
        query_id = answer.query_id
        self._surveys[query_id].append(answer)
        if len(self._surveys[query_id]) < self._ranks:
            return None
        lists = [part.records for part in self._surveys.pop(query_id)]
        if None in lists:
            return Found(query_id, None)
        # The longest list comes first, since the objects should be written in a list's order.
        ordered = sorted(filter(None, lists), key=len, reverse=True)
        lacking = {record.key: record for records in ordered for record in records}
        return Found(query_id, list(lacking.values()))
