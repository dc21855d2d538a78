"""One step: schedule, carry out the cache's commands, run the model, hand out tokens."""

import logging
import time
from dataclasses import dataclass

from torch import Tensor

from warmturn.cache import Lease
from warmturn.engine.events import Publisher
from warmturn.engine.idle import IdleWork
from warmturn.engine.recorder import Recorder
from warmturn.engine.sampling import Sampler
from warmturn.engine.speculation.speculator import Speculator, Trial
from warmturn.errors import OverloadedError, RequestError, WarmturnError
from warmturn.models import Model
from warmturn.models.paired import Paired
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

    def __init__(
        self,
        model: Model | Paired,
        scheduler: Scheduler,
        store: Store,
        speculator: Speculator | None = None,
        events: Publisher | None = None,
    ) -> None:
        self.speculator, self.events = speculator, events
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
        if self.speculator:
            self.speculator.drafter.forget(lease)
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
        trial = None
        if self.speculator and step and self.leases:
            trial = self.speculator.plan(step, [self._replies[work.lease].limit for work in step])
        self.sync()
        self.store.pace(gently=bool(step) and not self.cache.awaits_stores)
        if not step:
            return False
        started = time.monotonic()
        try:
            endings = self._run(step, trial)
        except Exception as failure:
            log.exception("a step failed")
            for work in step:
                self._fail(work.lease, failure)
            return True
        self.scheduler.complete(step, time.monotonic())
        for lease, ending in endings.items():
            if isinstance(ending, Exception):
                self._fail(lease, ending)
            else:
                self.end(self._replies[lease].request, ending)
        if self.idle.lease and self.idle.lease.position == self.idle.lease.length:
            self.idle.stop(time.monotonic())
        if not trial:
            self._time_prefill(step, time.monotonic() - started)
        return True

    def sync(self) -> None:
        """Carry out what the cache has decided so far."""
        self.store.execute(self.cache.drain(time.monotonic()))
        if self.events and (notices := self.cache.holdings.notices):
            self.events.publish(notices.take())

    def close(self) -> None:
        for part in (self.store, self.recorder, self.events):
            if part:
                part.close()

    def _run(self, step: list[Work], trial: Trial | None) -> dict[Lease, FinishReason | Exception]:
        """Compute the spans and hand out their tokens. Return why some replies end."""
        speculator, spans = self.speculator, [work.span for work in step]
        if speculator and trial:
            speculator.draft(trial, self._memory)
        logits = self.model.forward(spans, self._memory, trial.tape if trial else None)
        endings: dict[Lease, FinishReason | Exception] = {}
        for work, rows in zip(step, logits.split([span.logits for span in spans]), strict=True):
            try:
                if len(rows) and (ending := self._emit(work, rows)):
                    endings[work.lease] = ending
            except Exception as failure:
                log.exception("a request failed")
                endings[work.lease] = failure
        following = self.model.following if isinstance(self.model, Paired) else 0.0
        if speculator and trial:
            speculator.settle(trial, self._memory, following)
        else:
            self.cache.ledger.speculation.spent_seconds += following
        return endings

    def _emit(self, work: Work, logits: Tensor) -> FinishReason | None:
        """Choose tokens for as long as they are the span's drafts, and cut off the other drafts."""
        lease, span, _ = work
        reply = self._replies[lease]
        request = reply.request
        if reply.sampler is None:
            reply.sampler = Sampler(request.sampling, request.prompt.tokens, self.model.device)
        tokens, last = span.tokens, len(span.tokens) - len(logits)
        for computed, row in enumerate(logits, last + 1):
            span.tokens = tokens[:computed]
            token = reply.sampler.choose(row)
            lease.append(token.id)
            self.cache.ledger.generated += 1
            if request.listener.token(token) or token.id in request.sampling.stop_tokens:
                return "stop"
            if lease.length >= reply.limit:
                return "length"
            if computed == len(tokens) or tokens[computed] != token.id:
                break
        return None

    def _fail(self, lease: Lease, error: Exception) -> None:
        if lease is self.idle.lease:
            self.idle.stop(time.monotonic(), keep=False)
            return
        failure = WarmturnError(f"generation failed: {type(error).__name__}: {error}")
        if isinstance(error, RequestError):
            failure = error  # such as a grammar that proves too costly
        self.end(self._replies[lease].request, failure, keep=False)

    def _time_prefill(self, step: list[Work], seconds: float) -> None:
        ranges = [(work.span.start, work.span.end) for work in step]
        if any(end - start > 1 for start, end in ranges):
            self.cache.costs.observe_prefill(ranges, seconds)
