"""Gives the device each step before the tokens of the step before it have been read.

The later step's decodes take their tokens on the device. The scheduler and the cache move on only
when a step *lands*, which is when it is read. So they never see a placeholder.

A reply may turn out to have ended, or to be at a call boundary, when the later step has already
run over its token. KV past a position is never read, so that does no harm. But recurrent state is
updated in place. So the later step first copies it to a backup slot, from which the snapshot is
then taken. Most replies can end only at a stop token, and the device skips their copies otherwise.
"""

import logging
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from warmturn.core.step import Capture
from warmturn.engine.passes import Pass, Passes
from warmturn.engine.replies import Replies
from warmturn.errors import CommandError, RunnerError
from warmturn.scheduler import Scheduled, Scheduler, Sequence, SequenceStatus
from warmturn.settings import Settings

log = logging.getLogger(__name__)


def wants_overlap(settings: Settings, device_type: str) -> bool:
    """Return whether steps are to overlap. A step's drafts depend on the last step's tokens."""
    if settings.speculate is not None or settings.draft_model is not None:
        if settings.async_scheduling:
            log.warning("async_scheduling has no effect, since steps with drafts cannot overlap")
        return False
    return device_type == "cuda" if settings.async_scheduling is None else settings.async_scheduling


class _Backup(NamedTuple):
    slot: int
    # The copy is made only if the step's token is one of these. With None, it is always made.
    only_at: frozenset[int] | None


@dataclass(eq=False)
class _Flight:
    """A step that the runner has been given, and that has not landed."""

    items: dict[Sequence, Scheduled]  # in the batch's order, even those that have ended since
    backups: dict[Sequence, _Backup] = field(default_factory=dict)
    error: Exception | None = None  # the runner raised this as it took the step


class Overlap:
    """Owns the steps in flight. There are two only between `launch` and `land`."""

    def __init__(self, scheduler: Scheduler, passes: Passes, replies: Replies) -> None:
        self._scheduler = scheduler
        self._passes = passes
        self._replies = replies
        self._is_recurrent = bool(scheduler.cache.config.layout.state_pages)
        self._spare_slots = scheduler.config.capacity.spare_slots()
        self._flights: deque[_Flight] = deque()  # oldest first

    @property
    def is_in_flight(self) -> bool:
        return bool(self._flights)

    @property
    def has_failed(self) -> bool:
        """Whether the oldest step in flight is already known to have failed."""
        return bool(self._flights) and self._flights[0].error is not None

    def has(self, sequence: Sequence) -> bool:
        """Whether a sequence, or a chunk that it needs, is in a step in flight."""
        return any(
            sequence is (item.owner or item) for flight in self._flights for item in flight.items
        )

    def plan(self, now: float) -> list[Scheduled]:
        """Plan the step after the one in flight. Return nothing if that must land first."""
        [flight] = self._flights
        if flight.error is not None:
            return []
        batch = list(flight.items.values())
        taken: set[int] = set()
        if self._is_recurrent:
            # The backups take the first spare slots, and snapshots take the last.
            needed = len(_still_running(batch))
            for_backups = self._spare_slots[:needed]
            taken = {capture.slot for item in batch for capture in item.span.captures}
            if len(for_backups) < needed or not taken.isdisjoint(for_backups):
                return []
            taken.update(for_backups)
        return self._scheduler.schedule_ahead(batch, taken, now)

    def launch(self, batch: list[Scheduled]) -> None:
        """Give the device a step. If one is in flight, `batch` must have come from `plan`."""
        flight = _Flight({item.sequence: item for item in batch})
        if self._flights and self._is_recurrent:
            flight.backups = self._choose_backups(self._flights[0], batch)
        slots = {sequence: backup.slot for sequence, backup in flight.backups.items()}
        at_stop = frozenset(
            sequence.id for sequence, backup in flight.backups.items() if backup.only_at is not None
        )
        try:
            self._passes.start(batch, slots, at_stop)
        except CommandError:
            raise  # the cache and the device no longer agree, so the engine must stop
        except Exception as error:
            flight.error = error
        self._flights.append(flight)

    def land(self) -> Pass:
        """Wait for the oldest step, and hand out its tokens. The caller updates the scheduler."""
        flight = self._flights.popleft()
        tried = list(flight.items.values())
        if flight.error is not None:
            return Pass(tried, flight.error)
        batch = _still_running(tried)
        try:
            boundaries = self._passes.finish(batch)
        except CommandError:
            raise
        except Exception as error:
            self._replies.take_call_boundaries()  # the state at those is not reliable
            if self._flights:
                if not isinstance(error, RunnerError):
                    raise  # a bug: without grammars, only the runner can fail a pass
                # The runner has dropped the later step too, which has changed its own slots.
                later = self._flights.popleft().items
                tried += [item for sequence, item in later.items() if sequence not in flight.items]
            return Pass(tried, error)
        self._save_call_boundaries(boundaries)
        return Pass([self._with_captures_from_backup(item) for item in batch])

    def settle_state(self, sequence: Sequence, now: float) -> bool:
        """Make an ending sequence's slot agree with its position. Return False if it cannot."""
        if not self._flights or sequence not in self._flights[0].items:
            return True
        slot = self._slot_before_flight(sequence)
        if slot is not None:
            sequence.allocation.use_backup(slot)
            return True
        # Its listener has ended it without warning. The last token is a true one of its history,
        # so the state after that token is exact too.
        flight = self._flights[0]
        if flight.error is None:
            self._scheduler.update([flight.items[sequence]], now)
        return flight.error is None

    def _choose_backups(self, earlier: _Flight, batch: list[Scheduled]) -> dict[Sequence, _Backup]:
        """Return a backup for each sequence whose state after `earlier` may yet be wanted."""
        backups: dict[Sequence, _Backup] = {}
        for sequence, span, _ in batch:
            before = earlier.items.get(sequence)
            if before is None:
                continue
            slot = self._spare_slots[len(backups)]
            if any(capture.position == span.start for capture in before.captures):
                backups[sequence] = _Backup(slot, None)
            elif span.has_placeholder:
                request = self._replies.request_of(sequence)
                only_at = None if request.is_eventful() else request.sampling.stop_tokens
                backups[sequence] = _Backup(slot, only_at)
        return backups

    def _slot_before_flight(self, sequence: Sequence) -> int | None:
        """Return the slot with a sequence's state from before the step in flight, if any has it."""
        if not (self._is_recurrent and self._flights and sequence in self._flights[0].items):
            return sequence.slot
        backup = self._flights[0].backups[sequence]
        if backup.only_at is None or int(sequence.tokens.ids[-1]) in backup.only_at:
            return backup.slot
        return None

    def _save_call_boundaries(self, boundaries: dict[Sequence, int]) -> None:
        for sequence, position in boundaries.items():
            if (slot := self._slot_before_flight(sequence)) is not None:
                capture = Capture(position, slot)
                self._passes.save_call_boundaries({sequence: position}, {sequence: capture})

    def _with_captures_from_backup(self, item: Scheduled) -> Scheduled:
        """A snapshot at a span's end is taken from its own slot, unless a later step has that."""
        if not item.captures or item.captures[-1].position != item.span.end:
            return item
        slot = self._slot_before_flight(item.sequence)
        assert slot is not None
        return item._replace(captures=(*item.captures[:-1], Capture(item.span.end, slot)))


def _still_running(batch: list[Scheduled]) -> list[Scheduled]:
    return [item for item in batch if item.sequence.status is not SequenceStatus.FINISHED]
