"""Copies between tiers: which objects each lower tier has, and which are on their way."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, StoredObject
from warmturn.cache.pages import Handles, PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.orphans import Orphans
from warmturn.cache.tiers.packed_pages import PackedPages
from warmturn.cache.tiers.packing import Packing
from warmturn.core.commands import DEVICE, Command, Copied, Copy, Delete, Fault, Record, Revoke
from warmturn.core.ledger import Ledger
from warmturn.core.spec import PageTable

# By key: the size of each object's packed state. A raw object has None, or no entry.
PackedBytes = Mapping[bytes, int | None]


class Transfer(NamedTuple):
    copy: Copy
    stored: StoredObject | None  # None for the remote tier, whose objects the cache does not track


class Transfers:
    """Owns the stored objects, the bytes in each lower tier, and every copy until it is answered.

    `Residency` says which objects a tier should have, and this class issues the copies and deletes
    that bring the tier in line. A copy keeps its source alive, so an offload outlives the eviction
    that caused it. A copy starts only once its source is there and its target has room, so no tier
    ever exceeds its budget. A write reserves room for the raw object, since its packed size is
    known only afterwards.
    """

    def __init__(
        self,
        config: CacheConfig,
        pool: PagePool,
        costs: Costs,
        packing: Packing,
        ledger: Ledger,
        commands: list[Command],
    ) -> None:
        self._pool = pool
        self._costs = costs
        self._packing = packing
        self._ledger = ledger
        self._commands = commands
        self._tier_names = config.source_names
        self._durable_tiers = config.durable_tiers
        self._remote_tier = config.remote_tier
        self._packed_tier = config.packed_tier
        self._page_bytes = config.layout.page_bytes
        self._drafter_fraction = config.drafter_fraction
        self.objects: dict[bytes, StoredObject] = {}  # by key
        # These four are by tier. The device's entries are unused, since `PagePool` counts its room.
        self.capacity = [0, *(tier.capacity for tier in config.lower)]
        self.wanted_bytes = [0] * len(self.capacity)
        self.used_bytes = [0] * len(self.capacity)  # present or being written, without orphans
        self.orphans = [Orphans() for _ in self.capacity]  # only a durable tier has any
        self.packed_pages = PackedPages(config, pool)
        self._leaving: set[StoredObject] = set()  # the packed tier's, kept only for their readers
        # These three are by the copy's id.
        self._queued: dict[int, Transfer] = {}
        self._started: dict[int, Transfer] = {}
        self._revoked: set[int] = set()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._started)

    @property
    def pages_free_soon(self) -> int:
        """How many device pages are expected to be free once the pending copies have ended."""
        pages = self._pool.free + self._pool.freeing
        if tier := self._packed_tier:
            pages -= (self.wanted_bytes[tier] - self.used_bytes[tier]) // self._page_bytes
        return pages

    @property
    def pages_free_for_packing(self) -> int:
        """The device pages that are free, or that the packed tier is filling or letting go of."""
        leaving = sum(len(self.packed_pages.packed[stored]) for stored in self._leaving)
        return self._pool.free + self.packed_pages.being_written + leaving

    @property
    def is_packing(self) -> bool:
        """Whether any object that the packed tier wants is being written there, or waits to be."""
        return any(
            copy.target == self._packed_tier and stored is not None and copy.target in stored.wanted
            for copy, stored in chain(self._started.values(), self._queued.values())
        )

    def spare_bytes(self, tier: int) -> int:
        """Return a tier's room that nothing has claimed, which is negative if it is over budget.

        Objects count at their expected sizes, and the next write needs room for its raw size.
        """
        margins = (
            copy.record.size - stored.sizes[tier]
            for copy, stored in self._queued.values()
            if stored is not None and copy.target == tier and tier in stored.wanted
        )
        return self.capacity[tier] - self.wanted_bytes[tier] - max(margins, default=0)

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

    def adopt(self, stored: StoredObject, tier: int, packed_bytes: int | None) -> None:
        """Count an object that an earlier process left in `tier`."""
        stored.wanted = stored.wanted.plus(tier)
        self._add(stored, tier, stored.record.size_as(packed_bytes))

    def adopt_orphans(
        self,
        tier: int,
        records: Iterable[Record],
        packed_bytes: PackedBytes,
        foreign_bytes: int,
    ) -> None:
        """Count what an earlier process left in `tier` that the tree has no use for."""
        self.orphans[tier].foreign_bytes = foreign_bytes
        for record in records:
            self.orphans[tier].add(record, record.size_as(packed_bytes.get(record.key)))

    def want(self, stored: StoredObject, tier: int, pages: Handles | None) -> None:
        """Have an object written to `tier`: from its device `pages`, or else from another tier."""
        other_tiers = stored.wanted
        stored.wanted = stored.wanted.plus(tier)
        self.wanted_bytes[tier] += stored.sizes.get(tier, 0)
        if tier == self._packed_tier:
            self._leaving.discard(stored)
        orphan_size = self.orphans[tier].remove(stored.record.key)
        if orphan_size is not None:
            self._add(stored, tier, orphan_size)
        if pages is None:
            pages = self.packed_pages.shared.get(stored)
        if pages is None:
            self._write(stored, min(other_tiers, default=DEVICE), tier, None)
        elif tier == self._packed_tier:
            self.share_raw_pages(stored, pages)
        else:
            self._write(stored, DEVICE, tier, pages)

    def unwant(self, stored: StoredObject, tier: int) -> None:
        """Let an object leave `tier`, as soon as no copy reads it there."""
        if tier in stored.wanted:
            stored.wanted = stored.wanted.minus(tier)
            self.wanted_bytes[tier] -= stored.sizes.get(tier, 0)
            if tier == self._packed_tier:
                self.packed_pages.release_shared(stored)
            self._remove_if_unused(stored, tier)

    def share_raw_pages(self, stored: StoredObject, pages: Handles) -> None:
        """The device has the object's state raw in `pages`, so the packed tier can use those."""
        if self._packed_tier in stored.wanted:
            self.packed_pages.share(stored, pages, is_packed=self._packed_tier in stored.present)

    def pack_if_shared(self, stored: StoredObject) -> None:
        """The object's raw pages are leaving the device, so the packed tier needs its own copy."""
        pages = self.packed_pages.shared.get(stored)
        if pages is not None and self._packed_tier:
            self._write(stored, DEVICE, self._packed_tier, pages)
            self.packed_pages.release_shared(stored)

    def drop_duplicate(self) -> bool:
        """Free the packed form of an object that the device also has raw, if there is one."""
        for stored in self.packed_pages.duplicates:
            if self._packed_tier and self._packed_tier not in stored.readers:
                self._remove(stored, self._packed_tier, keep_as_orphan=False)
                return True
        return False

    def upload(self, record: Record, pages: Handles) -> Copy:
        """Write device pages to the remote tier."""
        ids = self._pool.begin_offload(pages)
        pack = self._packing.is_on(self._remote_tier)
        copy = Copy(record, DEVICE, self._remote_tier, ids, record.start, record.end, pack)
        self._start(Transfer(copy, None))
        return copy

    def load(self, record: Record, tier: int, pages: PageTable, first: int, last: int) -> Copy:
        """Copy into device pages. The caller must hold them until the copy ends or is revoked."""
        copy = Copy(record, tier, DEVICE, pages, first, last)
        if tier == self._remote_tier:
            self._start(Transfer(copy, None))
            return copy
        stored = self.objects[record.key]
        if tier == self._packed_tier:
            self.pack_if_shared(stored)
        self._queue(copy, stored)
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
        self._subtract(stored, tier)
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
        blocked_tier = None
        for transfer in list(self._queued.values()):
            copy, stored = transfer
            if copy.target == blocked_tier:
                continue
            assert stored is not None
            if copy.id in self._revoked or _is_pointless(copy, stored):
                failures.append(Copied(copy.id, 0.0, Fault.SLOW))
                continue
            if copy.source != DEVICE and copy.source not in stored.present:
                continue  # its source is still being written
            if copy.target != DEVICE and not self._reserve_room(copy, stored):
                if copy.target == self._packed_tier:
                    blocked_tier = copy.target  # many wait for it, and they start in order
                continue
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
            self._count_moved(copy, done)
        elif was_started:
            source_failed = done.fault is Fault.DAMAGED or copy.target == DEVICE
            tier = copy.source if source_failed else copy.target
            self._ledger.faults[self._tier_names[tier], done.fault] += 1
        if stored is not None:
            self._update_object(stored, copy, done, was_started)
        return transfer

    def _count_moved(self, copy: Copy, done: Copied) -> None:
        record = copy.record
        moved = done.packed_bytes or record.nbytes
        route = (record.kind, self._tier_names[copy.source], self._tier_names[copy.target])
        self._ledger.moved[route] += moved
        if fraction := self._drafter_fraction.get(record.kind):
            self._ledger.speculation.moved_bytes += fraction * moved
            self._ledger.speculation.moved_seconds += fraction * done.seconds
        if copy.target == DEVICE:
            was_packed = done.packed_bytes is not None
            self._costs.load[copy.source].observe(record.size, done.seconds)
            self._packing.observe_load(copy.source, record, was_packed, done.seconds)
        elif copy.pack:
            self._packing.observe_write(copy.target, record, done.packed_bytes)

    def _update_object(
        self, stored: StoredObject, copy: Copy, done: Copied, was_started: bool
    ) -> None:
        source, target = copy.source, copy.target
        if source != DEVICE:
            stored.readers[source] -= 1
            if not stored.readers[source]:
                del stored.readers[source]
            if done.fault is Fault.DAMAGED:
                self._remove(stored, source, keep_as_orphan=False)
        if target != DEVICE:
            stored.writing = stored.writing.minus(target)
            written = None if done.fault else done.packed_bytes or stored.record.nbytes
            if was_started:
                self._return_room(stored, target, written)
            if written is None:
                self._resize(stored, target, 0)
            else:
                self._add(stored, target, self._size_in(target, stored.record, written))
        for tier in (source, target):
            if tier != DEVICE:
                self._remove_if_unused(stored, tier)

    def _write(self, stored: StoredObject, source: int, tier: int, pages: Handles | None) -> None:
        """Queue the copy that brings an object to `tier`, unless it is there or on its way."""
        if tier in stored.present or tier in stored.writing:
            return
        record = stored.record
        stored.writing = stored.writing.plus(tier)
        copy = Copy(record, source, tier)
        if pages is not None:
            ids = self._pool.begin_offload(pages)
            copy = Copy(record, DEVICE, tier, ids, record.start, record.end)
        copy.pack = tier == self._packed_tier or self._packing.is_on(tier)
        ratio = self._packing.ratio(tier, record.kind) if copy.pack else 1
        self._resize(stored, tier, self._size_in(tier, record, int(ratio * record.nbytes)))
        self._queue(copy, stored)

    def _size_in(self, tier: int, record: Record, state_bytes: int) -> int:
        """Return what an object takes of `tier`, if its state comes to `state_bytes` there."""
        if tier == self._packed_tier:
            return self.packed_pages.pages_for(state_bytes) * self._page_bytes
        return record.size_as(state_bytes)

    def _reserve_room(self, copy: Copy, stored: StoredObject) -> bool:
        """Take room for the raw object in a write's target. Return whether there was enough."""
        tier = copy.target
        size = self._size_in(tier, stored.record, stored.record.nbytes)
        if tier == self._packed_tier:
            copy.room = self.packed_pages.begin_write(stored)
            if copy.room is None:
                return False
        else:
            orphans = self.orphans[tier]
            free = self.capacity[tier] - self.used_bytes[tier]
            while orphans.records and orphans.size + orphans.foreign_bytes + size > free:
                self.delete_orphan(tier)
            if size > free:
                return False
        self.used_bytes[tier] += size
        return True

    def _return_room(self, stored: StoredObject, tier: int, written: int | None) -> None:
        """Undo `_reserve_room`, for a write that has stored so many bytes of state, or failed."""
        self.used_bytes[tier] -= self._size_in(tier, stored.record, stored.record.nbytes)
        if tier == self._packed_tier:
            self.packed_pages.end_write(stored, written)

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
        elif tier == self._packed_tier and tier in stored.present and tier not in stored.wanted:
            self._leaving.add(stored)
        if not (stored.wanted or stored.present or stored.writing or stored.readers):
            self.objects.pop(stored.record.key, None)

    def _remove(self, stored: StoredObject, tier: int, keep_as_orphan: bool) -> None:
        if tier not in stored.present:
            return
        if keep_as_orphan:
            self.orphans[tier].add(stored.record, stored.sizes[tier])
        else:
            self._commands.append(Delete(tier, stored.record.key))
        self._subtract(stored, tier)

    def _add(self, stored: StoredObject, tier: int, size: int) -> None:
        """Count an object as present in `tier`, where it takes `size` bytes."""
        stored.present = stored.present.plus(tier)
        self.used_bytes[tier] += size
        self._resize(stored, tier, size)

    def _subtract(self, stored: StoredObject, tier: int) -> None:
        stored.present = stored.present.minus(tier)
        self.used_bytes[tier] -= stored.sizes[tier]
        self._resize(stored, tier, 0)
        if tier == self._packed_tier:
            self.packed_pages.release_packed(stored)
            self._leaving.discard(stored)

    def _resize(self, stored: StoredObject, tier: int, size: int) -> None:
        if tier in stored.wanted:
            self.wanted_bytes[tier] += size - stored.sizes.get(tier, 0)
        stored.sizes[tier] = size


def _is_pointless(copy: Copy, stored: StoredObject) -> bool:
    """Whether nothing needs the object in the copy's target any more, or its source is gone."""
    source, target = copy.source, copy.target
    if target != DEVICE and target not in stored.wanted and target not in stored.readers:
        return True
    return source != DEVICE and source not in stored.present and source not in stored.writing
