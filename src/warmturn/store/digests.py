"""Computes the SHA-256 of a model's files, and saves it in the cache folder until a file changes.

A saved digest is a small file whose name is the hashed file's `stamp`.
"""

import hashlib
import io
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# Timestamps are coarse, so a file that changed less than this long ago could change again and keep
# its stamp. The digest of such a file is not saved.
_SETTLED_NS = 2_000_000_000
# These file systems do not update a file's times after a write through a memory map, so an
# unchanged stamp proves nothing there.
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "hugetlbfs")
_SHA256_HEX = re.compile("[0-9a-f]{64}")


def stamp(file: Path) -> tuple[int, ...]:
    """Return metadata that changes whenever the file is written or replaced."""
    stat = file.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def file_digest(
    file: Path, digests: Path | None, on_read: Callable[[int], object] = lambda size: None
) -> str:
    """Return the SHA-256 of all of `file`, from the folder `digests` if it is saved there.

    `on_read` is given the size of each piece that is read.
    """
    stamp_before = stamp(file)
    device, *_, changed_ns = stamp_before
    settled = time.time_ns() - changed_ns >= _SETTLED_NS
    saved_path = None
    if digests and not _is_memory_file_system(device):
        saved_path = digests / "-".join(map(str, stamp_before))
        if saved_digest := _read_saved(saved_path):
            return saved_digest
    with _ReportingFile(file, on_read) as stream:
        if saved_path and settled:
            # A write through a memory map changes the stamp only if its page was clean, so flush
            # the dirty pages. A file system that cannot sync, such as a read-only one, has none.
            with suppress(OSError):
                os.fsync(stream.fileno())
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if saved_path and settled and stamp(file) == stamp_before:
        with suppress(OSError):
            _save(saved_path, digest)
    return digest


class _ReportingFile(io.FileIO):
    def __init__(self, file: Path, on_read: Callable[[int], object]) -> None:
        super().__init__(file)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self._on_read(size)
        return size


def _is_memory_file_system(device: int) -> bool:
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype in _MEMORY_FILE_SYSTEMS:
            with suppress(OSError):
                if Path(mount.mountpoint).stat().st_dev == device:
                    return True
    return False


def _read_saved(path: Path) -> str | None:
    """Return the digest that is saved at `path`, or None if it is missing or malformed."""
    try:
        text = path.read_text()
    except (OSError, ValueError):
        return None
    return text if _SHA256_HEX.fullmatch(text) else None


def _save(path: Path, digest: str) -> None:
    """Write a digest atomically, creating any missing folder as private to the user."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(handle, "w") as stream:
            stream.write(digest)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
