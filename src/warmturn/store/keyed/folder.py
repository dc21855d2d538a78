"""A cache folder that any number of engines read and write at the same time, under one quota.

There is no index: a value exists if its file does, and a file's modification time is its last use.
Writers share a running count of the folder's bytes in the usage file, which is also their lock.
The folder is recounted at each start and before any eviction, so a wrong count evicts nothing.

A value's file is raw or packed, and each of those formats has its own suffix.
"""

import errno
import fcntl
import os
import re
import secrets
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from warmturn.core.commands import Record
from warmturn.store import format, inventory
from warmturn.store.keyed.values import restore

# The formats in the order in which a value is looked for.
_VERSIONS = (format.PACKED, format.RAW)
_VALUE_NAME = re.compile(r"[0-9a-f]{64}(\.v2)?\.state")
_PARTIAL_NAME = re.compile(r"[0-9a-f]{64}\.\d+\.partial")
_KEY_DIGITS = 64
# The usage file: the two fields of `_Usage`, with 0 for a total that is unknown.
_USAGE_FORMAT = struct.Struct("<QQ")
# A recount lists the whole folder. To keep recounts rare, each eviction frees at least this
# fraction of the quota.
_EVICTED_FRACTION = 1 / 32
# `warmturn serve` may write here too, and does not update the count. So a writer also recounts
# each time that it has written this fraction of the quota.
_RECOUNT_FRACTION = 1 / 8
# A time that has been a float of seconds is not exact to the nanosecond, and is rounded up by this.
_ROUNDING_NS = 1000


class ValueFile(NamedTuple):
    """A value's file. These sort from the least recently used."""

    used_ns: int
    size: int
    path: str

    @property
    def key(self) -> bytes:
        return bytes.fromhex(self.path.rpartition("/")[2][:_KEY_DIGITS])


@dataclass
class _Usage:
    """The contents of the usage file."""

    total: int | None = None  # bytes in the folder, or None if they must be recounted
    evicted_ns: int = 0  # the latest time of use of any value that has been evicted


def usage_file(cache_dir: Path) -> Path:
    return cache_dir / format.ROOT / "usage"


