"""The disk and remote tiers, for values that another engine names and lays out."""

import errno
import hashlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from warmturn.core.commands import Fault, Record
from warmturn.core.ledger import Ledger
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError, UnavailableError
from warmturn.settings import parse_size
from warmturn.store import format
from warmturn.store.disk import cache_folder, open_disk
from warmturn.store.keyed.checkpoint import Checkpoints, Loading, Source
from warmturn.store.keyed.folder import Folder
from warmturn.store.keyed.migration import Migration, version_1_root
from warmturn.store.keyed.outcomes import Outcome, Outcomes
from warmturn.store.remote.client import connect
from warmturn.store.remote.objects import Objects
from warmturn.telemetry.exporter import Exporter

log = logging.getLogger(__name__)

OPTIONS = ("cache_dir", "disk_cache", "remote_cache", "namespace", "migrate", "metrics_port")
_VERSION = "warmturn shelf 2"
# These say nothing about the file that was being read.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_NO_TOKENS = np.empty(0, np.int32)


class Item(NamedTuple):
    name: bytes
    kind: StateClass
    size: int
    adapter: str | None = None  # the path of the LoRA adapter that it was computed with


class KeyedStore:
    """Thread-safe, and its calls block, except for `outcome`. A fault is a miss."""

    def __init__(
        self,
        model: str,
        layout: object,
        options: Mapping[str, Any],
        rank: int = 0,
        writer: int | None = None,
        loading: Loading | None = None,
    ) -> None:
        """`layout`'s repr holds all that decides a value's bytes, apart from the checkpoint.

        Each rank of a machine has its own folder. It also reads that of `writer`, if that rank
        writes state for both.
        """
        namespace, given = options.get("namespace"), options.get("cache_dir")
        top = cache_folder(given and Path(given))
        self._checkpoints = Checkpoints(top)
        self._adapters: dict[str, str] = {}  # their digests, by path
        checkpoint = self._checkpoints.digest(model, loading or Loading(), namespace)
        self._root = hashlib.sha256(repr((_VERSION, checkpoint, layout)).encode()).digest()
        old_root = version_1_root(model, layout, namespace)
        self._migration = Migration(old_root, checkpoint, options.get("migrate"))
        self.ledger, self._lock, self._warned = Ledger(), Lock(), -np.inf
        self._outcomes = Outcomes()

        self._disk = self._open_disk(_rank_folder(top, rank), options.get("disk_cache"))
        self._folders = [self._disk] if self._disk else []
        if self._disk and writer is not None and writer != rank:
            self._folders.append(Folder(_rank_folder(top, writer)))
        url = options.get("remote_cache") or os.environ.get("WARMTURN_REMOTE_CACHE")
        self._remote = Objects(connect(url)) if url else None
        if not (self._disk or self._remote):
            raise ConfigError("warmturn's storage needs a disk cache or a remote cache")
        tiers = ["host", *["disk"] * bool(self._disk), *["remote"] * bool(url)]
        self._exporter = Exporter(self.ledger, tiers, options.get("metrics_port"), rank)

    def has(self, items: Sequence[Item]) -> list[bool]:
        records = [self._record(item) for item in items]
        # The old ones are looked for first, since another reader may be moving them.
        old = self._find([self._old_record(item) for item in items if self._migration.allowed])
        found = self._find(records)
        for index, outcome in enumerate(old):
            if not _is_there(found[index]):
                found[index] = outcome or found[index]
        missing = [index for index, outcome in enumerate(found) if outcome is None]
        if missing:
            self._note_missing([records[index] for index in missing])
            self._look_for_old(items[missing[0]])
        for record, outcome in zip(records, found, strict=True):
            if outcome:
                self._outcomes.put(record.key, outcome)
        return [_is_there(outcome) for outcome in found]

    def read(self, item: Item, into: format.Bytes) -> bool:
        record, outcome = self._record(item), None
        if self._migration.allowed and not _is_there(self._find([record])[0]):
            outcome = self._carry_over(self._old_record(item), record, into)
        outcome = outcome or self._load(record, into)
        if outcome:
            self._outcomes.put(record.key, outcome)
        else:
            self._note_missing([record])
        return _is_there(outcome)

    def write(self, items: Sequence[Item], values: Sequence[format.Bytes]) -> list[bool]:
        """Write each value to the tiers that lack it. Say whether any has it now."""
        records, kept, now = [self._record(item) for item in items], [], time.time_ns()
        for record, value, shared in zip(records, values, self._shared(records), strict=True):
            on_disk = self._write_disk(record, value)
            in_store = shared or self._share(record, value)
            if on_disk or in_store:
                self._outcomes.put(record.key, Outcome("disk" if on_disk else "remote", now))
            kept.append(on_disk or in_store)
        return kept

    def outcome(self, item: Item) -> Outcome | None:
        """Where a value was when it was last asked for, or which fault kept it away."""
        if item.adapter and item.adapter not in self._adapters:
            return None  # it has never been asked for
        return self._outcomes.get(self._record(item).key)

    def clear(self) -> None:
        """Empty the disk. The remote store is other servers' too, and is left alone."""
        if self._disk:
            self._disk.clear()

    def close(self) -> None:
        self._exporter.close()
        if self._remote:
            self._remote.client.close()

    def _open_disk(self, path: Path, quota: Any) -> Folder | None:
        tier, size = open_disk(path, None if quota is None else parse_size(quota), self._root.hex())
        if tier is None:
            return None
        tier.close()  # the server's own tier is of use only for its checks and its default quota
        old_root = self._migration.old_root
        roots = [self._root, old_root] if self._migration.allowed else [self._root]
        folder = Folder(path, size, roots)
        if not self._migration.allowed and folder.values(old_root):
            self._migration.offer(str(path))
        try:
            folder.fit()
        except OSError as error:  # what is there can still be read
            self._failed("disk", Fault.UNWRITTEN, error)
        for file in folder.values(self._root):
            self._outcomes.put(file.key, Outcome("disk", file.used_ns))
        return folder

    def _find(self, records: list[Record]) -> list[Outcome | None]:
        """The nearest tier that has each value. A store that does not answer may have any."""
        now = time.time_ns()
        on_disk = Outcome("disk", now)
        in_store = {True: Outcome("remote", now), None: Outcome("remote", now, Fault.SLOW)}
        # Touched from the end, so that a history is evicted from its end.
        local = [self._folder_with(record) for record in reversed(records)][::-1]
        lacking = [record for record, folder in zip(records, local, strict=True) if not folder]
        shared = iter(self._shared(lacking))
        return [on_disk if folder else in_store.get(next(shared)) for folder in local]

    def _load(self, record: Record, into: format.Bytes) -> Outcome | None:
        now, failure = time.time_ns(), None
        if folder := self._folder_with(record):
            try:
                folder.read(record, into)
                self._moved(record, "disk", "host")
                return Outcome("disk", now)
            except FileNotFoundError:
                pass  # another writer has just evicted it
            except (OSError, format.DamagedError) as error:
                failure = Outcome("disk", now, self._failed("disk", Fault.DAMAGED, error))
                if getattr(error, "errno", None) not in _SHORTAGES:
                    folder.remove(record)
        if self._remote:
            try:
                self._remote.read(record, into)
                self._moved(record, "remote", "host")
                return Outcome("remote", now)
            except (OSError, UnavailableError, format.DamagedError) as error:
                fault = self._failed("remote", Fault.DAMAGED, error)
                failure = failure or Outcome("remote", now, fault)
        return failure

    def _note_missing(self, records: list[Record]) -> None:
        """No tier has these. One that has left the disk without being evicted was deleted."""
        evicted_ns = max((folder.evicted_ns() for folder in self._folders), default=0)
        for record in records:
            last = self._outcomes.get(record.key)
            if last is None or last.fault is Fault.DAMAGED:
                continue
            if last.tier == "disk" and last.seen_ns > evicted_ns:
                self._failed("disk", Fault.DAMAGED, FileNotFoundError("it has been deleted"))
                self._outcomes.put(record.key, last._replace(fault=Fault.DAMAGED))
            else:
                self._outcomes.forget(record.key)

    def _write_disk(
        self, record: Record, value: format.Bytes, replaces: Record | None = None
    ) -> bool:
        if not self._disk or record.size > self._disk.quota:
            return False
        if self._disk.has_whole(record):
            return True
        try:
            self._disk.write(record, value, replaces)
        except (OSError, ConfigError) as error:
            self._failed("disk", Fault.UNWRITTEN, error)
            return False
        self._moved(record, "host", "disk")
        return True

    def _share(self, record: Record, value: format.Bytes) -> bool:
        if not self._remote:
            return False
        try:
            self._remote.write(record, value)
        except (OSError, UnavailableError) as error:
            self._failed("remote", Fault.UNWRITTEN, error)
            return False
        self._moved(record, "host", "remote")
        return True

    def _shared(self, records: list[Record]) -> Sequence[bool | None]:
        """Whether the remote store has each, or None if it does not say."""
        if not self._remote:
            return [False] * len(records)
        try:
            return self._remote.whole(records)
        except (OSError, UnavailableError) as error:
            self._failed("remote", Fault.SLOW, error)
            return [None] * len(records)

    def _folder_with(self, record: Record) -> Folder | None:
        return next((folder for folder in self._folders if folder.touch(record)), None)

    def _record(self, item: Item) -> Record:
        name = item.name
        if item.adapter:
            if item.adapter not in self._adapters:
                self._adapters[item.adapter] = self._checkpoints.digest_of(Source(item.adapter))
            name += self._adapters[item.adapter].encode()
        return _record(self._root, name, item)

    def _old_record(self, item: Item) -> Record:
        return _record(self._migration.old_root, item.name, item)

    def _carry_over(self, old: Record, record: Record, into: format.Bytes) -> Outcome | None:
        """Read a value by its old key, and store it by its new one."""
        if not _is_there(self._find([old])[0]):
            return None
        outcome = self._load(old, into)
        lent = self._folder_with(old) not in (None, self._disk)  # its own rank moves that
        if _is_there(outcome) and not lent:
            self._write_disk(record, into, replaces=old)
            self._share(record, into)
        return outcome

    def _look_for_old(self, missed: Item) -> None:
        """A store cannot be listed, so its old values come to light only when they are missed."""
        if self._migration.allowed or self._migration.offered:
            return
        if self._shared([self._old_record(missed)])[0]:
            self._migration.offer("the remote cache")

    def _moved(self, record: Record, source: str, target: str) -> None:
        with self._lock:
            self.ledger.moved[record.kind, source, target] += record.nbytes

    def _failed(self, tier: str, fault: Fault, error: Exception) -> Fault:
        """Count a fault, and return it. A store that does not answer is always slow."""
        fault = Fault.SLOW if isinstance(error, UnavailableError) else fault
        with self._lock:
            self.ledger.faults[tier, fault] += 1
        if fault is not Fault.SLOW and time.monotonic() - self._warned > 60:
            self._warned = time.monotonic()
            log.warning("an object in the %s tier is %s: %r", tier, fault, error)
        return fault


def _rank_folder(top: Path, rank: int) -> Path:
    return top / f"rank-{rank}" if rank else top


def _record(root: bytes, name: bytes, item: Item) -> Record:
    key = hashlib.sha256(root + f"{item.kind}:{item.size}:".encode() + name).digest()
    return Record(key, root, root, item.kind, 0, 0, _NO_TOKENS, item.size)


def _is_there(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.fault is None
