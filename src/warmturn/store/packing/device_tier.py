"""The packed tier: stored objects in pages of the device's pool, which the cache lends it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from warmturn.core.commands import Record
from warmturn.core.layout import ceil_div
from warmturn.core.spec import PageTable
from warmturn.store.device_pool import DevicePool
from warmturn.store.extents import copy_bytes, empty_bytes, joined_on
from warmturn.store.packing.codecs import Packed, State


class _Entry(NamedTuple):
    pages: PageTable
    nbytes: int
    packed: Packed | None  # without its data, or None if the object stayed raw


class PackedTier:
    """Implements `store.tier.Tier`. It owns the record of which pages hold which object.

    The pages are the cache's. It lends them for each write, until that is answered. It keeps them
    while the object is stored, or a copy that has not been revoked reads it. It may reuse them
    before `delete` is called.
    """

    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._rooms: dict[bytes, PageTable] = {}  # for the write in progress
        self._objects: dict[bytes, _Entry] = {}

    def lend(self, record: Record, room: PageTable) -> None:
        """Say which pages the next `write` of this object is to fill, in order."""
        self._rooms[record.key] = room.ravel()

    def buffer(self, record: Record) -> Tensor:
        return empty_bytes(record.nbytes, self._pool.device)

    def write(self, record: Record, data: State) -> None:
        room = self._rooms.pop(record.key)
        flat = joined_on(self._pool.device, data.data if isinstance(data, Packed) else data)
        page_count = ceil_div(len(flat), self._pool.layout.page_bytes)
        if page_count > len(room):
            raise MemoryError(f"the object needs {page_count} pages, and was lent {len(room)}")
        pages = room[:page_count].copy()
        for paged, piece in self._pieces(pages, flat):
            copy_bytes(paged, piece)
        packed = data._replace(data=empty_bytes(0)) if isinstance(data, Packed) else None
        self._objects[record.key] = _Entry(pages, len(flat), packed)

    def discard(self, record: Record) -> None:
        self._rooms.pop(record.key, None)
        self.delete(record.key)

    def read(self, record: Record) -> Tensor | Packed:
        pages, nbytes, packed = self._objects[record.key]
        flat = empty_bytes(nbytes, self._pool.device)
        for paged, piece in self._pieces(pages, flat):
            copy_bytes(piece, paged)
        return flat if packed is None else packed._replace(data=flat)

    def delete(self, key: bytes) -> None:
        self._objects.pop(key, None)

    def close(self) -> None:
        """Do nothing, since the memory is the pool's."""

    def _pieces(self, pages: PageTable, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pieces of the pages, each with the view of `flat` that it holds."""
        by_page = self._pool.by_page
        _, planes, width = by_page.shape
        whole_pages, rest = divmod(len(flat), planes * width)
        body = flat[: len(flat) - rest].view(whole_pages, planes, width)
        breaks = (np.flatnonzero(np.diff(pages[:whole_pages]) != 1) + 1).tolist()
        for start, end in pairwise([0, *breaks, whole_pages]):
            if end > start:
                first = int(pages[start])
                yield by_page[first : first + end - start], body[start:end]
        if rest:
            last_page = by_page[int(pages[-1])]
            tail = flat[len(flat) - rest :]
            whole_planes, last_bytes = divmod(rest, width)
            yield last_page[:whole_planes], tail[: rest - last_bytes].view(whole_planes, width)
            yield last_page[whole_planes, :last_bytes], tail[rest - last_bytes :]
