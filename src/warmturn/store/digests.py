"""The SHA-256 of a model's files, remembered in the cache folder until a file changes."""

import hashlib
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Timestamps are coarse: a file younger than this could change again and keep its stamp.
_SETTLED_NS = 2_000_000_000
# These never learn of a write through a memory map, so a stamp proves nothing there.
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "hugetlbfs")


def stamp(file: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced."""
    stat = file.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def file_digest(file: Path, digests: Path | None) -> str:
    """Hash every byte of `file`, unless the folder `digests` remembers the result."""
    before = stamp(file)
    device, *_, changed_ns = before
    settled = time.time_ns() - changed_ns >= _SETTLED_NS
    memo = digests / "-".join(map(str, before)) if digests and not _in_memory(device) else None
    if memo:
        with suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", known := memo.read_text()):
                return known
    with file.open("rb") as stream:
        if memo and settled:
            # A write through a memory map changes the stamp only if its page was clean.
            # A file system that cannot sync, such as a read-only one, has no dirty page.
            with suppress(OSError):
                os.fsync(stream.fileno())
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if memo and settled and stamp(file) == before:
        with suppress(OSError):
            _remember(memo, digest)
    return digest


def _in_memory(device: int) -> bool:
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype in _MEMORY_FILE_SYSTEMS:
            with suppress(OSError):
                if Path(mount.mountpoint).stat().st_dev == device:
                    return True
    return False


def _remember(memo: Path, digest: str) -> None:
    for folder in reversed(memo.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=memo.parent)
    try:
        with os.fdopen(handle, "w") as stream:
            stream.write(digest)
        Path(name).replace(memo)
    finally:
        Path(name).unlink(missing_ok=True)
