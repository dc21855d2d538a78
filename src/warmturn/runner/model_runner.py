"""Does one step's work on the device."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warmturn.core.commands import Answer
from warmturn.core.step import (
    BatchEntry,
    DraftRoom,
    LogitsUse,
    NewSequence,
    StepInput,
    StepOutput,
)
from warmturn.errors import CommandError, WarmturnError, describe
from warmturn.models import Model
from warmturn.models.layer_split import take_broadcast_bytes
from warmturn.ops.memory import Memory, scan_buffers_in
from warmturn.ops.uploads import upload
from warmturn.runner.backups import Backups
from warmturn.runner.blending import BlendRunner
from warmturn.runner.graph_capture import free_graphs
from warmturn.runner.readback import Moment
from warmturn.runner.sampler import NOT_FINITE, Sampler
from warmturn.runner.sampling.batched import BatchSamples
from warmturn.runner.sampling.by_row import RowSamples
from warmturn.runner.sampling.work import Choice, Samples, Scoring, Work
from warmturn.runner.scan_buffers import ScanBuffers
from warmturn.runner.speculation.paired import Paired
from warmturn.runner.speculation.rollback import Rollback
from warmturn.store.device_pool import DevicePool
from warmturn.store.executor import CommandExecutor
from warmturn.store.tier import Tier

log = logging.getLogger(__name__)

# The types of device that sample a whole batch at once. "meta" stands in for a GPU when launches
# are counted. The batched sampler needs float64, which "mps" lacks.
BATCHED_DEVICES = ("cuda", "meta")


class _Running(NamedTuple):
    """A batch that the device has been given, and whose results have not been read."""

    started: Moment
    samples: Samples

    def read(self, output: StepOutput) -> None:
        self.samples.read(output)
        output.seconds = self.samples.ended.seconds_since(self.started)


class ModelRunner:
    """Owns the model, its draft network, the device pool, the lower tiers and the samplers.

    It knows sequences only by id, and decides nothing about what runs or what is cached. With
    several ranks, each has a runner that gets the same calls of `execute`, and only rank 0 samples.
    """

    def __init__(
        self,
        model: Model | Paired,
        pool: DevicePool,
        tiers: Sequence[Tier],
        report: Callable[[Answer], None],
    ) -> None:
        """Copies outlast the step that starts them, so their answers go to `report`.

        It is called from background threads.
        """
        self._model = model
        self._paired = model if isinstance(model, Paired) else None
        self._target = model.target if isinstance(model, Paired) else model
        self._world = self._target.ranks.world
        self._pool = pool
        buffers = scan_buffers_in(pool.tensors)
        self.memory = Memory(pool.layout.page_tokens, pool.tensors, pool.columns, buffers)
        self._scan_buffers = ScanBuffers(model.backend, self.memory, pool.device)
        self._executor = CommandExecutor(pool, tiers, report)
        self._rollback = Rollback(pool, self.memory)
        self._backups = Backups(pool, model.backend)
        self._blender = None if isinstance(model, Paired) else BlendRunner(model, self.memory)
        self._sequences: dict[int, NewSequence] = {}  # by id
        self._samplers: dict[int, Sampler] = {}  # by sequence id
        # By sequence id: the rows of logits that wait for a grammar's masks.
        self._held_logits: dict[int, deque[Tensor]] = {}
        self._deferred: deque[_Running] = deque()  # oldest first
        # The last deferred batch's token for each row of logits, which placeholders refer to.
        self._sampled_ids: Tensor | None = None

    def execute(self, step: StepInput) -> StepOutput:
        """Do the parts of `step`, in order.

        An error from the model is returned, since the engine can retry the spans. An error from a
        command raises CommandError, since the cache and the device then no longer agree.
        """
        if step.batch or not (step.masks or step.rollbacks):
            self._rollback.forget()  # the step that the last batch belonged to is over
        try:
            self._scan_buffers.prepare_for(step.commands)
            self._executor.execute(step.commands)
            fed = self._tokens_to_feed(step.batch)
            if step.defer:
                self._backups.take(step, self._sequences, fed)
        except Exception as error:
            raise CommandError(describe(error)) from error
        self._executor.throttle_writes(step.throttle_writes)
        for sequence in step.added:
            sequence_id, sampling, prompt = sequence
            self._sequences[sequence_id] = sequence
            self._samplers[sequence_id] = Sampler(sampling, prompt, self._pool.device)
        for sequence_id in step.removed:
            self._sequences.pop(sequence_id, None)
            self._samplers.pop(sequence_id, None)
            self._held_logits.pop(sequence_id, None)

        output = StepOutput()
        try:
            if step.draft_requests:
                output.drafts = self._draft(step.draft_requests)
            if step.batch:
                self._run_batch(step, fed, output)
            self._sample_held(step, output)
            if step.rollbacks:
                self._rollback.roll_back(step.rollbacks)
        except Exception as error:
            log.exception("a forward pass failed")
            self._rollback.forget()  # the tape holds tensors, and memory may be what ran out
            return StepOutput(failure=describe(error))
        return output

    def collect(self) -> StepOutput:
        """Wait for the oldest deferred batch, and return what came of it. Only rank 0 may call it.

        If that batch has failed, the one after it is dropped too, and must not be collected.
        """
        output = StepOutput()
        try:
            self._deferred.popleft().read(output)
        except Exception as error:
            log.exception("a forward pass failed")
            self._deferred.clear()
            return StepOutput(failure=describe(error))
        return output

    def close(self) -> None:
        self._executor.close()
        free_graphs(self._paired or self._target)

    def _draft(self, requests: Sequence[DraftRoom]) -> list[list[int]]:
        assert self._paired is not None
        if not self._paired.drafter.disturbs_state:
            return self._paired.draft(requests, self.memory)
        with self._rollback.preserving_state(requests):
            return self._paired.draft(requests, self.memory)

    def _run_batch(self, step: StepInput, fed: Tensor | None, output: StepOutput) -> None:
        started = Moment(self._pool.device)
        spans = [entry.span for entry in step.batch]
        if any(span.pieces for span in spans):
            assert self._blender is not None
            spans = self._blender.expand(spans)
        if fed is not None:
            assert not isinstance(self._model, Paired)
            logits = self._model.forward(spans, self.memory, fed=fed)
        else:
            tape = None if step.defer else self._rollback.prepare(step.batch)
            logits = self._model.forward(spans, self.memory, tape)
        output.broadcast_bytes = take_broadcast_bytes(self._target)
        if self._paired is not None:
            output.drafter_seconds = self._paired.drafter_seconds
        if self._world.rank != 0:
            self._sampled_ids = logits.new_empty(len(logits), dtype=torch.int64)
            return

        running = _Running(started, _sample(self._sort_rows(step, Work(logits, fed))))
        if step.defer:
            self._sampled_ids = running.samples.ids
            self._deferred.append(running)
        else:
            running.read(output)

    def _tokens_to_feed(self, batch: Sequence[BatchEntry]) -> Tensor | None:
        """Return the tokens that a batch's placeholders refer to, on every rank."""
        if not any(entry.span.has_placeholder for entry in batch):
            return None
        assert self._sampled_ids is not None
        return self._world.broadcast(self._sampled_ids, source=0)

    def _sort_rows(self, step: StepInput, work: Work) -> Work:
        """Add to `work` what each entry wants from its rows, and keep those that await a mask."""
        held: dict[int, range] = {}
        end = 0
        for sequence_id, span, use, _ in step.batch:
            if not span.logits:
                continue
            row = end
            end += span.logits
            if use is LogitsUse.SAMPLE:
                placeholder = int(span.tokens[0]) if span.has_placeholder else None
                sampler = self._samplers[sequence_id]
                choice = Choice(sequence_id, sampler, row, span.drafts, placeholder=placeholder)
                work.choices.append(choice)
            elif use is LogitsUse.SCORE:
                _, sampling, prompt = self._sequences[sequence_id]
                tokens = prompt[span.end + 1 - span.logits : span.end + 1]
                alternatives = sampling.prompt_logprobs or 0
                work.scorings.append(Scoring(sequence_id, row, tokens, alternatives))
            elif use is LogitsUse.HOLD:
                if sequence_id in step.masks:
                    work.choices.append(self._masked_choice(sequence_id, row, step.masks))
                    row += 1
                held[sequence_id] = range(row, end)
            elif not work.logits[row:end].max().isfinite():
                # Reading the logits also brings out any error that the device has not reported yet.
                raise WarmturnError(NOT_FINITE)
        self._hold(held, work.logits)
        return work

    def _hold(self, held: Mapping[int, range], logits: Tensor) -> None:
        """Keep these sequences' rows. A copy, or they would keep all the logits in memory."""
        numbers = [number for rows in held.values() for number in rows]
        if not numbers:
            return
        copies = iter(logits.index_select(0, upload([numbers], logits.device)[0]))
        for sequence_id, rows in held.items():
            self._held_logits[sequence_id] = deque(next(copies) for _ in rows)

    def _sample_held(self, step: StepInput, output: StepOutput) -> None:
        """Sample for the masks that have come after their batch."""
        in_batch = {entry.sequence_id for entry in step.batch}
        late = [sequence_id for sequence_id in step.masks if sequence_id not in in_batch]
        if not late or self._world.rank != 0:
            return
        work = Work(torch.stack([self._held_logits[sequence_id].popleft() for sequence_id in late]))
        for row, sequence_id in enumerate(late):
            work.choices.append(self._masked_choice(sequence_id, row, step.masks))
        _sample(work).read(output)

    def _masked_choice(self, sequence_id: int, row: int, masks: Mapping[int, bytes]) -> Choice:
        return Choice(sequence_id, self._samplers[sequence_id], row, mask=masks[sequence_id])


def _sample(work: Work) -> Samples:
    if work.logits.device.type in BATCHED_DEVICES:
        return BatchSamples(work)
    return RowSamples(work)
