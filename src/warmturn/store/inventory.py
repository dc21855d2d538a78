"""Lists, checks and prunes the files of a cache folder, without the help of a running server.

A server may add or remove any file meanwhile. Only regular files whose names have the form of
warmturn's own are ever read or removed.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import psutil
from xxhash import xxh3_128

from warmturn.core.ancestry import find_parents
from warmturn.core.commands import Record
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError, is_transient
from warmturn.store import format, names
from warmturn.store.format import DamagedError
from warmturn.store.packing import byte_planes
from warmturn.store.parts import WHOLE, Part, largest_packed

_MODEL_NAME = re.compile(r"[0-9a-f]{32}")
# A release that knows only format 1 removes any `<key>.state` that it cannot read, and leaves all
# other names alone. So each format has its own suffix.
_SUFFIXES = {format.RAW: ".state", format.PACKED: ".v2.state"}
OBJECT_NAME = re.compile(
    r"(?P<key>[0-9a-f]{64})(\.rank(?P<rank>\d{1,3})of(?P<ranks>[1-9]\d{0,2}))?(\.v2)?\.state"
)
# A file that is still being written. The second part of its name is the writer's process id.
_PARTIAL_NAME = re.compile(r"[0-9a-f]{64}\.(\d{1,9})(\.[0-9a-f]{8})?\.partial")
_DIGEST_NAME = re.compile(r"\d+(-\d+){4}")
_NAME_FILE = re.compile(r"[0-9a-f]{32}\.json")
_READ_BYTES = 2**22
_ABANDONED_AFTER_SECONDS = 3600
_AS_OWNER = "Check the folder, and run as the user who owns it"


@dataclass(frozen=True, eq=False)
class CacheFile:
    """A file in a cache folder. It has a record if it holds a stored object that is undamaged.

    An object that several ranks store is one `CacheFile`, whose size is that of all its `parts`.
    """

    path: Path
    size: int
    written: float  # Unix time
    record: Record | None = None
    damage: str | None = None  # why an object's file has no record
    packed_bytes: int | None = None  # of its state, if that is packed; of the largest part's
    parts: tuple["CacheFile", ...] = ()

    @property
    def files(self) -> tuple["CacheFile", ...]:
        """The single files that it stands for."""
        return self.parts or (self,)

    @property
    def raw_size(self) -> int:
        """The size that the file would have if its state were not packed."""
        if self.parts:
            return sum(part.raw_size for part in self.parts)
        if self.record is None or self.packed_bytes is None:
            return self.size
        return self.size - self.packed_bytes + self.record.nbytes


class FileName(NamedTuple):
    """What the name of an object's file says."""

    key: bytes
    version: int
    part: Part


def file_name(key: bytes, version: int, part: Part = WHOLE) -> str:
    """Return the name of an object's file in its model's folder."""
    return key.hex() + part.infix + _SUFFIXES[version]


def _parse_name(path: Path) -> FileName:
    found = OBJECT_NAME.fullmatch(path.name)
    assert found
    version = format.PACKED if path.name.endswith(_SUFFIXES[format.PACKED]) else format.RAW
    part = Part(int(found["rank"]), int(found["ranks"])) if found["ranks"] else WHOLE
    return FileName(bytes.fromhex(found["key"]), version, part)


def models(cache_dir: Path) -> list[Path]:
    """Return the folder of each model. A folder's name is its model's fingerprint."""
    paths = _matching_paths(cache_dir / format.ROOT, _MODEL_NAME)
    return [path for path in paths if path.is_dir()]


def objects(model: Path, thorough: bool = False) -> Iterator[CacheFile]:
    """Yield the objects in a model's folder, checking each header, and each state if `thorough`."""

    def object_of(file: CacheFile) -> tuple[bytes, int]:
        name = _parse_name(file.path)
        return name.key, name.part.ranks

    for (_, ranks), group in groupby(_inspect_all(model, thorough), object_of):
        files = list(group)
        yield from files if ranks == 1 else _join_parts(files, ranks)


def sizes(model: Path) -> Iterator[tuple[FileName, int]]:
    """Yield the name and the size of each object's file, without reading any."""
    for path, info in _matching_files(model, OBJECT_NAME):
        yield _parse_name(path), info.st_size


