"""Finds where a sequence can resume."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from warmturn.cache.index.nodes import Node, Point
from warmturn.cache.index.tier_set import TierSet
from warmturn.cache.policy.costs import Costs
from warmturn.core.blend import Blend
from warmturn.core.commands import DEVICE, Record
from warmturn.core.image_tags import cut_before
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass, Tokens

# The deepest hit is used unless another saves more than this many seconds. The estimates are rough,
# and a load, unlike a prefill, leaves the device free for other requests.
_WORTH_SKIPPING = 0.25


class Query(NamedTuple):
    """A sequence, as a lookup sees it."""

    node: Node  # where its path in the tree ends
    inserted: int  # how many of its tokens that path holds
    reusable: int  # the deepest position at which it could resume
    remote_records: list[Record]  # what the remote tier has for it; the last ends at a point
    blend: Blend | None = None
    tagged: Tokens | None = None  # its tokens, if it has images


@dataclass(slots=True, eq=False)
class Hit:
    """One way to resume on a path. With the defaults, nothing is reused."""

    path: list[Node]
    readable: TierSet  # the tiers that may be read
    kv_end: list[int]  # by tier: how far its full KV reaches on the path
    computed_end: int  # how far the path has ever been computed
    kv_reused: int = 0  # full KV is reused up to this position
    # Computing starts here. That is `kv_reused`, unless there is no snapshot and the tokens before
    # it are replayed to rebuild the window KV (see `Layout.replay_tokens`).
    compute_from: int = 0
    point: Point | None = None  # whose snapshot to use, unless that is the remote tier's
    snapshot_tier: int = DEVICE
    load_seconds: float = 0.0
    skipped: int | None = None  # a deeper hit would have started here, but was too slow to load

    @classmethod
    def miss(cls, instead_of: "Hit") -> Self:
        """Return a hit on the same path that reuses nothing."""
        return cls(instead_of.path, TierSet({DEVICE}), [0], instead_of.computed_end)

    @property
    def on_device(self) -> int:
        """How much of its full KV needs no load."""
        return min(self.kv_reused, self.kv_end[DEVICE])

    @property
    def needs_load(self) -> bool:
        return self.on_device < self.kv_reused or self.snapshot_tier != DEVICE

    def kv_sources(self, end: int) -> list[tuple[int, int, int]]:
        """Return the tier, start and end of each range of the full KV before `end`.

        Each range comes from the fastest readable tier that has it.
        """
        ranges = []
        start = 0
        for tier, kv_end in enumerate(self.kv_end):
            stop = min(kv_end, end)
            if stop > start and tier in self.readable:
                ranges.append((tier, start, stop))
                start = stop
        return ranges


def find_hit(query: Query, readable: TierSet, layout: Layout, costs: Costs) -> Hit:
    """Return the deepest hit in the `readable` tiers, unless a shallower one is clearly quicker."""
    cold = _survey_path(query, readable, tier_count=len(costs.load))
    token_bytes = layout.token_bytes[StateClass.FULL]

    def resuming(position: int, start: int) -> Hit:
        hit = Hit(cold.path, readable, cold.kv_end, cold.computed_end, position, start)
        for tier, first, last in hit.kv_sources(position):
            hit.load_seconds += (last - first) * token_bytes * costs.load[tier].seconds
        return hit

    options = []
    if layout.snapshot_kinds:
        for position, point, tier in _deepest_snapshots(query, cold):
            hit = resuming(position, position)
            hit.point = point
            hit.snapshot_tier = tier
            hit.load_seconds += layout.snapshot_bytes(position) * costs.load[tier].seconds
            options.append(hit)
    if layout.replay_tokens is not None:
        # This model can also resume without a snapshot, from the end of any tier's full KV.
        for tier, kv_end in enumerate(cold.kv_end):
            position = min(kv_end, query.reusable)
            if query.tagged is not None:
                position = cut_before(query.tagged, position)
            if query.blend is not None:
                position = query.blend.resume_position(position)
            if tier in readable and position > layout.replay_tokens:
                options.append(resuming(position, position - layout.replay_tokens))
    if not options:
        return cold

    def seconds_to_first_token(hit: Hit) -> float:
        return hit.load_seconds + costs.compute(hit.compute_from, query.reusable)

    deepest = max(options, key=lambda hit: (hit.compute_from, -hit.load_seconds))
    quickest = min((*options, cold), key=seconds_to_first_token)
    if seconds_to_first_token(deepest) - seconds_to_first_token(quickest) > _WORTH_SKIPPING:
        quickest.skipped = deepest.compute_from
        return quickest
    return deepest


def _survey_path(query: Query, readable: TierSet, tier_count: int) -> Hit:
    """Return a hit that reuses nothing, but says how far each tier's KV reaches on the path."""
    path = query.node.path()
    kv_end = [0] * tier_count
    computed_end = 0
    for node in path:
        if computed_end < node.start:
            break
        computed_end = node.computed_end
        for tier, end in enumerate(node.kv_end):
            if kv_end[tier] == node.start:
                kv_end[tier] = end
    # A later prompt may have extended the last node with tokens that are not this sequence's.
    kv_end = [min(end, query.inserted) for end in kv_end]
    computed_end = min(computed_end, query.inserted)
    if query.remote_records:
        kv_end[-1] = query.remote_records[-1].end
        computed_end = max(computed_end, kv_end[-1])
    return Hit(path, readable, kv_end, computed_end)


def _deepest_snapshots(query: Query, cold: Hit) -> list[tuple[int, Point | None, int]]:
    """Return the position, point and tier of each snapshot that might be the best to resume from.

    Going back from the end, a snapshot is worth considering only if its tier is faster than those
    of all the deeper ones.
    """
    snapshots: list[tuple[int, Point | None, int]] = []
    remote_tier = len(cold.kv_end) - 1
    if query.remote_records and remote_tier in cold.readable:
        snapshots.append((cold.kv_end[remote_tier], None, remote_tier))
    limit = min(query.inserted, query.reusable)
    searching = cold.readable
    for node in reversed(cold.path):
        for point in reversed(node.points):
            if point.position <= limit and not searching.isdisjoint(point.resume_tiers):
                tier = min(searching & point.resume_tiers)
                snapshots.append((point.position, point, tier))
                searching = searching.faster_than(tier)
                if not searching:
                    return snapshots
    return snapshots
