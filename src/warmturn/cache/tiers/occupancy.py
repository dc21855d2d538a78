"""Which objects lie in each local lower tier, and how many of its bytes they take."""

from collections.abc import Iterable, Mapping

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import StoredObject
from warmturn.cache.pages import PagePool
from warmturn.cache.tiers.orphans import Orphans
from warmturn.cache.tiers.packed_pages import PackedPages
from warmturn.core.commands import Command, Copy, Delete, Record

# By key: the size of each object's packed state. A raw object has None, or no entry.
PackedBytes = Mapping[bytes, int | None]


class Occupancy:
    """Owns the tiers' byte counts, and which tiers want and have each object.

    `Transfers` drives it. A write reserves room for the raw object, since its packed size is known
    only afterwards. Until then the object counts towards `wanted_bytes` at its expected size.
    """

    def __init__(self, config: CacheConfig, pool: PagePool, commands: list[Command]) -> None:
        self._pool = pool
        self._commands = commands
        self._durable_tiers = config.durable_tiers
        self._packed_tier = config.packed_tier
        self._page_bytes = config.layout.page_bytes
        # These four are by tier. The device's entries are unused, since `PagePool` counts its room.
        self.capacity = [0, *(tier.capacity for tier in config.lower)]
        self.wanted_bytes = [0] * len(self.capacity)
        self.used_bytes = [0] * len(self.capacity)  # present or being written, without orphans
        self.orphans = [Orphans() for _ in self.capacity]  # only a durable tier has any
        self.packed_pages = PackedPages(config, pool)
        self.leaving: set[StoredObject] = set()  # the packed tier's, kept only for their readers

    @property
    def pages_free_soon(self) -> int:
        """How many device pages are expected to be free once the pending copies have ended."""
        pages = self._pool.free + self._pool.freeing
        if tier := self._packed_tier:
            pages -= (self.wanted_bytes[tier] - self.used_bytes[tier]) // self._page_bytes
        return pages

    @property
    def has_room_to_pack(self) -> bool:
        """Whether any one object could be packed, now or once the packed tier's copies end."""
        leaving = sum(len(self.packed_pages.packed[stored]) for stored in self.leaving)
        pages = self._pool.free + self.packed_pages.being_written + leaving
        return pages >= self.packed_pages.working_room

    # What a tier should have

    def want(self, stored: StoredObject, tier: int) -> None:
        """Count an object as wanted. If the tier has it as an orphan, it is present at once."""
        stored.wanted = stored.wanted.plus(tier)
        self.wanted_bytes[tier] += stored.sizes.get(tier, 0)
        if tier == self._packed_tier:
            self.leaving.discard(stored)
        orphan_size = self.orphans[tier].remove(stored.record.key)
        if orphan_size is not None:
            self._add(stored, tier, orphan_size)

    def unwant(self, stored: StoredObject, tier: int) -> None:
        stored.wanted = stored.wanted.minus(tier)
        self.wanted_bytes[tier] -= stored.sizes.get(tier, 0)
        if tier == self._packed_tier:
            self.packed_pages.release_shared(stored)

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

    # Writes

    def expect_write(self, stored: StoredObject, tier: int, state_bytes: int) -> None:
        """A write has been queued, after which the object's state should take `state_bytes`."""
        self._resize(stored, tier, self._size_in(tier, stored.record, state_bytes))

    def reserve_room(self, copy: Copy, stored: StoredObject) -> bool:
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

    def end_write(
        self, stored: StoredObject, tier: int, state_bytes: int | None, had_room: bool
    ) -> None:
        """A write has stored so many bytes of state. Without a number, it has failed."""
        if had_room:
            self.used_bytes[tier] -= self._size_in(tier, stored.record, stored.record.nbytes)
            if tier == self._packed_tier:
                self.packed_pages.end_write(stored, state_bytes)
        if state_bytes is None:
            self._resize(stored, tier, 0)
        else:
            self._add(stored, tier, self._size_in(tier, stored.record, state_bytes))

    # Removals

    def remove_if_unused(self, stored: StoredObject, tier: int) -> None:
        """Remove an object that `tier` does not want, unless a copy still reads it there."""
        if tier in stored.wanted or tier not in stored.present:
            return
        if tier in stored.readers:
            if tier == self._packed_tier:
                self.leaving.add(stored)
        elif tier in self._durable_tiers:
            self.orphans[tier].add(stored.record, stored.sizes[tier])
            self.subtract(stored, tier)
        else:
            self.delete(stored, tier)

    def delete(self, stored: StoredObject, tier: int) -> None:
        if tier in stored.present:
            self._commands.append(Delete(tier, stored.record.key))
            self.subtract(stored, tier)

    def delete_orphan(self, tier: int) -> bool:
        """Delete a tier's oldest orphan. Return whether there was one."""
        orphans = self.orphans[tier]
        if not orphans.records:
            return False
        key = next(iter(orphans.records))
        orphans.remove(key)
        self._commands.append(Delete(tier, key))
        return True

    def drop_duplicate(self) -> bool:
        """Free the packed form of an object that the device also has raw, if there is one."""
        for stored in self.packed_pages.duplicates:
            if self._packed_tier and self._packed_tier not in stored.readers:
                self.delete(stored, self._packed_tier)
                return True
        return False

    def subtract(self, stored: StoredObject, tier: int) -> None:
        """Stop counting an object as present in `tier`."""
        stored.present = stored.present.minus(tier)
        self.used_bytes[tier] -= stored.sizes[tier]
        self._resize(stored, tier, 0)
        if tier == self._packed_tier:
            self.packed_pages.release_packed(stored)
            self.leaving.discard(stored)

    def _add(self, stored: StoredObject, tier: int, size: int) -> None:
        """Count an object as present in `tier`, where it takes `size` bytes."""
        stored.present = stored.present.plus(tier)
        self.used_bytes[tier] += size
        self._resize(stored, tier, size)

    def _resize(self, stored: StoredObject, tier: int, size: int) -> None:
        if tier in stored.wanted:
            self.wanted_bytes[tier] += size - stored.sizes.get(tier, 0)
        stored.sizes[tier] = size

    def _size_in(self, tier: int, record: Record, state_bytes: int) -> int:
        """Return what an object takes of `tier`, if its state comes to `state_bytes` there."""
        if tier == self._packed_tier:
            return self.packed_pages.pages_for(state_bytes) * self._page_bytes
        return record.size_as(state_bytes)
