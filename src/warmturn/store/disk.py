"""The disk tier: one immutable file for each object, under `v1/<model fingerprint>/`."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from warmturn.commands import Record
from warmturn.store import format, inventory
from warmturn.store.tier import DamagedError

_SUFFIX = ".state"
_PARTIAL = ".partial"
_ABANDONED = 3600  # seconds after which a partial file goes, even if its writer's id is in use


def objects_folder(cache_dir: Path) -> Path:
    return cache_dir / f"v{format.VERSION}"


def stored_bytes(cache_dir: Path) -> int:
    return sum(stat.st_size for stat, _ in _stats(objects_folder(cache_dir), f"*/*{_SUFFIX}"))


class DiskTier:
    """A file is renamed into place once written, and its checksums catch what a power cut tears.

    The quota covers the whole folder: other models' oldest histories give way first.
    """

    def __init__(self, cache_dir: Path, fingerprint: str, quota: int) -> None:
        self._folder = objects_folder(cache_dir) / fingerprint[:32]
        self._quota = quota
        self._make_folders()
        self._sizes: dict[bytes, int] = {}
        self._foreign = self._other_models()
        self._total = self._foreign_bytes = 0
        self.damaged = 0  # files that `scan` had to remove

    def scan(self) -> dict[Record, float]:
        """Return this model's objects with their ages in seconds, and clear away broken files."""
        now, ages = time.time(), {}
        for stat, path in _stats(self._folder.parent, f"*/*{_PARTIAL}"):
            writer = path.stem.rpartition(".")[2]
            alive = writer.isdigit() and psutil.pid_exists(int(writer))
            if not alive or now - stat.st_mtime > _ABANDONED:
                _remove(path)
        for stat, path in _stats(self._folder.parent, f"*/*{_SUFFIX}"):
            if path.parent != self._folder:
                self._foreign_bytes += stat.st_size
            elif record := self._describe(path, stat.st_size):
                ages[record] = max(0.0, now - stat.st_mtime)
                self._sizes[record.key] = stat.st_size
                self._total += stat.st_size
        return ages

    def buffer(self, record: Record) -> Tensor:
        return torch.empty(record.nbytes, dtype=torch.uint8)

    def read(self, record: Record) -> Tensor:
        data = self.buffer(record)
        with self._path(record.key).open("rb") as file:
            format.read_state(file, os.fstat(file.fileno()).st_size, record, data.numpy())
        return data

    def write(self, record: Record, data: Tensor) -> None:
        state = data.numpy()
        header = format.encode_header(record, state)
        size = len(header) + record.nbytes
        while self._foreign_bytes > 0 and self._total + self._foreign_bytes + size > self._quota:
            if other := next(self._foreign, None):
                _remove(other.path)
            self._foreign_bytes -= other.size if other else self._foreign_bytes
        self._make_folders()  # the user may have cleared the cache by hand
        path = self._path(record.key)
        partial = path.with_suffix(f".{os.getpid()}{_PARTIAL}")
        try:
            with open(partial, "wb", opener=_private) as file:
                file.write(header)
                file.write(state.data)
            partial.replace(path)
        except OSError:
            _remove(partial)
            raise
        self._total += size - self._sizes.get(record.key, 0)
        self._sizes[record.key] = size

    def delete(self, key: bytes) -> None:
        _remove(self._path(key))
        self._total -= self._sizes.pop(key, 0)

    def close(self) -> None:
        """No file stays open."""

    def _other_models(self) -> Iterator[inventory.Stored]:
        """Their files, in an order of removal that keeps the rest usable. Read on first need."""
        folders = inventory.models(self._folder.parents[1])
        others = (folder for folder in folders if folder != self._folder)
        stored = [file for folder in others for file in inventory.objects(folder)]
        yield from inventory.to_prune(stored, max_size=0, before=0)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}{_SUFFIX}"

    def _make_folders(self) -> None:
        for folder in (self._folder.parent.parent, self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _describe(self, path: Path, size: int) -> Record | None:
        with suppress(OSError, DamagedError), path.open("rb") as file:
            record = format.read_header(file, size).record
            if path == self._path(record.key):
                return record
        self.damaged += 1
        _remove(path)
        return None


def _stats(folder: Path, pattern: str) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in folder.glob(pattern):
        with suppress(OSError):  # another process may have removed it
            found.append((path.stat(), path))
    return found


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
