"""Looks over a cache folder from outside. A server may add or remove any file meanwhile.

Only regular files that are named as warmturn names its own are ever read or removed.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from xxhash import xxh3_128

from warmturn.core.ancestry import find_parents
from warmturn.core.commands import Record
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError, is_passing
from warmturn.store import format
from warmturn.store.format import DamagedError

_MODEL = re.compile(r"[0-9a-f]{32}")
_OBJECT = re.compile(r"[0-9a-f]{64}\.state")
_PARTIAL = re.compile(r"[0-9a-f]{64}\.(\d{1,9})(\.[0-9a-f]{8})?\.partial")
_DIGEST = re.compile(r"\d+(-\d+){4}")
_READ_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class Stored:
    path: Path
    size: int
    written: float  # Unix time
    record: Record | None = None
    damage: str | None = None  # why there is no record


def models(cache_dir: Path) -> list[Path]:
    """A folder for each model, named by its fingerprint."""
    return [path for path in _list(cache_dir / f"v{format.VERSION}", _MODEL) if path.is_dir()]


def objects(model: Path, thorough: bool = False) -> Iterator[Stored]:
    """Check each header, and if `thorough` each state too."""
    for path, found in _files(model, _OBJECT):
        try:
            yield _read(path, thorough)
        except FileNotFoundError:
            continue
        except OSError as error:
            if is_passing(error):  # or a sound file would be removed as damaged
                raise ConfigError(f"cannot read {path}: {error.strerror}") from error
            yield Stored(path, found.st_size, found.st_mtime, damage=str(error.strerror))


def size(model: Path) -> int:
    return sum(found.st_size for _, found in _files(model, _OBJECT))


def abandoned(model: Path) -> list[Stored]:
    """What a writer that has died had not finished. After an hour, its id may be another's."""
    stale = time.time() - 3600
    return [
        Stored(path, found.st_size, found.st_mtime)
        for path, found in _files(model, _PARTIAL)
        if not psutil.pid_exists(int(path.name.split(".")[1])) or found.st_mtime < stale
    ]


def digests(cache_dir: Path) -> list[Stored]:
    """The remembered hashes of weight files."""
    files = _files(cache_dir / "digests", _DIGEST)
    return [Stored(path, found.st_size, found.st_mtime) for path, found in files]


def remove(files: Iterable[Stored]) -> None:
    folders = set()
    for file in files:
        try:
            file.path.unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot remove {file.path}: {error.strerror}") from error
        folders.add(file.path.parent)
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()  # if it is empty. A server makes it again


def to_prune(stored: list[Stored], max_size: float, before: float) -> list[Stored]:
    """What must go for the rest to fit `max_size`, with no history last written `before`.

    Histories go oldest first, and each from its end. So whatever remains can be resumed, even if
    the removal is cut short.
    """
    ranges, doomed = _forest(stored)
    pieces = [piece for one in ranges for piece in one.pieces()]
    total = sum(file.size for _, files in pieces for file in files)
    for (written, *_), files in sorted(pieces, key=lambda piece: piece[0]):
        if total <= max_size and written >= before:
            break
        doomed += files
        total -= sum(file.size for file in files)
    # With recurrent state, KV past the last snapshot resumes nothing.
    stranded = _needed(ranges, set()) - _needed(ranges, set(doomed)) - set(doomed)
    return doomed + [one.file for one in reversed(ranges) if one.file in stranded]


@dataclass
class _Range:
    """An object of full KV, with the snapshots inside it by position."""

    file: Stored
    start: int
    parent: "_Range | None"
    snapshots: dict[int, list[Stored]]
    latest: float = 0  # the last write of this or of anything that needs it

    def pieces(self) -> Iterator[tuple[tuple[float, int, int], list[Stored]]]:
        """What can only go together, each with its place in the order of removal."""
        yield (self.latest, -self.start, 0), [self.file]
        for position, files in self.snapshots.items():
            yield (self.latest, -self.start, -position), files


def _forest(stored: list[Stored]) -> tuple[list[_Range], list[Stored]]:
    """The ranges, parents first, and the files that are damaged or have lost their KV."""
    unusable = [file for file in stored if not file.record]
    files = {file.record: file for file in stored if file.record}
    # A plug-in's value stands alone: only its engine knows its place in a history.
    parents: dict[Record, Record | None] = {record: None for record in files if not record.end}
    parents |= find_parents(record for record in files if record.end)
    unusable += [file for record, file in files.items() if record not in parents]
    ranges: dict[Record, _Range] = {}
    for record, parent in parents.items():
        if parent is None:
            ranges[record] = _Range(files[record], record.start, None, {})
        elif record.kind is StateClass.FULL:
            ranges[record] = _Range(files[record], record.start, ranges[parent], {})
        else:
            ranges[parent].snapshots.setdefault(record.end, []).append(files[record])
    for one in reversed(ranges.values()):
        inside = (file.written for files in one.snapshots.values() for file in files)
        one.latest = max(one.latest, one.file.written, *inside)
        if one.parent:
            one.parent.latest = max(one.parent.latest, one.latest)
    return list(ranges.values()), unusable


def _needed(ranges: list[_Range], gone: set[Stored]) -> set[Stored]:
    """The full KV that leads to a recurrent snapshot."""
    needed = set()
    for one in reversed(ranges):
        kept = (file for files in one.snapshots.values() for file in files if file not in gone)
        if any(file.record and file.record.kind is StateClass.RECURRENT for file in kept):
            needed.add(one.file)
        if one.file in needed and one.parent:
            needed.add(one.parent.file)
    return needed


def _read(path: Path, thorough: bool) -> Stored:
    with path.open("rb") as file:
        found = os.fstat(file.fileno())
        try:
            record, state_sum = format.read_header(file, found.st_size)
            if record.key.hex() != path.stem:
                raise DamagedError("it is another object")
            if thorough:
                state = xxh3_128()
                while data := file.read(_READ_BYTES):
                    state.update(data)
                if state.digest() != state_sum:
                    raise DamagedError("the state fails its checksum")
        except DamagedError as error:
            return Stored(path, found.st_size, found.st_mtime, damage=str(error))
    return Stored(path, found.st_size, found.st_mtime, record)


def _files(folder: Path, name: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
    for path in _list(folder, name):
        with suppress(FileNotFoundError):
            if stat.S_ISREG((found := path.lstat()).st_mode):
                yield path, found


def _list(folder: Path, name: re.Pattern[str]) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if name.fullmatch(path.name))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from error
