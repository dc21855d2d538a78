"""Keeps the buffers of `use_replayssm` in step with the commands that read and write slots.

A forward pass needs no such care: a scan itself flushes the buffers of the slots that it writes.
"""

from collections.abc import Sequence

import torch

from warmturn.core.commands import Command, RestoreState, SaveState
from warmturn.core.layout import Layout
from warmturn.core.scan_buffers import buffer_parts
from warmturn.core.spec import StateSpec
from warmturn.errors import ConfigError
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.settings import Settings


def require_scans(spec: StateSpec) -> None:
    if not buffer_parts(spec):
        raise ConfigError(
            "use_replayssm is set, but this model has no Mamba-2 or delta net layers, whose state "
            "it would write less often: leave it out"
        )


def layout_for(spec: StateSpec, page_tokens: int, settings: Settings) -> Layout:
    """Return the layout of a model's state, with buffers for its scans if the settings ask."""
    if settings.use_replayssm:
        require_scans(spec)
    return Layout(spec, page_tokens, buffers_scans=settings.use_replayssm)


class ScanBuffers:
    """Flushes a slot's buffers before a snapshot of it, and empties them for a restore into it."""

    def __init__(self, backend: Backend, memory: Memory, device: torch.device) -> None:
        self._backend = backend
        self._memory = memory
        self._device = device
        self._buffers = list(memory.scan_buffers.values())
        for buffer in self._buffers:
            buffer.counts.zero_()
        if self._buffers:
            self._flush([0])  # this changes nothing, but a kernel is then compiled at the start

    def prepare_for(self, commands: Sequence[Command]) -> None:
        """Call this just before the commands are carried out."""
        if not self._buffers:
            return
        saved = {command.slot for command in commands if isinstance(command, SaveState)}
        restored = {command.slot for command in commands if isinstance(command, RestoreState)}
        # A slot may have both, in either order. No command fills a buffer, so it stays empty.
        if saved:
            self._flush(sorted(saved))
        for slot in restored - saved:
            for buffer in self._buffers:
                buffer.counts[slot].zero_()

    @torch.inference_mode()
    def _flush(self, slots: list[int]) -> None:
        indices = Batch((), self._memory, self._device).indices(slots)
        for buffer in self._buffers:
            self._backend.flush_scan(buffer, indices)
