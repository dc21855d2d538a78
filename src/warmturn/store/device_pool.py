"""The device's memory: one pool of pages for all classes, and the running requests' slots."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from warmturn.core.commands import Copy
from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass
from warmturn.core.step import PageTable
from warmturn.store.extents import Extents

_NAN = 0xFF  # repeated, this byte is NaN in every float type


class DevicePool:
    def __init__(self, layout: Layout, pages: int, slots: int, device: torch.device) -> None:
        self.layout, self.device = layout, device
        shape = (layout.planes, pages * layout.page_tokens, layout.row_bytes)
        self._rows = torch.empty(shape, dtype=torch.uint8, device=device)
        self._pages = self._rows.view(layout.planes, pages, -1)
        self._slots = torch.empty((slots, layout.slot_bytes), dtype=torch.uint8, device=device)
        # What operators see, by layer and name: typed views, and each KV part's table column.
        self.tensors: dict[tuple[int, str], Tensor] = {}
        self.columns: dict[tuple[int, str], int] = {}
        for part, (row, offset) in layout.places.items():
            column, plane = divmod(row, layout.planes)
            self.tensors[part.layer, part.name] = _view(self._rows[plane], offset, part)
            self.columns[part.layer, part.name] = column
        for part, offset in layout.state_offsets.items():
            self.tensors[part.layer, part.name] = _view(self._slots, offset, part)

    def clone(self, source: PageTable, target: PageTable) -> None:
        for old, new in zip(source.ravel().tolist(), target.ravel().tolist(), strict=True):
            self._pages[:, new] = self._pages[:, old]

    def save_state(self, slot: int, pages: PageTable) -> None:
        for paged, offset in self._state_pieces(pages):
            paged.copy_(self._slots[slot, offset : offset + len(paged)])

    def restore_state(self, slot: int, pages: PageTable | None) -> None:
        if pages is None:
            self._slots[slot].zero_()
            return
        for paged, offset in self._state_pieces(pages):
            self._slots[slot, offset : offset + len(paged)].copy_(paged)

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
        """Pair the device's side of a copy with the same bytes in its object.

        A KV object is [row, token, byte], and a recurrent one is a slot's bytes.
        """
        record, pages, layout = copy.record, copy.pages, self.layout
        assert pages is not None
        if record.kind is StateClass.RECURRENT:
            for paged, offset in self._state_pieces(pages):
                yield from data.pair(paged[None], offset, len(paged))
            return
        if not record.nbytes:
            return
        size = layout.page_tokens
        stride = (record.end - record.start) * layout.row_bytes
        rows = record.nbytes // stride
        origin = copy.first - copy.first % size
        for column, first_row in enumerate(range(0, rows, layout.planes)):
            planes = self._rows[: rows - first_row]
            for index, page, count in _runs(pages[:, column]):
                begins = origin + index * size
                first, last = max(copy.first, begins), min(copy.last, begins + count * size)
                if last <= first:
                    continue
                at = page * size + first - begins
                offset = first_row * stride + (first - record.start) * layout.row_bytes
                paged = planes[:, at : at + last - first].view(len(planes), -1)
                yield from data.pair(paged, offset, stride)

    def _state_pieces(self, pages: PageTable) -> Iterator[tuple[Tensor, int]]:
        """Each unbroken piece of a snapshot's pages, and the snapshot's byte at which it begins.

        A snapshot fills its pages' first plane, then their second, and so on.
        """
        offset, total = 0, self.layout.state_bytes
        runs = _runs(pages.ravel())
        for plane in self._pages:
            for _, page, count in runs:
                if offset == total:
                    return
                piece = plane[page : page + count].view(-1)[: total - offset]
                yield piece, offset
                offset += len(piece)


def _view(rows: Tensor, offset: int, part: Part) -> Tensor:
    typed = rows[:, offset : offset + part.nbytes].view(getattr(torch, part.dtype))
    return typed.view(len(rows), *part.shape)


def _runs(ids: PageTable) -> list[tuple[int, int, int]]:
    """Runs of consecutive pages: each one's index in `ids`, first page and length."""
    starts = [0, *(np.flatnonzero(np.diff(ids) != 1) + 1).tolist()]
    ends = [*starts[1:], len(ids)]
    return [(a, int(ids[a]), b - a) for a, b in zip(starts, ends, strict=True) if b > a]
