"""Makes up steps of every kind that requests can cause, for a pool that no request uses yet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from warmturn.core.layout import Layout, ceil_div
from warmturn.core.request import Sampling
from warmturn.core.spec import Tokens
from warmturn.core.step import (
    BatchEntry,
    Capture,
    DraftRoom,
    KeptTokens,
    LogitsUse,
    NewSequence,
    Span,
    StepInput,
)
from warmturn.scheduler.budget import Capacity

_SCORED_ROWS = 128  # about the most rows that the scheduler scores in a step
_DEPTH = 2048  # the history of most sequences. More would only take longer.

GREEDY = Sampling(temperature=0)
# This takes the most memory: a sort of the whole vocabulary, every penalty, and log probabilities.
_HEAVIEST = Sampling(
    top_p=0.9,
    min_p=0.01,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    seed=0,
    logprobs=20,
    prompt_logprobs=20,
    stop_tokens=frozenset({0}),
    min_tokens=2,
)
_SAMPLINGS = (GREEDY, Sampling(), Sampling(top_k=20, top_p=0.9), _HEAVIEST)


def pages_in_block(layout: Layout) -> int:
    """Return the pages that one block of a sequence takes, in both of its tables."""
    return max(1, layout.full_columns + layout.window_columns)


class MadeUpSteps:
    """Plans steps without a cache. Sequence i has the slot i, and random tokens.

    Sequences share pages, so that a small pool can hold steps of any size. All histories lie in
    block 0 of the pool, and sequence i writes to the blocks from i + 1 on, going round the pool.
    """

    def __init__(
        self, layout: Layout, capacity: Capacity, step_tokens: int, vocab_size: int
    ) -> None:
        self._layout = layout
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._step_tokens = step_tokens
        self.sequences = min(capacity.running, step_tokens)  # the most in one step
        self.blocks = min(capacity.pages // pages_in_block(layout), self.sequences + 1)
        self.pages = self.blocks * pages_in_block(layout)  # it uses so many, from page 0

    def span(self, sequence: int, start: int, tokens: int, logits: int = 1) -> Span:
        layout = self._layout
        first_block = start // layout.page_tokens
        blocks = np.zeros(layout.blocks(start + tokens), np.int64)
        blocks[first_block:] = (sequence + 1 + np.arange(len(blocks) - first_block)) % self.blocks
        pages = blocks[:, None] * pages_in_block(layout) + np.arange(pages_in_block(layout))
        window_start = layout.window_start(start)
        full = pages[:, : layout.full_columns]
        window = pages[window_start // layout.page_tokens :, layout.full_columns :]
        return Span(
            start,
            self._tokens(sequence, start, tokens),
            logits,
            sequence,
            np.ascontiguousarray(full),
            np.ascontiguousarray(window[:, : layout.window_columns]),
            window_start,
        )

    def history(self) -> Span:
        """Return a span that fills block 0."""
        span = self.span(0, 0, min(self._layout.page_tokens, self._capacity.context))
        first_pages = span.full % pages_in_block(self._layout)
        return replace(span, full=first_pages, window=span.window % pages_in_block(self._layout))

    def prefills(self) -> Iterator[StepInput]:
        """Yield prefills of doubling lengths, and last the largest step, which has decodes too."""
        longest = min(self._step_tokens, self._capacity.context)
        for tokens in [2**power + 1 for power in range((longest - 1).bit_length())]:
            yield from self._steps([self.span(0, 0, tokens)], GREEDY)
        yield from self._steps([self._deep_span(0, longest, logits=0)], GREEDY)

        decodes = [self._deep_span(sequence, 1) for sequence in range(1, self.sequences)]
        prefill = self._deep_span(0, min(longest, self._step_tokens - len(decodes)))
        inside = range(prefill.start + 1, prefill.end, max(1, len(prefill.tokens) // 8))
        captures = tuple(map(Capture, inside, self._capacity.spare_slots()))
        if self._layout.slot_bytes:
            prefill = replace(prefill, captures=captures)
        yield from self._steps([prefill, *decodes], _HEAVIEST)

    def decodes(self) -> Iterator[StepInput]:
        """Yield decodes of doubling sizes, one at the context's end, and each way to sample."""
        spans = [self._deep_span(sequence, 1) for sequence in range(self.sequences)]
        for power in range(len(spans).bit_length()):
            yield from self._steps(spans[: 2**power], GREEDY)
        yield from self._steps([self.span(0, self._capacity.context - 1, 1)], GREEDY)
        for sampling in _SAMPLINGS:
            yield from self._steps(spans, sampling)
        every_token = b"\xff" * (4 * ceil_div(self._vocab_size, 32))
        masks = StepInput(masks=dict.fromkeys(range(len(spans)), every_token))
        yield from self._steps(spans, _HEAVIEST, LogitsUse.HOLD, then=[masks])

    def overlapped(self) -> Iterator[StepInput]:
        """Yield a deferred decode, and then one that takes its token on the device."""
        first, last = self._steps([self._deep_span(0, 1)], GREEDY)
        yield replace(first, defer=True)
        entry = first.batch[0]
        span = replace(entry.span, tokens=np.array([-1], np.int32))
        backup = self._capacity.spare_slots()[0] if self._layout.slot_bytes else None
        yield StepInput(batch=[entry._replace(span=span, backup_slot=backup)], defer=True)
        yield last

    def scoring(self) -> Iterator[StepInput]:
        rows = min(_SCORED_ROWS, self._step_tokens, self._capacity.context - 1)
        if rows:
            yield from self._steps([self.span(0, 0, rows, rows)], _HEAVIEST, LogitsUse.SCORE)

    def drafts(self, most: int, has_network: bool, least_room: int = 0) -> Iterator[StepInput]:
        """Yield steps that make drafts, check them and roll them back.

        The draft network writes at least `least_room` positions after a span.
        """
        backups: Sequence[int | None] = [None] * self.sequences
        if self._layout.slot_bytes:
            backups = self._capacity.spare_slots()[: self.sequences]
        most = min(most, self._step_tokens - 1, self._capacity.context - 1)
        for drafts in sorted({min(1, most), most} - {0}):
            count = min(len(backups), self._step_tokens // (1 + drafts))
            spans = [self._deep_span(index, 1 + drafts, 1 + drafts) for index in range(count)]
            if has_network and least_room < self._capacity.context:
                longer = [self._deep_span(i, 1 + max(drafts, least_room)) for i in range(count)]
                rooms = [
                    DraftRoom(replace(span, tokens=span.tokens[:1]), drafts, backup)
                    for span, backup in zip(longer, backups, strict=False)
                ]
                yield StepInput(draft_requests=rooms)
            kept = dict.fromkeys(range(count), KeptTokens(drafts))
            rollbacks = [StepInput(rollbacks=kept)] if self._layout.slot_bytes else []
            yield from self._steps(spans, _HEAVIEST, backups=backups, then=rollbacks)

    def _steps(
        self,
        spans: Sequence[Span],
        sampling: Sampling,
        use: LogitsUse = LogitsUse.SAMPLE,
        backups: Sequence[int | None] = (),
        then: Sequence[StepInput] = (),
    ) -> Iterator[StepInput]:
        """Yield a step with a new sequence for each span, `then`, and one that ends them."""
        added = []
        batch = []
        for index, span in enumerate(spans):
            prompt = self._tokens(index, 0, span.end + 1)
            added.append(NewSequence(index, sampling, prompt))
            batch.append(BatchEntry(index, span, use, backups[index] if backups else None))
        yield StepInput(added=added, batch=batch)
        yield from then
        yield StepInput(removed=range(len(spans)))

    def _deep_span(self, sequence: int, tokens: int, logits: int = 1) -> Span:
        return self.span(sequence, min(_DEPTH, self._capacity.context - tokens), tokens, logits)

    def _tokens(self, sequence: int, start: int, count: int) -> Tokens:
        random = np.random.default_rng([sequence, start])
        return random.integers(self._vocab_size, size=count, dtype=np.int32)
