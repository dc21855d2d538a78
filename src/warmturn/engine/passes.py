"""Runs one forward pass, and hands out its tokens."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from warmturn.cache import CacheManager
from warmturn.core.step import BatchEntry, Capture, LogitsUse, StepOutput
from warmturn.engine.drafting.speculator import Speculator
from warmturn.engine.failures import HealthProbe
from warmturn.engine.replies import Replies
from warmturn.engine.runner_client import RunnerClient
from warmturn.errors import CommandError
from warmturn.scheduler import Scheduled, Sequence


class Pass(NamedTuple):
    """One forward pass of a step."""

    batch: list[Scheduled]  # with the drafts that stand, or if it failed, with all that it tried
    error: Exception | None = None


class Passes:
    """Takes a batch to the runner, and its results to the replies. It owns nothing."""

    def __init__(
        self,
        cache: CacheManager,
        runner: RunnerClient,
        replies: Replies,
        probe: HealthProbe,
        speculator: Speculator | None,
    ) -> None:
        self._cache = cache
        self._runner = runner
        self._replies = replies
        self._probe = probe
        self._speculator = speculator

    def run(self, batch: list[Scheduled]) -> Pass:
        """Run a pass from its start to its end."""
        speculator = self._speculator
        boundaries: dict[Sequence, int] = {}
        captures: dict[Sequence, Capture] = {}
        try:
            if batch[0].sequence is self._probe.sequence:
                self._count(self._runner.execute(batch=[self._probe.entry(batch[0].span)]))
                self._probe.passed(batch[0].span.end)
            elif speculator is not None and speculator.is_planned:
                batch = speculator.add_drafts(batch)
                output = self._forward(batch, speculator.backup_slots)
                accepted = self._replies.deliver(batch, output)
                boundaries = self._replies.take_call_boundaries()
                batch, captures = speculator.drop_rejected(
                    batch, accepted, boundaries, output.drafter_seconds
                )
            else:
                boundaries = self._deliver(batch, self._forward(batch, {}))
        except CommandError:
            raise  # the cache and the device no longer agree, so the engine must stop
        except Exception as error:
            self._replies.take_call_boundaries()  # the state at those is not reliable
            return Pass(batch, error)
        self.save_call_boundaries(boundaries, captures)
        return Pass(batch)

    def start(
        self, batch: list[Scheduled], backup_slots: Mapping[Sequence, int], at_stop: frozenset[int]
    ) -> None:
        """Give the device a pass, and do not wait. `at_stop` is `StepInput.back_up_at_stop`."""
        entries = self._entries(batch, backup_slots)
        masks = self._replies.ready_masks(batch)
        output = self._runner.execute(
            batch=entries, masks=masks, defer=True, back_up_at_stop=at_stop
        )
        self._count(output)

    def finish(self, batch: list[Scheduled]) -> dict[Sequence, int]:
        """Wait for the oldest started pass, and deliver it. Return the call boundaries in it."""
        return self._deliver(batch, self._runner.collect())

    def save_call_boundaries(
        self, boundaries: Mapping[Sequence, int], captures: Mapping[Sequence, Capture]
    ) -> None:
        """Have the cache keep the state before these tokens, which have just been sampled.

        That recurrent state is in the sequence's own slot, unless it has one of the `captures`.
        """
        for sequence, position in boundaries.items():
            assert sequence.slot is not None
            capture = captures.get(sequence, Capture(position, sequence.slot))
            self._cache.save_call_boundary(sequence.allocation, capture, time.monotonic())

    def _forward(self, batch: list[Scheduled], backup_slots: Mapping[Sequence, int]) -> StepOutput:
        entries = self._entries(batch, backup_slots)
        output = self._runner.execute(batch=entries, masks=self._replies.ready_masks(batch))
        self._count(output)
        return output

    def _count(self, output: StepOutput) -> None:
        self._cache.ledger.broadcast.update(output.broadcast_bytes)

    def _entries(
        self, batch: list[Scheduled], backup_slots: Mapping[Sequence, int]
    ) -> list[BatchEntry]:
        entries = []
        for sequence, span, _ in batch:
            use = self._replies.expect_logits(sequence, span) if span.logits else LogitsUse.SAMPLE
            entries.append(BatchEntry(sequence.id, span, use, backup_slots.get(sequence)))
        return entries

    def _deliver(self, batch: list[Scheduled], output: StepOutput) -> dict[Sequence, int]:
        """Hand out the tokens of a pass without drafts. Return the call boundaries among them."""
        self._replies.deliver(batch, output)
        self._cache.ledger.speculation.following_seconds += output.drafter_seconds
        if not any(item.span.pieces for item in batch):
            ranges = [(item.span.start, item.span.end) for item in batch]
            self._cache.observe_prefill(ranges, output.seconds)
        return self._replies.take_call_boundaries()
