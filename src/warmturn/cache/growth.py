"""A running sequence's dealings with the cache: new pages, and the points that it leaves."""

from bisect import insort
from collections.abc import Iterable

import numpy as np

from warmturn.cache.allocation import Lease
from warmturn.cache.eviction import Evictor
from warmturn.cache.snapshots import snap
from warmturn.cache.state import Shared
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.commands import DEVICE, SaveState
from warmturn.core.request import Cause
from warmturn.core.step import Capture


class Progress:
    def __init__(self, shared: Shared, holdings: Holdings, evictor: Evictor) -> None:
        self._config, self._layout = shared.config, shared.config.layout
        self._pool, self._tree, self._commands = shared.pool, shared.tree, shared.commands
        self._holdings, self._evictor = holdings, evictor
        self._ledger = shared.ledger

    def capture_for(self, leader: Lease, position: int) -> int:
        """Have a running prefill leave a point at or just before `position`. Return where."""
        position = snap(position, leader.captures, self._config.near)
        if position not in leader.captures:
            insort(leader.captures, position)
        return position

    def grow(self, lease: Lease, end: int, alone: bool, now: float) -> bool:
        """Give the lease pages to compute up to `end`, if there are any to be had."""
        layout = self._layout
        blocks = layout.blocks(end)
        full = max(0, blocks - len(lease.full))
        window = blocks - lease.window_start // layout.page_tokens - len(lease.window)
        window = max(0, window) if layout.window_columns else 0
        if not (full or window):
            return True
        pages = full * layout.full_columns + window * layout.window_columns
        if self._pool.free < pages and alone and not self._evictor.claim(pages, now):
            self._holdings.pin(lease, None)  # the tree's copy of its KV is all that is left to free
        if not self._evictor.claim(pages, now):
            return False
        if full:
            lease.full = np.concatenate((lease.full, self._pool.take(full, layout.full_columns)))
        if window:
            added = self._pool.take(window, layout.window_columns)
            lease.window = np.concatenate((lease.window, added))
        return True

    def advance(self, lease: Lease, end: int, captures: Iterable[Capture], now: float) -> None:
        """The state has reached `end`: keep the points passed, and free what left the window."""
        if lease.ahead_of:
            self._ledger.computed[Cause.IDLE] += end - lease.position
        elif lease.tally:
            lease.tally.computed(lease.position, end)
        lease.position = end
        for position, slot in captures:
            self.capture(lease, position, slot, now)
            lease.captures.remove(position)
        if end < lease.length - 1 and self._layout.replay_tokens is not None:
            self._publish(lease, end)  # here KV is of use to others without any snapshot
        start = self._layout.window_start(end)
        if self._layout.window_columns and start > lease.window_start:
            size = self._layout.page_tokens
            passed = start // size - lease.window_start // size
            self._pool.drop(lease.window[:passed])
            lease.window, lease.window_start = lease.window[passed:], start

    def capture(self, lease: Lease, position: int, slot: int, now: float) -> None:
        """Make `position` a resume point, with the recurrent state in `slot`, if there is room."""
        layout = self._layout
        if not self._publish(lease, position) or lease.pin is None or lease.pin.whole & 1 << DEVICE:
            return
        if not self._evictor.claim(layout.state_pages, now):
            return
        state = self._pool.take(layout.state_pages, 1)
        if layout.state_pages:
            self._commands.append(SaveState(slot, self._pool.resolve(state)))
        first = lease.window_start // layout.page_tokens
        start = layout.window_start(position) // layout.page_tokens
        window = lease.window[start - first : layout.blocks(position) - first]
        self._holdings.keep_snapshot(lease.pin, state, self._pool.share(window))

    def insert(self, lease: Lease, position: int) -> None:
        """Have the tree hold the lease's tokens up to `position`."""
        if position > lease.inserted:
            node, matched = self._tree.match(
                lease.node, lease.inserted, lease.tokens[lease.inserted : position]
            )
            node = self._tree.extend(node, matched, lease.tokens[matched:position])
            lease.node.leases -= 1
            node.leases += 1
            self._tree.retire(lease.node)
            lease.node = lease.visit.node = node
            lease.inserted = position
            self._tree.pass_through(lease.visit)

    def _publish(self, lease: Lease, position: int) -> bool:
        """Share the lease's full KV up to `position`, and pin it there."""
        assert lease.hit is not None
        if position < max(1, lease.hit.position) or not lease.store:
            return False  # nothing yet, a window that is only partly rebuilt, or an opt-out
        self.insert(lease, position)
        point = self._tree.point(lease.node, position)
        self._holdings.hold(point, lease.full)
        self._holdings.pin(lease, point)
        return True
