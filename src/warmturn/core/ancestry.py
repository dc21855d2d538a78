"""Works out which stored range of full KV each stored object continues.

Each object's record names its parent: the range before it, as the server that wrote it cut the
tokens. Another server may cut the same tokens differently, and the named parent may have been
evicted while that other range remains. An object's key is a hash of all the tokens before its end,
so any range with the right tokens can be recognised as its parent.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from warmturn.core.commands import Record
from warmturn.core.spec import StateClass, Tokens


def hash_tokens(chain: "hashlib._Hash", tokens: Tokens) -> "hashlib._Hash":
    """Return the running hash `chain` extended by `tokens`. `chain` itself is not changed."""
    chain = chain.copy()
    chain.update(tokens.astype("<i4").tobytes())
    return chain


def object_key(chain: "hashlib._Hash", kind: StateClass, start: int) -> bytes:
    """Return an object's key. `chain` has hashed the root and the tokens up to the object's end."""
    return hashlib.sha256(chain.digest() + f"{kind}:{start}".encode()).digest()


def anchor_of(record: Record) -> int:
    """How much full KV an object needs before it."""
    return record.start if record.kind is StateClass.FULL else record.end


def find_parents(records: Iterable[Record]) -> dict[Record, Record | None]:
    """Give each object the range that holds the token before it, or None if it begins a history.

    Ranges come first, each after its parent. An object whose KV is gone is left out, and so is one
    whose key is not that of its tokens.
    """
    by_root: defaultdict[bytes, list[Record]] = defaultdict(list)
    for record in records:
        by_root[record.root].append(record)
    ranges: dict[Record, Record | None] = {}
    snapshots: dict[Record, Record | None] = {}
    for root, objects in by_root.items():
        linker = _Linker(root, objects)
        ranges.update(linker.link_ranges())
        snapshots.update(linker.link_snapshots())
    return ranges | snapshots


class _Linker:
    """Links the objects of one model, tenant and salt."""

    def __init__(self, root: bytes, records: list[Record]) -> None:
        self._root = root
        ranges = [record for record in records if record.kind is StateClass.FULL]
        self._ranges = sorted(ranges, key=lambda record: (record.start, -record.end, record.key))
        self._snapshots = [record for record in records if record.kind is not StateClass.FULL]
        self._by_key = {record.key: record for record in self._ranges}
        self._starts = np.array([record.start for record in self._ranges], np.int64)
        self._ends = np.array([record.end for record in self._ranges], np.int64)
        # For each range that has been linked, the running hash at its start.
        self._chains: dict[Record, hashlib._Hash] = {}

    def link_ranges(self) -> dict[Record, Record | None]:
        parents: dict[Record, Record | None] = {}
        for record in self._ranges:
            if not 0 < len(record.tokens) == record.end - record.start:
                continue
            if record.start == 0:
                chain = hashlib.sha256(self._root)
                if _has_key(record, chain):
                    parents[record], self._chains[record] = None, chain
            elif parent := self._parent(record):
                parents[record] = parent
                self._chains[record] = self._chain(parent, record.start)
        return parents

    def link_snapshots(self) -> dict[Record, Record | None]:
        return {record: parent for record in self._snapshots if (parent := self._parent(record))}

    def _parent(self, record: Record) -> Record | None:
        position = anchor_of(record)
        if named := self._by_key.get(record.parent):
            candidates = [named]
        else:
            covering = np.flatnonzero((self._starts < position) & (position <= self._ends))
            candidates = [self._ranges[index] for index in covering]
        for candidate in candidates:
            covers = candidate in self._chains and candidate.start < position <= candidate.end
            if covers and _has_key(record, self._chain(candidate, position)):
                return candidate
        return None

    def _chain(self, holder: Record, position: int) -> "hashlib._Hash":
        return hash_tokens(self._chains[holder], holder.tokens[: position - holder.start])


def _has_key(record: Record, before: "hashlib._Hash") -> bool:
    return object_key(hash_tokens(before, record.tokens), record.kind, record.start) == record.key
