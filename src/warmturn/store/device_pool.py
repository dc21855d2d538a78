"""The device's cache memory: one pool of pages for every class of state, and the slots."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from warmturn.core.commands import Copy
from warmturn.core.layout import Layout
from warmturn.core.spec import PageTable, Part, StateClass
from warmturn.store.extents import Extents
from warmturn.store.gathering import Chunk, as_words, chunks_of, uploaded
from warmturn.store.rounded_snapshots import round_state, widen_state

_NAN = 0xFF  # repeated, this byte is NaN in every float type


class DevicePool:
    """Owns the bytes of the pages and the slots. The cache decides which of them are in use.

    The pages are stored as [plane, token, byte], where a plane holds one row of KV for each token,
    such as one layer's keys. A page is the same `page_tokens` tokens of every plane. A slot holds
    the recurrent state of one running sequence.
    """

    def __init__(self, layout: Layout, pages: int, slots: int, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        # A GPU moves scattered pages with one kernel. A CPU is faster with a copy for each piece.
        self.gathers = device.type == "cuda"
        shape = (layout.planes, pages * layout.page_tokens, layout.row_bytes)
        self._rows = torch.empty(shape, dtype=torch.uint8, device=device)
        self._pages = self._rows.view(layout.planes, pages, -1)  # the same bytes, by page
        self._slots = torch.empty((slots, layout.slot_bytes), dtype=torch.uint8, device=device)
        # For the operators, by layer and name: a typed view of each part of the model's state, and
        # the column of the block table that has a KV part's pages.
        self.tensors: dict[tuple[int, str], Tensor] = {}
        self.columns: dict[tuple[int, str], int] = {}
        for part, (row, offset) in layout.places.items():
            column, plane = divmod(row, layout.planes)
            self.tensors[part.layer, part.name] = _typed_view(self._rows[plane], offset, part)
            self.columns[part.layer, part.name] = column
        for part, offset in layout.slot_offsets.items():
            self.tensors[part.layer, part.name] = _typed_view(self._slots, offset, part)
        self._rounds_snapshots = any(part.is_narrow for part in layout.state_offsets)

    @property
    def by_page(self) -> Tensor:
        """All the pages' bytes, as a view of the shape [page, plane, byte]."""
        return self._pages.transpose(0, 1)

    @property
    def slots(self) -> Tensor:
        """All the slots' bytes, of the shape [slot, byte]."""
        return self._slots

    def clone(self, source: PageTable, target: PageTable) -> None:
        """Copy each page of `source` to the matching page of `target`."""
        for old, new in zip(source.ravel().tolist(), target.ravel().tolist(), strict=True):
            self._pages[:, new] = self._pages[:, old]

    def save_state(self, slot: int, pages: PageTable) -> None:
        """Copy a slot's recurrent state into a snapshot's pages."""
        state = self._slots[slot]
        if self._rounds_snapshots:
            state = round_state(self.layout, state)
        if self.gathers:
            self._scatter_snapshot(state, pages)
            return
        for piece, offset in self._snapshot_pieces(pages):
            piece.copy_(state[offset : offset + len(piece)])

    def restore_state(self, slot: int, pages: PageTable | None) -> None:
        """Fill a slot from a snapshot's pages, or with zeros for a sequence that has none."""
        if pages is None:
            self._slots[slot].zero_()
        elif self._rounds_snapshots:
            widen_state(self.layout, self._joined_snapshot(pages), self._slots[slot])
        elif self.gathers:
            self._slots[slot, : self.layout.state_bytes] = self._joined_snapshot(pages)
        else:
            for piece, offset in self._snapshot_pieces(pages):
                self._slots[slot, offset : offset + len(piece)].copy_(piece)

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target] = self._slots[source]

    def poison(self, pages: PageTable | None = None) -> None:
        """Fill some pages, or all memory, with NaN."""
        if pages is None:
            self._rows.fill_(_NAN)
            self._slots.fill_(_NAN)
        else:
            self._pages.index_fill_(1, torch.from_numpy(pages.ravel()).to(self.device), _NAN)

    def pieces(self, copy: Copy, data: Extents) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each piece of device memory that `copy` covers, with its place in `data`.

        `data` is the stored object. A KV object is [row, token, byte], and a recurrent one is the
        bytes of a snapshot.
        """
        assert copy.pages is not None
        if copy.record.kind is StateClass.RECURRENT:
            for piece, offset in self._snapshot_pieces(copy.pages):
                yield from data.pair(piece[None], offset, len(piece))
        elif copy.record.nbytes:
            yield from self._kv_pieces(copy, copy.pages, data)

    def chunks(self, copy: Copy) -> Iterator[Chunk]:
        """Yield what `pieces` does, but as a few large parts of the object."""
        assert copy.pages is not None
        record = copy.record
        if record.kind is StateClass.RECURRENT:
            pages = copy.pages.ravel()
            yield from chunks_of(
                self._pages, pages, units=len(pages), first=0, offset=0, end=record.nbytes
            )
            return
        if not record.nbytes:
            return
        page_tokens = self.layout.page_tokens
        blocks, within = np.divmod(np.arange(copy.first, copy.last), page_tokens)
        blocks -= copy.first // page_tokens
        tokens = record.end - record.start
        column_bytes = self.layout.planes * tokens * self.layout.row_bytes
        for column, offset in enumerate(range(0, record.nbytes, column_bytes)):
            yield from chunks_of(
                self._rows,
                copy.pages[blocks, column] * page_tokens + within,
                units=tokens,
                first=copy.first - record.start,
                offset=offset,
                end=min(offset + column_bytes, record.nbytes),
            )

    def _joined_snapshot(self, pages: PageTable) -> Tensor:
        """Return a copy of a snapshot's bytes."""
        if not self.gathers:
            return torch.cat([piece for piece, _ in self._snapshot_pieces(pages)])
        words = as_words(self._pages).index_select(1, uploaded(pages.ravel(), self.device))
        return words.view(torch.uint8).view(-1)[: self.layout.state_bytes]

    def _scatter_snapshot(self, state: Tensor, pages: PageTable) -> None:
        size = pages.size * self.layout.page_bytes
        if len(state) < size:
            state = torch.nn.functional.pad(state, (0, size - len(state)))
        by_plane = as_words(state[:size].view(self.layout.planes, pages.size, -1))
        as_words(self._pages).index_copy_(1, uploaded(pages.ravel(), self.device), by_plane)

    def _kv_pieces(
        self, copy: Copy, pages: PageTable, data: Extents
    ) -> Iterator[tuple[Tensor, Tensor]]:
        record = copy.record
        page_tokens = self.layout.page_tokens
        row_bytes = self.layout.row_bytes
        row_stride = (record.end - record.start) * row_bytes  # within the object
        rows = record.nbytes // row_stride
        table_start = copy.first - copy.first % page_tokens  # the position at which `pages` begins
        # Each column of the table has one row for each plane, but the last column may have fewer.
        for column, first_row in enumerate(range(0, rows, self.layout.planes)):
            planes = self._rows[: rows - first_row]
            for block, page, count in _consecutive_runs(pages[:, column]):
                run_start = table_start + block * page_tokens
                first = max(copy.first, run_start)
                last = min(copy.last, run_start + count * page_tokens)
                if last <= first:
                    continue
                pool_token = page * page_tokens + first - run_start
                piece = planes[:, pool_token : pool_token + last - first].view(len(planes), -1)
                offset = first_row * row_stride + (first - record.start) * row_bytes
                yield from data.pair(piece, offset, row_stride)

    def _snapshot_pieces(self, pages: PageTable) -> Iterator[tuple[Tensor, int]]:
        """Yield each contiguous piece of a snapshot's pages, with its offset in the snapshot.

        Recurrent state fills the first plane of all its pages, then the second, and so on.
        """
        total = self.layout.state_bytes
        offset = 0
        runs = _consecutive_runs(pages.ravel())
        for plane in self._pages:
            for _, page, count in runs:
                if offset == total:
                    return
                piece = plane[page : page + count].view(-1)[: total - offset]
                yield piece, offset
                offset += len(piece)


def _typed_view(rows: Tensor, offset: int, part: Part) -> Tensor:
    """View the bytes at `offset` in each row with the part's type and shape.

    Of a narrow part, the view has the codes. The operators find the scales after them.
    """
    typed = rows[:, offset : offset + part.value_bytes].view(getattr(torch, part.dtype))
    return typed.view(len(rows), *part.shape)


def _consecutive_runs(pages: PageTable) -> list[tuple[int, int, int]]:
    """Return each run of consecutive pages as its index in `pages`, first page and length."""
    breaks = (np.flatnonzero(np.diff(pages) != 1) + 1).tolist()
    bounds = pairwise([0, *breaks, len(pages)])
    return [(start, int(pages[start]), end - start) for start, end in bounds if end > start]
