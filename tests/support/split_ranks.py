"""One model on threaded ranks, each with a real device pool, driven by spans."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tiny
import torch
from threaded_ranks import shared, together

from warmturn.core.layout import Layout
from warmturn.core.step import Span
from warmturn.models.loading import UnreadModel, with_narrow_state
from warmturn.ops.memory import Memory
from warmturn.store.device_pool import DevicePool

PAGE = 4
_SLOTS = 12


@cache
def saved(family, **overrides):
    """A tiny transformers model, and a folder with its weights that lasts as long as the tests."""
    folder = tempfile.TemporaryDirectory()
    return tiny.save(family, folder.name, **overrides), folder


def load(folder, layer_split, tensor_size=1, dtype="float32", kv="auto", **options):
    """Each rank's model."""

    def read(ranks):
        unread = UnreadModel(Path(folder.name), "cpu", dtype, ranks=ranks, **options)
        return with_narrow_state(unread.read(), kv)

    return together(read, shared(tensor_size, layer_split))


class SplitDriver:
    """Runs spans on all the ranks, over shuffled pages that are NaN until they are written."""

    def __init__(self, models, pages=600):
        self.models = models
        self.layout = Layout(models[0].spec, PAGE)
        self.pools = [DevicePool(self.layout, pages, _SLOTS, model.device) for model in models]
        self.memories = [Memory(PAGE, pool.tensors, pool.columns) for pool in self.pools]
        for pool in self.pools:
            pool.poison()
        self.free_pages = np.random.default_rng(0).permutation(pages).tolist()
        self.free_slots = list(range(_SLOTS))

    def open(self, tokens):
        """A sequence with a zeroed slot, and pages for all of these tokens."""
        slot = self.free_slots.pop()
        for pool in self.pools:
            pool.restore_state(slot, None)
        blocks = self.layout.blocks(len(tokens))
        full = self._table(blocks, self.layout.full_columns)
        return Text(
            tokens, slot, full, self._table(blocks, self.layout.window_columns), self.layout
        )

    def _table(self, blocks, columns):
        pages = [self.free_pages.pop() for _ in range(blocks * columns)]
        return np.array(pages, np.int64).reshape(blocks, columns)

    def on_all(self, work):
        """Call `work(model, memory)` on every rank at once."""
        return together(lambda pair: work(*pair), zip(self.models, self.memories, strict=True))

    def run(self, *spans):
        """Each span's logits, on which the ranks must agree."""
        first, *others = self.on_all(lambda model, memory: model.forward(spans, memory))
        for logits in others:
            torch.testing.assert_close(logits, first, atol=1e-4, rtol=0)
        return first.split([span.logits for span in spans])


class Text:
    def __init__(self, tokens, slot, full, window, layout):
        self.tokens, self.slot, self.full, self.window = tokens, slot, full, window
        self._layout = layout

    def span(self, start, end, logits=1, **more):
        oldest = self._layout.window_start(start)
        tokens = np.asarray(self.tokens[start:end], np.int32)
        window = self.window[oldest // PAGE :]
        return Span(start, tokens, logits, self.slot, self.full, window, oldest, **more)
