"""Does one step's work on the device."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from warmturn.core.commands import Answer
from warmturn.core.request import Token
from warmturn.core.step import BatchEntry, DraftRoom, LogitsUse, NewSequence, StepInput, StepOutput
from warmturn.errors import CommandError, WarmturnError, describe
from warmturn.models import Model
from warmturn.ops.memory import Memory
from warmturn.runner.blending import BlendRunner
from warmturn.runner.sampler import NOT_FINITE, Sampler
from warmturn.runner.scoring import score
from warmturn.runner.speculation.paired import Paired
from warmturn.runner.speculation.rollback import Rollback
from warmturn.store.device_pool import DevicePool
from warmturn.store.executor import CommandExecutor
from warmturn.store.tier import Tier

log = logging.getLogger(__name__)


class ModelRunner:
    """Owns the model, its draft network, the device pool, the lower tiers and the samplers.

    It knows sequences only by id, and decides nothing about what runs or what is cached.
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
        self._pool = pool
        self._memory = Memory(pool.layout.page_tokens, pool.tensors, pool.columns)
        self._executor = CommandExecutor(pool, tiers, report)
        self._rollback = Rollback(pool, self._memory)
        self._blender = None if isinstance(model, Paired) else BlendRunner(model, self._memory)
        self._sequences: dict[int, NewSequence] = {}  # by id
        self._samplers: dict[int, Sampler] = {}  # by sequence id
        # By sequence id: the rows of logits that wait for a grammar's masks.
        self._held_logits: dict[int, deque[Tensor]] = {}

    def execute(self, step: StepInput) -> StepOutput:
        """Do the parts of `step`, in order.

        An error from the model is returned, since the engine can retry the spans. An error from a
        command raises CommandError, since the cache and the device then no longer agree.
        """
        if not step.masks and not step.rollbacks:
            self._rollback.forget()  # the step that the last batch belonged to is over
        try:
            self._executor.execute(step.commands)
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
                self._run_batch(step.batch, output)
            self._sample_held(step.masks, output)
            if step.rollbacks:
                self._rollback.roll_back(step.rollbacks)
        except Exception as error:
            log.exception("a forward pass failed")
            self._rollback.forget()  # the tape holds tensors, and memory may be what ran out
            return StepOutput(failure=describe(error))
        return output

    def close(self) -> None:
        self._executor.close()

    def _draft(self, requests: Sequence[DraftRoom]) -> list[list[int]]:
        assert self._paired is not None
        asked = [(request.span, request.drafts) for request in requests]
        if not self._paired.drafter.disturbs_state:
            return self._paired.draft(asked, self._memory)
        with self._rollback.preserving_state(requests):
            return self._paired.draft(asked, self._memory)

    def _run_batch(self, batch: Sequence[BatchEntry], output: StepOutput) -> None:
        started = time.monotonic()
        spans = [entry.span for entry in batch]
        if any(span.pieces for span in spans):
            assert self._blender is not None
            spans = self._blender.expand(spans)
        tape = self._rollback.prepare(batch)
        logits = self._model.forward(spans, self._memory, tape)
        first = 0
        for entry in batch:
            if not entry.span.logits:
                continue
            rows = logits[first : first + entry.span.logits]
            first += entry.span.logits
            if entry.use is LogitsUse.SAMPLE:
                self._sample(entry, rows, output)
            elif entry.use is LogitsUse.SCORE:
                self._score(entry, rows, output)
            elif entry.use is LogitsUse.HOLD:
                # A copy, or these rows would keep the whole batch's logits in memory.
                self._held_logits[entry.sequence_id] = deque(rows.clone())
                rows[0, 0].item()  # wait for the device as sampling does, so that `seconds` is true
            elif not rows.max().isfinite():
                # Reading the logits also brings out any error that the device has not reported yet.
                raise WarmturnError(NOT_FINITE)
        output.seconds = time.monotonic() - started
        if self._paired is not None:
            output.drafter_seconds = self._paired.drafter_seconds

    def _sample(self, entry: BatchEntry, rows: Tensor, output: StepOutput) -> None:
        """Choose a token from each row, up to the first one that differs from its draft."""
        for row, draft in enumerate([*entry.span.drafts, None]):
            token = self._choose(entry.sequence_id, rows[row], None, output)
            if token is None or token.id != draft:
                return

    def _score(self, entry: BatchEntry, rows: Tensor, output: StepOutput) -> None:
        """Score the prompt's token after each row. An error here fails that sequence alone."""
        sequence_id, sampling, prompt = self._sequences[entry.sequence_id]
        end = entry.span.end + 1
        tokens = prompt[end - len(rows) : end]
        try:
            output.tokens[sequence_id] = score(rows, tokens, sampling.prompt_logprobs or 0)
        except Exception as error:
            log.exception("scoring failed")
            output.sampling_errors[sequence_id] = describe(error)

    def _sample_held(self, masks: Mapping[int, bytes], output: StepOutput) -> None:
        for sequence_id, mask in masks.items():
            self._choose(sequence_id, self._held_logits[sequence_id].popleft(), mask, output)

    def _choose(
        self, sequence_id: int, logits: Tensor, mask: bytes | None, output: StepOutput
    ) -> Token | None:
        """Add a sequence's next token to `output`. An error here fails that sequence alone."""
        try:
            token = self._samplers[sequence_id].choose(logits, mask)
        except Exception as error:
            log.exception("sampling failed")
            output.sampling_errors[sequence_id] = describe(error)
            return None
        output.tokens.setdefault(sequence_id, []).append(token)
        return token
