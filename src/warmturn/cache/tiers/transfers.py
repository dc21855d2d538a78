"""Copies between tiers: which objects each lower tier has, and which are on their way."""

from collections.abc import Iterable
from typing import NamedTuple

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, StoredObject
from warmturn.cache.pages import Handles, PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.orphans import Orphans
from warmturn.core.commands import DEVICE, Command, Copied, Copy, Delete, Fault, Record, Revoke
from warmturn.core.ledger import Ledger
from warmturn.core.spec import PageTable


class Transfer(NamedTuple):
    copy: Copy
    stored: StoredObject | None  # None for the remote tier, whose objects the cache does not track


class Transfers:
    """Owns the stored objects, the bytes in each lower tier, and every copy until it is answered.

    `Residency` says which objects a tier should have, and this class issues the copies and deletes
    that bring the tier in line. A copy keeps its source alive, so an offload outlives the eviction
    that caused it. A copy starts only once its source is there and its target has room, so no tier
    ever exceeds its budget.
    """

    def __init__(
        self,
        config: CacheConfig,
        pool: PagePool,
        costs: Costs,
        ledger: Ledger,
        commands: list[Command],
    ) -> None:
        self._pool = pool
        self._costs = costs
        self._ledger = ledger
        self._commands = commands
        self._tier_names = config.source_names
        self._durable_tiers = config.durable_tiers
        self._remote_tier = config.remote_tier
        self._drafter_fraction = config.drafter_fraction
        self.objects: dict[bytes, StoredObject] = {}  # by key
        # These four are by tier. The device's entries are unused, since `PagePool` counts its room.
        self.capacity = [0, *(tier.capacity for tier in config.lower)]
        self.wanted_bytes = [0] * len(self.capacity)
        self.used_bytes = [0] * len(self.capacity)  # present or being written, without orphans
        self.orphans = [Orphans() for _ in self.capacity]  # only a durable tier has any
        # These three are by the copy's id.
        self._queued: dict[int, Transfer] = {}
        self._started: dict[int, Transfer] = {}
        self._revoked: set[int] = set()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._started)

    def object_for(
        self, record: Record, owner: Node | Point, first: int | None = None
    ) -> StoredObject:
        """Return the object for `record`. One that is still leaving a tier is reused."""
        stored = self.objects.get(record.key)
        if stored is None:
            stored = StoredObject(record, owner, record.start)
            self.objects[record.key] = stored
        stored.owner = owner
        stored.first = record.start if first is None else first
        return stored

    def adopt(self, stored: StoredObject, tier: int) -> None:
        """Count an object that an earlier process left in `tier`."""
        stored.wanted = stored.wanted.plus(tier)
        stored.present = stored.present.plus(tier)
        self.wanted_bytes[tier] += stored.record.size
        self.used_bytes[tier] += stored.record.size

    def adopt_orphans(self, tier: int, records: Iterable[Record], foreign_bytes: int) -> None:
        """Count what an earlier process left in `tier` that the tree has no use for."""
        self.orphans[tier].foreign_bytes = foreign_bytes
        for record in records:
            self.orphans[tier].add(record)

    def want(self, stored: StoredObject, tier: int, pages: Handles | None) -> None:
        """Have an object written to `tier`: from its device `pages`, or else from another tier."""
        record = stored.record
        other_tiers = stored.wanted
        stored.wanted = stored.wanted.plus(tier)
        self.wanted_bytes[tier] += record.size
        if self.orphans[tier].remove(record.key):
            stored.present = stored.present.plus(tier)
            self.used_bytes[tier] += record.size
        if tier in stored.present or tier in stored.writing:
            return
        stored.writing = stored.writing.plus(tier)
        if pages is None:
            self._queue(Copy(record, min(other_tiers), tier), stored)
        else:
            ids = self._pool.begin_offload(pages)
            self._queue(Copy(record, DEVICE, tier, ids, record.start, record.end), stored)

    def unwant(self, stored: StoredObject, tier: int) -> None:
        """Let an object leave `tier`, as soon as no copy reads it there."""
        if tier in stored.wanted:
            stored.wanted = stored.wanted.minus(tier)
            self.wanted_bytes[tier] -= stored.record.size
            self._remove_if_unused(stored, tier)

    def upload(self, record: Record, pages: Handles) -> Copy:
        """Write device pages to the remote tier."""
        ids = self._pool.begin_offload(pages)
        copy = Copy(record, DEVICE, self._remote_tier, ids, record.start, record.end)
        self._start(Transfer(copy, None))
        return copy

    def load(self, record: Record, tier: int, pages: PageTable, first: int, last: int) -> Copy:
        """Copy into device pages. The caller must hold them until the copy ends or is revoked."""
        copy = Copy(record, tier, DEVICE, pages, first, last)
        if tier == self._remote_tier:
            self._start(Transfer(copy, None))
        else:
            self._queue(copy, self.objects[record.key])
        return copy

    def delete_orphan(self, tier: int) -> bool:
        """Delete a tier's oldest orphan. Return whether there was one."""
        orphans = self.orphans[tier]
        if not orphans.records:
            return False
        key = next(iter(orphans.records))
        orphans.remove(key)
        self._commands.append(Delete(tier, key))
        return True

    def vanished(self, key: bytes, tier: int) -> StoredObject | None:
        """Account for a file that something else has deleted. Return its object, if in use."""
        self.orphans[tier].remove(key)
        stored = self.objects.get(key)
        if stored is None or tier not in stored.present:
            return None
        stored.present = stored.present.minus(tier)
        self.used_bytes[tier] -= stored.record.size
        self._ledger.faults[self._tier_names[tier], Fault.DAMAGED] += 1
        return stored

    def revoke(self, copy: Copy) -> None:
        """Take a copy's device pages back at once. The copy will fail."""
        is_pending = copy.id in self._started or copy.id in self._queued
        if not is_pending or copy.id in self._revoked:
            return
        self._revoked.add(copy.id)
        if copy.id in self._started:
            self._commands.append(Revoke(copy.id))
        if copy.source == DEVICE and copy.pages is not None:
            self._pool.end_offload(copy.pages)

    def revoke_offloads(self, pages: int) -> None:
        """Revoke the offloads that keep evicted pages in use, newest first, to free `pages`."""
        for copy, _ in reversed([*self._started.values(), *self._queued.values()]):
            if self._pool.free >= pages or not self._pool.freeing:
                return
            if copy.source == DEVICE and not self._pool.ref_counts[copy.pages].all():
                self.revoke(copy)

    def start_ready(self) -> list[Copied]:
        """Start the queued copies that can start. Return failures for those that never will."""
        failures = []
        for transfer in list(self._queued.values()):
            copy, stored = transfer
            assert stored is not None
            if copy.id in self._revoked or _is_pointless(copy, stored):
                failures.append(Copied(copy.id, 0.0, Fault.SLOW))
                continue
            if copy.source != DEVICE and copy.source not in stored.present:
                continue  # its source is still being written
            if copy.target != DEVICE:
                if not self._make_room(copy.target, stored.record.size):
                    continue
                self.used_bytes[copy.target] += stored.record.size
            del self._queued[copy.id]
            self._start(transfer)
        if self._queued and not self._started and not failures:
            # This breaks a deadlock. Every queued copy needs room that will come free only when
            # another queued copy has read its source, so fail the oldest.
            failures.append(Copied(next(iter(self._queued)), 0.0, Fault.SLOW))
        return failures

    def finish(self, done: Copied) -> Transfer:
        """Account for a copy that has ended, successfully or not."""
        was_started = done.copy_id in self._started
        pending = self._started if was_started else self._queued
        transfer = pending.pop(done.copy_id)
        copy, stored = transfer
        if copy.id in self._revoked:
            self._revoked.remove(copy.id)
        elif copy.source == DEVICE and copy.pages is not None:
            self._pool.end_offload(copy.pages)

        if done.fault is None:
            self._count_moved(copy, done.seconds)
        elif was_started:
            source_failed = done.fault is Fault.DAMAGED or copy.target == DEVICE
            tier = copy.source if source_failed else copy.target
            self._ledger.faults[self._tier_names[tier], done.fault] += 1
        if stored is not None:
            self._update_object(stored, copy, done.fault, was_started)
        return transfer

    def _count_moved(self, copy: Copy, seconds: float) -> None:
        record = copy.record
        route = (record.kind, self._tier_names[copy.source], self._tier_names[copy.target])
        self._ledger.moved[route] += record.nbytes
        if fraction := self._drafter_fraction.get(record.kind):
            self._ledger.speculation.moved_bytes += fraction * record.nbytes
            self._ledger.speculation.moved_seconds += fraction * seconds
        if copy.target == DEVICE:
            self._costs.load[copy.source].observe(record.size, seconds)

    def _update_object(
        self, stored: StoredObject, copy: Copy, fault: Fault | None, was_started: bool
    ) -> None:
        source, target = copy.source, copy.target
        if source != DEVICE:
            stored.readers[source] -= 1
            if not stored.readers[source]:
                del stored.readers[source]
            if fault is Fault.DAMAGED:
                self._remove(stored, source, keep_as_orphan=False)
        if target != DEVICE:
            stored.writing = stored.writing.minus(target)
            if fault is None:
                stored.present = stored.present.plus(target)
            elif was_started:
                self.used_bytes[target] -= stored.record.size
        for tier in (source, target):
            if tier != DEVICE:
                self._remove_if_unused(stored, tier)

    def _make_room(self, tier: int, size: int) -> bool:
        """Delete orphans until `size` more bytes fit. Return whether they do."""
        orphans = self.orphans[tier]
        free = self.capacity[tier] - self.used_bytes[tier]
        while orphans.records and orphans.size + orphans.foreign_bytes + size > free:
            self.delete_orphan(tier)
        return size <= free

    def _queue(self, copy: Copy, stored: StoredObject) -> None:
        if copy.source != DEVICE:
            stored.readers[copy.source] = stored.readers.get(copy.source, 0) + 1
        self._queued[copy.id] = Transfer(copy, stored)

    def _start(self, transfer: Transfer) -> None:
        self._commands.append(transfer.copy)
        self._started[transfer.copy.id] = transfer

    def _remove_if_unused(self, stored: StoredObject, tier: int) -> None:
        if tier not in stored.wanted and tier not in stored.readers:
            self._remove(stored, tier, keep_as_orphan=tier in self._durable_tiers)
        if not (stored.wanted or stored.present or stored.writing or stored.readers):
            self.objects.pop(stored.record.key, None)

    def _remove(self, stored: StoredObject, tier: int, keep_as_orphan: bool) -> None:
        if tier not in stored.present:
            return
        stored.present = stored.present.minus(tier)
        self.used_bytes[tier] -= stored.record.size
        if keep_as_orphan:
            self.orphans[tier].add(stored.record)
        else:
            self._commands.append(Delete(tier, stored.record.key))


def _is_pointless(copy: Copy, stored: StoredObject) -> bool:
    """Whether nothing needs the object in the copy's target any more, or its source is gone."""
    source, target = copy.source, copy.target
    if target != DEVICE and target not in stored.wanted and target not in stored.readers:
        return True
    return source != DEVICE and source not in stored.present and source not in stored.writing
