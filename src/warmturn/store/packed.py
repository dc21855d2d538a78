"""The files of the packed cache: weights as the native kernels read them, under `packed-v1/`.

Each model has a folder, with a file for each matrix. A file is its bytes and then their checksum.
It is written under a temporary name and renamed into place, and never changes afterwards. A process
holds a shared lock on the folder of a model that it serves, and only an unlocked one is evicted.
"""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from warmturn.store.inventory import CacheFile

ROOT = "packed-v1"
# The start of a model's fingerprint, and of a digest of the code that packed it.
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}")
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(packed|[0-9a-f]{8}\.partial)")
_CHECKSUM_BYTES = 16
_READ_BYTES = 1 << 20
# The default quota is half of the available space, up to 128 GiB.
_DEFAULT_QUOTA_DIVISOR = 2
_MAX_DEFAULT_QUOTA = 128 << 30


def default_quota(cache_dir: Path) -> int:
    existing = next(path for path in (cache_dir, *cache_dir.absolute().parents) if path.exists())
    space = shutil.disk_usage(existing).free + sum(map(_size_of, models(cache_dir)))
    return min(_MAX_DEFAULT_QUOTA, space // _DEFAULT_QUOTA_DIVISOR)


def models(cache_dir: Path) -> list[Path]:
    """Return the folder of each model. Its modification time is when the model was last loaded."""
    return sorted(path for path in (cache_dir / ROOT).glob("*") if _is_model_folder(path))


def model_id(folder: Path) -> str:
    return folder.name.partition("-")[0]


def files(folder: Path) -> list[CacheFile]:
    """Return the files in a model's folder, including any that are still being written."""
    found = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    info = entry.stat()
                    found.append(CacheFile(folder / entry.name, info.st_size, info.st_mtime))
    return found


def verified(folder: Path) -> Iterator[CacheFile]:
    """Yield the finished files in a model's folder, each with any damage that it has."""
    for file in files(folder):
        if file.path.suffix == ".packed":
            intact = is_intact(file.path, file.size - _CHECKSUM_BYTES)
            damage = None if intact else "the packed weights fail their checksum"
            yield CacheFile(file.path, file.size, file.written, damage=damage)


def is_intact(path: Path, size: int) -> bool:
    """Return whether a file holds `size` undamaged bytes."""
    checksum = xxh3_128(path.name.encode())
    scratch = memoryview(bytearray(_READ_BYTES))
    try:
        with path.open("rb") as stream:
            for start in range(0, size, _READ_BYTES):
                piece = scratch[: min(_READ_BYTES, size - start)]
                if stream.readinto(piece) < len(piece):
                    return False
                checksum.update(piece)
            return stream.read(_CHECKSUM_BYTES + 1) == checksum.digest()
    except OSError:
        return False


class PackedFolder:
    """One model's folder. It owns the lock that keeps the folder from being evicted."""

    def __init__(self, cache_dir: Path, fingerprint: str, code_digest: str, quota: int) -> None:
        self._cache_dir = cache_dir
        self._folder = cache_dir / ROOT / f"{fingerprint[:32]}-{code_digest[:8]}"
        self._quota = quota
        self._lock()
        with suppress(OSError):  # a read-only folder can still be read
            os.utime(self._folder)
            for folder in self._others():
                if model_id(folder) == model_id(self._folder):
                    _evict(folder)  # another release packed it
            self._make_room(0)

    def path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.packed"

    def write(self, path: Path, data: memoryview) -> None:
        """Save a matrix, or raise OSError. It needs no sync: a torn file fails its checksum."""
        path.unlink(missing_ok=True)  # a damaged one, whose room is needed
        if not self._make_room(len(data) + _CHECKSUM_BYTES):
            raise OSError("its quota is taken up by models that are being served")
        checksum = xxh3_128(path.name.encode())
        checksum.update(data)
        partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        try:
            with open(partial, "wb", opener=_open_read_only) as stream:
                stream.write(data)
                stream.write(checksum.digest())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _lock(self) -> None:
        while True:
            # One level at a time, since `mkdir` does not apply the mode to the parents it creates.
            for folder in (self._cache_dir, self._folder.parent, self._folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                handle = os.open(self._folder, os.O_RDONLY)
                weakref.finalize(self, os.close, handle)
                self._remove_unfinished_if_alone(handle)
                fcntl.flock(handle, fcntl.LOCK_SH)
                # Another process may have evicted the folder before the lock was granted.
                if os.path.samestat(os.fstat(handle), self._folder.stat()):
                    return

    def _remove_unfinished_if_alone(self, handle: int) -> None:
        """If no other process has the lock, any unfinished file is that of a writer that died."""
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for file in files(self._folder):
                if file.path.suffix == ".partial":
                    file.path.unlink()

    def _others(self) -> list[Path]:
        return [folder for folder in models(self._cache_dir) if folder != self._folder]

    def _make_room(self, size: int) -> bool:
        """Evict the least recently used models until `size` more bytes fit, if they can."""
        return shrink(self._others(), self._quota - _size_of(self._folder) - size)


def shrink(folders: list[Path], size: int) -> bool:
    """Evict the least recently used of these models until they take at most `size`, if they can."""
    oldest_first = sorted(folders, key=last_used)
    excess = sum(map(_size_of, folders)) - size
    while excess > 0 and oldest_first:
        excess -= _evict(oldest_first.pop(0))
    return excess <= 0


def last_used(folder: Path) -> float:
    with suppress(FileNotFoundError):
        return folder.stat().st_mtime
    return 0.0


def _evict(folder: Path) -> int:
    """Remove a model unless a process is serving it, and return the bytes that this freed."""
    freed = 0
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for file in files(folder):
                file.path.unlink(missing_ok=True)
                freed += file.size
            folder.rmdir()
        finally:
            os.close(handle)
    return freed


def _is_model_folder(path: Path) -> bool:
    return bool(_FOLDER_NAME.fullmatch(path.name)) and path.is_dir() and not path.is_symlink()


def _size_of(folder: Path) -> int:
    return sum(file.size for file in files(folder))


def _open_read_only(path: str, flags: int) -> int:
    """Create a file that nothing can open for writing again, since servers will map it."""
    return os.open(path, flags, 0o400)
