"""Gives a sequence the state of its hit: shared from the device, or loaded from a lower tier."""

from warmturn.cache.allocation import Allocation
from warmturn.cache.config import CacheConfig
from warmturn.cache.lookup import Hit
from warmturn.cache.pages import PagePool
from warmturn.cache.tiers.residency import Residency
from warmturn.cache.tiers.transfers import Transfers
from warmturn.core.commands import DEVICE, Command, Copy, Record, RestoreState
from warmturn.core.spec import StateClass


class Restorer:
    """The steps of restoring a hit, in order: `share`, `allocate`, any loads, then `finish`.

    It owns nothing. `Admission` decides when each step happens.
    """

    def __init__(
        self,
        config: CacheConfig,
        pool: PagePool,
        residency: Residency,
        transfers: Transfers,
        commands: list[Command],
    ) -> None:
        self._layout = config.layout
        self._remote_tier = config.remote_tier
        self._pool = pool
        self._residency = residency
        self._transfers = transfers
        self._commands = commands

    def share(self, allocation: Allocation, hit: Hit) -> None:
        """Take references to what the device has of the hit, so that making room spares it."""
        tables = allocation.tables
        if hit.on_device:
            tables.share_full(self._residency.device_table(hit.path, hit.on_device))
            point = self._residency.add_device_kv(allocation.node, hit.on_device, tables.full)
            allocation.move_pin(self._residency, point)
        if hit.point is not None:
            recurrent = hit.point.recurrent_pages
            window = hit.point.window_pages
            if recurrent is not None and window is not None:
                tables.share_snapshot(recurrent, window)

    def pages_needed(self, hit: Hit, length: int) -> int:
        """Return how many pages `allocate` takes for a sequence of `length` tokens."""
        layout = self._layout
        full_rows = layout.blocks(length) - hit.on_device // layout.page_tokens
        pages = full_rows * layout.full_columns
        if hit.snapshot_tier == DEVICE:
            return pages + layout.window_columns  # to copy a partly filled row of the window
        return (
            pages + layout.state_pages + layout.window_rows(hit.kv_reused) * layout.window_columns
        )

    def allocate(self, allocation: Allocation, hit: Hit, length: int) -> list[Copy]:
        """Allocate the pages that are not shared. Start the loads into them, and return those."""
        tables = allocation.tables
        tables.allocate_full(hit.on_device, length)
        copies = []
        if hit.snapshot_tier != DEVICE:
            copies += self._load_snapshot(allocation, hit)
        elif hit.point is not None:
            tables.continue_window(self._layout.window_start(hit.compute_from), hit.compute_from)
        else:
            # There is no snapshot, so the window begins empty.
            tables.continue_window(hit.compute_from, hit.compute_from)
        for tier, start, end in hit.kv_sources(hit.kv_reused):
            if tier != DEVICE:
                copies += self._load_kv(allocation, hit, tier, start, end)
        return copies

    def finish(self, allocation: Allocation, hit: Hit) -> None:
        """All of the hit is on the device. Add it to the tree for others, and fill the slot."""
        tables = allocation.tables
        # If the prompt is not cacheable, the tree may lack the tokens that were loaded.
        if hit.needs_load and hit.kv_reused <= allocation.inserted:
            point = self._residency.add_device_kv(allocation.node, hit.kv_reused, tables.full)
            allocation.move_pin(self._residency, point)
            if tables.recurrent is not None and DEVICE not in point.resume_tiers:
                recurrent = self._pool.retain(tables.recurrent)
                window = self._pool.retain(tables.window)
                self._residency.add_device_snapshot(point, recurrent, window)
        if self._layout.state_pages and allocation.slot is not None:
            pages = None if tables.recurrent is None else self._pool.resolve(tables.recurrent)
            self._commands.append(RestoreState(allocation.slot, pages))
        tables.release_recurrent()

    def release(self, allocation: Allocation) -> None:
        """Release all that an allocation holds on the device. Its loads must have been revoked."""
        allocation.tables.release_all()
        allocation.move_pin(self._residency, None)

    def _load_snapshot(self, allocation: Allocation, hit: Hit) -> list[Copy]:
        recurrent, window = allocation.tables.allocate_snapshot(hit.compute_from)
        if hit.point is not None:
            records = [stored.record for stored in hit.point.snapshot_objects]
        else:
            remote = allocation.remote.records
            records = [record for record in remote if record.kind is not StateClass.FULL]
        copies = []
        for record in records:
            pages = self._pool.resolve(window if record.kind is StateClass.WINDOW else recurrent)
            copies.append(
                self._transfers.load(record, hit.snapshot_tier, pages, record.start, record.end)
            )
        return copies

    def _load_kv(
        self, allocation: Allocation, hit: Hit, tier: int, start: int, end: int
    ) -> list[Copy]:
        """Load the full KV of positions `start` to `end` from `tier`."""
        # The positions of each object that belong to this path. An object that a split has left in
        # several nodes is read once.
        usable: dict[Record, tuple[int, int]] = {}
        if tier == self._remote_tier:
            for record in allocation.remote.records:
                if record.kind is StateClass.FULL:
                    usable[record] = (record.start, record.end)
        else:
            for node in hit.path:
                if node.end > start and node.start < end:
                    for stored in node.kv_objects:
                        usable[stored.record] = (stored.first, min(stored.record.end, node.end))
        table = self._pool.resolve(allocation.tables.full)
        copies = []
        for record, (usable_start, usable_end) in usable.items():
            first = max(start, usable_start)
            last = min(end, usable_end)
            if first < last:
                pages = table[first // self._layout.page_tokens : self._layout.blocks(last)]
                copies.append(self._transfers.load(record, tier, pages, first, last))
        return copies
