"""Takes rejected drafts out of recurrent state.

KV needs no rollback, because KV past a sequence's position is never read. Recurrent state is
updated in place. So it is backed up before a forward pass with drafts, and the pass records each
recurrent layer's inputs on a tape. A rollback restores the backup, and replays the accepted tokens
from the tape, without running the rest of the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from warmturn.core.step import BatchEntry, DraftRoom, KeptTokens
from warmturn.ops.batch import Batch, Redo
from warmturn.ops.memory import Memory
from warmturn.store.device_pool import DevicePool


class Rollback:
    """Owns the last batch with drafts, and its tape, until that step is over."""

    def __init__(self, pool: DevicePool, memory: Memory) -> None:
        self._pool = pool
        self._memory = memory
        self._batch: Sequence[BatchEntry] = ()
        self._tape: list[Redo] = []

    def prepare(self, batch: Sequence[BatchEntry]) -> list[Redo] | None:
        """Back up the state of the spans with drafts. Return the tape, or None if none has any."""
        self.forget()
        for entry in batch:
            if entry.backup_slot is not None:
                self._pool.copy_slot(entry.span.slot, entry.backup_slot)
                self._batch = batch
        return self._tape if self._batch else None

    def forget(self) -> None:
        self._batch = ()
        self._tape = []

    @torch.inference_mode()
    def roll_back(self, kept_tokens: Mapping[int, KeptTokens]) -> None:
        """Leave these sequences as if their spans in the last batch had had so many tokens."""
        spans = []
        rows: list[int] = []  # of the kept tokens, among all tokens of the last batch
        first_row = 0
        for sequence_id, span, _, backup_slot in self._batch:
            if sequence_id in kept_tokens:
                assert backup_slot is not None
                kept, captures = kept_tokens[sequence_id]
                self._pool.copy_slot(backup_slot, span.slot)
                spans.append(replace(span, tokens=span.tokens[:kept], captures=captures))
                rows += range(first_row, first_row + kept)
            first_row += len(span.tokens)
        batch = Batch(spans, self._memory, self._pool.device)
        indices = batch.indices(rows)
        for redo in self._tape:
            redo(batch, indices)

    @contextmanager
    def preserving_state(self, requests: Sequence[DraftRoom]) -> Iterator[None]:
        """Undo what a draft network with recurrent state does to it while drafting."""
        slots = [(span.slot, backup) for span, _, backup, _ in requests if backup is not None]
        for slot, backup in slots:
            self._pool.copy_slot(slot, backup)
        yield
        for slot, backup in slots:
            self._pool.copy_slot(backup, slot)
