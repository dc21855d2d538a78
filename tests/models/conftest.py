import numpy as np
import pytest
import torch

from warmturn.core.spec import StateClass
from warmturn.core.step import Capture, Span
from warmturn.ops.memory import Memory

PAGE, PAGES, SLOTS = 4, 512, 32


class Driver:
    """Runs a model on shuffled pages, in memory that is NaN until something writes it."""

    def __init__(self, model, pages=PAGES):
        self.model = model
        self.free_pages = np.random.default_rng(0).permutation(pages).tolist()
        self.free_slots = list(range(SLOTS))
        tensors = {}
        for part in model.spec.parts:
            rows = SLOTS if part.kind is StateClass.RECURRENT else pages * PAGE
            # Every second row, since the pool's views have gaps.
            tensors[part.layer, part.name] = torch.full(
                (rows, 2, *part.shape),
                torch.nan,
                dtype=getattr(torch, part.dtype),
                device=model.device,
            )[:, 0]
        self.memory = Memory(PAGE, tensors, {key: int(key[1] == "v") for key in tensors})
        self.states = [tensors[p.layer, p.name] for p in model.spec.of(StateClass.RECURRENT)]

    def open(self, length):
        """Return a zeroed slot and a block table, for a new sequence of this length."""
        slot = self.free_slots.pop()
        for state in self.states:
            state[slot] = 0
        pages = [self.free_pages.pop() for _ in range(2 * -(-length // PAGE))]
        return slot, np.array(pages).reshape(-1, 2)

    def span(self, tokens, start, end, slot, table, logits=None, captures=(), **more):
        oldest = max(0, start - self.model.spec.window + 1) if self.model.spec.window else 0
        return Span(
            start,
            np.asarray(tokens[start:end], dtype=np.int32),
            end - start if logits is None else logits,
            slot,
            table,
            table[oldest // PAGE :],
            oldest,
            tuple(Capture(position, self.free_slots.pop()) for position in captures),
            **more,
        )

    def run(self, *spans):
        return self.model.forward(spans, self.memory).cpu()

    def logits(self, tokens):
        """Return the logits of all the tokens, from two prefill chunks and two steps of decode."""
        count = len(tokens)
        where = self.open(count)
        cuts = [
            (0, count // 2),
            (count // 2, count - 2),
            (count - 2, count - 1),
            (count - 1, count),
        ]
        return torch.cat([self.run(self.span(tokens, *cut, *where)) for cut in cuts])


@pytest.fixture
def drive():
    return Driver


@pytest.fixture
def tokens():
    return np.random.default_rng(1).integers(3, 128, 48)
