"""One step: schedule, carry out the cache's commands, run the model, hand out tokens."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from warmturn.cache import Lease
from warmturn.core.request import FinishReason, Outcome, Request, Reuse
from warmturn.engine.drafting.speculator import Speculator, Trial
from warmturn.engine.failures import Probe, Suspects
from warmturn.errors import OverloadedError, RequestError, WarmturnError
from warmturn.models import Model
from warmturn.ops.memory import Memory
from warmturn.runner.sampler import NOT_FINITE, Sampler
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler import Scheduler, Work
from warmturn.scheduler.idle import IdleWork
from warmturn.store.executor import CommandExecutor
from warmturn.telemetry.kv_events import Publisher
from warmturn.telemetry.recorder import Recorder

log = logging.getLogger(__name__)

_Endings = dict[Lease, FinishReason | Exception]


@dataclass
class _Reply:
    request: Request
    limit: int  # the sequence's length when the reply must end
    sampler: Sampler | None = None  # from its first step on


class Stepper:
    """All of the engine that needs no thread of its own. One thread at a time may use it."""

    def __init__(
        self,
        model: Model | Paired,
        scheduler: Scheduler,
        store: CommandExecutor,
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
        # Logits for the next token of each reply whose mask was not ready in time.
        self._held: dict[Lease, Tensor] = {}
        # Called from any thread when such a mask is ready, so that `step` has work again.
        self.wake: Callable[[], object] = lambda: None
        self._suspects = Suspects(scheduler)
        self._probe = Probe(scheduler, model.vocab_size)

    @property
    def busy(self) -> bool:
        return bool(self.leases or self.idle.lease or self._probe.pending)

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
        sampler = self._replies.pop(lease).sampler
        if sampler and sampler.constraint is not None:
            sampler.constraint.close()
        self._held.pop(lease, None)
        self._suspects.forget(lease)
        if self.speculator:
            self.speculator.drafter.forget(lease)
        stop = "cancelled" if isinstance(reason, WarmturnError) else str(reason)
        if stop == "stop" and request.listener.calls_tools:
            stop = "tool_use"
        if self.recorder and request.prompt.cacheable:
            self.recorder.record(request.prompt, lease, stop, keep, time.monotonic())
        self.scheduler.finish(lease, stop, time.monotonic(), keep)
        self.idle.visits[request] = lease.visit
        try:
            if isinstance(reason, WarmturnError):
                request.listener.finish(reason)
            else:
                request.listener.finish(
                    Outcome(reason, lease.reuse or Reuse(), lease.visit.history_id)
                )
        except Exception:
            log.exception("a listener failed")

    def end_all(self, failure: WarmturnError | None) -> None:
        """Before the last save. After a failure, the state of what was running is not trusted."""
        self._probe.stop(time.monotonic())
        self.idle.stop(time.monotonic(), keep=not failure)
        for request in list(self.leases):
            self.end(request, failure or "cancelled", keep=not failure)

    def step(self) -> bool:
        """Run the model, if anything is ready. Return whether it ran.

        Raise BrokenModelError once the model can finish no reply.
        """
        for lease in self.scheduler.overdue(time.monotonic()):
            waited = f"{self.scheduler.config.queue_timeout:g} seconds"
            error = OverloadedError(f"the server is too busy: the request waited over {waited}")
            self.end(self._replies[lease].request, error)
        self._resume_held()
        self._probe.start_if_due(time.monotonic())
        if not self.busy:
            self.idle.start(time.monotonic())
        step = self.scheduler.schedule(time.monotonic())
        batches = self._suspects.batches(step, time.monotonic())
        trial = None
        if self.speculator and len(batches) == 1 and step[0].lease in self._replies:
            trial = self.speculator.plan(step, [self._replies[work.lease].limit for work in step])
        self.sync()
        self.store.pace(gently=bool(step) and not self.cache.awaits_stores)
        if not step:
            return False
        endings: _Endings = {}
        done: list[Work] = []
        failed: list[tuple[list[Work], Exception]] = []
        for batch in batches:
            try:
                self._run(batch, trial, endings)
                done += batch
            except Exception as failure:
                log.exception("a forward pass failed")
                # Its frames hold the pass's tensors, and a lack of memory may be why it failed.
                failed.append((batch, failure.with_traceback(None)))
        self.scheduler.complete(done, time.monotonic())
        for batch, cause in failed:
            if not self._suspects.retry(batch, time.monotonic()):
                endings[batch[0].lease] = cause
        self._end_each(endings)
        for own in (self.idle, self._probe):
            if own.lease and own.lease.position == own.lease.length:
                own.stop(time.monotonic())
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

    def _run(self, batch: list[Work], trial: Trial | None, endings: _Endings) -> None:
        """Compute the spans and hand out their tokens. Note in `endings` why some replies end."""
        started = time.monotonic()
        speculator, spans = self.speculator, [work.span for work in batch]
        if batch[0].lease is self._probe.lease:
            self._run_probe(batch[0])
            return
        if speculator and trial:
            speculator.draft(trial, self._memory)
        for work in batch:
            self._prepare(work)
        logits = self.model.forward(spans, self._memory, trial.tape if trial else None)
        for work, rows in zip(batch, logits.split([span.logits for span in spans]), strict=True):
            try:
                if len(rows) and (ending := self._emit(work, rows)):
                    endings[work.lease] = ending
            except Exception as failure:
                endings[work.lease] = failure
        following = self.model.following if isinstance(self.model, Paired) else 0.0
        if speculator and trial:
            speculator.settle(trial, self._memory, following)
        else:
            self.cache.ledger.speculation.spent_seconds += following
            self._time_prefill(batch, time.monotonic() - started)

    def _run_probe(self, work: Work) -> None:
        work.span.logits = 1
        # Reading the logits also brings out an error that the device has not reported yet.
        if not self.model.forward([work.span], self._memory, None).max().isfinite():
            raise WarmturnError(NOT_FINITE)
        self._probe.passed(work.span.end)

    def _prepare(self, work: Work) -> None:
        """Have the masks for a span's logits computed while the forward pass runs."""
        lease, span, _ = work
        self._held.pop(lease, None)  # if it was preempted, it is computing those logits again
        reply = self._replies.get(lease)
        if reply is None:
            return
        if reply.sampler is None:
            request = reply.request
            reply.sampler = Sampler(request.sampling, request.prompt.tokens, self.model.device)
        if reply.sampler.constraint is not None and span.logits > 1:
            reply.sampler.constraint.foresee(span.tokens[1:].tolist())

    def _emit(self, work: Work, logits: Tensor) -> FinishReason | None:
        """Choose tokens for as long as they are the span's drafts, and cut off the other drafts."""
        lease, span, _ = work
        constraint = self._sampler(lease).constraint
        tokens, last = span.tokens, len(span.tokens) - len(logits)
        for computed, row in enumerate(logits, last + 1):
            span.tokens = tokens[:computed]
            if constraint is not None and not constraint.ready():
                self._held[lease] = row.clone()
                constraint.when_ready(self.wake)
                break
            if ending := self._choose(lease, row):
                return ending
            if computed == len(tokens) or tokens[computed] != lease.tokens[-1]:
                break
        return None

    def _resume_held(self) -> None:
        """Choose the tokens whose masks have come, so that their replies join this step."""
        endings: _Endings = {}
        for lease in list(self._held):
            constraint = self._sampler(lease).constraint
            if not lease.admitted or lease.position < lease.length:
                del self._held[lease]  # it was preempted, and will compute its logits again
            elif constraint is not None and constraint.ready():
                try:
                    if ending := self._choose(lease, self._held.pop(lease)):
                        endings[lease] = ending
                except Exception as failure:
                    endings[lease] = failure
        self._end_each(endings)

    def _choose(self, lease: Lease, logits: Tensor) -> FinishReason | None:
        reply = self._replies[lease]
        request = reply.request
        token = self._sampler(lease).choose(logits)
        if lease.length > len(request.prompt.tokens):
            self._probe.reassure()  # it has been through a prefill and a decode
        lease.append(token.id)
        self.cache.ledger.generated += 1
        if request.listener.token(token) or token.id in request.sampling.stop_tokens:
            return "stop"
        return "length" if lease.length >= reply.limit else None

    def _sampler(self, lease: Lease) -> Sampler:
        sampler = self._replies[lease].sampler
        assert sampler is not None
        return sampler

    def _end_each(self, endings: _Endings) -> None:
        # The probe is last, because its failure may stop the engine.
        for lease in sorted(endings, key=lambda lease: lease is self._probe.lease):
            ending = endings[lease]
            if isinstance(ending, Exception):
                self._fail(lease, ending)
            else:
                self.end(self._replies[lease].request, ending)

    def _fail(self, lease: Lease, error: Exception) -> None:
        if lease is self._probe.lease:
            self._probe.failed(error, time.monotonic())
            return
        if lease is self.idle.lease:
            self.idle.stop(time.monotonic(), keep=False)
        elif isinstance(error, RequestError | OverloadedError):
            # Such as a grammar that proves too costly. The model has done nothing wrong.
            self.end(self._replies[lease].request, error, keep=False)
            return
        else:
            log.error("a request failed", exc_info=error)
            failure = WarmturnError(f"generation failed: {type(error).__name__}: {error}")
            self.end(self._replies[lease].request, failure, keep=False)
        self._probe.doubt(lease)

    def _time_prefill(self, step: list[Work], seconds: float) -> None:
        ranges = [(work.span.start, work.span.end) for work in step]
        if any(end - start > 1 for start, end in ranges):
            self.cache.costs.observe_prefill(ranges, seconds)
