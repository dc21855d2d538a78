"""Adds drafts to a step's decodes, and takes back those that the target model does not choose.

Every token is still the sampler's choice from the target's logits, and a draft stands only if it is
that same token. So a reply has the target's distribution, and the same seed gives the same reply.
"""

import time
from dataclasses import dataclass, replace

import numpy as np

from warmturn.core.step import Capture, DraftRoom, KeptTokens
from warmturn.engine.drafting.drafters import Drafter
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.engine.runner_client import RunnerClient
from warmturn.scheduler import Scheduled, Scheduler, Sequence


@dataclass
class _Plan:
    rooms: dict[Sequence, DraftRoom]  # of the sequences that get drafts, which may be none
    started: float
    drafting_seconds: float = 0.0


class Speculator:
    """Owns the current step's plan. A step calls `plan`, `add_drafts` and then `drop_rejected`."""

    def __init__(
        self, drafter: Drafter, most_drafts: int, scheduler: Scheduler, runner: RunnerClient
    ) -> None:
        self.drafter = drafter
        self.pacer = DraftPacer(scheduler.cache.ledger.speculation)
        self._most_drafts = most_drafts
        self._scheduler = scheduler
        self._runner = runner
        self._plan: _Plan | None = None

    @property
    def is_planned(self) -> bool:
        return self._plan is not None

    def plan(self, batches: list[list[Scheduled]]) -> None:
        """Decide how many drafts each sequence gets, and reserve their pages.

        Only a step that is one batch of decodes is planned. Drafts are cheap because a decode step
        is bound by memory, and a step with a prefill has no arithmetic to spare.
        """
        self._plan = None
        if len(batches) != 1 or not all(map(_is_plain_decode, batches[0])):
            return
        step = batches[0]
        started = time.monotonic()
        threshold = self.pacer.threshold(len(step))
        worthwhile = {}  # the chances of each sequence's drafts
        for sequence, _, _ in step:
            most = min(self._most_drafts, sequence.max_length - sequence.length - 1)
            chances = self.drafter.chances(sequence, most)
            worthwhile[sequence] = [chance for chance in chances if chance > threshold]
        least_room = self.drafter.least_room
        wanted = [
            max(len(chances), least_room) if chances else 0 for chances in worthwhile.values()
        ]
        rooms = {}
        for sequence, room in self._scheduler.reserve_drafts(step, wanted, started).items():
            if room.drafts >= least_room:
                chances = worthwhile[sequence]
                # One more draft is worthwhile if its own chance, times the confidence in those
                # before it, is above the threshold.
                rooms[sequence] = room._replace(
                    drafts=min(room.drafts, len(chances)), least_confidence=threshold / chances[0]
                )
        self._plan = _Plan(rooms, started)

    @property
    def backup_slots(self) -> dict[Sequence, int]:
        rooms = self._plan.rooms.items() if self._plan else ()
        return {key: room.backup_slot for key, room in rooms if room.backup_slot is not None}

    def add_drafts(self, batch: list[Scheduled]) -> list[Scheduled]:
        """Return the batch with each span followed by its drafts."""
        assert self._plan is not None
        rooms = self._plan.rooms
        if not rooms:
            return batch
        drafts = dict(zip(rooms, self.drafter.propose(rooms), strict=True))
        self._plan.drafting_seconds = time.monotonic() - self._plan.started
        extended = []
        for item in batch:
            if room := rooms.get(item.sequence):
                drafted = np.array(drafts[item.sequence], np.int32)
                tokens = np.concatenate((room.span.tokens, drafted))
                item = item._replace(span=replace(room.span, tokens=tokens, logits=len(tokens)))
            extended.append(item)
        return extended

    def drop_rejected(
        self,
        batch: list[Scheduled],
        accepted: dict[Sequence, int],
        snapshots: dict[Sequence, int],
        drafter_seconds: float,
    ) -> tuple[list[Scheduled], dict[Sequence, Capture]]:
        """Return the batch with only the `accepted` drafts, and roll the state back to match.

        `snapshots` has the positions whose recurrent state is wanted. For those that the drafts
        have gone past, the rollback captures it, and those captures are returned too.
        """
        assert self._plan is not None
        shortened = []
        rollbacks = {}
        captures = {}
        backup_slots = self.backup_slots
        for item in batch:
            sequence, span, _ = item
            kept = 1 + accepted[sequence]
            if kept < len(span.tokens):
                item = item._replace(span=replace(span, tokens=span.tokens[:kept], logits=kept))
            backup_slot = backup_slots.get(sequence)
            if backup_slot is not None:
                if sequence in snapshots and snapshots[sequence] < span.start + kept:
                    captures[sequence] = Capture(snapshots[sequence], backup_slot)
                    rollbacks[sequence.id] = KeptTokens(kept, (captures[sequence],))
                elif kept < len(span.tokens):
                    rollbacks[sequence.id] = KeptTokens(kept)
            shortened.append(item)
            produced = sequence.tokens.ids[span.start + 1 :]
            self.drafter.learn(sequence, len(span.tokens) - 1, produced)
        if rollbacks:
            self._runner.execute(rollbacks=rollbacks)
        drafted = sum(len(item.span.tokens) - 1 for item in batch)
        seconds = time.monotonic() - self._plan.started
        self.pacer.observe(
            len(batch),
            drafted,
            sum(accepted.values()),
            seconds,
            following_seconds=drafter_seconds,
            drafting_seconds=self._plan.drafting_seconds,
        )
        return shortened, captures

    def forget(self, sequence: Sequence) -> None:
        self.drafter.forget(sequence)


def _is_plain_decode(item: Scheduled) -> bool:
    return item.sequence.is_decoding and item.span.logits == 1 and not item.captures
