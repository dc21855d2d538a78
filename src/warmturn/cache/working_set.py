"""What the scheduler needs from the cache to schedule whole sessions.

The scheduler *holds* a history that is in use, or soon will be. The device then evicts that
history's end only once nothing else is left. It also asks how many pages the histories that it
holds take, and what losing one of them would cost.
"""

from math import inf
from weakref import WeakKeyDictionary

from warmturn.cache.allocation import Allocation
from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.index.tree import Tree
from warmturn.cache.policy.costs import Costs
from warmturn.core.commands import DEVICE
from warmturn.core.spec import StateClass


class Footprint:
    """Owns a running total of device pages, in which a prefix that histories share counts once.

    It is an estimate. Each history counts for its full KV and one snapshot, since its older
    snapshots are not held. Packed state counts at its raw size, since it is unpacked when its
    session resumes, and is not packed again while it is held.
    """

    def __init__(self, config: CacheConfig) -> None:
        self._layout = config.layout
        self._config = config
        self._counted: dict[Node, int] = {}  # how many of each node's tokens are in the total
        self.pages = 0

    def add_sequence(self, allocation: Allocation) -> None:
        """Add all that a sequence takes while it runs."""
        self.pages += self.pages_to_add(allocation)
        for node in allocation.node.path():
            self._count(node, node.end)

    def add_idle(self, visit: Visit) -> None:
        """Add what the device has of an ended request's history."""
        tokens = 0
        for node in visit.node.path():
            tokens += self._count(node, _end_on_device(node, self._config))
        if tokens:
            self.pages += self._pages(tokens)

    def pages_to_add(self, allocation: Allocation) -> int:
        """Return by how much `add_sequence` would raise the total."""
        return self._pages(max(0, allocation.tokens.length - self.tokens_counted(allocation)))

    def tokens_counted(self, allocation: Allocation) -> int:
        """Return how many of a sequence's tokens are in the total already."""
        return sum(self._counted.get(node, 0) for node in allocation.node.path())

    def _count(self, node: Node, end: int) -> int:
        """Count a node's tokens up to position `end`. Return how many were not counted yet."""
        before = self._counted.get(node, 0)
        self._counted[node] = max(before, end - node.start)
        return self._counted[node] - before

    def _pages(self, tokens: int) -> int:
        layout = self._layout
        snapshot = layout.state_pages + layout.window_pages(1)
        return layout.blocks(tokens) * layout.full_columns + snapshot


class WorkingSet:
    """Owns the time until which each history is held."""

    def __init__(self, config: CacheConfig, tree: Tree, costs: Costs) -> None:
        self._config = config
        self._tree = tree
        self._costs = costs
        self._device_tiers = (DEVICE, config.packed_tier)
        self._held_until: WeakKeyDictionary[Visit, float] = WeakKeyDictionary()

    def hold(self, visit: Visit, until: float) -> None:
        """Spare the end of a visit's history until this time, in place of any earlier hold."""
        if self._held_until.get(visit) != until:
            self._held_until[visit] = until
            self._tree.mark_dirty(visit.node.path())

    def spared_until(self, point: Point, tier: int) -> float:
        """Return until when `tier` should evict a point only after all that are not held."""
        node = point.node
        visit = node.visit
        if visit is None or tier not in self._device_tiers:
            return -inf
        until = self._held_until.get(visit.idle_after or visit, -inf)
        if until == -inf or point.position >= visit.prompt_length - 1:
            return until
        # An earlier point is spared only if the history has no later one to resume from.
        later = (other for other in node.points if other.position > point.position)
        if node.children_with_kv[tier] or any(tier in other.resume_tiers for other in later):
            return -inf
        return until

    def resident_tokens(self, allocation: Allocation) -> int:
        """Return for how many of a sequence's tokens the device has full KV, raw or packed."""
        path = allocation.node.path()
        return sum(_end_on_device(node, self._config) - node.start for node in path)

    def footprint(self) -> Footprint:
        """Return an empty total."""
        return Footprint(self._config)

    def resume_seconds(self, length: int, tokens_in_use: int) -> float:
        """Estimate the time to bring back a history of `length` tokens that has left the device.

        A lower tier will still have it only if it has room for all the `tokens_in_use`.
        """
        config = self._config
        token_bytes = config.layout.token_bytes[StateClass.FULL]
        size = length * token_bytes + config.layout.snapshot_bytes(length)
        tiers = [
            tier
            for tier in config.off_device_tiers
            if config.lower[tier - 1].capacity >= tokens_in_use * token_bytes
        ]
        if config.remote:
            tiers.append(config.remote_tier)
        loads = [size * self._costs.load[tier].seconds for tier in tiers]
        return min([self._costs.compute(0, length), *loads])


def _end_on_device(node: Node, config: CacheConfig) -> int:
    """Return the position up to which the device has a node's full KV, raw or packed."""
    return max(node.kv_end[DEVICE], node.kv_end[config.packed_tier or DEVICE])
