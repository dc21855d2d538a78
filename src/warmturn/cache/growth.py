"""What the cache does for a running sequence: new pages, and the resume points that it leaves."""

from collections.abc import Iterable

from warmturn.cache.allocation import Allocation, Purpose
from warmturn.cache.eviction import Evictor
from warmturn.cache.index.nodes import Point
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import PagePool
from warmturn.cache.sessions.sessions import Sessions
from warmturn.cache.tiers.residency import Residency
from warmturn.core.commands import DEVICE, Command, SaveState
from warmturn.core.layout import Layout
from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause
from warmturn.core.step import Capture


class Growth:
    """Works on allocations that are READY. It owns nothing."""

    def __init__(
        self,
        layout: Layout,
        tree: Tree,
        pool: PagePool,
        residency: Residency,
        evictor: Evictor,
        sessions: Sessions,
        ledger: Ledger,
        commands: list[Command],
    ) -> None:
        self._layout = layout
        self._tree = tree
        self._pool = pool
        self._residency = residency
        self._evictor = evictor
        self._sessions = sessions
        self._ledger = ledger
        self._commands = commands

    def grow(self, allocation: Allocation, end: int, is_alone: bool, now: float) -> bool:
        """Give it pages to compute up to `end`. Return False if eviction cannot free enough."""
        pages = allocation.tables.pages_to_grow(end)
        if not pages:
            return True
        if is_alone and not self._evictor.free_now(pages, now):
            # There is nobody to preempt. The tree may hold its own copy of this sequence's KV,
            # which is all that is left to evict.
            allocation.move_pin(self._residency, None)
        if not self._evictor.free_now(pages, now):
            return False
        allocation.tables.grow(end)
        return True

    def advance(
        self, allocation: Allocation, end: int, captures: Iterable[Capture], now: float
    ) -> None:
        """The model has reached `end`: keep the snapshots that it took, and slide the window."""
        if allocation.purpose is Purpose.IDLE:
            self._ledger.computed[Cause.IDLE] += end - allocation.position
        allocation.advance(end)
        for position, slot in captures:
            self.save_point(allocation, position, slot, now)
            allocation.remove_capture(position)
        is_prefilling = end < allocation.tokens.length - 1
        if is_prefilling and self._layout.replay_tokens is not None:
            self._publish_kv(allocation, end)  # with this model, others can use KV on its own
        allocation.tables.slide_window(end)

    def save_point(self, allocation: Allocation, position: int, slot: int, now: float) -> None:
        """Make `position` a resume point, with the recurrent state in `slot`, if there is room."""
        point = self._publish_kv(allocation, position)
        if point is not None:
            self._add_snapshot(allocation, point, slot, now)

    def save_call_boundary(self, allocation: Allocation, capture: Capture, now: float) -> None:
        """Move the reply's one resume point at a call boundary to the position of `capture`."""
        point = self._publish_kv(allocation, capture.position)
        if point is None:
            return
        # The old point goes first, so that the new one takes its pages and evicts nothing.
        self.drop_call_boundary(allocation)
        self._sessions.set_call_boundary(allocation.visit, capture.position)
        if not point.resume_tiers:
            allocation.set_boundary_point(point)  # no other request has left a snapshot there
        self._add_snapshot(allocation, point, capture.slot, now)

    def drop_call_boundary(self, allocation: Allocation) -> None:
        if allocation.boundary_point is not None:
            self._residency.discard(allocation.boundary_point)
            allocation.set_boundary_point(None)
        self._sessions.set_call_boundary(allocation.visit, None)

    def insert(self, allocation: Allocation, position: int) -> None:
        """Have the tree hold the sequence's tokens up to `position`."""
        if position > allocation.inserted:
            allocation.extend_path(self._tree, position)
            self._sessions.extend(allocation.visit, allocation.node)

    def _add_snapshot(self, allocation: Allocation, point: Point, slot: int, now: float) -> None:
        state_pages = self._layout.state_pages
        if DEVICE in point.resume_tiers or not self._evictor.free_now(state_pages, now):
            return
        recurrent = self._pool.allocate(state_pages, 1)
        if state_pages:
            self._commands.append(SaveState(slot, self._pool.resolve(recurrent)))
        window = self._pool.retain(allocation.tables.window_at(point.position))
        self._residency.add_device_snapshot(point, recurrent, window)

    def _publish_kv(self, allocation: Allocation, position: int) -> Point | None:
        """Share the sequence's full KV up to `position` with the tree, and pin a point there."""
        assert allocation.hit is not None
        if not allocation.prompt.cacheable or position == 0:
            return None
        if position < allocation.hit.kv_reused:
            return None  # it is still rebuilding its window KV, so its state is not exact yet
        if self._tree.cut_before(allocation.tokens.ids, position) != position:
            return None  # a key for this position would have only a part of an image's digest
        self.insert(allocation, position)
        point = self._residency.add_device_kv(allocation.node, position, allocation.tables.full)
        allocation.move_pin(self._residency, point)
        return point
