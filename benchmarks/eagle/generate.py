"""Has the model write conversations, and records its hidden states and its likeliest tokens."""

from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.eagle.conversations import MOST_TOKENS, Author, Conversation
from warmturn.core.step import Span
from warmturn.models import Model
from warmturn.models.taps import tap_layers
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory

LABELS = 16  # how many of the likeliest next tokens are recorded, and sampled from
_LANES = 48
_PAGE_TOKENS = 256
_PAGES = MOST_TOKENS // _PAGE_TOKENS
_LOOP_TOKENS = 12  # a turn ends when it has written the same run of this length three times


class _Lane:
    """One row of the batch. It owns some pages of KV, and the record of its conversation."""

    def __init__(self, index: int, width: int) -> None:
        self._pages = np.arange(index * _PAGES, (index + 1) * _PAGES, dtype=np.int64)[:, None]
        self.tokens: list[int] = []
        self.computed = 0
        self.states = torch.zeros(MOST_TOKENS, width, dtype=torch.float16)
        self.labels = torch.zeros(MOST_TOKENS, LABELS, dtype=torch.int32)
        self.chances = torch.zeros(MOST_TOKENS, LABELS, dtype=torch.float16)

    def begin(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self.turn = next(conversation)
        # The last conversation's system prompt is often this one's too.
        same = map(eq, self.tokens[: self.computed], self.turn.tokens[:-1])
        self.computed = sum(takewhile(bool, same))
        self.tokens = list(self.turn.tokens)
        self._written: list[int] = []
        self.chances.zero_()

    def span(self) -> Span:
        tokens = np.array(self.tokens[self.computed :], dtype=np.int32)
        return Span(self.computed, tokens, 1, 0, self._pages, self._pages[:0], 0)

    def advance(self, token: int, ends_turn: bool) -> bool:
        """Add a sampled token, and return whether the conversation goes on."""
        self.computed = len(self.tokens)
        if not ends_turn:
            self.tokens.append(token)
            self._written.append(token)
        if ends_turn or len(self._written) == self.turn.limit or _loops(self._written):
            try:
                self.turn = self._conversation.send(self._written)
            except StopIteration:
                return False
            self.tokens += self.turn.tokens
            self._written = []
        return len(self.tokens) <= MOST_TOKENS

    def record(self) -> dict[str, Tensor]:
        count = self.computed
        return {
            "lengths": torch.tensor([count]),
            "tokens": torch.tensor(self.tokens[:count]),
            "states": self.states[:count].clone(),
            "labels": self.labels[:count].clone(),
            "chances": self.chances[:count].clone(),
        }


def _loops(tokens: list[int]) -> bool:
    last = tokens[-_LOOP_TOKENS:]
    ends = [end for end, token in enumerate(tokens, 1) if token == last[-1]]
    return sum(tokens[max(end - _LOOP_TOKENS, 0) : end] == last for end in ends) >= 3


class Writer:
    """Decodes many conversations at once, without an engine. It owns their KV."""

    def __init__(self, model: Model, tokenizer: Any, layers: list[int]) -> None:
        """`layers` are those whose inputs are recorded. The model must have only full KV."""
        tap_layers(model, layers)
        self._model = model
        self._tokenizer = tokenizer
        self._taps = len(layers)
        self._config: Any = model.network.config
        tensors = {
            (part.layer, part.name): torch.zeros(
                _LANES * MOST_TOKENS, *part.shape, dtype=getattr(torch, part.dtype)
            )
            for part in model.spec.parts
        }
        self._memory = Memory(_PAGE_TOKENS, tensors, dict.fromkeys(tensors, 0))

    @torch.inference_mode()
    def write(self, count: int, seed: int) -> dict[str, Tensor]:
        """Return the records of `count` conversations, end to end."""
        author = Author(self._tokenizer, seed)
        generator = torch.Generator().manual_seed(seed)
        width = self._taps * self._config.hidden_size
        lanes = [_Lane(index, width) for index in range(min(_LANES, count))]
        for lane in lanes:
            lane.begin(author.conversation())
        records = []
        waiting = count - len(lanes)
        while lanes:
            for lane in self._step(lanes, generator):
                records.append(lane.record())
                if waiting:
                    lane.begin(author.conversation())
                    waiting -= 1
                else:
                    lanes.remove(lane)
        return {name: torch.cat([record[name] for record in records]) for name in records[0]}

    def _step(self, lanes: list[_Lane], generator: torch.Generator) -> list[_Lane]:
        """Sample a token in each lane, and return those whose conversations are over."""
        spans = [lane.span() for lane in lanes]
        logits, states = self._forward(spans)
        scores, labels = logits.topk(LABELS)
        chances = scores.softmax(1)
        temperatures = torch.tensor([[max(lane.turn.temperature, 1e-4)] for lane in lanes])
        picks = torch.multinomial((scores / temperatures).softmax(1), 1, generator=generator)
        tokens = labels.gather(1, picks).flatten().tolist()
        states_by_lane = states.split([len(span.tokens) for span in spans])
        finished = []
        for row, (lane, span) in enumerate(zip(lanes, spans, strict=True)):
            lane.states[span.start : span.end] = states_by_lane[row]
            lane.labels[span.end - 1] = labels[row]
            lane.chances[span.end - 1] = chances[row]
            if not lane.advance(tokens[row], tokens[row] == self._tokenizer.eos_token_id):
                finished.append(lane)
        return finished

    def _forward(self, spans: list[Span]) -> tuple[Tensor, Tensor]:
        """Return the logits after each span, and each token's tapped states after an RMS norm."""
        batch = Batch(spans, self._memory, self._model.device)
        logits = self._model.run(batch)
        assert batch.hidden is not None
        by_tap = batch.hidden.float().unflatten(1, (self._taps, -1))
        normed = F.rms_norm(by_tap, by_tap.shape[2:], eps=self._config.rms_norm_eps)
        return logits, normed.flatten(1)
