"""A target model and the drafter that it carries along, as one model with one state.

The drafter's parts are more parts of every resume point, so they are stored, moved and restored
with the rest. For that, the drafter takes in every token that the target does.
"""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from warmturn.core.spec import StateClass, StateSpec
from warmturn.core.step import Span
from warmturn.models.model import Model
from warmturn.ops.batch import Batch, Redo
from warmturn.ops.memory import Memory

_FIRST_LAYER = 10_000  # the drafter's layers are numbered from here


class Helper(Protocol):
    """A drafter with state. Its batches have a memory in which its own layers count from 0."""

    spec: StateSpec
    fingerprint: str
    weight_bytes: int
    disturbs_state: bool

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        """Take in the tokens that the target has, given the target's last hidden states."""

    def guess(self, batch: Batch, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Logits after one more token of each span, and what the next guess needs of this one."""


class DraftModel:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.spec, self.fingerprint = model.spec, model.fingerprint
        self.weight_bytes = model.weight_bytes
        self.disturbs_state = bool(model.spec.of(StateClass.RECURRENT))

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        self._run(batch, 0)

    def guess(self, batch: Batch, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self._run(batch, 1), None

    def _run(self, batch: Batch, logits: int) -> Tensor:
        last = self._model.vocab_size - 1  # the target's embedding may have more padding
        spans = [replace(s, tokens=np.minimum(s.tokens, last), logits=logits) for s in batch.spans]
        return self._model.forward(spans, batch.memory, batch.tape)


class Paired:
    def __init__(self, target: Model, helper: Helper) -> None:
        self.target, self.helper = target, helper
        parts = (replace(part, layer=part.layer + _FIRST_LAYER) for part in helper.spec.parts)
        window = max(target.spec.window, helper.spec.window)
        self.spec = replace(target.spec, parts=(*target.spec.parts, *parts), window=window)
        self.fingerprint = hashlib.sha256(
            f"{target.fingerprint}+{helper.fingerprint}".encode()
        ).hexdigest()
        self.weight_bytes = target.weight_bytes + helper.weight_bytes
        self.device, self.dtype, self.cost = target.device, target.dtype, target.cost
        self.vocab_size, self.context_length = target.vocab_size, target.context_length
        self.backend = target.backend
        self.following = 0.0  # seconds that the drafter took of the last forward
        self._memories: tuple[Memory, Memory] | None = None

    @property
    def drafter_share(self) -> dict[StateClass, float]:
        """How much of each class's bytes is the drafter's."""
        sizes = {kind: self.spec.nbytes(kind) for kind in StateClass}
        return {kind: self.helper.spec.nbytes(kind) / size for kind, size in sizes.items() if size}

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[Span], memory: Memory, tape: list[Redo] | None = None
    ) -> Tensor:
        batch = Batch(spans, memory, self.device, tape)
        logits, started = self.target.run(batch), time.monotonic()
        own: list[Redo] = []
        self.helper.follow(self._batch(spans, memory, None if tape is None else own), batch.hidden)

        def redo(again: Batch, rows: Tensor) -> None:
            theirs = self._batch(again.spans, again.memory)
            for each in own:
                each(theirs, rows)

        if tape is not None:
            tape.append(redo)
        self.following = time.monotonic() - started
        return logits

    @torch.inference_mode()
    def draft(self, asked: Sequence[tuple[Span, int]], memory: Memory) -> list[list[int]]:
        """The drafter's likeliest tokens after each one-token span. It writes KV past them."""
        order = sorted(range(len(asked)), key=lambda index: -asked[index][1])
        spans, carried = [asked[index][0] for index in order], None
        drafts: list[list[int]] = [[] for _ in asked]
        for made in range(asked[order[0]][1]):
            spans = spans[: sum(count > made for _, count in asked)]
            carried = None if carried is None else carried[: len(spans)]
            logits, carried = self.helper.guess(self._batch(spans, memory), carried)
            tokens = logits[:, : self.vocab_size].argmax(-1).tolist()
            for index, token in zip(order, tokens, strict=False):
                drafts[index].append(token)
            spans = [
                replace(span, start=span.end, tokens=np.array([token], np.int32))
                for span, token in zip(spans, tokens, strict=True)
            ]
        return drafts

    def _batch(
        self, spans: Sequence[Span], memory: Memory, tape: list[Redo] | None = None
    ) -> Batch:
        if self._memories is None or self._memories[0] is not memory:
            keys = {
                (part.layer, part.name): (part.layer + _FIRST_LAYER, part.name)
                for part in self.helper.spec.parts
            }
            tensors = {own: memory.tensors[key] for own, key in keys.items()}
            columns = {
                own: memory.columns[key] for own, key in keys.items() if key in memory.columns
            }
            self._memories = memory, replace(memory, tensors=tensors, columns=columns)
        return Batch(spans, self._memories[1], self.device, tape)
