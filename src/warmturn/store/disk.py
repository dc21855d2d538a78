"""The disk tier: one immutable file for each stored object, under `v1/<model fingerprint>/`.

Several ranks share that folder, and each has a file for its part of an object.
"""

import logging
import os
import secrets
import shutil
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from torch import Tensor

from warmturn.core.commands import Record
from warmturn.errors import ConfigError
from warmturn.store import format, inventory, names
from warmturn.store.extents import empty_bytes
from warmturn.store.packing.codecs import State, from_stored, to_stored
from warmturn.store.parts import WHOLE, Part

_PARTIAL_SUFFIX = ".partial"
_LISTING_INTERVAL = 30.0  # seconds between two listings of the folder, while it is being written to
# The default quota is a quarter of the available space, up to 64 GiB.
_DEFAULT_QUOTA_DIVISOR = 4
_MAX_DEFAULT_QUOTA = 64 << 30

log = logging.getLogger(__name__)


def cache_folder(given: Path | None) -> Path:
    """Return the folder that the user gave, or else warmturn's folder in the user's cache."""
    return (given or user_cache_path("warmturn")).expanduser()


def require_usable(given: Path) -> None:
    """Raise ConfigError unless the folder can be made and written to. Nothing is made yet.

    One that is read-only passes if it holds state, since that can still be read.
    """
    folder = cache_folder(given)
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        if not (os.access(folder / format.ROOT, os.R_OK) and inventory.models(folder)):
            raise _unusable(folder, error) from error


def _unusable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot use the cache folder {folder}: {error.strerror}. Name a folder that you can "
        "write to, or set disk_cache to 0"
    )


