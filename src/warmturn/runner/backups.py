"""Keeps the recurrent state from before a step that was planned ahead. See `engine/overlap.py`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from warmturn.core.step import NewSequence, StepInput
from warmturn.ops.backend import Backend
from warmturn.ops.batch import fill_in
from warmturn.ops.cuda.slots import CopySlots, choose_copy, copy_all
from warmturn.ops.uploads import upload
from warmturn.store.device_pool import DevicePool

_NO_TOKEN = 2**32


class Backups:
    """Owns the choice of kernel, which it makes at the start so that no step compiles it."""

    def __init__(self, pool: DevicePool, backend: Backend) -> None:
        self._slots = pool.slots
        self._copy: CopySlots = _copy_wanted if pool.device.type == "cpu" else copy_all
        chooser = getattr(backend, "chooser", None)  # only the back end with Triton has one
        if chooser is not None and pool.layout.slot_bytes and pool.device.type != "cpu":
            self._copy = choose_copy(chooser, pool.layout.slot_bytes // 4, pool.device)

    def take(
        self, step: StepInput, sequences: Mapping[int, NewSequence], fed: Tensor | None
    ) -> None:
        """Back up the slots of a deferred batch. `fed` resolves its placeholders."""
        entries = [entry for entry in step.batch if entry.backup_slot is not None]
        if not entries:
            return
        # Each row has an entry's token, and then those that call for a backup. If any does, that
        # is the entry's own again.
        rows = []
        for sequence_id, span, _, _ in entries:
            token = int(span.tokens[0])
            if sequence_id in step.back_up_at_stop:
                # A request may name any number as a stop token, even one that no tensor can hold.
                stops = sequences[sequence_id].sampling.stop_tokens
                rows.append([token, *(stop for stop in stops if 0 <= stop < _NO_TOKEN)])
            else:
                rows.append([token, token])
        table = np.full((len(rows), max(map(len, rows))), _NO_TOKEN, np.int64)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row
        slots = [entry.span.slot for entry in entries]
        sources, on_device = upload([slots, table], self._slots.device)
        if fed is not None:
            on_device = fill_in(on_device, fed)
        wanted = (on_device[:, :1] == on_device[:, 1:]).any(1)
        first_target = entries[0].backup_slot
        assert first_target is not None
        self._copy(self._slots.view(torch.int32), sources, wanted, first_target)


def _copy_wanted(slots: Tensor, sources: Tensor, wanted: Tensor, first_target: int) -> None:
    """A `CopySlots` for a CPU, where the host can look at `wanted`."""
    for index in wanted.nonzero().flatten().tolist():
        slots[first_target + index] = slots[int(sources[index])]
