"""Keeps each token's hidden state until the next token has come, as a window of two tokens.

As window KV it is in every snapshot, and rejected drafts need no rollback. A prompt can also still
resume anywhere in the full KV, by computing one token again.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.core.spec import DType, Part, StateClass
from warmturn.ops.batch import Batch

WINDOW = 2
_ALIGNED_VALUES = 8


class HiddenStates:
    """Writes and reads the parts. The device pool owns their bytes."""

    def __init__(self, layer: int, width: int, dtype: DType, row_bytes: int) -> None:
        """The state is cut into parts of at most `row_bytes`, so that no row of the pool widens."""
        self._dtype = getattr(torch, dtype)
        size = max(1, row_bytes // self._dtype.itemsize // _ALIGNED_VALUES) * _ALIGNED_VALUES
        self._widths = [min(size, width - first) for first in range(0, width, size)]
        self.parts = tuple(
            Part(layer, f"hidden {index}", StateClass.WINDOW, (1, values), dtype)
            for index, values in enumerate(self._widths)
        )
        self._keys = [(part.layer, part.name) for part in self.parts]

    def write(self, batch: Batch, hidden: Tensor) -> None:
        """Store the state of each of the batch's tokens."""
        rows = _pool_rows(batch, back=0)
        pieces = hidden.to(self._dtype)[:, None].split(self._widths, 2)
        for key, piece in zip(self._keys, pieces, strict=True):
            batch.memory.tensors[key].index_copy_(0, rows[batch.memory.columns[key]], piece)

    def previous(self, batch: Batch) -> Tensor:
        """Return the state of the token before each of the batch's.

        Where the window has none, it is the token's own. That happens at position 0, which nothing
        attends to, and at the first token of a replay, whose results are not kept.
        """
        rows = _pool_rows(batch, back=1)
        pieces = [
            batch.memory.tensors[key].index_select(0, rows[batch.memory.columns[key]])
            for key in self._keys
        ]
        return torch.cat(pieces, 2)[:, 0]


def _pool_rows(batch: Batch, back: int) -> tuple[Tensor, ...]:
    """Return, for each column of the window, the rows of the positions so far before the tokens."""
    page_tokens = batch.memory.page_tokens
    rows: list[NDArray[np.int64]] = []
    for span in batch.spans:
        positions = np.maximum(np.arange(span.start - back, span.end - back), span.window_start)
        blocks, offsets = np.divmod(positions, page_tokens)
        pages = span.window[blocks - span.window_start // page_tokens]
        rows.append(pages.T * page_tokens + offsets)
    return batch.indices(np.concatenate(rows, 1)).unbind()
