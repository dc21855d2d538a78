"""Steers the eviction walks of SGLang's tree. SGLang does the freeing, and keeps its locks."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_TOKEN

from warmturn.cache import ExternalCacheManager
from warmturn.core.spec import StateClass
from warmturn.integrations.plugin import require


class Victims:
    """The external cache's keys are the ids of the nodes at which its points lie."""

    def __init__(
        self, cache: Any, external: ExternalCacheManager, running: Callable[[], set[int]]
    ) -> None:
        """`running` gives the nodes of unfinished requests, which no point claims yet."""
        self._cache, self._external, self._running = cache, external, running
        self._full, self._state = cache.slot_id(TREE_TOKEN), cache.slot_id(TREE_STATE)
        self._windows = tuple(cache.window_slots())
        require(
            cache.tree_core, dict.fromkeys(("_node_arena", "evictable_device_leaves", "lru_lists"))
        )
        for component in cache.components.values():
            require(component, {"_evict_device_start": "request_cnt"})

    def resumes(self, node_id: int) -> bool:
        """Whether a node is still there, with all its state on the device."""
        node = self._cache.tree_core._node_arena.get(node_id)
        kinds = [kind for kind in (self._full, self._state, *self._windows) if kind is not None]
        return node is not None and all(node.component_data[k].value is not None for k in kinds)

    def point_at_next(self, kind: Any, tracker: Any) -> None:
        """Send a pool's walk to a node that no point needs. Drop points until there is one."""
        component = self._cache.components[kind]
        if kind not in (self._full, self._state, *self._windows):
            return
        if tracker[kind] >= component._evict_device_request_cnt or not self._has_choice(kind):
            return
        pool = StateClass.FULL if kind == self._full else StateClass.RECURRENT
        running = self._running()
        while (node := self._unneeded(kind, running)) is None and self._external.evict(pool):
            pass
        self._external.spare.clear()
        if node is None:
            component._evict_device_start(component._evict_device_request_cnt)
        elif kind == self._full:
            component._evict_device_heap, component._evict_device_last_node = [(0, node)], None
        else:
            component._evict_device_cursor = node

    def _has_choice(self, kind: Any) -> bool:
        core = self._cache.tree_core
        if kind == self._full:
            return any(not leaf.write_back_queued for leaf in core.evictable_device_leaves)
        return core.lru_lists[kind].get_lru_no_lock() is not None

    def _unneeded(self, kind: Any, running: set[int]) -> Any:
        """The oldest such node. Ids are in the same order on every rank."""
        core, kept = self._cache.tree_core, running.union(self._external.claimed)
        if kind == self._full:
            leaves = core.evictable_device_leaves
            nodes = [leaf for leaf in leaves if leaf.id not in kept and not leaf.write_back_queued]
        else:
            holders = core.lru_lists[kind].cache
            needed = kept if kind == self._state else self._in_windows(kind, kept)
            found = map(holders.get, holders.keys() - needed)
            nodes = [node for node in found if not node.component_data[kind].lock_ref]
        return min(nodes, key=lambda node: node.id, default=None)

    def _in_windows(self, kind: Any, points: Iterable[Hashable]) -> set[int]:
        """A point's window may lie in several nodes."""
        arena, needed = self._cache.tree_core._node_arena, set()
        size = self._cache.components[kind].sliding_window_size
        for node in map(arena.get, points):
            left = size
            while node is not None and node.parent is not None and left > 0:
                needed.add(node.id)
                left, node = left - len(node.key), node.parent
        return needed
