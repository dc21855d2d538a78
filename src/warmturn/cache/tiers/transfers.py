"""Copies between tiers: which objects each lower tier has, and which are on their way."""

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Blob, Node, Point
from warmturn.cache.pages import Handles, PagePool
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.reclaimable import Surplus
from warmturn.core.commands import DEVICE, Command, Copied, Copy, Delete, Fault, Record, Revoke
from warmturn.core.ledger import Ledger
from warmturn.core.step import PageTable


class Transfers:
    """Brings each tier's contents in line with what is wanted of it.

    A copy holds its source, so a store outlives the eviction of what it reads. It starts once its
    source is there and its target has room, so no tier ever exceeds its budget.
    """

    def __init__(
        self,
        config: CacheConfig,
        pool: PagePool,
        ledger: Ledger,
        costs: Costs,
        commands: list[Command],
        surplus: list[Surplus],
    ) -> None:
        self._surplus, self._durable = surplus, config.durable_tiers
        self._pool, self._ledger, self._costs, self._commands = pool, ledger, costs, commands
        self._names, self._drafter_share = config.source_names, config.drafter_share
        self._remote = config.remote_tier
        self.capacity = [0, *(tier.capacity for tier in config.lower)]
        # Bytes by tier: wanted there, and really there or being written, strays aside.
        self.wanted = [0] * len(self.capacity)
        self.used = [0] * len(self.capacity)
        self.blobs: dict[bytes, Blob] = {}
        self._queued: dict[Copy, Blob] = {}
        self._started: dict[Copy, Blob | None] = {}  # the remote tier's objects have no blobs
        self._revoked: set[Copy] = set()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._started)

    def blob(self, record: Record, owner: Node | Point) -> Blob:
        """The blob for `record`. One that is still on its way out of a tier is taken back."""
        blob = self.blobs.setdefault(record.key, Blob(record, owner, record.start))
        blob.owner, blob.first = owner, record.start
        return blob

    def adopt(self, blob: Blob, tier: int) -> None:
        """Count an object that an earlier process left in `tier`."""
        blob.wanted |= 1 << tier
        blob.present |= 1 << tier
        self.wanted[tier] += blob.record.size
        self.used[tier] += blob.record.size

    def store(self, blob: Blob, tier: int, pages: Handles | None) -> None:
        """Want `blob` in `tier`, read from its device `pages` or else from another tier."""
        record, bit, others = blob.record, 1 << tier, blob.wanted
        blob.wanted |= bit
        self.wanted[tier] += record.size
        if self._surplus[tier].take_stray(record.key):
            blob.present |= bit
            self.used[tier] += record.size
        if (blob.present | blob.writing) & bit:
            return
        blob.writing |= bit
        if pages is None:
            self._read(blob, Copy(record, top_tier(others), tier))
        else:
            ids = self._pool.begin_copy(pages)
            self._queued[Copy(record, DEVICE, tier, ids, record.start, record.end)] = blob

    def share(self, record: Record, pages: Handles) -> Copy:
        """Write device pages to the remote tier."""
        ids = self._pool.begin_copy(pages)
        return self._start(Copy(record, DEVICE, self._remote, ids, record.start, record.end), None)

    def load(self, record: Record, tier: int, pages: PageTable, first: int, last: int) -> Copy:
        """Copy into pages that the caller holds until the copy has ended or been revoked."""
        copy = Copy(record, tier, DEVICE, pages, first, last)
        if tier == self._remote:
            return self._start(copy, None)
        self._read(self.blobs[record.key], copy)
        return copy

    def release(self, blob: Blob, tier: int) -> None:
        if blob.wanted >> tier & 1:
            blob.wanted ^= 1 << tier
            self.wanted[tier] -= blob.record.size
            self._tidy(blob, tier)

    def delete_stray(self, tier: int) -> bool:
        """Delete an object that the tree does not use. Return whether there was one."""
        surplus = self._surplus[tier]
        if not surplus.strays:
            return False
        key = next(iter(surplus.strays))
        surplus.take_stray(key)
        self._commands.append(Delete(tier, key))
        return True

    def vanished(self, key: bytes, tier: int) -> Blob | None:
        """Account for an object that something else has removed. Return it, if it was counted."""
        self._surplus[tier].take_stray(key)
        blob = self.blobs.get(key)
        if blob is None or not blob.present >> tier & 1:
            return None
        blob.present ^= 1 << tier
        self.used[tier] -= blob.record.size
        self._ledger.faults[self._names[tier], Fault.DAMAGED] += 1
        return blob

    def revoke(self, copy: Copy) -> None:
        """Take a copy's device pages back at once."""
        if copy in self._revoked or (copy not in self._started and copy not in self._queued):
            return
        self._revoked.add(copy)
        if copy in self._started:
            self._commands.append(Revoke(copy))
        if copy.source == DEVICE and copy.pages is not None:
            self._pool.end_copy(copy.pages)

    def revoke_stores(self, free: int) -> None:
        """Give up stores, the newest first, until `free` pages are free."""
        for copy in reversed([*self._started, *self._queued]):
            if self._pool.free >= free or not self._pool.leaving:
                return
            if copy.source == DEVICE and not self._pool.holders[copy.pages].all():
                self.revoke(copy)

    def start_ready(self) -> list[Copied]:
        """Start the copies that can start, and return those that never will."""
        dropped = []
        for copy, blob in list(self._queued.items()):
            source, target = copy.source, copy.target
            needless = target != DEVICE and not (
                blob.wanted >> target & 1 or target in blob.readers
            )
            lost = source != DEVICE and not (blob.present | blob.writing) >> source & 1
            if needless or lost or copy in self._revoked:
                dropped.append(Copied(copy, 0.0, Fault.SLOW))
            elif source != DEVICE and not blob.present >> source & 1:
                continue
            elif target == DEVICE or self._make_room(target, blob.record.size):
                self.used[target] += blob.record.size * (target != DEVICE)
                self._start(copy, self._queued.pop(copy))
        if self._queued and not (self._started or dropped):
            # Each of them waits for room that another's source takes up.
            dropped.append(Copied(next(iter(self._queued)), 0.0, Fault.SLOW))
        return dropped

    def finish(self, done: Copied) -> Blob | None:
        """Account for a copy that has ended, well or not."""
        copy, seconds, fault = done
        source, target, record = copy.source, copy.target, copy.record
        started = copy in self._started
        blob = self._started.pop(copy) if started else self._queued.pop(copy)
        if copy in self._revoked:
            self._revoked.remove(copy)
        elif source == DEVICE and copy.pages is not None:
            self._pool.end_copy(copy.pages)

        if fault is None:
            self._ledger.moved[record.kind, self._names[source], self._names[target]] += (
                record.nbytes
            )
            if share := self._drafter_share.get(record.kind):
                self._ledger.speculation.moved_bytes += share * record.nbytes
                self._ledger.speculation.moved_seconds += share * seconds
            if target == DEVICE:
                self._costs.load[source].observe(record.size, seconds)
        elif started:
            at_fault = source if fault is Fault.DAMAGED or target == DEVICE else target
            self._ledger.faults[self._names[at_fault], fault] += 1
        if blob is None:
            return None
        if source != DEVICE:
            blob.readers[source] -= 1
            if not blob.readers[source]:
                del blob.readers[source]
            if fault is Fault.DAMAGED:
                self._remove(blob, source, keep_stray=False)
        if target != DEVICE:
            blob.writing ^= 1 << target
            if fault is None:
                blob.present |= 1 << target
            elif started:
                self.used[target] -= record.size
        self._tidy(blob, source or target)
        self._tidy(blob, target or source)
        return blob

    def _make_room(self, tier: int, size: int) -> bool:
        """Delete strays until an object fits. Return whether it does."""
        surplus, free = self._surplus[tier], self.capacity[tier] - self.used[tier]
        while surplus.strays and surplus.stray_bytes + surplus.foreign_bytes + size > free:
            self.delete_stray(tier)
        return size <= free

    def _start(self, copy: Copy, blob: Blob | None) -> Copy:
        self._commands.append(copy)
        self._started[copy] = blob
        return copy

    def _read(self, blob: Blob, copy: Copy) -> None:
        blob.readers[copy.source] = blob.readers.get(copy.source, 0) + 1
        self._queued[copy] = blob

    def _tidy(self, blob: Blob, tier: int) -> None:
        if not blob.wanted >> tier & 1 and tier not in blob.readers:
            self._remove(blob, tier, keep_stray=tier in self._durable)
        if not (blob.wanted or blob.present or blob.writing or blob.readers):
            self.blobs.pop(blob.record.key, None)

    def _remove(self, blob: Blob, tier: int, keep_stray: bool) -> None:
        if not blob.present >> tier & 1:
            return
        blob.present ^= 1 << tier
        self.used[tier] -= blob.record.size
        if keep_stray:
            self._surplus[tier].add_stray(blob.record)
        else:
            self._commands.append(Delete(tier, blob.record.key))


def top_tier(tiers: int) -> int:
    """The fastest tier in a mask."""
    return (tiers & -tiers).bit_length() - 1
