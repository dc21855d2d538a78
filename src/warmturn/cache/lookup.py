"""Finds where a sequence resumes, and says why the rest must be computed."""

from functools import partial

from warmturn.cache.allocation import Hit, Lease
from warmturn.cache.index.nodes import Point
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.transfers import top_tier
from warmturn.core.commands import DEVICE
from warmturn.core.layout import Layout
from warmturn.core.request import Cause, Reuse
from warmturn.core.spec import StateClass

# A deeper hit is given up only to save more seconds than this: estimates are rough, and a load
# leaves the device free for other requests.
_WORTH_SKIPPING = 0.25


def find_hit(lease: Lease, tiers: int, layout: Layout, costs: Costs) -> Hit:
    """The lease's deepest resume point in `tiers`, unless another is clearly quicker."""
    path, offer = lease.node.path(), lease.offer
    limit = min(lease.inserted, lease.length - 1)
    reach, known = [0] * len(costs.load), 0
    for node in path:
        if known < node.start:
            break
        known = node.known
        for tier, end in enumerate(node.reach):
            if reach[tier] == node.start:
                reach[tier] = end
    # A later prompt may have grown the lease's last node with tokens of its own.
    reach = [min(end, lease.inserted) for end in reach]
    known = min(known, lease.inserted)
    remote = len(reach) - 1
    if offer:
        reach[remote], known = offer[-1].end, max(known, offer[-1].end)
    found = partial(Hit, path, tiers, reach, known)
    token_bytes = layout.token_bytes[StateClass.FULL]

    def load_seconds(position: int) -> float:
        seconds = 0.0
        for tier, first, last in sources(reach, tiers, position):
            seconds += (last - first) * token_bytes * costs.load[tier].cost
        return seconds

    def snapshot(at: int, point: Point | None, tier: int) -> Hit:
        seconds = load_seconds(at) + layout.snapshot_bytes(at) * costs.load[tier].cost
        return found(at, at, point, tier, seconds)

    # Each tier offers its deepest snapshot, and its deepest KV if the rest can be rebuilt.
    options, searching = [], tiers if layout.snapshot_kinds else 0
    if offer and searching >> remote & 1:
        options.append(snapshot(reach[remote], None, remote))
    for node in reversed(path):
        if not searching:
            break
        for point in reversed(node.points):
            if point.whole & searching and point.position <= limit:
                tier = top_tier(point.whole & tiers)
                options.append(snapshot(point.position, point, tier))
                searching &= (1 << tier) - 1
    if layout.replay_tokens is not None:
        for tier, end in enumerate(reach):
            at = min(end, lease.length - 1)
            if tiers >> tier & 1 and at > layout.replay_tokens:
                start = at - layout.replay_tokens
                options.append(found(at, start, load_seconds=load_seconds(at)))
    if not options:
        return found()

    def seconds_left(hit: Hit) -> float:
        return hit.load_seconds + costs.compute(hit.start, lease.reusable)

    deepest = max(options, key=lambda hit: (hit.start, -hit.load_seconds))
    quickest = min((*options, found()), key=seconds_left)
    if seconds_left(deepest) - seconds_left(quickest) > _WORTH_SKIPPING:
        quickest.passed_over = deepest.start
        return quickest
    return deepest


def sources(reach: list[int], tiers: int, end: int) -> list[tuple[int, int, int]]:
    """Which tier supplies which positions of the full KV before `end`."""
    ranges, first = [], 0
    for tier, last in enumerate(reach):
        last = min(last, end)
        if tiers >> tier & 1 and last > first:
            ranges.append((tier, first, last))
            first = last
    return ranges


def explain(lease: Lease, hit: Hit, names: tuple[str, ...]) -> Reuse:
    """Give every token of the prompt a tier or a cause."""
    length = lease.length
    reuse = Reuse(matched=hit.known)
    for tier, first, last in sources(hit.reach, hit.tiers, hit.start):
        # KV that was on the device is credited to the tier that made it usable.
        name = names[hit.snapshot_tier if tier == DEVICE else tier]
        reuse.restored[name] = reuse.restored.get(name, 0) + last - first
    old = min(reuse.matched, length - 1)
    lost_at, lost_cause = lease.lost or (0, Cause.DAMAGED)
    kept = min(_kept_length(hit), old)
    unheard = 0  # how much a remote tier that did not answer may have had
    if lease.unanswered:
        unheard = max(lease.elsewhere, old if kept < old else 0)
    at = hit.start
    for until, cause in (
        (hit.position, Cause.REBUILT),
        (lost_at, lost_cause),
        _deepest_loss(hit, old),
        (hit.passed_over, Cause.SLOW_TIER),
        (unheard, Cause.SLOW_TIER),
        (kept, Cause.NO_SNAPSHOT),
        (max(old, min(lease.forgotten, length - 1)), Cause.EVICTED),
        (reuse.matched, Cause.LAST_TOKEN),
        (min(lease.replaces, length), Cause.CHANGED),
        (length, Cause.NEW),
    ):
        if until > at:
            reuse.computed[cause] = reuse.computed.get(cause, 0) + until - at
            at = until
    if Cause.CHANGED in reuse.computed:
        reuse.changed_at, reuse.culprit = lease.parted, lease.culprit
    return reuse


def _kept_length(hit: Hit) -> int:
    """How far the path has lost nothing for want of room."""
    kept = max(hit.reach)
    for node in hit.path:
        if node.abandoned and node.start <= kept:
            kept = max(kept, node.end)
    return kept


def _deepest_loss(hit: Hit, limit: int) -> tuple[int, Cause]:
    """Where the hit would have ended but for a tier's fault that an earlier copy met, and which."""
    for node in reversed(hit.path):
        # A retry resumes one token before a position that is lost.
        if positions := [position for position in node.losses if position <= limit + 1]:
            return min(max(positions), limit), node.losses[max(positions)]
    return 0, Cause.DAMAGED
