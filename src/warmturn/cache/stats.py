"""Enters one request's tokens in the ledger: each token once, when it is computed."""

from collections.abc import Iterator
from typing import TypeVar

from warmturn.core.blend import Blend, Piece
from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause, Prompt, Reuse

_Key = TypeVar("_Key")


class RequestStats:
    """Owns a request's `reuse`, which counts only what has happened so far.

    The causes of a prompt's tokens are known when it is admitted, but it may be cancelled or
    preempted before it reaches them. So they wait here until their tokens are computed.
    """

    def __init__(self, ledger: Ledger, expected: Reuse, repeat: bool) -> None:
        """`expected` lists its causes in the order of the prompt. For `repeat`, see `Prompt`."""
        self._ledger = ledger
        self._pending = expected.computed
        self.reuse = expected
        self.reuse.computed = {}
        self._counted = expected.cached_tokens  # every token before this has been counted
        self._counts_hit = not repeat
        self._blend: Blend | None = None
        self._chunks: dict[int, Reuse] = {}  # by index: where a chunk's own KV came from
        if repeat:
            # Its hit is the first reply's work, so it is not counted again. Nor is its last token,
            # which is the decode step that every generated token takes.
            last_cause = next(reversed(self._pending))
            self._pending[last_cause] -= 1

    def begin(self, prompt: Prompt) -> None:
        """Enter the request and its hit. A chunk's hit is entered by the prompt that uses it."""
        self._blend = prompt.blend
        if prompt.is_chunk:
            self._counts_hit = False
            return
        self._ledger.requests += 1
        if self._counts_hit:
            self._ledger.restored.update(self.reuse.restored)

    def use_chunk(self, index: int, reuse: Reuse) -> None:
        self._chunks[index] = reuse

    def computed(self, start: int, end: int) -> None:
        """The model has run over these positions, of the prompt or of the reply."""
        for piece in self._blend.pieces_after(start) if self._blend else ():
            if piece.end > end:
                break
            self._computed_plainly(start, piece.start)
            self._blended(piece)
            start = piece.end
        self._computed_plainly(start, end)

    def resumed(self, position: int, tier: str) -> None:
        """It resumes after a preemption, perhaps further on if another request has done a part."""
        for _, tokens in self._take_pending(position):
            self._add_restored(tier, tokens)

    def _computed_plainly(self, start: int, end: int) -> None:
        if start < self._counted:
            self._ledger.computed[Cause.PREEMPTED] += min(end, self._counted) - start
        for cause, tokens in self._take_pending(end):
            self._add_computed(cause, tokens)
            self._ledger.computed[cause] += tokens

    def _blended(self, piece: Piece) -> None:
        """Count a piece's tokens by where their chunk's KV came from.

        If that was computed for this request, the ledger has those tokens already.
        """
        if not self._take_pending(piece.end):
            self._ledger.computed[Cause.PREEMPTED] += piece.recomputed
            return
        assert self._blend is not None
        self._ledger.computed[Cause.BLENDED] += piece.recomputed
        chunk = self._chunks[piece.chunk]
        chunk_start = self._blend.chunks[piece.chunk].start
        first = piece.start - chunk_start
        last = piece.end - chunk_start
        recomputed = piece.recomputed
        for tier, cached in _between(chunk.restored, first, last):
            again = min(cached, recomputed)
            recomputed -= again
            self._add_computed(Cause.BLENDED, again)
            self._add_restored(tier, cached - again)
        skipped = chunk.cached_tokens
        for cause, tokens in _between(chunk.computed, first - skipped, last - skipped):
            self._add_computed(cause, tokens)

    def _add_computed(self, cause: Cause, tokens: int) -> None:
        if tokens:
            self.reuse.computed[cause] = self.reuse.computed.get(cause, 0) + tokens

    def _add_restored(self, tier: str, tokens: int) -> None:
        if tokens:
            self.reuse.restored[tier] = self.reuse.restored.get(tier, 0) + tokens
            if self._counts_hit:
                self._ledger.restored[tier] += tokens

    def _take_pending(self, end: int) -> list[tuple[Cause, int]]:
        """Remove and return the causes of the uncounted prompt tokens before `end`."""
        left = end - self._counted
        self._counted = max(self._counted, end)
        taken = []
        while left > 0 and self._pending:
            cause = next(iter(self._pending))
            tokens = min(left, self._pending[cause])
            left -= tokens
            self._pending[cause] -= tokens
            if not self._pending[cause]:
                del self._pending[cause]
            if tokens:
                taken.append((cause, tokens))
        return taken


def _between(runs: dict[_Key, int], start: int, end: int) -> Iterator[tuple[_Key, int]]:
    """Lay the runs of tokens end to end from 0, and yield the part of each in a range."""
    position = 0
    for key, tokens in runs.items():
        yield key, max(0, min(end, position + tokens) - max(start, position))
        position += tokens