def open_disk(
    given: Path | None,
    quota: int | None,
    fingerprint: str,
    name: names.ModelName | None = None,
    part: Part = WHOLE,
) -> "tuple[DiskTier | None, int]":
    """Open the disk tier, and return it with its quota in bytes, which is for all ranks.

    The folder and the quota take their defaults if they are None. There is no tier if the quota is
    0, or if the default folder is unusable. An unusable folder that the user gave is an error.
    """
    if quota == 0:
        return None, 0
    folder = cache_folder(given)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
        used = sum(map(inventory.total_size, inventory.models(folder)))
        if quota is None:
            quota = min(_MAX_DEFAULT_QUOTA, (free + used) // _DEFAULT_QUOTA_DIVISOR)
        return DiskTier(folder, fingerprint, quota, name, part), quota
    except OSError as error:
        if given:
            raise _unusable(folder, error) from error
        log.warning("serving without a disk cache, since %s is unusable: %s", folder, error)
        return None, 0


class DiskTier:
    """Implements `store.tier.DurableTier` with one file for each object.

    It owns the files in one model's folder, and the count of their bytes. A file is written under
    a temporary name and then renamed into place. If a power cut tears it, its checksums fail.

    The quota covers the whole cache folder. The cache chooses which of this model's objects to
    evict. Other models' files are removed here, oldest history first, when a write needs the room.

    With several ranks, it owns the files of one `part`. It takes every other rank to need as much
    room as it does, so the rank that needs the most keeps the folder within the quota.
    """

    def __init__(
        self,
        cache_dir: Path,
        fingerprint: str,
        quota: int,
        name: names.ModelName | None = None,
        part: Part = WHOLE,
    ) -> None:
        self._cache_dir = cache_dir
        self._folder = cache_dir / format.ROOT / fingerprint[:32]
        self._quota = quota
        self._name = name
        self._part = part
        self._make_folders()
        self._save_name()
        self._file_sizes: dict[bytes, int] = {}  # of this model's objects, by key
        self._total_bytes = 0  # the sum of those sizes
        self._packed_sizes: dict[bytes, int] = {}  # of the state in the objects that are packed
        # Other models' files, in an order of removal that keeps the remaining ones usable.
        self._foreign_files: deque[inventory.CacheFile] | None = None
        self.foreign_bytes = 0  # in other models' files
        self._listed_at = time.monotonic()
        self.damaged = 0  # the number of files that `scan` had to remove

    def scan(self) -> dict[Record, float]:
        """Return this model's objects with their ages in seconds, and remove broken files.

        Of several ranks, only the first calls this. It removes the objects that lack any part.
        """
        now = time.time()
        ages = {}
        for folder in inventory.models(self._cache_dir):
            for file in inventory.abandoned(folder):
                _remove(file.path)
        self.foreign_bytes = sum(map(inventory.total_size, self._foreign_folders()))
        # Raw files come first. If two servers wrote an object in different formats, the raw one is
        # kept, since both can read it.
        files = inventory.objects(self._folder)
        for file in sorted(files, key=lambda file: file.packed_bytes is not None):
            is_own = len(file.files) == self._part.ranks
            if file.record and is_own and file.record.key not in self._file_sizes:
                ages[file.record] = max(0.0, now - file.written)
                own_size = file.files[self._part.rank].size
                self._remember(file.record.key, own_size, file.packed_bytes)
            else:
                self.damaged += file.record is None
                _remove_parts(file)
        return ages

    def adopt(self) -> None:
        """Count this rank's files. The other ranks call this once the first has called `scan`."""
        self.foreign_bytes = sum(map(inventory.total_size, self._foreign_folders()))
        for name, size in inventory.sizes(self._folder):
            if name.part == self._part:
                self._remember(name.key, size, None)

    def packed_bytes(self, key: bytes) -> int | None:
        return self._packed_sizes.get(key)

    def has(self, key: bytes) -> bool:
        return any(self._path(key, version).exists() for version in format.VERSIONS)

    def vanished(self, record: Record) -> list[bytes]:
        """Return the keys of files that a user or another server has removed, and forget them.

        The folder is listed only if the record's parent is missing, or if the last listing is old.
        """
        parent_missing = record.parent in self._file_sizes and not self.has(record.parent)
        if not parent_missing and time.monotonic() - self._listed_at < _LISTING_INTERVAL:
            return []
        self._listed_at = time.monotonic()
        self._make_folders()
        names = {path.name for path in self._folder.iterdir()}
        keys = [
            key
            for key in self._file_sizes
            if names.isdisjoint(self._file_name(key, version) for version in format.VERSIONS)
        ]
        for key in keys:
            self._forget(key)
        return keys

    def buffer(self, record: Record) -> Tensor:
        return empty_bytes(record.nbytes)

    def discard(self, record: Record) -> None:
        """Do nothing, since a buffer is ordinary memory that the tier does not track."""

    def read(self, record: Record) -> State:
        # Another server may have put the object there in the other format.
        first, second = format.VERSIONS
        if record.key in self._packed_sizes:
            first, second = second, first
        try:
            return self._read(record, first)
        except FileNotFoundError:
            return self._read(record, second)

    def write(self, record: Record, data: State) -> None:
        state = to_stored(data)
        version = format.version_of(record, state)
        header = format.encode_header(record, state, self._part)
        size = len(header) + len(state)
        self._evict_foreign_files(size)
        self._make_folders()  # the user may have cleared the cache by hand
        if not names.is_saved(self._cache_dir, self._folder.name):
            self._save_name()
        path = self._path(record.key, version)
        # The random part is needed because servers in two containers may have the same process id,
        # and write the same object.
        writer = f"{os.getpid()}.{secrets.token_hex(4)}"
        partial = self._folder / f"{record.key.hex()}.{writer}{_PARTIAL_SUFFIX}"
        try:
            with open(partial, "wb", opener=_open_private) as file:
                file.write(header)
                file.write(state.data)
            partial.replace(path)
        except OSError:
            _remove(partial)
            raise
        self._remember(record.key, size, len(state) if version == format.PACKED else None)

    def delete(self, key: bytes) -> None:
        for version in format.VERSIONS:
            _remove(self._path(key, version))
        self._forget(key)

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def _read(self, record: Record, version: int) -> State:
        with self._path(record.key, version).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            stored = format.read_stored(file, size, record, version, self._part)
        return from_stored(record, stored)

    def _remember(self, key: bytes, file_size: int, packed_bytes: int | None) -> None:
        self._forget(key)
        self._file_sizes[key] = file_size
        self._total_bytes += file_size
        if packed_bytes is not None:
            self._packed_sizes[key] = packed_bytes

    def _forget(self, key: bytes) -> None:
        self._total_bytes -= self._file_sizes.pop(key, 0)
        self._packed_sizes.pop(key, None)

    def _evict_foreign_files(self, size: int) -> None:
        """Remove other models' files until `size` more bytes fit in the quota, or none is left."""
        room = self._quota - (self._total_bytes + size) * self._part.ranks
        if self.foreign_bytes <= max(0, room):
            return
        if self._foreign_files is None:
            # Their headers are read only now. Another rank may have removed some already.
            folders = self._foreign_folders()
            files = [file for folder in folders for file in inventory.objects(folder)]
            self._foreign_files = deque(inventory.to_prune(files, max_size=0, before=0))
            self.foreign_bytes = sum(file.size for file in self._foreign_files)
        while self._foreign_files and self.foreign_bytes > room:
            file = self._foreign_files.popleft()
            _remove_parts(file)
            self.foreign_bytes -= file.size

    def _foreign_folders(self) -> list[Path]:
        return [folder for folder in inventory.models(self._cache_dir) if folder != self._folder]

    def _path(self, key: bytes, version: int) -> Path:
        return self._folder / self._file_name(key, version)

    def _file_name(self, key: bytes, version: int) -> str:
        return inventory.file_name(key, version, self._part)

    def _save_name(self) -> None:
        if self._name:
            names.save(self._cache_dir, self._folder.name, self._name)

    def _make_folders(self) -> None:
        # One level at a time, since `mkdir` does not apply the mode to the parents that it creates.
        for folder in (self._cache_dir, self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _remove_parts(stored: inventory.CacheFile) -> None:
    for file in stored.files:
        _remove(file.path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
