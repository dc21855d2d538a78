"""One step of the engine: schedule, run, update."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

from warmturn.cache import Visit
from warmturn.core import image_tags
from warmturn.core.request import FinishReason, Outcome, Prompt, Request, Reuse
from warmturn.engine.drafting.speculator import Speculator
from warmturn.engine.failures import HealthProbe, Suspects
from warmturn.engine.images import ImageFeeder
from warmturn.engine.overlap import Overlap
from warmturn.engine.passes import Pass, Passes
from warmturn.engine.progress import PrefillProgress
from warmturn.engine.replies import Ending, Replies
from warmturn.engine.runner_client import RunnerClient
from warmturn.errors import OverloadedError, RequestError, WarmturnError, describe
from warmturn.scheduler import Scheduled, Scheduler, Sequence
from warmturn.scheduler.blending import announce_chunks, longest_sequence, release_chunks
from warmturn.scheduler.idle import IdlePrefill
from warmturn.telemetry.kv_events import Publisher
from warmturn.telemetry.recorder import Recorder

log = logging.getLogger(__name__)


class StepLoop:
    """All of the engine but its thread. One thread at a time may use it.

    It owns the engine's own work: idle prefill and the probe. `Replies` has the listeners, and
    `Overlap` the steps in flight.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: RunnerClient,
        vocab_size: int,
        wake: Callable[[], object],
        speculator: Speculator | None = None,
        events: Publisher | None = None,
        recorder: Recorder | None = None,
        overlap: bool = False,
        images: ImageFeeder | None = None,
    ) -> None:
        """`wake` is called, from any thread, when `step` has work that it did not have before.

        With `overlap`, each step is planned while the one before it runs, unless there are drafts.
        """
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self._runner = runner
        self._speculator = speculator
        self.events = events
        self._recorder = recorder
        self._images = images
        self._replies = Replies(runner, self.cache.ledger, wake)
        self.sequences = self._replies.sequences  # of the requests that have not ended
        self._ended_visits: WeakKeyDictionary[Request, Visit] = WeakKeyDictionary()
        self._idle = IdlePrefill(scheduler, recorder.record if recorder else None)
        self._suspects = Suspects(scheduler)
        self._probe = HealthProbe(scheduler, vocab_size)
        self._progress = PrefillProgress(self.cache.config.work)
        self._passes = Passes(self.cache, runner, self._replies, self._probe, speculator)
        self._overlaps = overlap and speculator is None
        self._overlap = Overlap(scheduler, self._passes, self._replies)

    @property
    def busy(self) -> bool:
        has_own_work = self._idle.sequence is not None or self._probe.is_pending
        return bool(self.sequences) or has_own_work or self._overlap.is_in_flight

    def step(self) -> bool:
        """Run the model if anything is ready, and return whether it ran.

        Each such call delivers one step's tokens. With overlap, the next step is by then in flight.
        Raise BrokenModelError once the model can finish no reply.
        """
        if self._overlap.is_in_flight:
            self._progress.observe(self.scheduler.running, time.monotonic())
        else:
            batches = self._schedule()
            self._progress.observe(self.scheduler.running, time.monotonic())
            if not batches:
                self._runner.execute()  # the cache may have commands even so
                return False
            if len(batches) > 1 or not self._may_overlap():
                self._update([self._passes.run(batch) for batch in batches])
                return True
            self._overlap.launch(batches[0])
        if batch := self._schedule_ahead():
            self._overlap.launch(batch)
        else:
            self.flush_commands()
        self._land()
        return True

    def add(self, request: Request) -> None:
        self._idle.stop(time.monotonic())
        sampling = request.sampling
        prompt = replace(request.prompt, scored=sampling.prompt_logprobs is not None)
        max_tokens = sampling.max_tokens
        if blend := prompt.blend:
            prompt = replace(prompt, tokens=blend.tag(prompt.tokens))
            # After a preemption it may need a chunk again, beside all of its reply.
            room = longest_sequence(blend, self.cache) - len(prompt.tokens)
            max_tokens = room if max_tokens is None else min(max_tokens, room)
        prompt = _with_image_tags(prompt)
        sequence = self.scheduler.add(prompt, time.monotonic(), max_tokens)
        announce_chunks(sequence, self.cache, time.monotonic())
        self._replies.add(request, sequence)

    def end(
        self, request: Request, reason: FinishReason | WarmturnError, keep: bool = True
    ) -> None:
        """End a request, if it has not ended yet. Without `keep`, its latest state is dropped."""
        if request in self.sequences and self._overlap.has(self.sequences[request]):
            self._land()  # until then, the cache and the slot are a step apart
        self._end(request, reason, keep)

    def end_all(self, failure: WarmturnError | None) -> None:
        """End everything. After a `failure`, the state of what was running is not cached."""
        if self._overlap.is_in_flight:
            self._land()
        keep = failure is None
        self._probe.stop(time.monotonic())
        self._idle.stop(time.monotonic(), keep)
        for request in list(self.sequences):
            self.end(request, failure or "cancelled", keep)

    def prefill_when_idle(self, prompt: Prompt, after: Request) -> None:
        """Expect the turn after an ended request to begin with `prompt`."""
        if visit := self._ended_visits.get(after):
            self._idle.offer(_with_image_tags(prompt), visit)

    def when_uploaded(self, request: Request, done: Callable[[], object]) -> None:
        """Call `done` once an ended request's writes to the remote tier are over."""
        if visit := self._ended_visits.get(request):
            self.cache.when_uploaded(visit, done)
        else:
            done()

    def flush_commands(self) -> None:
        """Carry out the cache's commands without starting a step."""
        self._queue_commands(is_stepping=False)
        self._runner.execute()

    def close(self) -> None:
        if self._images:
            self._images.close()
        self._runner.close()
        if self._recorder:
            self._recorder.close()
        if self.events:
            self.events.close()

    def _schedule(self) -> list[list[Scheduled]]:
        """Decide what runs, and queue the commands that prepare the device for it.

        The result is one batch, unless idle work or a recent failure calls for separate passes.
        """
        self._refuse_timed_out()
        self._replies.resume_masked()
        self._passes.save_call_boundaries(self._replies.take_call_boundaries(), {})
        self._end_sequences(self._take_endings())
        self._end_sequences(self._take_features())
        self._probe.start_if_due(time.monotonic())
        if not self.busy:
            self._idle.start(time.monotonic())

        step = self._start_replies(self.scheduler.schedule(time.monotonic()))
        self._request_features()
        batches = self._suspects.split(step, time.monotonic())
        if self._speculator:
            self._speculator.plan(batches)
        self._queue_commands(is_stepping=bool(batches))
        return batches

    def _schedule_ahead(self) -> list[Scheduled]:
        """Plan the step after the one in flight, or return nothing if that must be read first."""
        if not self._may_overlap():
            return []
        if self._take_features():
            return []  # an image has failed. `_schedule` ends its sequence, once that has landed.
        self._refuse_timed_out()
        step = self._start_replies(self._overlap.plan(time.monotonic()))
        self._request_features()
        if step:
            self._queue_commands(is_stepping=True)
        return step

    def _take_features(self) -> dict[Sequence, Ending]:
        """Give the sequences what the vision tower has finished. Return those that failed."""
        return dict(self._images.deliver()) if self._images else {}

    def _request_features(self) -> None:
        if self._images:
            self._images.request(self.scheduler.running)

    def _may_overlap(self) -> bool:
        """Whether the next step is sure to be one pass, whose tokens need nothing from the host."""
        return (
            self._overlaps
            and self._idle.sequence is None
            and not self._probe.is_pending
            and not self._suspects.may_split(time.monotonic())
            and not any(map(self._replies.has_grammar, self.scheduler.running))
        )

    def _land(self) -> None:
        """Read the oldest step in flight, and also the next if the runner has refused that."""
        self._update([self._overlap.land()])
        if self._overlap.has_failed:
            self._update([self._overlap.land()])

    def _refuse_timed_out(self) -> None:
        for sequence in self.scheduler.timed_out(time.monotonic()):
            waited = f"{self.scheduler.config.queue_timeout:g} seconds"
            error = OverloadedError(f"the server is too busy: the request waited over {waited}")
            self._end(self._replies.request_of(sequence), error, keep=True)

    def _start_replies(self, step: list[Scheduled]) -> list[Scheduled]:
        """Set up sampling for the replies that are new in a step. Drop those for which it fails."""
        started = [
            item
            for item in step
            if item.sequence.is_idle_work
            or self._replies.start(item.sequence.owner or item.sequence)
        ]
        self._end_sequences(self._take_endings())
        return started

    def _update(self, passes: list[Pass]) -> None:
        """Advance what was computed, retry what failed, and end the replies that are over."""
        for batch, error in passes:
            if error is None:
                self.scheduler.update(batch, time.monotonic())
        endings = self._take_endings()
        for batch, error in passes:
            if error is not None and not self._suspects.retry(batch, time.monotonic()):
                sequence = batch[0].sequence
                endings[sequence.owner or sequence] = error
        self._end_sequences(endings)
        for own_work in (self._idle, self._probe):
            if own_work.sequence is not None and not own_work.sequence.uncomputed:
                own_work.stop(time.monotonic())

    def _queue_commands(self, is_stepping: bool) -> None:
        commands = self.cache.take_commands(time.monotonic())
        self._runner.queue_commands(commands, is_stepping and not self.cache.awaits_copies)
        if self.events:
            self.events.publish(self.cache.take_events())

    def _take_endings(self) -> dict[Sequence, Ending]:
        if self._replies.take_has_decoded():
            self._probe.model_works()  # a reply has been through both a prefill and a decode
        return self._replies.take_endings()

    def _end(self, request: Request, reason: FinishReason | WarmturnError, keep: bool) -> None:
        sequence = self._replies.remove(request)
        if sequence is None:
            return
        keep = keep and self._overlap.settle_state(sequence, time.monotonic())
        self._suspects.forget(sequence)
        if self._speculator:
            self._speculator.forget(sequence)
        stop = "cancelled" if isinstance(reason, WarmturnError) else str(reason)
        if stop == "stop" and request.listener.calls_tools:
            stop = "tool_use"
        if self._recorder and request.prompt.cacheable:
            self._recorder.record(sequence, stop, keep, time.monotonic())
        release_chunks(sequence, self.cache, time.monotonic(), before=sequence.length)
        self.scheduler.finish(sequence, stop, time.monotonic(), keep)
        self._ended_visits[request] = sequence.allocation.visit
        try:
            request.listener.finish(_outcome(sequence, reason))
        except Exception:
            log.exception("a listener failed")

    def _end_sequences(self, endings: dict[Sequence, Ending]) -> None:
        if not endings:
            return
        # The probe is last, because its failure may stop the engine.
        for sequence in sorted(endings, key=lambda sequence: sequence is self._probe.sequence):
            ending = endings[sequence]
            if isinstance(ending, Exception):
                self._fail(sequence, ending)
            else:
                self._end(self._replies.request_of(sequence), ending, keep=True)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if sequence is self._probe.sequence:
            self._probe.failed(error, time.monotonic())
        elif sequence is self._idle.sequence:
            self._idle.stop(time.monotonic(), keep=False)
            self._probe.request(after=sequence)
        elif isinstance(error, RequestError | OverloadedError):
            # Such as a grammar that proves too costly. That says nothing about the model.
            self._end(self._replies.request_of(sequence), error, keep=False)
        else:
            log.error("a request failed", exc_info=error)
            failure = WarmturnError(f"generation failed: {describe(error)}")
            self._end(self._replies.request_of(sequence), failure, keep=False)
            self._probe.request(after=sequence)


def _with_image_tags(prompt: Prompt) -> Prompt:
    if not prompt.images:
        return prompt
    tagged = image_tags.tag(prompt.tokens, prompt.images)
    return replace(prompt, tokens=tagged, untagged=prompt.tokens)


def _outcome(sequence: Sequence, reason: FinishReason | WarmturnError) -> Outcome | WarmturnError:
    if isinstance(reason, WarmturnError):
        return reason
    allocation = sequence.allocation
    assert allocation.visit.history_id is not None
    return Outcome(reason, allocation.reuse or Reuse(), allocation.visit.history_id)
