"""Copies between tiers, from when they are queued until they are answered."""

from itertools import chain
from typing import NamedTuple

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, StoredObject
from warmturn.cache.pages import Handles, PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.occupancy import Occupancy
from warmturn.cache.tiers.packing import Packing
from warmturn.core.commands import DEVICE, Command, Copied, Copy, Fault, Record, Revoke
from warmturn.core.ledger import Ledger
from warmturn.core.spec import PageTable


class Transfer(NamedTuple):
    copy: Copy
    stored: StoredObject | None  # None for the remote tier, whose objects the cache does not track


class Transfers:
    """Owns the stored objects, and every copy until it is answered.

    `Residency` says which objects a tier should have, and this class issues the copies and deletes
    that bring the tier in line. A copy keeps its source alive, so an offload outlives the eviction
    that caused it. A copy starts only once its source is there and its target has room, so no tier
    ever exceeds its budget. `occupancy` counts the bytes.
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
        self._remote_tier = config.remote_tier
        self._packed_tier = config.packed_tier
        self._drafter_fraction = config.drafter_fraction
        self._ranks = config.ranks
        self.objects: dict[bytes, StoredObject] = {}  # by key
        self.occupancy = Occupancy(config, pool, commands)
        self._packed_pages = self.occupancy.packed_pages
        # These three are by the copy's id.
        self._queued: dict[int, Transfer] = {}
        self._started: dict[int, Transfer] = {}
        self._revoked: set[int] = set()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._started)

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
        unclaimed = self.occupancy.capacity[tier] - self.occupancy.wanted_bytes[tier]
        return unclaimed - max(margins, default=0)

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

    def want(self, stored: StoredObject, tier: int, pages: Handles | None) -> None:
        """Have an object written to `tier`: from its device `pages`, or else from another tier."""
        other_tiers = stored.wanted
        self.occupancy.want(stored, tier)
        if pages is None:
            pages = self._packed_pages.shared.get(stored)
        if pages is None:
            self._write(stored, min(other_tiers, default=DEVICE), tier, None)
        elif tier == self._packed_tier:
            self.share_raw_pages(stored, pages)
        else:
            self._write(stored, DEVICE, tier, pages)

    def unwant(self, stored: StoredObject, tier: int) -> None:
        """Let an object leave `tier`, as soon as no copy reads it there."""
        if tier in stored.wanted:
            self.occupancy.unwant(stored, tier)
            self._remove_if_unused(stored, tier)

    def share_raw_pages(self, stored: StoredObject, pages: Handles) -> None:
        """The device has the object's state raw in `pages`, so the packed tier can use those."""
        if self._packed_tier in stored.wanted:
            self._packed_pages.share(stored, pages, is_packed=self._packed_tier in stored.present)

    def pack_if_shared(self, stored: StoredObject) -> None:
        """The object's raw pages are leaving the device, so the packed tier needs its own copy."""
        pages = self._packed_pages.shared.get(stored)
        if pages is not None and self._packed_tier:
            self._write(stored, DEVICE, self._packed_tier, pages)
            self._packed_pages.release_shared(stored)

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

    def vanished(self, key: bytes, tier: int) -> StoredObject | None:
        """Account for a file that something else has deleted. Return its object, if in use."""
        self.occupancy.orphans[tier].remove(key)
        stored = self.objects.get(key)
        if stored is None or tier not in stored.present:
            return None
        self.occupancy.subtract(stored, tier)
        self._ledger.faults[self._tier_names[tier], Fault.DAMAGED] += 1
        return stored

    def has_started(self, copy: Copy) -> bool:
        return copy.id in self._started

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
        elif self._offloads_packed_pages(copy):
            stored = self.objects[copy.record.key]
            self._end_read(stored, copy.source)
            self._remove_if_unused(stored, copy.source)

    def revoke_offloads(self, pages: int) -> None:
        """Revoke the offloads that keep evicted pages in use, newest first, to free `pages`."""
        leaving = self.occupancy.leaving
        for copy, stored in reversed([*self._started.values(), *self._queued.values()]):
            if self._pool.free >= pages or not (self._pool.freeing or leaving):
                return
            holds_raw = copy.source == DEVICE and not self._pool.ref_counts[copy.pages].all()
            holds_packed = self._offloads_packed_pages(copy) and stored in leaving
            if holds_raw or holds_packed:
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
            if copy.target != DEVICE and not self.occupancy.reserve_room(copy, stored):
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
        was_revoked = copy.id in self._revoked
        if was_revoked:
            self._revoked.remove(copy.id)
        elif copy.source == DEVICE and copy.pages is not None:
            self._pool.end_offload(copy.pages)

        if done.fault is None:
            self._count_moved(copy, done)
        elif was_started:
            source_failed = done.fault is Fault.DAMAGED or copy.target == DEVICE
            tier = copy.source if source_failed else copy.target
            self._ledger.faults[self._tier_names[tier], done.fault] += 1
            if copy.target == self._packed_tier and done.fault is Fault.UNWRITTEN:
                self._packing.write_failed(copy.target)
        if stored is not None:
            if copy.source != DEVICE and not (was_revoked and self._offloads_packed_pages(copy)):
                self._end_read(stored, copy.source)
            self._update_object(stored, copy, done, was_started)
        return transfer

    def _offloads_packed_pages(self, copy: Copy) -> bool:
        return copy.source == self._packed_tier and copy.target != DEVICE

    def _end_read(self, stored: StoredObject, tier: int) -> None:
        stored.readers[tier] -= 1
        if not stored.readers[tier]:
            del stored.readers[tier]

    def _count_moved(self, copy: Copy, done: Copied) -> None:
        record = copy.record
        moved = done.moved_bytes or (done.packed_bytes or record.nbytes) * self._ranks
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
        if source != DEVICE and done.fault is Fault.DAMAGED:
            self.occupancy.delete(stored, source)
        if target != DEVICE:
            stored.writing = stored.writing.minus(target)
            written = None if done.fault else done.packed_bytes or stored.record.nbytes
            self.occupancy.end_write(stored, target, written, had_room=was_started)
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
        self.occupancy.expect_write(stored, tier, int(ratio * record.nbytes))
        self._queue(copy, stored)

    def _queue(self, copy: Copy, stored: StoredObject) -> None:
        if copy.source != DEVICE:
            stored.readers[copy.source] = stored.readers.get(copy.source, 0) + 1
        self._queued[copy.id] = Transfer(copy, stored)

    def _start(self, transfer: Transfer) -> None:
        self._commands.append(transfer.copy)
        self._started[transfer.copy.id] = transfer

    def _remove_if_unused(self, stored: StoredObject, tier: int) -> None:
        self.occupancy.remove_if_unused(stored, tier)
        if not (stored.wanted or stored.present or stored.writing or stored.readers):
            self.objects.pop(stored.record.key, None)


def _is_pointless(copy: Copy, stored: StoredObject) -> bool:
    """Whether nothing needs the object in the copy's target any more, or its source is gone."""
    source, target = copy.source, copy.target
    if target != DEVICE and target not in stored.wanted and target not in stored.readers:
        return True
    return source != DEVICE and source not in stored.present and source not in stored.writing