def _join_parts(files: list[CacheFile], ranks: int) -> Iterator[CacheFile]:
    """Yield the object that these files make up, which is damaged unless every rank's is sound."""
    by_rank: dict[int, CacheFile] = {}
    # If two servers wrote a part in different formats, the raw one is kept.
    for file in sorted(files, key=lambda file: (not file.record, file.packed_bytes is not None)):
        rank = _parse_name(file.path).part.rank
        if rank in by_rank or rank >= ranks:
            yield CacheFile(file.path, file.size, file.written, damage="no rank has a use for it")
        else:
            by_rank[rank] = file
    parts = tuple(by_rank[rank] for rank in sorted(by_rank))
    if not parts:
        return
    size = sum(part.size for part in parts)
    written = max(part.written for part in parts)
    if broken := next((part for part in parts if not part.record), None):
        yield CacheFile(broken.path, size, written, damage=broken.damage, parts=parts)
    elif missing := set(range(ranks)) - set(by_rank):
        damage = f"the part of rank {min(missing)} is missing"
        yield CacheFile(parts[0].path, size, written, damage=damage, parts=parts)
    else:
        packed_bytes = largest_packed([part.packed_bytes for part in parts])
        yield CacheFile(parts[0].path, size, written, parts[0].record, None, packed_bytes, parts)


def _inspect_all(model: Path, thorough: bool) -> Iterator[CacheFile]:
    """Yield each file in the order of the names, in which an object's parts are neighbours."""
    for path, info in _matching_files(model, OBJECT_NAME):
        try:
            yield _inspect(path, thorough)
        except FileNotFoundError:
            continue
        except OSError as error:
            # A temporary failure must not count as damage, or a good file would be removed.
            if is_transient(error):
                raise ConfigError(f"cannot read {path}: {error.strerror}. Try again") from error
            yield CacheFile(path, info.st_size, info.st_mtime, damage=str(error.strerror))


def total_size(model: Path) -> int:
    """Return the bytes in the objects of a model's folder."""
    return sum(info.st_size for _, info in _matching_files(model, OBJECT_NAME))


def abandoned(model: Path) -> list[CacheFile]:
    """Return the unfinished files of writers that have died.

    An old file counts even if its process id is in use, since the id may have been reused.
    """
    cutoff = time.time() - _ABANDONED_AFTER_SECONDS
    files = []
    for path, info in _matching_files(model, _PARTIAL_NAME):
        writer_pid = int(path.name.split(".")[1])
        if not psutil.pid_exists(writer_pid) or info.st_mtime < cutoff:
            files.append(CacheFile(path, info.st_size, info.st_mtime))
    return files


def digests(cache_dir: Path) -> list[CacheFile]:
    """Return the files in which `store.digests` has saved the hashes of weights."""
    files = _matching_files(cache_dir / "digests", _DIGEST_NAME)
    return [CacheFile(path, info.st_size, info.st_mtime) for path, info in files]


def saved_names(cache_dir: Path) -> list[CacheFile]:
    """Return the files in which `store.names` has saved the models' names."""
    files = _matching_files(cache_dir / names.ROOT, _NAME_FILE)
    return [CacheFile(path, info.st_size, info.st_mtime) for path, info in files]


def remove(files: Iterable[CacheFile]) -> None:
    """Delete these files, and any folder that this leaves empty."""
    folders = set()
    for file in (single for stored in files for single in stored.files):
        try:
            file.path.unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(
                f"cannot remove {file.path}: {error.strerror}. {_AS_OWNER}"
            ) from error
        folders.add(file.path.parent)
    for folder in folders:
        # This fails unless the folder is empty. A server that needs the folder creates it again.
        with suppress(OSError):
            folder.rmdir()


def to_prune(stored: list[CacheFile], max_size: float, before: float) -> list[CacheFile]:
    """Return the files to remove, in order, so that the rest take at most `max_size` bytes.

    Unusable files are always included, and so are histories last written before the Unix time
    `before`. The oldest history comes first, and each is removed from its end backwards. So
    whatever remains can be resumed from, even if the removal is interrupted.
    """
    ranges, victims = _link_ranges(stored)
    groups = [group for kv_range in ranges for group in kv_range.removal_groups()]
    total = sum(file.size for group in groups for file in group.files)
    for group in sorted(groups, key=_RemovalGroup.order):
        if total <= max_size and group.last_written >= before:
            break
        victims += group.files
        total -= sum(file.size for file in group.files)
    # A model with recurrent state can resume only at a snapshot. So KV that led to a removed
    # snapshot, and leads to no other, is useless and goes too.
    removed = set(victims)
    useful_before = _kv_before_snapshots(ranges, set())
    useful_after = _kv_before_snapshots(ranges, removed)
    stranded = useful_before - useful_after - removed
    return victims + [kv_range.file for kv_range in reversed(ranges) if kv_range.file in stranded]


