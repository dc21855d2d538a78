"""The operators of sparse attention under `--layer-split`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warmturn.models.layer_split.passes import WholePass
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.reference.sparse import Attended


class SplitSparseOperators:
    """Has the same methods as a back end, and runs its operators where a layer's KV is."""

    def __init__(self, backend: Backend, pass_of: Callable[[int], WholePass | None]) -> None:
        """`pass_of` returns the pass that a layer runs in, or None to leave its operators alone."""
        self._store_rows = backend.store_rows
        self._choose_positions = backend.choose_positions
        self._sparse_attention = backend.sparse_attention
        self._pass_of = pass_of

    def store_rows(self, batch: Batch, part: PartKey, rows: Tensor, **options: Any) -> None:
        def store(batch: Batch, rows: Tensor) -> None:
            self._store_rows(batch, part, rows, **options)

        if this_pass := self._pass_of(part[0]):
            this_pass.store(part, store, rows)
        else:
            store(batch, rows)

    def choose_positions(
        self, batch: Batch, part: PartKey, q: Tensor, weights: Tensor, *, count: int, **options: Any
    ) -> Tensor:
        def operator(batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
            return self._choose_positions(batch, part, *inputs, count=count, **options)

        if this_pass := self._pass_of(part[0]):
            return this_pass.read(part[0], operator, [q, weights], (count,), torch.int32)
        return operator(batch, [q, weights])

    def sparse_attention(
        self,
        batch: Batch,
        keys: PartKey,
        values: PartKey,
        q: Tensor,
        chosen: Tensor,
        **options: Any,
    ) -> Attended:
        this_pass = self._pass_of(keys[0])
        if this_pass is None:
            return self._sparse_attention(batch, keys, values, q, chosen, **options)

        # The logsumexp travels as one more channel, so that one broadcast carries both.
        def operator(batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
            out, lse = self._sparse_attention(batch, keys, values, *inputs, **options)
            return torch.cat([out, lse[..., None]], 2)

        _, heads, dim = q.shape
        joined = this_pass.read(keys[0], operator, [q, chosen], (heads, dim + 1), torch.float32)
        return Attended(joined[..., :dim], joined[..., dim])
