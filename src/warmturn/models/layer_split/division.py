"""Divides a step's tokens among the ranks, and gathers their rows again."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmturn.core.layer_split import PIECES_PER_RANK
from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.ranks import Group


class _Piece(NamedTuple):
    """Some consecutive tokens of a span, and where they lie among the whole batch's."""

    span: Span
    rows: range
    logit_rows: range  # among the batch's rows of logits


class RowExchange:
    """Moves between the rows of a whole batch and those of one rank.

    A rank has the common rows, which every rank has, and then its own.
    """

    def __init__(
        self, batch: Batch, group: Group, common: list[int], own_rows: Sequence[list[int]]
    ) -> None:
        """`own_rows` has each rank's."""
        self._group = group
        self._common = len(common)
        self._local = batch.indices(common + own_rows[group.rank])
        self._most = max(map(len, own_rows))
        # Where each row lies among the common rows and, after them, each rank's padded rows.
        places = np.empty(len(common) + sum(map(len, own_rows)), np.int64)
        places[common] = np.arange(self._common)
        for rank, rows in enumerate(own_rows):
            places[rows] = self._common + rank * self._most + np.arange(len(rows))
        self._places = batch.indices(places)

    def select(self, x: Tensor) -> Tensor:
        """Return this rank's rows, given all the batch's."""
        return x[self._local] if self._most else x

    def gather(self, x: Tensor) -> Tensor:
        """Return all the batch's rows in order, given this rank's."""
        if not self._most:
            return x
        own = x[self._common :]
        padded = x.new_empty(self._most, *x.shape[1:])
        padded[: len(own)] = own
        gathered = self._group.all_gather(padded).flatten(0, 1)
        return torch.cat([x[: self._common], gathered])[self._places]

    def gather_together(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Do `gather` for several tensors in one collective."""
        if not self._most:
            return list(tensors)
        if not all(x.is_floating_point() for x in tensors):  # floats would round the integers
            return [self.gather(x) for x in tensors]
        flat = [x.flatten(1) for x in tensors]
        gathered = self.gather(torch.cat(flat, 1)).split([x.shape[1] for x in flat], 1)
        return [
            whole.to(x.dtype).contiguous().view(-1, *x.shape[1:])
            for whole, x in zip(gathered, tensors, strict=True)
        ]


class Division:
    """One rank's view of a batch in which some spans are divided. Every rank runs the others."""

    def __init__(self, batch: Batch, divided: Sequence[int], group: Group) -> None:
        """`divided` has the indices of the spans to divide, in the order of a rank's pieces."""
        rows = [row for row, _ in batch]
        logits_ends = list(accumulate(span.logits for span in batch.spans))

        def piece(index: int, tokens: range) -> _Piece:
            return _piece(batch.spans[index], rows[index], logits_ends[index], tokens)

        def pieces_of(rank: int) -> list[_Piece]:
            return [
                piece(index, tokens)
                for index in divided
                for tokens in balanced_shares(len(batch.spans[index].tokens), rank, group.size)
            ]

        common = [
            piece(index, range(len(span.tokens)))
            for index, span in enumerate(batch.spans)
            if index not in divided
        ]
        by_rank = [pieces_of(rank) for rank in range(group.size)]
        # This rank's spans: those that every rank runs, and then its two pieces of each other one.
        self.spans = [piece.span for piece in (*common, *by_rank[group.rank])]
        self.tokens = RowExchange(
            batch,
            group,
            _joined(piece.rows for piece in common),
            [_joined(piece.rows for piece in pieces) for pieces in by_rank],
        )
        self.logits = RowExchange(
            batch,
            group,
            _joined(piece.logit_rows for piece in common),
            [_joined(piece.logit_rows for piece in pieces) for pieces in by_rank],
        )


def balanced_shares(tokens: int, rank: int, ranks: int) -> tuple[range, range]:
    """Return the two runs of a span's tokens that a rank computes.

    A later token attends to more keys. So the span is cut in twice as many runs as there are ranks,
    and the rank with the first run also has the last, and so on inwards.
    """
    runs = PIECES_PER_RANK * ranks

    def run(index: int) -> range:
        return range(tokens * index // runs, tokens * (index + 1) // runs)

    return run(rank), run(runs - 1 - rank)


def _piece(span: Span, row: int, logits_end: int, tokens: range) -> _Piece:
    """Return some tokens of a span, which begins at `row`, and whose logits end at `logits_end`."""
    later_tokens = len(span.tokens) - tokens.stop
    logits = min(max(span.logits - later_tokens, 0), len(tokens))
    own_logits_end = logits_end - later_tokens
    own_span = replace(
        span,
        start=span.start + tokens.start,
        tokens=span.tokens[tokens.start : tokens.stop],
        logits=logits,
        captures=(),  # recurrent layers run on the whole batch
    )
    rows = range(row + tokens.start, row + tokens.stop)
    return _Piece(own_span, rows, range(own_logits_end - logits, own_logits_end))


def _joined(ranges: Iterable[range]) -> list[int]:
    return [row for rows in ranges for row in rows]