class _RemovalGroup(NamedTuple):
    """Files that are useful only together: one range of full KV, or the parts of one snapshot."""

    files: list[CacheFile]
    last_written: float  # that of the range
    range_start: int
    snapshot_position: int | None

    def order(self) -> tuple[float, int, int]:
        """Return a sort key: oldest first, then deepest first, and snapshots before their KV."""
        return self.last_written, -self.range_start, -(self.snapshot_position or 0)


@dataclass
class _Range:
    """A stored range of full KV, with the snapshots that lie inside it."""

    file: CacheFile
    start: int
    parent: "_Range | None"
    snapshots: dict[int, list[CacheFile]] = field(default_factory=dict)  # by position
    last_written: float = 0  # the latest write of this range or of any object that depends on it

    def snapshot_files(self) -> list[CacheFile]:
        return [file for files in self.snapshots.values() for file in files]

    def removal_groups(self) -> Iterator[_RemovalGroup]:
        yield _RemovalGroup([self.file], self.last_written, self.start, None)
        for position, files in self.snapshots.items():
            yield _RemovalGroup(files, self.last_written, self.start, position)


def _link_ranges(stored: list[CacheFile]) -> tuple[list[_Range], list[CacheFile]]:
    """Return the ranges, parents first, and the files that are damaged or have lost their KV."""
    unusable = [file for file in stored if not file.record]
    files = {file.record: file for file in stored if file.record}
    # A value of the keyed store has no positions, and so no parent: only vLLM or SGLang knows its
    # place in a history.
    parents: dict[Record, Record | None] = {record: None for record in files if record.end == 0}
    parents |= find_parents(record for record in files if record.end != 0)
    unusable += [file for record, file in files.items() if record not in parents]
    ranges: dict[Record, _Range] = {}
    for record, parent in parents.items():
        if parent is None:
            ranges[record] = _Range(files[record], record.start, None)
        elif record.kind is StateClass.FULL:
            ranges[record] = _Range(files[record], record.start, ranges[parent])
        else:
            ranges[parent].snapshots.setdefault(record.end, []).append(files[record])
    # Children come first here, so that each write time is passed all the way up its history.
    for kv_range in reversed(ranges.values()):
        for file in (kv_range.file, *kv_range.snapshot_files()):
            kv_range.last_written = max(kv_range.last_written, file.written)
        if kv_range.parent:
            kv_range.parent.last_written = max(kv_range.parent.last_written, kv_range.last_written)
    return list(ranges.values()), unusable


def _kv_before_snapshots(ranges: list[_Range], removed: set[CacheFile]) -> set[CacheFile]:
    """Return the files of full KV that lead to a recurrent snapshot which is not in `removed`."""
    needed = set()
    for kv_range in reversed(ranges):
        kept = (file for file in kv_range.snapshot_files() if file not in removed)
        if any(file.record and file.record.kind is StateClass.RECURRENT for file in kept):
            needed.add(kv_range.file)
        if kv_range.file in needed and kv_range.parent:
            needed.add(kv_range.parent.file)
    return needed


def _inspect(path: Path, thorough: bool) -> CacheFile:
    """Check one object's file, and return it with its record or with the damage found."""
    _, version, part = _parse_name(path)
    with path.open("rb") as file:
        info = os.fstat(file.fileno())
        try:
            header = format.read_header(file, info.st_size, version, part)
            if path.name != file_name(header.record.key, version, part):
                raise DamagedError("it is another object")
            if thorough:
                _check_state(file, header)
        except DamagedError as error:
            return CacheFile(path, info.st_size, info.st_mtime, damage=str(error))
    return CacheFile(path, info.st_size, info.st_mtime, header.record, None, header.packed_bytes)


def _check_state(file: BinaryIO, header: format.Header) -> None:
    """Check the rest of a file against its checksum, and that it unpacks if it is packed."""
    start = file.tell()
    checksum = xxh3_128()
    while data := file.read(_READ_BYTES):
        checksum.update(data)
    if checksum.digest() != header.state_checksum:
        raise DamagedError("the state fails its checksum")
    if header.packed_bytes:
        file.seek(start)
        byte_planes.check(np.frombuffer(file.read(), np.uint8), header.record.nbytes)


def _matching_files(folder: Path, name: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the regular files whose names match, each with its status. Links are not followed."""
    for path in _matching_paths(folder, name):
        with suppress(FileNotFoundError):
            info = path.lstat()
            if stat.S_ISREG(info.st_mode):
                yield path, info


def _matching_paths(folder: Path, name: re.Pattern[str]) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if name.fullmatch(path.name))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}. {_AS_OWNER}") from error
