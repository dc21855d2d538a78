"""When a forward pass fails, finds out whether one request or the model itself is at fault."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from warmturn.cache import Visit
from warmturn.core.request import Prompt
from warmturn.core.step import BatchEntry, LogitsUse, Span
from warmturn.errors import WarmturnError, describe
from warmturn.scheduler import Scheduled, Scheduler, Sequence, SequenceStatus

# For this long after a batch has failed, each prefill gets a forward pass of its own. If the client
# at fault sends its request again, that then costs the others nothing.
_ISOLATION_SECONDS = 60.0
_PROBE_TOKENS = 16
_PROBE_ATTEMPTS = 3  # this many must fail in a row before the model counts as broken
_PROBE_PAUSE = 0.5  # seconds between attempts, in which a passing shortage of memory may end


class BrokenModelError(WarmturnError):
    """The model fails even on the engine's own tiny prompt."""


class _FailedSpan(NamedTuple):
    start: int
    end: int


class Suspects:
    """Owns the sequences that were in a failed batch. Each runs alone until it passes that span."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # It is weak because nobody calls `forget` for the chunks of a blended prompt.
        self._failed_spans: WeakKeyDictionary[Sequence, _FailedSpan] = WeakKeyDictionary()
        self._isolating_until: float | None = None

    def may_split(self, now: float) -> bool:
        """Whether a recent failure could make `split` give a request a pass of its own."""
        return self._is_isolating(now) or any(
            sequence.allocation.position < failed.end
            for sequence, failed in self._failed_spans.items()
        )

    def split(self, step: list[Scheduled], now: float) -> list[list[Scheduled]]:
        """Split a step into forward passes."""
        isolating = self._is_isolating(now)
        together: list[Scheduled] = []
        alone: list[list[Scheduled]] = []
        for item in step:
            failed = self._failed_spans.get(item.sequence)
            is_suspect = failed is not None and item.span.start < failed.end
            is_prefill = len(item.span.tokens) > 1
            if is_suspect or (isolating and is_prefill) or item.sequence.is_idle_work:
                alone.append([item])
            else:
                together.append(item)
        return [together, *alone] if together else alone

    def retry(self, batch: list[Scheduled], now: float) -> bool:
        """Have a failed batch run again. Return False if instead its one sequence is at fault."""
        if len(batch) > 1:
            self._isolating_until = now + _ISOLATION_SECONDS
            for sequence, span, _ in reversed(batch):
                if sequence.status is SequenceStatus.FINISHED:
                    continue  # its reply had ended in the step before, which was read only now
                self._failed_spans[sequence] = _FailedSpan(span.start, span.end)
                self._scheduler.retry(sequence, now)
            return True
        sequence, span, _ = batch[0]
        if sequence.status is SequenceStatus.FINISHED:
            return True
        failed = self._failed_spans.get(sequence)
        can_shrink = len(span.tokens) > 1 and (sequence.max_span or 2) > 1  # a piece is never cut
        if failed is not None and can_shrink and span.end <= failed.start + 1:
            # It was only recomputing tokens that have worked before in smaller spans.
            longest = min(len(span.tokens), sequence.max_span or len(span.tokens))
            self._scheduler.retry(sequence, now, max_span=longest // 2)
            return True
        return False

    def forget(self, sequence: Sequence) -> None:
        self._failed_spans.pop(sequence, None)

    def _is_isolating(self, now: float) -> bool:
        return self._isolating_until is not None and now < self._isolating_until


class HealthProbe:
    """Owns the engine's own test sequence, which it runs after a request has failed.

    The probe is a short prefill and then a decode, since the two use different kernels. It is
    skipped if a real reply decodes first. No client has a say in its prompt, so no series of bad
    requests can make the model look broken.
    """

    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._prompt_length = max(1, min(_PROBE_TOKENS, scheduler.config.capacity.context - 2))
        self.sequence: Sequence | None = None
        self._requested_by: tuple[str, Visit] | None = None  # the failed request's tenant and visit
        self._next_attempt = 0.0
        self._failures = 0

    @property
    def is_pending(self) -> bool:
        return self._requested_by is not None or self.sequence is not None

    def request(self, after: Sequence) -> None:
        """Ask for a probe, since this sequence has failed."""
        self._requested_by = (after.prompt.tenant, after.allocation.visit)

    def model_works(self) -> None:
        self._requested_by = None
        self._failures = 0

    def start_if_due(self, now: float) -> None:
        if self._requested_by is None or self.sequence is not None or now < self._next_attempt:
            return
        tenant, visit = self._requested_by
        token = self._vocab_size // (2 + self._failures)  # another one for each attempt
        tokens = np.full(self._prompt_length, token, np.int32)
        prompt = Prompt(tokens, tenant=tenant, cacheable=False)
        # As idle work, it counts as no request, and never times out in the queue.
        self.sequence = self._scheduler.add(prompt, now, idle_after=visit)
        self._scheduler.move_to_front(self.sequence)

    def entry(self, span: Span) -> BatchEntry:
        """Return the batch entry for one of its spans."""
        assert self.sequence is not None
        return BatchEntry(self.sequence.id, replace(span, logits=1), LogitsUse.CHECK)

    def passed(self, end: int) -> None:
        """Its span up to `end` has run without an error."""
        assert self.sequence is not None
        if end == self._prompt_length:
            self.sequence.append(int(self.sequence.tokens.ids[-1]))  # for the next step to decode
        elif end > self._prompt_length:
            self.model_works()

    def stop(self, now: float) -> None:
        if self.sequence is not None:
            self._scheduler.finish(self.sequence, "cancelled", now, keep=False)
            self.sequence = None

    def failed(self, error: Exception, now: float) -> None:
        """Try again later, or raise BrokenModelError if this was the last attempt."""
        assert self.sequence is not None
        self.request(after=self.sequence)
        self.stop(now)
        self._failures += 1
        self._next_attempt = now + _PROBE_PAUSE
        if self._failures >= _PROBE_ATTEMPTS:
            message = f"the model fails even on a short prompt: {describe(error)}"
            raise BrokenModelError(message) from error
