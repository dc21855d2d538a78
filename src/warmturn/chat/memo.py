"""Remembers the work done on recent prompts, so that a history's next turn need not redo it.

The work on one prompt is kept as a *record*, which has a named part for each stage. A later prompt
is given the parts of the records that begin most like it. That choice is only a guess. So each part
holds what it was computed from, and its stage reuses only what came from the same input.

A part is never changed once it has been put, so any number of threads may read it.
"""

import gc
import marshal
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, islice
from operator import is_not
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

MAX_BYTES = 256 << 20
MAX_RECORDS = 1024  # a search looks at every record

# A record replaces an earlier one that differs only in this many of its last hashes. A history's
# end is often rewritten, for example when a client moves its `cache_control`.
_REWRITTEN_END = 4
_RECORD_BYTES = 4096  # for its own objects, its salt and its small parts
_MAPPED_BYTES = 64  # for an item's places in the lists of `Work.map`
_MARSHAL_WITHOUT_REFERENCES = 2  # in later versions, equal values may give different bytes

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Hashes = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class _Record:
    scope: tuple[str, str, str]  # the tenant, the salt, and the kind of input
    hashes: _Hashes  # of the input's pieces, in order
    parts: dict[str, Any]
    nbytes: int


class MemoStore:
    """Owns one model's records, and forgets the oldest past `max_bytes`. Any thread may call it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._lock = Lock()
        self._records: dict[_Record, None] = {}  # a set that keeps its order, the oldest first

    def memo(self, tenant: str, salt: str, may_store: bool = True) -> "Memo":
        """Return what one request may see. Without `may_store`, it leaves nothing behind."""
        return Memo(self, tenant, salt, may_store)

    def find(self, scope: tuple[str, str, str], hashes: _Hashes) -> list[tuple[int, _Record]]:
        """Return the records that begin with some of `hashes`, and with how many, the best last."""
        with self._lock:
            in_scope = [record for record in self._records if record.scope == scope]
        matches = [(_common_hashes(record.hashes, hashes), record) for record in in_scope]
        return sorted((match for match in matches if match[0]), key=lambda match: match[0])

    def add(self, record: _Record, replaced: Sequence[_Record]) -> None:
        if record.nbytes > self._max_bytes:
            return
        with self._lock:
            for earlier in replaced:
                self._forget(earlier)
            self._records[record] = None
            self.nbytes += record.nbytes
            while self.nbytes > self._max_bytes:
                self._forget(next(iter(self._records)))
            if len(self._records) > MAX_RECORDS:
                # Many short prompts must not push out a long one, which costs far more to redo.
                older = islice(self._records, MAX_RECORDS // 2)
                self._forget(min(older, key=lambda each: each.nbytes))

    def _forget(self, record: _Record) -> None:
        if record in self._records:  # another thread may have replaced it already
            del self._records[record]
            self.nbytes -= record.nbytes


@dataclass(frozen=True)
class Memo:
    """The records of one tenant and salt. No request's time depends on what another's hold."""

    store: MemoStore | None = None
    tenant: str = ""
    salt: str = ""
    may_store: bool = False

    def open(self, kind: str, hashes: Sequence[int]) -> "Work":
        """Begin the work on an input of some `kind`, whose pieces have these hashes."""
        if self.store is None:
            return NO_WORK
        scope = (self.tenant, self.salt, kind)
        array = np.array(hashes, np.int64)
        matches = self.store.find(scope, array)
        return _RememberedWork(self.store if self.may_store else None, scope, array, matches)


NO_MEMO = Memo()


class Work:
    """The work on one prompt, which is all done on one thread.

    This base class has nothing from earlier prompts, and keeps nothing.
    """

    remembers = False

    def get(self, name: str) -> Any:
        """Return the part last put under `name`, for this prompt or a like one, or None."""

    def put(self, name: str, part: Any, nbytes: int = 0) -> None:
        """Add a part. `nbytes` is no less than what it holds beyond the other parts."""

    def keep(self) -> None:
        """Make the parts available to later prompts. Call this once the work has succeeded."""

    def nonce(self) -> str:
        """Return a text that no client knows. A history keeps it, so its tagged copies match."""
        nonce: str = self.get("nonce") or secrets.token_hex(8)
        self.put("nonce", nonce)
        return nonce

    def map(
        self,
        name: str,
        function: Callable[[int, _Item], _Result],
        items: Sequence[_Item],
        size_of: Callable[[_Result], int],
        like: str | None = None,
    ) -> list[_Result]:
        """Return `function` of each item's number and the item. It may depend on nothing else.

        The leading items that are the very objects of last time get the very results of last time,
        or those in the part named `like`, which has the same function.
        """
        return list(map(function, count(), items))


NO_WORK = Work()


class _RememberedWork(Work):
    """Owns the parts of a new record until it is kept."""

    remembers = True

    def __init__(
        self,
        store: MemoStore | None,
        scope: tuple[str, str, str],
        hashes: _Hashes,
        matches: list[tuple[int, _Record]],
    ) -> None:
        self._store = store
        self._scope = scope
        self._hashes = hashes
        self._matches = matches
        self._parts: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}

    def get(self, name: str) -> Any:
        if name in self._parts:
            return self._parts[name]
        # The best record may lack the part: a count of tokens, for one, finds no marks.
        for _, record in reversed(self._matches):
            if name in record.parts:
                return record.parts[name]
        return None

    def put(self, name: str, part: Any, nbytes: int = 0) -> None:
        self._parts[name] = part
        self._sizes[name] = nbytes

    def map(
        self,
        name: str,
        function: Callable[[int, _Item], _Result],
        items: Sequence[_Item],
        size_of: Callable[[_Result], int],
        like: str | None = None,
    ) -> list[_Result]:
        results: list[_Result] = []
        sizes: list[int] = []
        shared = 0  # how many results are counted in the other part
        for source in dict.fromkeys([like or name, name]):
            earlier_items, earlier_results, earlier_sizes = self.get(source) or ((), (), ())
            same = count_identical(earlier_items, items)
            results += earlier_results[len(results) : same]
            sizes += earlier_sizes[len(sizes) : same]
            if source != name and source in self._parts:
                shared = same
        results += map(function, count(len(results)), items[len(results) :])
        sizes += map(size_of, results[len(sizes) :])
        nbytes = _MAPPED_BYTES * len(items) + sum(sizes[shared:])
        self.put(name, (tuple(items), tuple(results), sizes), nbytes)
        return results

    def keep(self) -> None:
        # A request holds this until its reply ends, and must not keep old records alive so long.
        matches, self._matches = self._matches, []
        if self._store is None:
            return
        nbytes = _RECORD_BYTES + self._hashes.nbytes + sum(self._sizes.values())
        record = _Record(self._scope, self._hashes, dict(self._parts), nbytes)
        replaced = [
            earlier
            for common, earlier in matches
            if common >= len(earlier.hashes) - _REWRITTEN_END
            and earlier.parts.keys() <= record.parts.keys()
        ]
        self._store.add(record, replaced)


def exact_bytes(data: Any) -> bytes | None:
    """Return bytes that are equal only for the same JSON data, or None for other objects.

    `==` would not do. It takes 1 for 1.0 and True, and ignores the order of a dictionary's keys.
    """
    try:
        return marshal.dumps(data, _MARSHAL_WITHOUT_REFERENCES)
    except ValueError:
        return None


def measure(objects: list[Any]) -> int:
    """Return the bytes that some data and all that it refers to take. It must have no cycle.

    An object is counted each time that it is referred to.
    """
    nbytes = 0
    while objects:
        nbytes += sum(map(sys.getsizeof, objects))
        # The collector does not list the keys of a dictionary whose keys are all strings.
        keys = chain.from_iterable(each for each in objects if type(each) is dict)
        nbytes += sum(map(sys.getsizeof, set(keys)))
        objects = [each for each in gc.get_referents(*objects) if not isinstance(each, type)]
    return nbytes


def count_identical(first: Sequence[object], second: Sequence[object]) -> int:
    """Return how many of the leading items of two sequences are the very same objects."""
    different = compress(count(), map(is_not, first, second))
    return next(different, min(len(first), len(second)))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix.

    A binary search over slices keeps the comparisons in C, and their total length linear.
    """
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _common_hashes(first: _Hashes, second: _Hashes) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
