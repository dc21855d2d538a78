"""Fills a span's pieces from their chunks' KV, and chooses which of their tokens to recompute.

No kernel knows of blending. The tokens to compute become many short spans over one block table.
Each layer stores the KV of all its spans before any of them attends, so they see each other's new
KV, and the chunks' KV everywhere else.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.core.spec import PageTable
from warmturn.core.step import ReusedPiece, Span
from warmturn.models.blending import (
    attention_layers,
    read_values,
    rotary_frequencies,
    store_kv_through,
)
from warmturn.models.model import Model
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.narrow import read_rows, write_rows

# Tokens are chosen by their values in the layer that is this fraction of the way through the model.
# A later one chooses better, but every token must be run that far.
_CHECK_DEPTH = 0.1
_CHECK_TOKENS = 512  # in one pass over the first layers
# Attention takes memory for each span, in proportion to its position. So the positions of one
# sequence's spans in a pass add up to no more than this.
_POSITIONS_IN_A_PASS = 1 << 21


class BlendRunner:
    """Works on the device's pages for the spans that have pieces. It owns no state."""

    def __init__(self, model: Model, memory: Memory) -> None:
        self._model = model
        self._memory = memory
        self._layers = sorted({part.layer for part in model.spec.parts})  # in this rank's memory
        layers = attention_layers(model)
        # The first layer's KV does not depend on the tokens before, so it would show nothing.
        self._check_layer = min(max(1, int(_CHECK_DEPTH * len(layers))), layers[-1])

    @cached_property
    def _frequencies(self) -> NDArray[np.float32]:
        # These are not read at the start, because a model that cannot blend may lack them.
        return rotary_frequencies(self._model)

    @torch.inference_mode()
    def expand(self, spans: Sequence[Span]) -> list[Span]:
        """Return plain spans that finish the work of these, and that give the same logits."""
        plain = []
        for span in spans:
            plain += self._blend(span) if span.pieces else [span]
        return plain

    def _blend(self, span: Span) -> list[Span]:
        is_computed = np.ones(len(span.tokens), bool)
        contested = []  # the pieces of which some tokens are recomputed, but not all
        for reused in span.pieces:
            piece = reused.piece
            if piece.recomputed < piece.end - piece.start:
                self._copy(reused, span.full)
                is_computed[piece.start - span.start : piece.end - span.start] = False
                if piece.recomputed:
                    contested.append(reused)
        for positions in self._choose(span, contested):
            is_computed[positions - span.start] = True

        edges = np.flatnonzero(np.diff(is_computed, prepend=False, append=False)) + span.start
        batch: list[Span] = []
        positions_sum = 0
        for start, end in edges.reshape(-1, 2).tolist():
            if batch and positions_sum + end > _POSITIONS_IN_A_PASS:
                self._model.forward(batch, self._memory)
                batch = []
                positions_sum = 0
            batch.append(_part_of(span, start, end))
            positions_sum += end
        return batch

    def _copy(self, reused: ReusedPiece, table: PageTable) -> None:
        """Copy a piece's KV from its chunk's pages, and turn the keys to their new positions."""
        new_positions = np.arange(reused.piece.start, reused.piece.end)
        old_positions = new_positions - reused.piece.start + reused.offset
        source = self._rows(reused.table, old_positions)
        target = self._rows(table, new_positions)
        # The model rounds each angle to float32, which at a late position is a real error. Turning
        # by the difference of the rounded angles gives the key that the model would have made.
        angles = self._angles(new_positions) - self._angles(old_positions)
        cosines = self._tensor(np.cos(angles).astype(np.float32))[:, None]
        sines = self._tensor(np.sin(angles).astype(np.float32))[:, None]
        half = len(self._frequencies)
        for layer in self._layers:
            key_pool = self._memory.tensors[layer, "k"]
            value_pool = self._memory.tensors[layer, "v"]
            keys = read_rows(key_pool, source, torch.float32)
            first = keys[..., :half].to(torch.float32, copy=True)
            second = keys[..., half : 2 * half].to(torch.float32, copy=True)
            keys[..., :half] = first * cosines - second * sines
            keys[..., half : 2 * half] = second * cosines + first * sines
            write_rows(key_pool, target, keys)
            write_rows(value_pool, target, read_rows(value_pool, source, torch.float32))

    def _choose(self, span: Span, pieces: list[ReusedPiece]) -> list[NDArray[np.int64]]:
        """Return each piece's positions whose values in the check layer have changed most.

        This leaves the true KV in the layers up to that one.
        """
        if not pieces:
            return []
        rows = [
            self._rows(span.full, np.arange(each.piece.start, each.piece.end)) for each in pieces
        ]
        copied = [self._checked_values(each) for each in rows]
        last = pieces[-1].piece.end
        for start in range(span.start, last, _CHECK_TOKENS):
            part = _part_of(span, start, min(start + _CHECK_TOKENS, last))
            batch = Batch([part], self._memory, self._model.device)
            store_kv_through(self._model, batch, self._check_layer)
        chosen = []
        for reused, own_rows, old in zip(pieces, rows, copied, strict=True):
            deviation = (self._checked_values(own_rows) - old).square().sum(1)
            # Each tensor-parallel rank has some of the heads, and all must choose the same tokens.
            deviation = self._model.ranks.tensor.all_reduce(deviation)
            order = deviation.argsort(descending=True, stable=True)
            # Under LayerSplit several groups make that sum, and NCCL may round each differently.
            order = self._model.ranks.layers.broadcast(order, 0)
            chosen.append(reused.piece.start + order[: reused.piece.recomputed].cpu().numpy())
        return chosen

    def _checked_values(self, rows: Tensor) -> Tensor:
        return read_values(self._model, self._memory, self._check_layer, rows)

    def _rows(self, table: PageTable, positions: NDArray[np.int64]) -> Tensor:
        """Return where positions lie in the pool. Full KV alone takes one column of a table."""
        blocks, offsets = np.divmod(positions, self._memory.page_tokens)
        return self._tensor(table[blocks, 0] * self._memory.page_tokens + offsets)

    def _angles(self, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.outer(positions.astype(np.float32), self._frequencies).astype(np.float64)

    def _tensor(self, values: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(values).to(self._model.device)


def _part_of(span: Span, start: int, end: int) -> Span:
    """Return a plain span for some of a span's positions."""
    return replace(
        span,
        start=start,
        tokens=span.tokens[start - span.start : end - span.start],
        logits=span.logits if end == span.end else 0,
        pieces=(),
    )
