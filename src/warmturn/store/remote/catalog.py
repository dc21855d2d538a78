"""Names a history's objects so that any server can find them, in a store that cannot list keys.

Positions fall into cells of a fixed size. Full KV is stored a cell at a time, and a point adds the
KV from its cell's start, its window and its recurrent state. A flag on a cell says that it is worth
asking for each position in it. Nothing is ever updated.
"""

import hashlib

import numpy as np

from warmturn.core.commands import Find, Record, Survey
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass, Tokens
from warmturn.store.remote.objects import Objects, name

CELL_TOKENS = 256
_CELLS_TRIED = 8  # other branches flag cells too, and a search must end soon


class _Names:
    """Of the objects along one path. They hold no tokens."""

    def __init__(self, root: bytes, tokens: Tokens, layout: Layout, cell: int) -> None:
        self._root, self._layout, self._cell = root, layout, cell
        self._bytes = tokens.astype("<i4").tobytes()
        self._chains = [hashlib.sha256(root)]  # up to each cell's start
        for end in range(cell, len(tokens) + 1, cell):
            self._chains.append(self._chain(end, len(self._chains) - 1))

    def flag(self, cell: int) -> str:
        return name(self._key(cell * self._cell, "flag"))

    def cell_of(self, position: int) -> int:
        """The cell that holds the token before `position`."""
        return (position - 1) // self._cell

    def cells(self, position: int) -> list[Record]:
        """The full KV before that cell."""
        ends = range(self._cell, position, self._cell)
        return [self.part(StateClass.FULL, end) for end in ends]

    def point(self, position: int) -> list[Record]:
        kinds = (StateClass.FULL, *self._layout.snapshot_kinds)
        return [self.part(kind, position) for kind in kinds]

    def sign(self, position: int) -> str:
        """The value that is written last of all a point's."""
        return name(self.part((StateClass.FULL, *self._layout.snapshot_kinds)[-1], position).key)

    def part(self, kind: StateClass, end: int) -> Record:
        start = end
        if kind is StateClass.FULL:
            start = self.cell_of(end) * self._cell
        elif kind is StateClass.WINDOW:
            start = self._layout.window_start(end)
        key, size = self._key(end, f"{kind}:{start}"), self._layout.object_bytes(kind, end - start)
        return Record(key, self._root, self._root, kind, start, end, np.empty(0, np.int32), size)

    def _key(self, position: int, label: str) -> bytes:
        prefix = self._chain(position, position // self._cell).digest()
        return hashlib.sha256(prefix + label.encode()).digest()

    def _chain(self, position: int, cell: int) -> "hashlib._Hash":
        chain = self._chains[cell].copy()
        chain.update(self._bytes[4 * cell * self._cell : 4 * position])
        return chain


class Catalog:
    def __init__(self, objects: Objects, layout: Layout, cell: int = CELL_TOKENS) -> None:
        self._objects, self._client = objects, objects.client
        self._layout, self._cell = layout, cell

    def answer(self, question: Find | Survey) -> list[Record]:
        names = _Names(question.root, question.tokens, self._layout, self._cell)
        if isinstance(question, Find):
            return self._find(names, question.after, len(question.tokens))
        return self._survey(names, question.positions)

    def _find(self, names: _Names, after: int, limit: int) -> list[Record]:
        """The objects of the deepest whole point past `after`, or none."""
        size, tried = self._cell, 0
        for cell in reversed(self._flagged(names, range(after // size, names.cell_of(limit) + 1))):
            positions = range(min(limit, (cell + 1) * size), max(after, cell * size), -1)
            if not positions:
                continue
            signs = self._client.present([names.sign(position) for position in positions])
            for position in (at for at, found in zip(positions, signs, strict=True) if found):
                records = [*names.cells(position), *names.point(position)]
                lacking = self._lacking(records)
                if not lacking:
                    return records
                if lacking[0].end <= cell * size:  # nothing past a gap in the KV is whole
                    limit = lacking[0].end - 1
                    break
            if (tried := tried + 1) == _CELLS_TRIED:
                break
        return []

    def _flagged(self, names: _Names, cells: range) -> list[int]:
        flags = [(cell, names.flag(cell)) for cell in cells]
        if not self._layout.snapshot_kinds:  # then the end of any cell is a point
            flags += [(cell, names.sign((cell + 1) * self._cell)) for cell in cells[:-1]]
        found = self._client.present([flag for _, flag in flags])
        return sorted({cell for (cell, _), there in zip(flags, found, strict=True) if there})

    def _survey(self, names: _Names, positions: list[int]) -> list[Record]:
        """Flag these points' cells. Return the objects that they lack, the deepest point first."""
        flags = list({names.flag(names.cell_of(position)) for position in positions})
        for flag, found in zip(flags, self._client.present(flags), strict=True):
            if not found:
                self._client.put(flag, b"1")
        records = names.cells(positions[-1])
        records += [record for position in reversed(positions) for record in names.point(position)]
        return self._lacking(list({record.key: record for record in records}.values()))

    def _lacking(self, records: list[Record]) -> list[Record]:
        found = self._objects.whole(records)
        return [record for record, whole in zip(records, found, strict=True) if not whole]
