"""How a model's state maps onto pages of one size, so that all three classes share one pool."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from warmturn.core.scan_buffers import buffer_parts
from warmturn.core.spec import NARROW_ALIGN, Part, StateClass, StateSpec

_ALIGN = 64
_KV_ALIGN = 16
_KV = (StateClass.FULL, StateClass.WINDOW)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Place(NamedTuple):
    """Where a KV part lies: in which of its class's rows, and from which byte of that row."""

    row: int
    offset: int


@dataclass(frozen=True)
class Layout:
    """The pool is `planes` arrays of token rows, and a page is `page_tokens` rows of each plane.

    A row is as wide as the widest KV part, and narrower parts of one class share a row. Each row
    of full KV has its own plane, so consecutive pages are one strided tensor to attention. Window
    rows fill the same planes, in as many pages side by side (columns) as they need. A recurrent
    snapshot is plain bytes, cut into pages. They are those of a slot, unless snapshots are rounded.
    """

    spec: StateSpec
    page_tokens: int = 32
    # For a model that is only simulated, and so has no kernels to suit: a row is one byte, and no
    # part has a place. Parts of any widths then take exactly their size.
    is_tight: bool = False
    # Whether a slot also has a buffer for each scan, after its state. No snapshot holds those.
    buffers_scans: bool = False

    @cached_property
    def planes(self) -> int:
        return self._rows(StateClass.FULL) or self._rows(StateClass.WINDOW) or 1

    @cached_property
    def row_bytes(self) -> int:
        parts = [part for part in self.spec.parts if part.kind in _KV]
        if self.is_tight:  # without KV, a page is as large as a snapshot
            return 1 if parts else ceil_div(self.state_bytes, self.page_tokens)
        widest = max((part.nbytes for part in parts), default=1024)
        widths = {widest}
        if any(part.is_narrow for part in parts):
            # With their scales, two parts of half the width just miss sharing a row.
            widths |= {ceil_div(widest, part.nbytes) * part.nbytes for part in parts}
        # Sparse attention's index keys may fill a row best beside their layer's widest part.
        widths |= {widest + part.nbytes for part in parts if part.name == "index"}
        # Take the width that makes full KV, and then window KV, smallest.
        return min(
            sorted(widths),
            key=lambda width: [width * _row_count(_place(self.spec.of(k), width)) for k in _KV],
        )

    @cached_property
    def places(self) -> dict[Part, Place]:
        """Where each KV part lies."""
        full, window = (_place(self.spec.of(kind), self.row_bytes) for kind in _KV)
        return full | window

    def _rows(self, kind: StateClass) -> int:
        if self.is_tight:
            return self.spec.nbytes(kind)
        return _row_count({part: self.places[part] for part in self.spec.of(kind)})

    @cached_property
    def page_bytes(self) -> int:
        return self.planes * self.page_tokens * self.row_bytes

    @cached_property
    def full_columns(self) -> int:
        return ceil_div(self._rows(StateClass.FULL), self.planes)

    @cached_property
    def window_columns(self) -> int:
        return ceil_div(self._rows(StateClass.WINDOW), self.planes)

    @cached_property
    def token_bytes(self) -> dict[StateClass, int]:
        """What one token of each KV class takes in a stored object."""
        return {kind: self._rows(kind) * self.row_bytes for kind in _KV}

    @cached_property
    def slot_offsets(self) -> dict[Part, int]:
        """Where each recurrent part begins in a slot, and each part of a scan's buffer."""
        buffers = buffer_parts(self.spec) if self.buffers_scans else []
        return _end_to_end([*self.spec.of(StateClass.RECURRENT), *buffers])

    @cached_property
    def state_offsets(self) -> dict[Part, int]:
        """Where each recurrent part begins in a snapshot. The parts have their types there."""
        return _end_to_end(part.in_snapshot for part in self.spec.of(StateClass.RECURRENT))

    @cached_property
    def state_bytes(self) -> int:
        """The size of the recurrent state in one snapshot."""
        return _end_of(self.state_offsets)

    @cached_property
    def state_pages(self) -> int:
        return ceil_div(self.state_bytes, self.page_bytes)

    @cached_property
    def slot_bytes(self) -> int:
        return ceil_div(_end_of(self.slot_offsets), self.page_bytes) * self.page_bytes

    @cached_property
    def snapshot_kinds(self) -> tuple[StateClass, ...]:
        """The classes that a resume point needs besides full KV."""
        return tuple(k for k in (StateClass.WINDOW, StateClass.RECURRENT) if self.spec.of(k))

    @cached_property
    def replay_tokens(self) -> int | None:
        """How many tokens must be recomputed to resume from full KV alone, with no snapshot.

        It is 0 for a model with only full KV. Each window layer adds `window - 1`, because its
        inputs must be exact over a whole window. Layers that read another layer's KV add nothing,
        since they come after every layer that keeps state. It is None for a model with recurrent
        state, where the inexact first outputs of the replay would stay in that state for good.
        """
        if self.state_bytes:
            return None
        layers = {part.layer: part.layers for part in self.spec.of(StateClass.WINDOW)}
        return sum(layers.values()) * (self.spec.window - 1)

    def blocks(self, tokens: int) -> int:
        """The rows of a block table that hold this many tokens."""
        return -(-tokens // self.page_tokens)

    def window_start(self, position: int) -> int:
        """The first position whose window KV the token at `position` sees."""
        return max(0, position - self.spec.window + 1) if self.window_columns else position

    def window_rows(self, position: int) -> int:
        """The rows of the window's block table in a snapshot at `position`."""
        return self.blocks(position) - self.window_start(position) // self.page_tokens

    def window_pages(self, chunk: int) -> int:
        """The most window pages that a sequence holds while it computes `chunk` tokens."""
        return (self.blocks(self.spec.window + chunk) + 1) * self.window_columns

    def object_bytes(self, kind: StateClass, tokens: int) -> int:
        if kind is StateClass.RECURRENT:
            return self.state_bytes
        return self.token_bytes[kind] * tokens

    def snapshot_bytes(self, position: int) -> int:
        """The size of the recurrent state and the window KV that resume at `position`."""
        window = position - self.window_start(position)
        return self.state_bytes + self.token_bytes[StateClass.WINDOW] * window


def _place(parts: Iterable[Part], row_bytes: int) -> dict[Part, Place]:
    """Place the KV parts of one class. The widest go first, each into the first row that has room.

    Stored objects hold these rows as they are, so this order must never change.
    """
    places = {}
    used: list[int] = []  # the bytes that are taken in each row
    for part in sorted(parts, key=lambda part: -part.nbytes):
        place = _first_fit(used, part, row_bytes)
        if place.row == len(used):
            used.append(0)
        used[place.row] = place.offset + part.nbytes
        places[part] = place
    return places


def _first_fit(used: list[int], part: Part, row_bytes: int) -> Place:
    align = NARROW_ALIGN if part.is_narrow else _KV_ALIGN
    for row, end in enumerate(used):
        offset = ceil_div(end, align) * align
        if offset + part.nbytes <= row_bytes:
            return Place(row, offset)
    return Place(len(used), 0)


def _row_count(places: dict[Part, Place]) -> int:
    return len({place.row for place in places.values()})


def _end_to_end(parts: Iterable[Part]) -> dict[Part, int]:
    """Return the offsets of recurrent parts that follow each other."""
    offsets = {}
    end = 0
    for part in parts:
        offsets[part] = end
        end += ceil_div(part.nbytes, _ALIGN) * _ALIGN
    return offsets


def _end_of(offsets: dict[Part, int]) -> int:
    return max((offset + part.nbytes for part, offset in offsets.items()), default=0)
