"""One request, as the scheduler tracks it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from warmturn.cache import Allocation, Phase
from warmturn.core.blend import without_tags
from warmturn.core.images import Features
from warmturn.core.request import Prompt
from warmturn.core.spec import Tokens
from warmturn.core.tokens import TokenBuffer


class SequenceStatus(Enum):
    WAITING = auto()  # in the queue: it is new, or has been preempted
    RUNNING = auto()  # it has a slot and pages, though its hit may still be loading
    FINISHED = auto()


class InFlight(NamedTuple):
    """A sequence's part of the step that is running while the next one is planned."""

    end: int  # the position that it reaches
    placeholder: int | None  # for the token that it samples, if it samples one


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """Owns a request's tokens, its limit, its place in the queue, its slot and its status.

    `Scheduler` writes the fields. Whoever samples the next token calls `append`. All that the cache
    holds for the sequence, including how far it has been computed, is in `allocation`.
    """

    id: int
    prompt: Prompt
    tokens: TokenBuffer  # the prompt, and the reply so far
    allocation: Allocation
    max_length: int  # the reply ends when the sequence is this long
    is_idle_work: bool  # it is the engine's own, and no client's request
    arrived_at: float
    queue_time: float  # the queue is sorted by this. It is the arrival time, unless adjusted.
    status: SequenceStatus = SequenceStatus.WAITING
    slot: int | None = None  # for its recurrent state, while it is RUNNING
    max_span: int | None = None  # set once a longer span of it has made a forward pass fail
    in_flight: InFlight | None = None  # set only within `Scheduler.schedule_ahead`
    # `blending.py` writes these. If its prompt is blended: by index, the chunks that it waits for
    # or holds. If it is such a chunk: the sequence that needs it.
    chunks: dict[int, "Sequence"] = field(default_factory=dict)
    owner: "Sequence | None" = None
    # By index in `prompt.images`: the features of those that it is about to compute, once they are
    # ready. The engine's `ImageFeeder` writes this.
    features: dict[int, Features] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.tokens.length

    @property
    def uncomputed(self) -> int:
        """How many of its tokens the model has not seen. It is 0 until the next one is sampled."""
        return self.tokens.length - self.allocation.position

    @property
    def planned(self) -> int:
        """The position at which its next span starts."""
        return self.allocation.position if self.in_flight is None else self.in_flight.end

    @property
    def unplanned(self) -> int:
        """Like `uncomputed`, but as it will be after the step in flight, if the reply goes on."""
        if self.in_flight is None:
            return self.tokens.length - self.allocation.position
        if self.in_flight.placeholder is None:
            return self.tokens.length - self.in_flight.end
        return 1 if self.tokens.length + 1 < self.max_length else 0

    @property
    def is_full(self) -> bool:
        """Whether it may get no more tokens."""
        return self.tokens.length >= self.max_length

    @property
    def is_scoring(self) -> bool:
        """Whether its next logits are for the log probabilities of its prompt."""
        return self.allocation.unscored is not None

    @property
    def is_ready(self) -> bool:
        """Whether its state is on the device, so that the model can run it."""
        return self.allocation.phase is Phase.READY

    @property
    def is_decoding(self) -> bool:
        return self.unplanned == 1 and self.is_ready

    def model_tokens(self, start: int, end: int) -> Tokens:
        """Return some of its tokens as the model reads them. The cache's may have tags."""
        if self.in_flight is not None and self.in_flight.placeholder is not None:
            return np.array([self.in_flight.placeholder], np.int32)
        tokens = self.tokens.ids[start:end]
        untagged = self.prompt.untagged
        if untagged is not None and start < len(untagged):
            return np.concatenate((untagged[start:end], tokens[len(untagged) - start :]))
        return tokens if self.prompt.blend is None else without_tags(tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
