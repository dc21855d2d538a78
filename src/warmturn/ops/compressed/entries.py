"""Stores compressed entries in full KV, and chooses among them and attends to them.

An entry is cut into `rate` *slices*, and each token's row of full KV holds one slice. So the cache
shares, copies and cuts compressed KV at any token, like any other KV. A row may depend only on the
tokens up to its own. An entry's slices therefore begin at the last token of its group, and go on
through the next group. At a rate of 4:

    position    0  1  2  3   4   5   6   7   8   9   10  11
    row         -  -  -  A0  A1  A2  A3  B0  B1  B2  B3  C0

The latest entry is not yet whole in the rows, so it is read from the compressor's recurrent state.
If the rate does not divide an entry's channels, zeros fill up its last slices.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.step import Span
from warmturn.ops import narrow
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.reference.sparse import NO_POSITION, Attended, read_positions, top_columns

# Queries are taken in tiles, so that no temporary tensor has many more elements than this.
_TILE_ELEMENTS = 1 << 24


class _Queries(NamedTuple):
    """Some consecutive rows of a batch, all of one span."""

    rows: slice
    seen: Tensor  # how many entries each of them sees


class Entries:
    """The operators on one compressor's entries. The state itself is in `batch.memory`."""

    def __init__(self, backend: Backend, part: PartKey, latest: PartKey, rate: int) -> None:
        """`part` is the full KV with the slices, and `latest` the state with the latest entry."""
        self._backend = backend
        self._part = part
        self._latest = latest
        self._rate = rate
        self._bmm: Callable[[Tensor, Tensor], Tensor] = backend.batch_invariant(torch.bmm)

    def store(self, batch: Batch, latest: Tensor) -> None:
        """Store each token's slice of the latest entry that is complete at it, [tokens, dim]."""
        slices = self._sliced(latest)
        own = ((batch.positions + 1) % self._rate)[:, None, None]
        self._backend.store_rows(batch, self._part, slices.take_along_dim(own, 1))

    def choose(self, batch: Batch, q: Tensor, weights: Tensor, count: int) -> Tensor:
        """Return the numbers of each query's `count` best entries, which are index keys.

        The scores, the ties and the padding are those of `Backend.choose_positions`.
        """
        chosen = q.new_full((len(q), count), NO_POSITION, dtype=torch.int32)
        heads = q.shape[1]
        for row, span in batch:
            if span.end < self._rate:
                continue
            keys = self._read_all(batch, span)
            for rows, seen in self._tiles(batch, row, span, heads * len(keys)):
                # [keys, queries, heads]: only a sum over the last dimension is batch-invariant.
                products = self._bmm(keys[None], q[rows].float().flatten(0, 1).T[None])
                scores = products.view(len(keys), -1, heads).relu_().mul_(weights[rows]).sum(-1)
                chosen[rows] = top_columns(scores.T, seen, count)
        return chosen

    def attend(self, batch: Batch, q: Tensor, chosen: Tensor | None, scale: float) -> Attended:
        """Return attention over each query's `chosen` entries, or over all that it sees.

        An entry is both key and value. No other entry is read.
        """
        tokens, heads, dim = q.shape
        q = q.float() * scale
        out = torch.zeros_like(q)
        lse = q.new_full((tokens, heads), -torch.inf)
        for row, span in batch:
            count = span.end // self._rate
            if not count:
                continue
            if chosen is None:
                entries = self._read_all(batch, span)[None]
                numbers = torch.arange(count, device=q.device)
                for rows, seen in self._tiles(batch, row, span, heads * count):
                    is_hidden = numbers >= seen[:, None]
                    out[rows], lse[rows] = self._attend(q[rows], entries, is_hidden)
            else:
                width = min(count, chosen.shape[1])  # only padding comes after that
                for rows, _ in self._tiles(batch, row, span, width * max(heads, dim)):
                    numbers = chosen[rows, :width]
                    entries = self._read(batch, span, numbers)
                    out[rows], lse[rows] = self._attend(q[rows], entries, numbers < 0)
        return Attended(out, lse)

    def _attend(self, q: Tensor, entries: Tensor, is_hidden: Tensor) -> Attended:
        """`entries` is [queries or 1, entries, dim], and `is_hidden` [queries, entries].

        Every sum over the entries is a product, which hidden entries at its end do not change.
        """
        queries, heads, dim = q.shape
        sets, count, _ = entries.shape
        scores = self._bmm(q.reshape(sets, -1, dim), entries.mT).view(queries, heads, count)
        scores.masked_fill_(is_hidden[:, None], -torch.inf)
        greatest = scores.amax(-1).clamp_(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(greatest[..., None]).exp_().view(sets, -1, count)
        total = self._bmm(weights, weights.new_ones(sets, count, 1)).view(queries, heads)
        out = self._bmm(weights, entries).view(q.shape)
        # The greatest weight is 1, so only a query that sees no entry has a smaller total.
        return Attended(out / total.clamp(min=1)[..., None], greatest + total.log())

    def _read_all(self, batch: Batch, span: Span) -> Tensor:
        return self._read(batch, span, torch.arange(span.end // self._rate, device=batch.device))

    def _read(self, batch: Batch, span: Span, numbers: Tensor) -> Tensor:
        """Return a span's entries with these numbers, in float32. NO_POSITION gives zeros."""
        rate = self._rate
        numbers = numbers[..., None]
        is_latest = numbers == span.end // rate - 1
        positions = (numbers + 1) * rate - 1 + torch.arange(rate, device=batch.device)
        positions.masked_fill_(is_latest | (numbers < 0), NO_POSITION)
        stored = read_positions(batch, span, self._part, positions).flatten(-3)
        latest = batch.memory.tensors[self._latest][span.slot]
        dim = len(latest)
        pool = batch.memory.tensors[self._part]
        if narrow.is_narrow(pool):
            # Or an entry's value would depend on whether the span ends before it is all stored.
            latest = narrow.rounded(self._sliced(latest), pool.dtype).flatten()[:dim]
        return torch.where(is_latest, latest, stored[..., :dim])

    def _sliced(self, entries: Tensor) -> Tensor:
        """Return entries [..., dim] as [..., rate, channels of a slice]."""
        padding = -entries.shape[-1] % self._rate
        sliced: Tensor = F.pad(entries, (0, padding)).unflatten(-1, (self._rate, -1))
        return sliced

    def _tiles(self, batch: Batch, row: int, span: Span, elements: int) -> Iterator[_Queries]:
        """Yield a span's queries a few at a time, if each needs this many elements."""
        size = max(1, _TILE_ELEMENTS // elements)
        end = row + len(span.tokens)
        for first in range(row, end, size):
            rows = slice(first, min(first + size, end))
            yield _Queries(rows, (batch.positions[rows] + 1) // self._rate)
