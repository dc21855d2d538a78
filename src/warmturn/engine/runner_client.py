"""The step loop's side of `ModelRunner.execute`."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from warmturn.core.commands import Command
from warmturn.core.step import BatchEntry, DraftRoom, KeptTokens, NewSequence, StepInput, StepOutput
from warmturn.errors import RunnerError


class Runner(Protocol):
    """A `ModelRunner`, or what stands for those of several ranks."""

    def execute(self, step: StepInput) -> StepOutput: ...

    def collect(self) -> StepOutput: ...

    def close(self) -> None: ...


class RunnerClient:
    """Owns what the runner has not been told yet. That goes along with the next call."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._commands: list[Command] = []
        self._throttle_writes = False
        self._added: list[NewSequence] = []
        self._removed: list[int] = []

    def queue_commands(self, commands: list[Command], throttle_writes: bool) -> None:
        self._commands += commands
        self._throttle_writes = throttle_writes

    def add_sequence(self, sequence: NewSequence) -> None:
        self._added.append(sequence)

    def remove_sequence(self, sequence_id: int) -> None:
        self._removed.append(sequence_id)

    def execute(
        self,
        *,
        draft_requests: Sequence[DraftRoom] = (),
        batch: Sequence[BatchEntry] = (),
        masks: Mapping[int, bytes] | None = None,
        rollbacks: Mapping[int, KeptTokens] | None = None,
        defer: bool = False,
        back_up_at_stop: frozenset[int] = frozenset(),
    ) -> StepOutput:
        """Call the runner. Raise RunnerError if the model fails."""
        step = StepInput(
            commands=self._commands,
            throttle_writes=self._throttle_writes,
            added=self._added,
            removed=self._removed,
            draft_requests=draft_requests,
            batch=batch,
            defer=defer,
            back_up_at_stop=back_up_at_stop,
            masks=masks or {},
            rollbacks=rollbacks or {},
        )
        self._commands = []
        self._added = []
        self._removed = []
        return _unless_failed(self._runner.execute(step))

    def collect(self) -> StepOutput:
        """Wait for the oldest deferred batch. Raise RunnerError if it has failed."""
        return _unless_failed(self._runner.collect())

    def close(self) -> None:
        self._runner.close()


def _unless_failed(output: StepOutput) -> StepOutput:
    if output.failure is not None:
        raise RunnerError(output.failure)
    return output
