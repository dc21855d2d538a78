"""Keeps packed weights on disk, so that the next start does not have to pack them again."""

import hashlib
import logging
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from warmturn.ops.native.arena import Arena, Pack
from warmturn.store.packed import PackedFolder, is_intact

log = logging.getLogger(__name__)

# A smaller matrix is packed in less time than it takes to find its file.
_LEAST_BYTES = 1 << 18


@dataclass(frozen=True)
class PackedOptions:
    cache_dir: Path
    quota: int


class PackedCache:
    """One model's packed weights, mapped from their files. It implements `PackedMemory`.

    If anything goes wrong with the disk, it packs into memory.
    """

    def __init__(
        self, options: PackedOptions, fingerprint: str, require_unchanged: Callable[[], None]
    ) -> None:
        """Raise OSError if the folder cannot be opened.

        `require_unchanged` raises if the checkpoint is no longer the one with this fingerprint.
        """
        self._require_unchanged = require_unchanged
        self._folder = PackedFolder(options.cache_dir, fingerprint, _code_digest(), options.quota)
        self._options = options
        self._arena = Arena()
        self._can_write = True
        self.mapped_bytes = 0
        self.reused_bytes = 0  # that an earlier start had packed

    def obtain(self, key: str | None, size: int, pack: Pack) -> Tensor:
        if key is None or size < _LEAST_BYTES:
            return self._arena.obtain(key, size, pack)
        path = self._folder.path(f"{size} {key}")
        if is_intact(path, size) and (mapped := self._map(path, size)) is not None:
            self.reused_bytes += size
            return mapped
        if not self._can_write:
            return self._arena.obtain(None, size, pack)
        # A mapping of its own, so that the memory goes back as soon as the file takes its place.
        # Packing straight into the file would turn a full disk into a SIGBUS.
        region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        packed = torch.frombuffer(region, dtype=torch.uint8)
        pack(packed)
        if self._save(path, packed) and (mapped := self._map(path, size)) is not None:
            return mapped
        return packed

    def _map(self, path: Path, size: int) -> Tensor | None:
        """Return None if the file has just been removed. Removing it later does no harm."""
        with suppress(RuntimeError):
            # Unlike Python's mmap, this keeps no file open, of which there could be thousands.
            mapped = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
            self.mapped_bytes += size
            return mapped
        return None

    def _save(self, path: Path, packed: Tensor) -> bool:
        self._require_unchanged()
        if path.exists():
            if is_intact(path, len(packed)):
                return True  # another server has just written it
            log.warning("%s was damaged, so its weights were packed again", path)
        if self._can_write:
            try:
                self._folder.write(path, packed.numpy().data)
            except OSError as error:
                self._can_write = False
                log.warning("cannot add to the packed cache in %s: %s", path.parents[1], error)
        return self._can_write


@cache
def _code_digest() -> str:
    """Return a digest of all the code that decides the packed bytes of a checkpoint."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for pattern in ("models/**/*.py", "ops/**/*.py", "ops/**/*.[ch]"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
