"""Adds drafts to a step's decodes, and takes back those that the target does not choose.

Every token is still the sampler's choice from the target's logits, and a draft stands only if it is
that token. So a reply has the target's distribution, and the same seed gives the same reply.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from warmturn.cache import Lease
from warmturn.core.step import Span
from warmturn.engine.drafting.drafters import Drafter
from warmturn.engine.drafting.pacing import Pacer
from warmturn.ops.batch import Batch, Redo
from warmturn.ops.memory import Memory
from warmturn.scheduler import Scheduler, Work
from warmturn.store.device_pool import DevicePool


class Room(NamedTuple):
    drafts: int
    backup: int  # the slot that keeps the recurrent state from before the step


@dataclass
class Trial:
    """One step of decodes alone."""

    step: list[Work]
    rooms: dict[Lease, Room]
    started: float
    tape: list[Redo] | None = None
    lengths: list[int] = field(default_factory=list)  # of the spans, with their drafts


class Speculator:
    def __init__(self, drafter: Drafter, most: int, scheduler: Scheduler, pool: DevicePool) -> None:
        self.drafter, self._most, self._scheduler, self._pool = drafter, most, scheduler, pool
        self.pacer = Pacer(scheduler.cache.ledger.speculation)

    def plan(self, step: list[Work], limits: list[int]) -> Trial | None:
        """Find pages for drafts. `limits` are the lengths at which the sequences must end."""
        started = time.monotonic()
        if any(len(span.tokens) > 1 or not span.logits or captures for _, span, captures in step):
            return None  # beside a prefill, the step has no time to spare
        threshold, wanted = self.pacer.threshold(len(step)), []
        for (lease, _, _), limit in zip(step, limits, strict=True):
            chances = self.drafter.chances(lease, min(self._most, limit - lease.length - 1))
            wanted.append(sum(chance > threshold for chance in chances))
        granted = self._scheduler.make_room(step, wanted, started)
        return Trial(step, {lease: Room(*room) for lease, room in granted.items()}, started)

    @torch.inference_mode()
    def draft(self, trial: Trial, memory: Memory) -> None:
        """Lengthen the spans by their drafts."""
        asked = [
            (w.lease, w.span, trial.rooms[w.lease].drafts)
            for w in trial.step
            if w.lease in trial.rooms
        ]
        if asked:
            recurrent = bool(self._pool.layout.state_pages)
            for lease, room in trial.rooms.items() if recurrent else ():
                self._pool.copy_slot(lease.slot, room.backup)
            drafts = self.drafter.propose(asked, memory)
            for (lease, span, _), tokens in zip(asked, drafts, strict=True):
                if self.drafter.disturbs_state:
                    self._pool.copy_slot(trial.rooms[lease].backup, lease.slot)
                span.tokens = np.concatenate((span.tokens, np.array(tokens, np.int32)))
                span.logits = len(span.tokens)
            trial.tape = [] if recurrent else None
        trial.lengths = [len(work.span.tokens) for work in trial.step]

    @torch.inference_mode()
    def settle(self, trial: Trial, memory: Memory, following: float) -> None:
        """The spans have been cut back to the tokens that stood: make the state agree.

        KV past a sequence's position is never read, so only recurrent state needs work. It is put
        back, and the accepted tokens are replayed from the inputs that the tape has kept.
        """
        spans: list[Span] = []
        rows: list[int] = []
        row = drafted = accepted = 0
        for (lease, span, _), length in zip(trial.step, trial.lengths, strict=True):
            if trial.tape and len(span.tokens) < length:
                self._pool.copy_slot(trial.rooms[lease].backup, lease.slot)
                spans.append(span)
                rows += range(row, row + len(span.tokens))
            row += length
            drafted, accepted = drafted + length - 1, accepted + len(span.tokens) - 1
            self.drafter.learn(lease, length - 1, lease.tokens[span.start + 1 :])
        if trial.tape and spans:
            batch = Batch(spans, memory, self._pool.device)
            chosen = batch.indices(rows)
            for redo in trial.tape:
                redo(batch, chosen)
        seconds = time.monotonic() - trial.started
        self.pacer.observe(len(trial.step), drafted, accepted, seconds, following)
