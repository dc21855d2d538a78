"""Finds a prompt's objects in a key-value store that cannot list its keys.

Every key is computed from the tokens, so any server can ask for it. Token positions are divided
into cells of a fixed size, and full KV is stored as one object for each cell. A resume point adds
the full KV from its cell's start up to the point, and its snapshot (window KV and recurrent state).

A point may lie at any position, and asking for every position of a long prompt would be too slow.
So a writer also sets a flag on the point's cell, and a search asks for the positions of flagged
cells only. No value is ever updated.

Of several ranks, one answers a search, for which an object needs every rank's part. Each answers a
survey for its own part.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from warmturn.core.commands import Find, Record, Survey
from warmturn.core.image_tags import cut_after
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass, Tokens
from warmturn.store.remote.objects import Objects, name

CELL_TOKENS = 256
# A cell may have been flagged for another branch of the history, and a search must end soon.
_MAX_CELLS_SEARCHED = 8
_TOKEN_BYTES = 4


class PromptKeys:
    """Computes the keys and records of the objects along one prompt.

    It owns the running hash at each cell's start. The records carry no tokens, since whoever asks
    for them already has the tokens.
    """

    def __init__(self, root: bytes, tokens: Tokens, layout: Layout, cell_tokens: int) -> None:
        self._root = root
        self._layout = layout
        self._cell_tokens = cell_tokens
        self._tokens = tokens
        self._token_bytes = tokens.astype("<i4").tobytes()
        self._point_kinds = (StateClass.FULL, *layout.snapshot_kinds)  # in the order of writing
        self._cell_hashes = [hashlib.sha256(root)]
        self.whole_cells = len(tokens) // cell_tokens
        for cell in range(self.whole_cells):
            self._cell_hashes.append(self._hash_up_to((cell + 1) * cell_tokens, cell))

    def flag(self, cell: int) -> str:
        """Return the store's key for the flag which says that a cell contains a point."""
        return name(self._key(cell * self._cell_tokens, "flag"))

    def slice_flag(self, start: int) -> str:
        """Return the key of `SparingCatalog`'s flag for the slice that begins at `start`."""
        return name(self._key(start, "slice flag"))

    def whole_cell(self, cell: int) -> Record:
        """Return the full KV of one of the first `whole_cells` cells."""
        return self._record(StateClass.FULL, (cell + 1) * self._cell_tokens)

    def last_written(self, position: int) -> Record:
        """Return the object of a resume point that is written last."""
        return self._record(self._point_kinds[-1], position)

    def cell_of(self, position: int) -> int:
        """Return the cell that holds the token before `position`."""
        return (position - 1) // self._cell_tokens

    def earlier_cells(self, position: int) -> list[Record]:
        """Return the full KV of all the cells before `cell_of(position)`."""
        return [self.whole_cell(cell) for cell in range(self.cell_of(position))]

    def point(self, position: int) -> list[Record]:
        """Return the objects that a resume point adds to the earlier cells."""
        return [self._record(kind, position) for kind in self._point_kinds]

    def _record(self, kind: StateClass, end: int) -> Record:
        if kind is StateClass.FULL:
            start = self.cell_of(end) * self._cell_tokens
        elif kind is StateClass.WINDOW:
            start = self._layout.window_start(end)
        else:
            start = end
        key = self._key(end, f"{kind}:{start}")
        size = self._layout.object_bytes(kind, end - start)
        return Record(key, self._root, self._root, kind, start, end, np.empty(0, np.int32), size)

    def _key(self, position: int, label: str) -> bytes:
        # A cell may end among an image's tags. Its key must still have all of them.
        end = cut_after(self._tokens, position)
        prefix = self._hash_up_to(end, position // self._cell_tokens).digest()
        return hashlib.sha256(prefix + label.encode()).digest()

    def _hash_up_to(self, position: int, cell: int) -> "hashlib._Hash":
        """Return the running hash of the tokens before `position`, continued from `cell`'s."""
        cell_start = cell * self._cell_tokens
        running = self._cell_hashes[cell].copy()
        running.update(self._token_bytes[_TOKEN_BYTES * cell_start : _TOKEN_BYTES * position])
        return running


class Catalog:
    """Answers the cache's `Find` and `Survey` commands. It keeps no state between them."""

    def __init__(self, objects: Objects, layout: Layout, cell: int = CELL_TOKENS) -> None:
        self._objects = objects
        self._client = objects.client
        self._layout = layout
        self._cell_tokens = cell

    def answer(self, question: Find | Survey) -> list[Record]:
        """Return the objects to load for a `Find`, or the objects to write for a `Survey`."""
        keys = PromptKeys(question.root, question.tokens, self._layout, self._cell_tokens)
        if isinstance(question, Find):
            return self._find(keys, question.after, len(question.tokens))
        return self._survey(keys, question.positions)

    def _find(self, keys: PromptKeys, after: int, limit: int) -> list[Record]:
        """Return the objects of the deepest complete point past `after` and up to `limit`."""
        cells = range(after // self._cell_tokens, keys.cell_of(limit) + 1)
        cells_searched = 0
        for cell in self._cells_with_points(keys, cells):
            cell_start = cell * self._cell_tokens
            cell_end = cell_start + self._cell_tokens
            positions = range(min(limit, cell_end), max(after, cell_start), -1)
            if not positions:
                continue
            for position in self._marked_points(keys, positions):
                records = [*keys.earlier_cells(position), *keys.point(position)]
                missing = self._missing(records, every_part=True)
                if not missing:
                    return records
                if missing[0].end <= cell_start:
                    # An earlier cell's KV is gone, so no point at or past its end is complete.
                    limit = missing[0].end - 1
                    break
            cells_searched += 1
            if cells_searched == _MAX_CELLS_SEARCHED:
                break
        return []

    def _cells_with_points(self, keys: PromptKeys, cells: range) -> Iterable[int]:
        """Return, from the deepest, those of `cells` that may contain a resume point."""
        probes = [(cell, keys.flag(cell)) for cell in cells]
        if not self._layout.snapshot_kinds:
            # A model with only full KV can resume at the end of any stored cell, flagged or not.
            for cell in range(cells.start, min(cells.stop, keys.whole_cells)):
                markers = self._markers(keys, (cell + 1) * self._cell_tokens)
                probes += [(cell, marker) for marker in markers]
        return sorted(self._present(probes), reverse=True)

    def _marked_points(self, keys: PromptKeys, positions: Sequence[int]) -> list[int]:
        """Return those of `positions` at which some server has finished writing a point."""
        probes = [(at, marker) for at in positions for marker in self._markers(keys, at)]
        marked = self._present(probes)
        return [position for position in positions if position in marked]

    def _markers(self, keys: PromptKeys, position: int) -> list[str]:
        """Return the store's key, in each format, for the value of a point that is written last."""
        return self._objects.first_pieces(keys.last_written(position))

    def _present(self, probes: list[tuple[int, str]]) -> set[int]:
        """Given numbers, each with a key, return the numbers for which the store has a key."""
        present = self._client.present([key for _, key in probes])
        return {number for (number, _), found in zip(probes, present, strict=True) if found}

    def _survey(self, keys: PromptKeys, positions: list[int]) -> list[Record]:
        """Flag the cells of these points, and return the objects of theirs that the store lacks.

        The cells' full KV comes first, and then the points, from the deepest.
        """
        flags = list({flag for position in positions for flag in self._flags(keys, position)})
        for flag, found in zip(flags, self._client.present(flags), strict=True):
            if not found:
                self._client.put(flag, b"1")
        records = keys.earlier_cells(positions[-1])
        for position in reversed(positions):
            records += keys.point(position)
        unique = {record.key: record for record in records}
        return self._missing(list(unique.values()))

    def _flags(self, keys: PromptKeys, position: int) -> list[str]:
        """Return the keys of the flags that lead a search to a point."""
        return [keys.flag(keys.cell_of(position))]

    def _missing(self, records: list[Record], every_part: bool = False) -> list[Record]:
        present = self._objects.has_all_pieces(records, every_part)
        return [record for record, found in zip(records, present, strict=True) if not found]