class SharedFolder:
    """One engine's access to a cache folder.

    The values and their count are on disk, shared with other processes. This object owns only how
    much it has written since its last recount, and the latest eviction that it knows of.

    It is thread-safe. `read`, `write`, `clear` and `fit` may raise OSError.
    """

    def __init__(self, path: Path, quota: int = 0, roots: Sequence[bytes] = ()) -> None:
        """Open the folder for the engine whose values are under `roots`.

        Those values are evicted in LRU order, and only once all other models' files have gone.
        """
        self.path = path
        self.quota = quota
        self._usage_file = usage_file(path)
        self._models_dir = str(self._usage_file.parent)
        self._engine_folders = [self._model_folder(root) for root in roots]
        self._bytes_since_recount = 0
        self._evicted_ns = 0

    def values(self, root: bytes) -> list[ValueFile]:
        """Return the files of one root, least recently used first."""
        return sorted(_list_files(self._model_folder(root), _VALUE_NAME))

    def touch(self, record: Record) -> bool:
        """Return whether a value exists, and mark it as used now."""
        return any(_touch(self._path_string(record, version)) for version in _VERSIONS)

    def read(self, record: Record, into: format.Bytes) -> int:
        """Read a value, unpacking it if need be, and return its size as it is stored."""
        with self._open(record) as (file, size, version):
            if version == format.RAW:
                format.read_state(file, size, record, into)
                return record.nbytes
            stored = format.read_stored(file, size, record, version)
        restore(stored, into)
        return len(stored)

    def has_whole(self, record: Record) -> bool:
        """Return whether a value exists and was not cut short by a power cut. This is a use."""
        try:
            with self._open(record) as (file, size, version):
                format.read_header(file, size, version)
        except (OSError, format.DamagedError):
            return False
        return self.touch(record)

    def write(self, record: Record, value: format.Bytes, replaces: Record | None = None) -> None:
        """Write a value, raw or packed, evicting others if the quota needs it.

        `replaces` is a raw value, which is removed once the new one is in place.
        """
        header = format.encode_header(record, value)
        version = format.version_of(record, value)
        path = self._path(record, version)
        size = len(header) + len(value)
        freed = _size(self._path(replaces, format.RAW)) if replaces else 0
        growth = max(0, size - freed)
        # The name is random because writers in two containers may have the same process id.
        partial = path.with_name(f"{secrets.token_hex(32)}.{os.getpid()}.partial")
        with ExitStack() as stack:
            with self._locked_usage() as usage:
                self._reserve(usage, growth)
                path.parent.mkdir(mode=0o700, exist_ok=True)
                file = stack.enter_context(open(partial, "xb", opener=_open_private))
                stack.callback(partial.unlink, missing_ok=True)
                _lock(file)  # shows other writers that this one is alive
                file.truncate(size)  # so that another writer's recount includes the full size
            file.write(header)
            file.write(value.data)
            file.flush()
            # Without the lock, a recount during the rename could miss the file under both names.
            with self._locked_usage():
                partial.replace(path)
                if version == format.RAW:
                    # A torn packed file would be found first, and hide this one.
                    _remove(self._path(record, format.PACKED))
                if replaces:
                    self.remove(replaces)
        self.touch(record)  # the file system's own timestamps are too coarse to order uses

    def remove(self, record: Record) -> None:
        for version in _VERSIONS:
            _remove(self._path(record, version))

    def clear(self) -> None:
        """Evict all of this engine's values."""
        with self._locked_usage() as usage:
            for file in self._engine_files():
                _remove(file.path)
            usage.total = None
            usage.evicted_ns = time.time_ns()

    def fit(self) -> None:
        """Recount the folder, remove what dead writers left, and evict down to the quota."""
        with self._locked_usage() as usage:
            usage.total = None
            self._reserve(usage, 0)

    def evicted_ns(self) -> int:
        """Return a time such that no writer has evicted a value that was last used after it."""
        with suppress(OSError, struct.error):
            _, by_any_writer = _USAGE_FORMAT.unpack(self._usage_file.read_bytes())
            self._evicted_ns = max(self._evicted_ns, by_any_writer)
        return self._evicted_ns

    def _reserve(self, usage: _Usage, size: int) -> None:
        """Add `size` bytes to the count, evicting to make room. Raise OSError if there is none."""
        recount_due = self._bytes_since_recount > self.quota * _RECOUNT_FRACTION
        if usage.total is None or usage.total + size > self.quota or recount_due:
            usage.total = self._recount()
            self._bytes_since_recount = 0
        if usage.total + size > self.quota:
            room = max(size, int(self.quota * _EVICTED_FRACTION))
            for file in self._victims(usage.total + room - self.quota):
                if _remove(file.path):
                    usage.total -= file.size
                    usage.evicted_ns = max(usage.evicted_ns, file.used_ns)
            self._evicted_ns = max(self._evicted_ns, usage.evicted_ns)
        if size and usage.total + size > self.quota:
            raise OSError(errno.EDQUOT, "the quota has no room")
        usage.total += size
        self._bytes_since_recount += size

    def _recount(self) -> int:
        """Return the bytes in all of warmturn's files here, after removing abandoned ones."""
        total = _USAGE_FORMAT.size + sum(file.size for file in inventory.digests(self.path))
        for folder in inventory.models(self.path):
            for partial in inventory.abandoned(folder):
                # A live writer in another container has an unknown process id, but holds its lock.
                if not _is_locked(partial.path):
                    _remove(partial.path)
            for name in (inventory.OBJECT_NAME, _PARTIAL_NAME):
                total += sum(file.size for file in _list_files(folder, name))
        return total

    def _victims(self, excess: int) -> Iterator[ValueFile]:
        """Yield files to evict that add up to `excess` bytes: other models' first, then by LRU."""
        foreign: list[inventory.CacheFile] = []
        for folder in inventory.models(self.path):
            if folder not in self._engine_folders:
                foreign += inventory.objects(folder)
        foreign_room = max(0, sum(stored.size for stored in foreign) - excess)
        for stored in inventory.to_prune(foreign, max_size=foreign_room, before=0):
            excess -= stored.size
            used_ns = int(stored.written * 1e9) + _ROUNDING_NS
            for part in stored.files:
                yield ValueFile(used_ns, part.size, str(part.path))
        for file in sorted(self._engine_files()):
            if excess <= 0:
                return
            excess -= file.size
            yield file

    def _engine_files(self) -> Iterator[ValueFile]:
        for folder in self._engine_folders:
            yield from _list_files(folder, _VALUE_NAME)

    @contextmanager
    def _locked_usage(self) -> Iterator[_Usage]:
        """Lock the usage file and read it. Changes to the result are written back at the end."""
        path = self._usage_file
        if not path.exists():  # the user may have deleted the whole folder
            for folder in (self.path, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "r+b", opener=_open_private) as file:
            _lock(file)
            data = file.read()
            usage = _Usage()
            if len(data) == _USAGE_FORMAT.size:
                total, evicted_ns = _USAGE_FORMAT.unpack(data)
                usage = _Usage(total or None, evicted_ns)
            try:
                yield usage
            finally:
                file.seek(0)
                file.write(_USAGE_FORMAT.pack(usage.total or 0, usage.evicted_ns))
                file.truncate()

    @contextmanager
    def _open(self, record: Record) -> Iterator[tuple[BinaryIO, int, int]]:
        """Open a value's file, and give it with its size and its format."""
        version = format.PACKED if self._path(record, format.PACKED).exists() else format.RAW
        with self._path(record, version).open("rb") as file:
            yield file, os.fstat(file.fileno()).st_size, version

    def _model_folder(self, root: bytes) -> Path:
        return Path(self._models_dir, root.hex()[:32])

    def _path_string(self, record: Record, version: int) -> str:
        """Return a value's path without building a `Path`.

        A lookup touches every page of a prompt, and a `Path` costs more than the system call.
        """
        name = inventory.file_name(record.key, version)
        return f"{self._models_dir}/{record.root.hex()[:32]}/{name}"

    def _path(self, record: Record, version: int) -> Path:
        return Path(self._path_string(record, version))


def _touch(path: str) -> bool:
    """Return whether a file can be read, and set its time to now if that is allowed."""
    now = time.time_ns()
    try:
        os.utime(path, ns=(now, now))
    except FileNotFoundError:
        return False
    except OSError:  # the file is another user's, or the folder is read-only
        return os.access(path, os.R_OK)
    return True


def _size(path: Path) -> int:
    """Return a file's size, or 0 if there is no such file."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _list_files(folder: Path, name: re.Pattern[str]) -> Iterator[ValueFile]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if name.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    info = entry.stat()
                    yield ValueFile(info.st_mtime_ns, info.st_size, entry.path)


def _lock(file: BinaryIO) -> None:
    """Lock a file until it is closed.

    A file system without locks is still usable: the only harm is that the quota is inexact.
    """
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _open_private(path: str, flags: int) -> int:
    """Open a file for `open`, creating it if needed with access for this user only."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def _remove(path: str | Path) -> bool:
    """Delete a file, and return whether it is gone."""
    try:
        Path(path).unlink(missing_ok=True)
    except OSError:
        return False
    return True
