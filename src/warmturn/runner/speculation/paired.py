"""A target model and its draft network, run as one model with one state.

The draft network's state is added to the target's `StateSpec`, so it is cached, moved and restored
with the rest. For that to work, the draft network reads every token that the target does.
"""

import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from warmturn.core.spec import StateClass, StateSpec
from warmturn.core.step import DraftRoom, Span
from warmturn.models.drafters.base import TrainedDrafter
from warmturn.models.drafters.vocabulary import Guess
from warmturn.models.layer_split.histories import in_memory
from warmturn.models.model import Model
from warmturn.ops.batch import Batch, Redo
from warmturn.ops.memory import Memory

# The draft network's layers are numbered from here. Stored state depends on it.
_FIRST_LAYER = 10_000


class DraftNetwork(Protocol):
    """A drafter with weights and state. In its batches' memory, its own layers count from 0."""

    spec: StateSpec
    fingerprint: str
    weight_bytes: int
    mapped_bytes: int
    # Whether `guess` changes recurrent state, which must then be restored.
    disturbs_state: bool

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        """Read the tokens that the target has just run, given the target's last hidden states."""

    def guess(self, batch: Batch, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the logits after each span's one token, and `carried` for the next guess."""


class DraftModel:
    """A smaller model with the same tokenizer, as a draft network."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.backend = model.backend
        self.spec = model.spec
        self.fingerprint = model.fingerprint
        self.weight_bytes = model.weight_bytes
        self.mapped_bytes = model.mapped_bytes
        self.disturbs_state = bool(model.spec.of(StateClass.RECURRENT))

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        self._run(batch, 0)

    def guess(self, batch: Batch, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self._run(batch, 1), None

    def _run(self, batch: Batch, logits: int) -> Tensor:
        last = self._model.vocab_size - 1  # the target's embedding may have more padding
        spans = [
            # It has no use for the target's features, and reads an image's tokens as text.
            replace(
                span, tokens=np.minimum(span.tokens, last), logits=logits, images=(), rotary_shift=0
            )
            for span in batch.spans
        ]
        return self._model.forward(spans, batch.memory, batch.tape)


class Paired:
    """Has the attributes and the `forward` of a `Model`, and can also draft."""

    def __init__(self, target: Model, drafter: DraftNetwork | TrainedDrafter) -> None:
        self.target = target
        self.drafter = drafter
        parts = (replace(part, layer=part.layer + _FIRST_LAYER) for part in drafter.spec.parts)
        window = max(target.spec.window, drafter.spec.window)
        self.spec = replace(target.spec, parts=(*target.spec.parts, *parts), window=window)
        self.fingerprint = hashlib.sha256(
            f"{target.fingerprint}+{drafter.fingerprint}".encode()
        ).hexdigest()
        self.weight_bytes = target.weight_bytes + drafter.weight_bytes
        self.mapped_bytes = target.mapped_bytes + drafter.mapped_bytes
        self.device = target.device
        self.dtype = target.dtype
        self.cost = target.cost
        self.vocab_size = target.vocab_size
        self.context_length = target.context_length
        self.backend = target.backend
        self.backends = [target.backend]  # a prediction head shares the target's
        if isinstance(drafter, DraftModel | TrainedDrafter):
            self.backends.append(drafter.backend)
        self.knows_confidence = False  # whether `draft` heeds a room's `least_confidence`
        # `TrainedDrafter` describes these two.
        self.most_drafts = sys.maxsize
        self.least_room = 0
        if isinstance(drafter, TrainedDrafter):
            self.knows_confidence = True
            self.most_drafts = drafter.most_drafts
            self.least_room = drafter.least_room
        self.ranks = target.ranks
        self.drafter_seconds = 0.0  # the draft network's part of the last forward pass
        # The last memory that was passed in, and the draft network's view of it.
        self._memories: tuple[Memory, Memory] | None = None

    @property
    def drafter_fraction(self) -> dict[StateClass, float]:
        """The fraction of each class's bytes that belongs to the draft network."""
        sizes = {kind: self.spec.nbytes(kind) for kind in StateClass}
        return {kind: self.drafter.spec.nbytes(kind) / size for kind, size in sizes.items() if size}

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[Span], memory: Memory, tape: list[Redo] | None = None
    ) -> Tensor:
        batch = Batch(spans, memory, self.device, tape)
        logits = self.backend.step(batch, self.target.run)
        started = time.monotonic()
        if isinstance(self.drafter, TrainedDrafter):
            # It has no recurrent state to redo, and can use the tables that the target's pass made.
            self.drafter.follow(in_memory(batch, self._own_memory(memory)), batch.hidden)
        else:
            self._follow(batch)
        self.drafter_seconds = time.monotonic() - started
        return logits

    def _follow(self, batch: Batch) -> None:
        """Have a `DraftNetwork` read the batch, and put its updates on the batch's tape."""
        tape = batch.tape
        drafter_tape: list[Redo] = []
        own = self._batch(batch.spans, batch.memory, None if tape is None else drafter_tape)
        self.drafter.follow(own, batch.hidden)

        def redo(accepted: Batch, rows: Tensor) -> None:
            in_drafter_memory = self._batch(accepted.spans, accepted.memory)
            for redo_layer in drafter_tape:
                redo_layer(in_drafter_memory, rows)

        if tape is not None:
            tape.append(redo)

    @torch.inference_mode()
    def draft(self, rooms: Sequence[DraftRoom], memory: Memory) -> list[list[int]]:
        """Return up to so many greedy drafts for each room. This writes KV past the spans."""
        # With the most drafts first, each round's spans are a prefix of the last round's.
        order = sorted(range(len(rooms)), key=lambda index: -rooms[index].drafts)
        most = min(rooms[order[0]].drafts, self.most_drafts)
        rounds = [sum(room.drafts > made for room in rooms) for made in range(most)]
        spans = [rooms[index].span for index in order]
        if isinstance(self.drafter, TrainedDrafter):
            guesses = self.drafter.guesses(self._batch(spans, memory), rounds)
        else:
            guesses = self._guesses(self.drafter, spans, rounds, memory)

        drafts: list[list[int]] = [[] for _ in rooms]
        confidences = dict.fromkeys(order, 1.0)  # in all of its drafts, for each that goes on
        for guess in guesses:
            for row, index in enumerate(order[: len(guess.tokens)]):
                if index not in confidences:
                    continue
                drafts[index].append(guess.tokens[row])
                confidences[index] *= guess.confidences[row]
                is_full = len(drafts[index]) == rooms[index].drafts
                if is_full or confidences[index] < rooms[index].least_confidence:
                    del confidences[index]
            if not confidences:
                break
        return drafts

    def _guesses(
        self, network: DraftNetwork, spans: list[Span], rounds: Sequence[int], memory: Memory
    ) -> Iterator[Guess]:
        """Do for a `DraftNetwork` what `TrainedDrafter.guesses` does. It is never unsure."""
        carried = None
        for count in rounds:
            spans = spans[:count]
            carried = None if carried is None else carried[:count]
            logits, carried = network.guess(self._batch(spans, memory), carried)
            best = logits[:, : self.vocab_size].argmax(-1)
            # Ranks that each compute the whole draft might round it differently, and then disagree.
            tokens = self.ranks.world.broadcast(best, 0).tolist()
            yield Guess(tokens, [1.0] * count, logits)
            spans = [
                replace(span, start=span.end, tokens=np.array([token], np.int32))
                for span, token in zip(spans, tokens, strict=True)
            ]

    def _batch(
        self, spans: Sequence[Span], memory: Memory, tape: list[Redo] | None = None
    ) -> Batch:
        return Batch(spans, self._own_memory(memory), self.device, tape)

    def _own_memory(self, memory: Memory) -> Memory:
        """Return the draft network's view of the memory, in which its layers count from 0."""
        if self._memories is None or self._memories[0] is not memory:
            keys = {
                (part.layer, part.name): (part.layer + _FIRST_LAYER, part.name)
                for part in self.drafter.spec.parts
            }
            tensors = {own: memory.tensors[key] for own, key in keys.items()}
            columns = {
                own: memory.columns[key] for own, key in keys.items() if key in memory.columns
            }
            self._memories = memory, replace(memory, tensors=tensors, columns=columns)
        return self._memories[1]


def approximations_of(model: Model | Paired) -> tuple[str, ...]:
    """Return the ways in which a model's replies are approximate. Drafts never change a reply."""
    target = model.target if isinstance(model, Paired) else model
    return target.spec.approximations
