"""The disk and remote tiers, for values that another engine names and lays out."""

import hashlib
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from warmturn.cache import Ledger
from warmturn.commands import Fault, Record
from warmturn.errors import ConfigError, UnavailableError
from warmturn.integrations.host import Exporter
from warmturn.settings import parse_size
from warmturn.spec import StateClass
from warmturn.store import format
from warmturn.store.disk import DiskTier, cache_folder, open_disk
from warmturn.store.remote.client import connect
from warmturn.store.remote.objects import Objects

log = logging.getLogger(__name__)

OPTIONS = ("cache_dir", "disk_cache", "remote_cache", "namespace", "metrics_port")
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth")
_SAMPLES, _SAMPLE_BYTES = 64, 16384


class Item(NamedTuple):
    name: bytes
    kind: StateClass
    size: int


class Shelf:
    """Thread-safe, and its calls block. A fault is a miss. The disk evicts by LRU."""

    def __init__(
        self,
        model: str,
        layout: object,
        options: Mapping[str, Any],
        rank: int = 0,
        writer: int | None = None,
    ) -> None:
        """`layout`'s repr holds all else that decides a value's bytes.

        Each rank of a machine has its own folder. It also reads that of `writer`, if that rank
        writes state for both.
        """
        weights, namespace = _weights(model), options.get("namespace")
        if not (weights or namespace):
            raise ConfigError(
                f"cannot tell which weights {model} has: give the storage a namespace"
            )
        identity = ("warmturn shelf 1", weights or model, layout, namespace)
        self._root = hashlib.sha256(repr(identity).encode()).digest()
        quota, given = options.get("disk_cache"), options.get("cache_dir")
        quota, top = (
            None if quota is None else parse_size(quota),
            cache_folder(given and Path(given)),
        )

        def folder(of: int) -> Path:
            return top / f"rank-{of}" if of else top

        self._disk, self._quota = open_disk(folder(rank), quota, self._root.hex())
        self._lender = None
        if self._disk and writer not in (None, rank):
            self._lender = DiskTier(folder(writer or 0), self._root.hex(), 0)
        url = options.get("remote_cache") or os.environ.get("WARMTURN_REMOTE_CACHE")
        self._remote = Objects(connect(url)) if url else None
        if not (self._disk or self._remote):
            raise ConfigError("warmturn's storage needs a disk cache or a remote cache")
        ages = self._disk.scan() if self._disk else {}
        oldest_first = sorted(ages, key=ages.__getitem__, reverse=True)
        self._on_disk = OrderedDict((record.key, record.size) for record in oldest_first)
        self._used = sum(self._on_disk.values())
        self._lock, self._writing = Lock(), Lock()  # only the second is held during I/O
        self.ledger, self._warned = Ledger(), -np.inf
        tiers = ["host", *["disk"] * bool(self._disk), *["remote"] * bool(url)]
        self._exporter = Exporter(self.ledger, tiers, options.get("metrics_port"), rank)

    def has(self, items: Sequence[Item]) -> list[bool]:
        records = [self._record(item) for item in items]
        # Touched from the end, so that a history is evicted from its end.
        found = [bool(self._disk_with(record)) for record in reversed(records)][::-1]
        lacking = [record for record, there in zip(records, found, strict=True) if not there]
        remote = iter(self._shared(lacking))
        return [there or next(remote) for there in found]

    def read(self, item: Item, into: format.Bytes) -> bool:
        record = self._record(item)
        if disk := self._disk_with(record):
            try:
                disk.read_into(record, into)
                return self._moved(record, "disk", "host")
            except (OSError, format.DamagedError) as error:
                self._failed("disk", Fault.DAMAGED, error)
                with self._writing:
                    self._remove(record.key)
        if self._remote:
            try:
                self._remote.read(record, into)
                return self._moved(record, "remote", "host")
            except (OSError, UnavailableError, format.DamagedError) as error:
                self._failed("remote", Fault.DAMAGED, error)
        return False

    def write(self, items: Sequence[Item], values: Sequence[format.Bytes]) -> list[bool]:
        """Write each value to the tiers that lack it. Say whether any has it now."""
        records, kept = [self._record(item) for item in items], []
        for record, value, shared in zip(records, values, self._shared(records), strict=True):
            kept.append(self._write_disk(record, value) | (shared or self._share(record, value)))
        return kept

    def clear(self) -> None:
        """Empty the disk. The remote store is other servers' too, and is left alone."""
        with self._writing:
            for key in list(self._on_disk):
                self._remove(key)

    def close(self) -> None:
        self._exporter.close()
        if self._remote:
            self._remote.client.close()

    def _write_disk(self, record: Record, value: format.Bytes) -> bool:
        if not self._disk or record.size > self._quota:
            return False
        with self._writing:
            if self._touch(record):
                return True
            while self._used + record.size > self._quota:
                with self._lock:
                    oldest = next(iter(self._on_disk))
                self._remove(oldest)
            try:
                self._disk.write(record, torch.from_numpy(value))
            except OSError as error:
                return self._failed("disk", Fault.UNWRITTEN, error)
            with self._lock:
                self._on_disk[record.key] = record.size
                self._used += record.size
        return self._moved(record, "host", "disk")

    def _share(self, record: Record, value: format.Bytes) -> bool:
        if not self._remote:
            return False
        try:
            self._remote.write(record, value)
        except (OSError, UnavailableError) as error:
            return self._failed("remote", Fault.UNWRITTEN, error)
        return self._moved(record, "host", "remote")

    def _shared(self, records: list[Record]) -> list[bool]:
        try:
            if self._remote:
                return self._remote.whole(records)
        except (OSError, UnavailableError) as error:
            self._failed("remote", Fault.SLOW, error)
        return [False] * len(records)

    def _disk_with(self, record: Record) -> DiskTier | None:
        if self._touch(record):
            return self._disk
        return self._lender if self._lender and self._lender.has(record.key) else None

    def _touch(self, record: Record) -> bool:
        with self._lock:
            if there := record.key in self._on_disk:
                self._on_disk.move_to_end(record.key)
        return there

    def _remove(self, key: bytes) -> None:
        assert self._disk
        with self._lock:
            self._used -= self._on_disk.pop(key, 0)
        self._disk.delete(key)

    def _record(self, item: Item) -> Record:
        key = hashlib.sha256(self._root + f"{item.kind}:{item.size}:".encode() + item.name).digest()
        return Record(
            key, self._root, self._root, item.kind, 0, 0, np.empty(0, np.int32), item.size
        )

    def _moved(self, record: Record, source: str, target: str) -> bool:
        with self._lock:
            self.ledger.moved[record.kind, source, target] += record.nbytes
        return True

    def _failed(self, tier: str, fault: Fault, error: Exception) -> bool:
        fault = Fault.SLOW if isinstance(error, UnavailableError) else fault
        with self._lock:
            self.ledger.faults[tier, fault] += 1
        if fault is not Fault.SLOW and time.monotonic() - self._warned > 60:
            self._warned = time.monotonic()
            log.warning("an object in the %s tier is %s: %r", tier, fault, error)
        return False


def _weights(model: str) -> str | None:
    """A digest of a checkpoint's config and of samples of its weights, if those can be found."""
    folder = Path(model)
    if not folder.is_dir():
        # An engine does not say which revision of a Hugging Face id it has loaded.
        snapshots = list(
            Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}").glob("snapshots/*")
        )
        if len(snapshots) != 1:
            return None
        [folder] = snapshots
    files = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS)
    if not files:
        return None
    digest = hashlib.sha256()
    for path in (*folder.glob("config.json"), *files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
