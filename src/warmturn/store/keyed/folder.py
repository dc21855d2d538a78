"""A cache folder that any number of engines read and write at once, under one quota.

The files are the only index: a value is there if its file is, and a file's time is its last use.
Writers share a count of the folder's bytes, in a file that they also lock. The count is made exact
at each start and before anything is evicted, so a wrong count cannot cost a value.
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

_VALUE = re.compile(r"[0-9a-f]{64}\.state")
_PARTIAL = re.compile(r"[0-9a-f]{64}\.\d+\.partial")
_USAGE = struct.Struct("<QQ")
# An exact count reads the whole folder, so each eviction frees this share of the quota.
_EVICTED_SHARE = 1 / 32
# `warmturn serve` may write here too, and does not keep the count.
_UNCOUNTED_SHARE = 1 / 8


class File(NamedTuple):
    used_ns: int
    size: int
    path: str

    @property
    def key(self) -> bytes:
        return bytes.fromhex(self.path.removesuffix(".state")[-64:])


@dataclass
class _Usage:
    total: int | None = None  # bytes, if they have been counted
    evicted_ns: int = 0  # the latest use of any value that was evicted


def usage_file(cache_dir: Path) -> Path:
    return cache_dir / f"v{format.VERSION}" / "usage"


class Folder:
    """Thread-safe. `read`, `write`, `clear` and `fit` raise OSError."""

    def __init__(self, path: Path, quota: int = 0, roots: Sequence[bytes] = ()) -> None:
        """The values under `roots` are evicted by LRU, once other models' have all gone."""
        self.path, self.quota = path, quota
        self._usage_file = usage_file(path)
        self._models = str(self._usage_file.parent)
        self._own = [self._model_folder(root) for root in roots]
        self._written = 0  # bytes, since the last exact count
        self._evicted_ns = 0

    def values(self, root: bytes) -> list[File]:
        """Least recently used first."""
        return sorted(_list(self._model_folder(root), _VALUE))

    def touch(self, record: Record) -> bool:
        """Whether a value is there. Asking counts as a use."""
        path, now = self._name(record), time.time_ns()
        try:
            os.utime(path, ns=(now, now))
        except FileNotFoundError:
            return False
        except OSError:  # another user's file, or a read-only folder
            return os.access(path, os.R_OK)
        return True

    def read(self, record: Record, into: format.Bytes) -> None:
        with self._file(record).open("rb") as file:
            format.read_state(file, os.fstat(file.fileno()).st_size, record, into)

    def has_whole(self, record: Record) -> bool:
        """Whether a value is there, and not cut short by a power cut."""
        try:
            with self._file(record).open("rb") as file:
                format.read_header(file, os.fstat(file.fileno()).st_size)
        except (OSError, format.DamagedError):
            return False
        return self.touch(record)

    def write(self, record: Record, value: format.Bytes, replaces: Record | None = None) -> None:
        """A value that it `replaces`, which is of the same size, goes once this is in place."""
        header, path = format.encode_header(record, value), self._file(record)
        size = len(header) + record.nbytes
        growth = 0 if replaces and self._file(replaces).exists() else size
        # Two containers may give their writers the same process id.
        partial = path.with_name(f"{secrets.token_hex(32)}.{os.getpid()}.partial")
        with ExitStack() as stack:
            with self._locked() as usage:
                self._reserve(usage, growth)
                path.parent.mkdir(mode=0o700, exist_ok=True)
                file = stack.enter_context(open(partial, "xb", opener=_private))
                stack.callback(partial.unlink, missing_ok=True)
                _lock(file)  # tells other writers that this one is alive
                file.truncate(size)  # so that their counts include all of it
            file.write(header)
            file.write(value.data)
            file.flush()
            with self._locked():  # or a count could miss the file under both names
                partial.replace(path)
                if replaces:
                    self.remove(replaces)
        self.touch(record)  # the system's own stamps are too coarse to order uses

    def remove(self, record: Record) -> None:
        _remove(self._file(record))

    def clear(self) -> None:
        """Evict all of this engine's values."""
        with self._locked() as usage:
            for folder in self._own:
                for file in _list(folder, _VALUE):
                    _remove(file.path)
            usage.total, usage.evicted_ns = None, time.time_ns()

    def fit(self) -> None:
        """Count the folder, clear away what dead writers left, and evict down to the quota."""
        with self._locked() as usage:
            usage.total = None
            self._reserve(usage, 0)

    def evicted_ns(self) -> int:
        """A value that was last used after this time has not been evicted, by any writer."""
        with suppress(OSError, struct.error):
            _, shared = _USAGE.unpack(self._usage_file.read_bytes())
            self._evicted_ns = max(self._evicted_ns, shared)
        return self._evicted_ns

    def _reserve(self, usage: _Usage, size: int) -> None:
        overdue = self._written > self.quota * _UNCOUNTED_SHARE
        if usage.total is None or usage.total + size > self.quota or overdue:
            usage.total, self._written = self._count(), 0
        if usage.total + size > self.quota:
            room = max(size, int(self.quota * _EVICTED_SHARE))
            for file in self._victims(usage.total + room - self.quota):
                if _remove(file.path):
                    usage.total -= file.size
                    usage.evicted_ns = max(usage.evicted_ns, file.used_ns)
            self._evicted_ns = max(self._evicted_ns, usage.evicted_ns)
        if size and usage.total + size > self.quota:
            raise OSError(errno.EDQUOT, "the quota has no room")
        usage.total += size
        self._written += size

    def _count(self) -> int:
        total = _USAGE.size + sum(memo.size for memo in inventory.digests(self.path))
        for folder in inventory.models(self.path):
            for partial in inventory.abandoned(folder):
                if not _is_locked(partial.path):
                    _remove(partial.path)
            total += sum(file.size for name in (_VALUE, _PARTIAL) for file in _list(folder, name))
        return total

    def _victims(self, excess: int) -> Iterator[File]:
        others = [folder for folder in inventory.models(self.path) if folder not in self._own]
        stored = [file for folder in others for file in inventory.objects(folder)]
        kept = sum(file.size for file in stored) - excess
        for other in inventory.to_prune(stored, max_size=max(0, kept), before=0):
            excess -= other.size
            # A float of seconds is not exact to the nanosecond.
            yield File(int(other.written * 1e9) + 1000, other.size, str(other.path))
        for file in sorted(file for folder in self._own for file in _list(folder, _VALUE)):
            if excess <= 0:
                return
            excess -= file.size
            yield file

    @contextmanager
    def _locked(self) -> Iterator[_Usage]:
        path = self._usage_file
        if not path.exists():  # the user may have deleted the whole folder
            for folder in (self.path, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "r+b", opener=_private) as file:
            _lock(file)
            data = file.read()
            usage = _Usage(*_USAGE.unpack(data)) if len(data) == _USAGE.size else _Usage()
            usage.total = usage.total or None
            try:
                yield usage
            finally:
                file.seek(0)
                file.write(_USAGE.pack(usage.total or 0, usage.evicted_ns))
                file.truncate()

    def _model_folder(self, root: bytes) -> Path:
        return Path(self._models, root.hex()[:32])

    def _name(self, record: Record) -> str:
        """A lookup asks about every page of a prompt, and a `Path` costs more than the asking."""
        return f"{self._models}/{record.root.hex()[:32]}/{record.key.hex()}.state"

    def _file(self, record: Record) -> Path:
        return Path(self._name(record))


def _list(folder: Path, name: re.Pattern[str]) -> Iterator[File]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if name.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    found = entry.stat()
                    yield File(found.st_mtime_ns, found.st_size, entry.path)


def _lock(file: BinaryIO) -> None:
    """Held until the file is closed. Where there are no locks, only the quota suffers."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _remove(path: str | Path) -> bool:
    """Say whether it has gone."""
    try:
        Path(path).unlink(missing_ok=True)
    except OSError:
        return False
    return True
