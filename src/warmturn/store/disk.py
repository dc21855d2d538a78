"""The disk tier: one immutable file for each object, under `v1/<model fingerprint>/`."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from platformdirs import user_cache_path
from torch import Tensor

from warmturn.core.commands import Record
from warmturn.errors import ConfigError
from warmturn.store import format, inventory

_SUFFIX = ".state"
_PARTIAL = ".partial"
_LOOK_EVERY = 30.0  # seconds between two listings of the folder, while it is being written to

log = logging.getLogger(__name__)


def cache_folder(given: Path | None) -> Path:
    return (given or user_cache_path("warmturn")).expanduser()


def open_disk(
    given: Path | None, quota: int | None, fingerprint: str
) -> "tuple[DiskTier | None, int]":
    """The tier and its quota. None takes the user's cache folder, or a share of the free space."""
    if quota == 0:
        return None, 0
    folder = cache_folder(given)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        room = shutil.disk_usage(folder).free + sum(map(inventory.size, inventory.models(folder)))
        quota = quota or min(64 << 30, room // 4)
        return DiskTier(folder, fingerprint, quota), quota
    except OSError as error:
        if given:
            raise ConfigError(f"cannot use the cache folder {folder}: {error.strerror}") from error
        log.warning("serving without a disk cache, since %s is unusable: %s", folder, error)
        return None, 0


class DiskTier:
    """A file is renamed into place once written, and its checksums catch what a power cut tears.

    The quota covers the whole folder: other models' oldest histories give way first.
    """

    def __init__(self, cache_dir: Path, fingerprint: str, quota: int) -> None:
        self._folder = cache_dir / f"v{format.VERSION}" / fingerprint[:32]
        self._quota = quota
        self._make_folders()
        self._sizes: dict[bytes, int] = {}
        self._foreign = self._other_models()
        self._total = 0
        self.foreign_bytes = 0  # of other models' files
        self._listed = time.monotonic()
        self.damaged = 0  # files that `scan` had to remove

    def scan(self) -> dict[Record, float]:
        """Return this model's objects with their ages in seconds, and clear away broken files."""
        now, ages = time.time(), {}
        for folder in inventory.models(self._folder.parents[1]):
            for file in inventory.abandoned(folder):
                _remove(file.path)
            if folder != self._folder:
                self.foreign_bytes += inventory.size(folder)
        for file in inventory.objects(self._folder):
            if file.record:
                ages[file.record] = max(0.0, now - file.written)
                self._sizes[file.record.key] = file.size
                self._total += file.size
            else:
                self.damaged += 1
                _remove(file.path)
        return ages

    def has(self, key: bytes) -> bool:
        return self._path(key).exists()

    def vanished(self, record: Record) -> list[bytes]:
        """Before `record` is written: the keys of the files that something else has removed.

        An object is of no use without the KV before it, so the cache must hear of any gap.
        """
        orphaned = record.parent in self._sizes and not self.has(record.parent)
        if not orphaned and time.monotonic() - self._listed < _LOOK_EVERY:
            return []
        self._listed = time.monotonic()
        self._make_folders()
        names = {path.name for path in self._folder.iterdir()}
        keys = [key for key in self._sizes if f"{key.hex()}{_SUFFIX}" not in names]
        for key in keys:
            self._total -= self._sizes.pop(key)
        return keys

    def buffer(self, record: Record) -> Tensor:
        return torch.empty(record.nbytes, dtype=torch.uint8)

    def discard(self, record: Record) -> None:
        """A buffer is no part of the tier."""

    def read(self, record: Record) -> Tensor:
        data = self.buffer(record)
        self.read_into(record, data.numpy())
        return data

    def read_into(self, record: Record, data: format.Bytes) -> None:
        with self._path(record.key).open("rb") as file:
            format.read_state(file, os.fstat(file.fileno()).st_size, record, data)

    def write(self, record: Record, data: Tensor) -> None:
        state = data.numpy()
        header = format.encode_header(record, state)
        size = len(header) + record.nbytes
        while self.foreign_bytes > 0 and self._total + self.foreign_bytes + size > self._quota:
            if other := next(self._foreign, None):
                _remove(other.path)
            self.foreign_bytes -= other.size if other else self.foreign_bytes
        self._make_folders()  # the user may have cleared the cache by hand
        path = self._path(record.key)
        # Servers in two containers may have the same process id, and write the same object.
        partial = path.with_suffix(f".{os.getpid()}.{secrets.token_hex(4)}{_PARTIAL}")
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


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
