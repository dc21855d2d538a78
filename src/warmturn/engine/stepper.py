"""One step: schedule, carry out the cache's commands, run the model, hand out tokens."""

import logging
import time
from dataclasses import dataclass

from torch import Tensor

from warmturn.cache import Lease
from warmturn.engine.idle import IdleWork
from warmturn.engine.recorder import Recorder
from warmturn.engine.sampling import Sampler
from warmturn.errors import OverloadedError, WarmturnError
from warmturn.models import Model
from warmturn.ops.memory import Memory
from warmturn.request import FinishReason, Outcome, Request, Reuse
from warmturn.scheduler import Scheduler, Work
from warmturn.store.mover import Store

log = logging.getLogger(__name__)


@dataclass
class _Reply:
    request: Request
    limit: int  # the sequence's length when the reply must end
    sampler: Sampler | None = None


class Stepper:
    """All of the engine that needs no thread of its own. One thread at a time may use it."""

    def __init__(self, model: Model, scheduler: Scheduler, store: Store) -> None:
        self.model, self.scheduler, self.store = model, scheduler, store
        self.cache = scheduler.cache
        self.context = scheduler.config.capacity.context
        pool = store.pool
        self._memory = Memory(pool.layout.page_tokens, pool.tensors, pool.columns)
        self.leases: dict[Request, Lease] = {}
        self._replies: dict[Lease, _Reply] = {}
        self.idle = IdleWork(scheduler)
        self.recorder: Recorder | None = None

    def add(self, request: Request) -> None:
        self.idle.stop(time.monotonic())
        length = len(request.prompt.tokens)
        limit = min(self.context, length + (request.sampling.max_tokens or self.context))
        lease = self.leases[request] = self.scheduler.add(request.prompt, time.monotonic())
        self._replies[lease] = _Reply(request, limit)

    def end(
        self, request: Request, reason: FinishReason | WarmturnError, keep: bool = True
    ) -> None:
        """End a request, if it has not ended yet. Without `keep`, its state is thrown away."""
        lease = self.leases.pop(request, None)
        if lease is None:
            return
        del self._replies[lease]
        stop = "cancelled" if isinstance(reason, WarmturnError) else str(reason)
        if stop == "stop" and request.listener.calls_tools:
            stop = "tool_use"
        if self.recorder and request.prompt.store:
            self.recorder.record(request.prompt, lease, stop, keep, time.monotonic())
        self.scheduler.finish(lease, stop, time.monotonic(), keep)
        self.idle.visits[request] = lease.visit
        try:
            if isinstance(reason, WarmturnError):
                request.listener.finish(reason)
            else:
                request.listener.finish(
                    Outcome(reason, lease.reuse or Reuse(), lease.visit.lineage)
                )
        except Exception:
            log.exception("a listener failed")

    def step(self) -> bool:
        """Run the model once, if anything is ready. Return whether it ran."""
        for lease in self.scheduler.overdue(time.monotonic()):
            waited = f"{self.scheduler.config.queue_timeout:g} seconds"
            error = OverloadedError(f"the server is too busy: the request waited over {waited}")
            self.end(self._replies[lease].request, error)
        if not self.leases:
            self.idle.start(time.monotonic())
        step = self.scheduler.schedule(time.monotonic())
        self.sync()
        self.store.pace(gently=bool(step) and not self.cache.awaits_stores)
        if not step:
            return False
        started = time.monotonic()
        try:
            logits = self.model.forward([work.span for work in step], self._memory)
        except Exception as failure:
            log.exception("a step failed")
            for work in step:
                self._fail(work.lease, failure)
            return True
        self.scheduler.complete(step, time.monotonic())
        for work, row in zip((work for work in step if work.span.logits), logits, strict=True):
            try:
                self._emit(work.lease, row)
            except Exception as failure:
                log.exception("a request failed")
                self._fail(work.lease, failure)
        if self.idle.lease and self.idle.lease.position == self.idle.lease.length:
            self.idle.stop(time.monotonic())
        self._time_prefill(step, time.monotonic() - started)
        return True

    def sync(self) -> None:
        """Carry out what the cache has decided so far."""
        self.store.execute(self.cache.drain(time.monotonic()))

    def _emit(self, lease: Lease, logits: Tensor) -> None:
        reply = self._replies[lease]
        request = reply.request
        if reply.sampler is None:
            reply.sampler = Sampler(request.sampling, request.prompt.tokens, self.model.device)
        token = reply.sampler.choose(logits)
        lease.append(token.id)
        self.cache.ledger.generated += 1
        if request.listener.token(token) or token.id in request.sampling.stop_tokens:
            self.end(request, "stop")
        elif lease.length >= reply.limit:
            self.end(request, "length")

    def _fail(self, lease: Lease, error: Exception) -> None:
        if lease is self.idle.lease:
            self.idle.stop(time.monotonic(), keep=False)
            return
        failure = WarmturnError(f"generation failed: {type(error).__name__}: {error}")
        self.end(self._replies[lease].request, failure, keep=False)

    def _time_prefill(self, step: list[Work], seconds: float) -> None:
        ranges = [(work.span.start, work.span.end) for work in step]
        if any(end - start > 1 for start, end in ranges):
            self.cache.costs.observe_prefill(ranges, seconds)
