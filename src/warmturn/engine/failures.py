"""Finds who is to blame when a forward pass raises: one request, or the model itself."""

from math import inf
from typing import NamedTuple

import numpy as np

from warmturn.cache import Lease
from warmturn.cache.index.nodes import Visit
from warmturn.core.request import Prompt
from warmturn.errors import WarmturnError
from warmturn.scheduler import Scheduler, Work

# For this long after a batch has failed, each prefill gets a forward pass of its own. A client that
# sends its request again then costs the others nothing.
_WARY_SECONDS = 60.0
_PROBE_TOKENS = 16
_PROBES = 3  # that must fail in a row, before the model counts as broken
_PROBE_PAUSE = 0.5  # seconds between them, in which a passing shortage of memory may end


class BrokenModelError(WarmturnError):
    """The model fails even on the engine's own tiny prompt."""


class _Suspicion(NamedTuple):
    reached: int  # the request's position, when its batch failed
    cleared_at: int  # the end of its span in that batch


class Suspects:
    """The requests of a batch that failed. Each runs alone until it has got past that place."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._suspects: dict[Lease, _Suspicion] = {}
        self._wary_until = -inf

    def batches(self, step: list[Work], now: float) -> list[list[Work]]:
        """Split a step into forward passes."""
        together: list[Work] = []
        alone: list[list[Work]] = []
        for work in step:
            suspicion = self._suspects.get(work.lease)
            is_suspect = suspicion is not None and work.span.start < suspicion.cleared_at
            is_risky = now < self._wary_until and len(work.span.tokens) > 1
            if is_suspect or is_risky or work.lease.ahead_of:
                alone.append([work])
            else:
                together.append(work)
        return [together, *alone] if together else alone

    def retry(self, batch: list[Work], now: float) -> bool:
        """Have the requests of a failed pass run again, unless it shows one of them to blame."""
        if len(batch) > 1:
            self._wary_until = now + _WARY_SECONDS
            for lease, span, _ in reversed(batch):
                self._suspects[lease] = _Suspicion(span.start, span.end)
                self._scheduler.retry(lease, now)
            return True
        lease, span, _ = batch[0]
        suspicion = self._suspects.get(lease)
        if suspicion and span.start + 1 < span.end <= suspicion.reached + 1:
            # It was only catching up, on tokens that it has computed before in smaller spans.
            self._scheduler.retry(lease, now, span_limit=len(span.tokens) // 2)
            return True
        return False

    def forget(self, lease: Lease) -> None:
        self._suspects.pop(lease, None)


class Probe:
    """After a request has failed, tries a short prefill and a decode, unless a reply decodes first.

    It tries both since they use different kernels. No client has a say in its prompt, so no run of
    bad requests can make the model look broken.
    """

    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self._scheduler, self._vocab_size = scheduler, vocab_size
        self._length = max(1, min(_PROBE_TOKENS, scheduler.config.capacity.context - 2))
        self.lease: Lease | None = None
        self._after: tuple[str, Visit] | None = None  # the failed request's tenant and visit
        self._due = 0.0
        self._failures = 0

    @property
    def pending(self) -> bool:
        return self._after is not None or self.lease is not None

    def doubt(self, failed: Lease) -> None:
        self._after = failed.tenant, failed.visit

    def reassure(self) -> None:
        self._after = None
        self._failures = 0

    def start_if_due(self, now: float) -> None:
        if self._after and not self.lease and now >= self._due:
            tenant, visit = self._after
            tokens = np.full(self._length, self._vocab_size // (2 + self._failures), np.int32)
            prompt = Prompt(tokens, tenant=tenant, cacheable=False)
            # As idle work, it counts as no request, and never times out in the queue.
            self.lease = self._scheduler.add(prompt, now, ahead_of=visit)
            self._scheduler.put_first(self.lease)

    def passed(self, end: int) -> None:
        """Its span up to `end` has run well."""
        assert self.lease
        if end == self._length:
            self.lease.append(int(self.lease.tokens[-1]))  # for the next step to decode
        elif end > self._length:
            self.reassure()

    def stop(self, now: float) -> None:
        if self.lease:
            self._scheduler.finish(self.lease, "cancelled", now, keep=False)
            self.lease = None

    def failed(self, error: Exception, now: float) -> None:
        """Raise BrokenModelError if this is one failure too many."""
        assert self.lease
        self.doubt(self.lease)
        self.stop(now)
        self._failures += 1
        self._due = now + _PROBE_PAUSE
        if self._failures >= _PROBES:
            cause = f"{type(error).__name__}: {error}"
            raise BrokenModelError(f"the model fails even on a short prompt: {cause}") from error
