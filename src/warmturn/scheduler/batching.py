"""Divides one step's token budget between the running sequences.

Each decode gets one token, and the prefills share the rest. While anything decodes, each step with
a prefill is followed by `decode_interval` steps of decodes alone, to keep the replies flowing.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from warmturn.cache import CacheManager
from warmturn.core.layout import ceil_div
from warmturn.core.step import Capture, DraftRoom, ReusedPiece, Span
from warmturn.scheduler.blending import Blender, work_of
from warmturn.scheduler.config import SchedulerConfig
from warmturn.scheduler.fairness import FairShare
from warmturn.scheduler.images import image_runs, rotary_shift, span_end
from warmturn.scheduler.sequence import Sequence

# Idle prefill runs in steps of about this many seconds, so that a request never waits long for it,
# but of at least this many tokens.
_IDLE_STEP_SECONDS = 0.1
_IDLE_STEP_TOKENS = 16
# The prompts that are being scored share this many rows of logits in a step. A row is as long as
# the vocabulary, so a whole step's rows could take gigabytes.
_SCORED_ROWS = 128


class Scheduled(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    span: Span
    captures: tuple[Capture, ...]  # the snapshots to keep: inside the span, or at its end


class Batcher:
    """Owns the count of decode-only steps, and hands out the spare slots within a step."""

    def __init__(self, config: SchedulerConfig, cache: CacheManager, fairness: FairShare) -> None:
        self._config = config
        self._cache = cache
        self._fairness = fairness
        self._blender = Blender(cache, config.step_tokens)
        self._is_recurrent = bool(cache.config.layout.state_pages)
        self._decode_only_steps = 0  # since the last step with a prefill
        self._spare_slots: list[int] = []
        self._scored_rows = _SCORED_ROWS  # for each sequence that is scored in this step
        self.lacked_pages = False  # in the last plan, some sequence got no pages for its span

    def plan(
        self, running: list[Sequence], now: float, taken_slots: Collection[int] = ()
    ) -> list[Scheduled]:
        """Plan a step that uses none of the `taken_slots` for its snapshots."""
        self._spare_slots = self._config.capacity.spare_slots()
        if taken_slots:
            self._spare_slots = [slot for slot in self._spare_slots if slot not in taken_slots]
        self.lacked_pages = False
        self._blender.free_pages(now)
        ready = [sequence for sequence in running if sequence.unplanned and sequence.is_ready]
        scoring = sum(sequence.is_scoring for sequence in ready)
        self._scored_rows = ceil_div(_SCORED_ROWS, max(1, scoring))
        decodes = [sequence for sequence in ready if sequence.unplanned == 1]
        if decodes and self._decode_only_steps < self._config.decode_interval:
            self._decode_only_steps += 1
            ready = decodes
        elif len(decodes) < len(ready):
            self._decode_only_steps = 0

        # Each tenant is offered an equal part of what the tenants before it have left.
        tenants = self._fairness.step_order(ready, self._config.step_tokens)
        budget = self._config.step_tokens
        step: list[Scheduled] = []
        for index, sequences in enumerate(tenants):
            offered = ceil_div(budget, len(tenants) - index)
            planned = self._plan_tenant(sequences, offered, now)
            budget -= min(offered, sum(_work(item.span) for item in planned))
            step += planned
        is_alone = len(running) == 1 and running[0].in_flight is None
        if self.lacked_pages and not step and is_alone and running[0].chunks:
            # There is nobody to preempt. The tree may hold its own copy of this sequence's KV,
            # which leaves no room for a chunk. Once it is admitted again, the two share one copy.
            self._cache.suspend(running[0].allocation, now)
        return step

    def reserve_drafts(
        self, step: list[Scheduled], wanted: list[int], now: float
    ) -> dict[Sequence, DraftRoom]:
        """Find budget, pages and a spare slot for up to `wanted` drafts after each decode.

        The step must have only decodes and no captures, which would use the spare slots.
        """
        spare_slots = self._config.capacity.spare_slots()
        budget = self._config.step_tokens - len(step)
        rooms = {}
        for (sequence, span, _), count in zip(step, wanted, strict=True):
            count = min(count, budget)
            if not count or (self._is_recurrent and not spare_slots):
                continue
            if self._cache.grow(sequence.allocation, span.end + count, now):
                full, window = sequence.allocation.tables.page_ids()
                backup_slot = spare_slots.pop() if self._is_recurrent else None
                longer = replace(span, full=full, window=window)
                rooms[sequence] = DraftRoom(longer, count, backup_slot)
                budget -= count
        return rooms

    def _plan_tenant(self, ready: list[Sequence], budget: int, now: float) -> list[Scheduled]:
        """Give each decode one token, and share the rest between the prefills."""
        step: list[Scheduled] = []
        prefills = []
        for sequence in ready:
            if sequence.unplanned > 1:
                prefills.append(sequence)
            elif len(step) < budget and (item := self._next_span(sequence, 1, now)):
                step.append(item)
        if not prefills:
            return step
        # Short prefills go first, but half of the tokens are reserved for the oldest.
        budget -= len(step)
        oldest = prefills[0]
        reserved = min(oldest.unplanned, ceil_div(budget, 2))
        for sequence in sorted(prefills, key=lambda sequence: sequence.unplanned):
            if sequence is oldest:
                reserved = 0
            if budget > reserved and (item := self._next_span(sequence, budget - reserved, now)):
                budget = max(reserved, budget - _work(item.span))  # it may overdraw
                step.append(item)
        return step

    def _next_span(self, sequence: Sequence, most_tokens: int, now: float) -> Scheduled | None:
        """Return a sequence's next span, or None if it waits for pages, a chunk or an image."""
        start = sequence.planned
        most_tokens = self._limit_span(sequence, most_tokens)
        # No step is planned ahead of a blended prompt's spans, so one in flight is past its pieces.
        if sequence.prompt.blend is None or sequence.in_flight is not None:
            return self._span_to(sequence, start + min(sequence.unplanned, most_tokens), now)
        plan = self._blender.plan(sequence, most_tokens, now)
        if plan.missing is not None:
            return self._next_span(plan.missing, min(most_tokens, plan.missing.uncomputed - 1), now)
        self.lacked_pages |= plan.lacks_pages
        return self._span_to(sequence, plan.end, now, plan.pieces) if plan.end > start else None

    def _span_to(
        self, sequence: Sequence, end: int, now: float, pieces: tuple[ReusedPiece, ...] = ()
    ) -> Scheduled | None:
        """Return a span up to about `end`, or None if it lacks pages or an image's features."""
        allocation = sequence.allocation
        slot = sequence.slot
        assert slot is not None and allocation.hit is not None
        start = sequence.planned
        if allocation.unscored is not None:
            # The last token gets a span of its own, since its logits are for the reply.
            end = min(end, allocation.unscored + self._scored_rows, sequence.length - 1)
        if sequence.prompt.images:
            end = span_end(sequence, start, end)
            if end == start:
                return None  # it waits for the vision tower
        inside = [position for position in allocation.captures if start < position < end]
        spare = len(self._spare_slots)
        if self._is_recurrent and len(inside) > spare:
            # Each snapshot inside a span needs a spare slot, but one at the span's end does not.
            # If an image may not be cut there, the span passes the snapshots that have no slot.
            end = span_end(sequence, start, inside[spare])
            inside = [position for position in inside[:spare] if position < end]
        if not self._cache.grow(allocation, end, now):
            self.lacked_pages = True
            return None

        captures = tuple(
            Capture(position, self._spare_slots.pop() if self._is_recurrent else slot)
            for position in inside
        )
        full, window = allocation.tables.page_ids()
        span = Span(
            start=start,
            tokens=sequence.model_tokens(start, end),
            logits=_rows_of_logits(sequence, end),
            slot=slot,
            full=full,
            window=window,
            window_start=allocation.tables.window_start,
            # Window KV is in the pages anyway, so only recurrent state needs the model's help.
            captures=captures if self._is_recurrent else (),
            full_kept=allocation.hit.kv_reused,
            pieces=pieces,
            images=image_runs(sequence, start, end),
            rotary_shift=rotary_shift(sequence, start),
        )
        if end in allocation.captures:
            captures += (Capture(end, slot),)
        return Scheduled(sequence, span, captures)

    def _limit_span(self, sequence: Sequence, tokens: int) -> int:
        if sequence.is_idle_work:
            position = sequence.allocation.position
            token_seconds = self._cache.prefill_seconds(position, position + 1)
            tokens = min(tokens, max(_IDLE_STEP_TOKENS, int(_IDLE_STEP_SECONDS / token_seconds)))
        if sequence.max_span is not None:
            tokens = min(tokens, sequence.max_span)
        return tokens


def _work(span: Span) -> int:
    """Return how much of a step's budget a span takes."""
    return work_of(len(span.tokens), (reused.piece for reused in span.pieces))


def _rows_of_logits(sequence: Sequence, end: int) -> int:
    """Return how many of the last tokens need logits, in a span of `sequence` up to `end`."""
    unscored = sequence.allocation.unscored
    if unscored is not None:
        return max(0, end - unscored)  # after a preemption, it may recompute scored tokens
    if sequence.is_idle_work or sequence.is_full:
        return 0
    return 1 if end >= sequence.length else 0  # a placeholder lies past its length
