"""The cache's tree and policy, over state that another engine holds.

The engine names each piece of its state by a key. Resume points claim keys, and a key that loses
its last claim is spare: the engine reuses those first. Nothing here frees anything, so a mirror
that is out of step with its engine costs hits and never an answer.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from warmturn.cache import CacheConfig, CacheManager, Lease
from warmturn.cache.eviction import Ranking
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.lookup import explain
from warmturn.cache.policy.value import ValuePolicy
from warmturn.cache.snapshots import place
from warmturn.cache.state import Shared
from warmturn.cache.stats import Tally
from warmturn.cache.tiers.residency import Holdings
from warmturn.core.commands import DEVICE
from warmturn.core.layout import Layout
from warmturn.core.request import Hints, Loss, Mark, Prompt, Reuse
from warmturn.core.spec import Part, StateClass, StateSpec

Units = NDArray[Any]
# The keys of the full KV from one position to another, each after the position at which it ends.
KvKeys = Callable[[int, int], Iterable[tuple[int, Hashable]]]

_SCALE = 1024  # of sizes, which a layout needs whole
_GHOST_BYTES = 256 << 20
_BACKLOG = 20_000  # nodes
_USUAL_GAP = 20.0  # seconds between two turns of a session, about


class _Claims(Holdings):
    """Holdings that count claims on keys, in place of pages."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.kept: Counter[Hashable] = Counter()
        self.spare: dict[Hashable, None] = {}  # oldest first
        self._kv: dict[int, list[Hashable]] = {}  # by the unit at which it ends
        self._snapshots: dict[Point, Sequence[Hashable]] = {}

    def keep(self, point: Point, snapshot: Sequence[Hashable], kv: KvKeys | None) -> None:
        for node, end in self._short(point, DEVICE):
            for position, key in kv(node.reach[DEVICE], end) if kv else ():
                self._kv.setdefault(int(node.tokens[position - 1 - node.start]), []).append(key)
                self._claim(key)
            node.known = max(node.known, end)
            self._tree.set_reach(node, DEVICE, end)
        for key in snapshot:
            self._claim(key)
        self._release(self._snapshots.get(point, ()))
        self._snapshots[point] = snapshot
        self._mark(point, DEVICE, whole=True)

    def drop_snapshot(self, point: Point, tier: int) -> None:
        super().drop_snapshot(point, tier)
        self._release(self._snapshots.pop(point, ()))

    def _trim(self, node: Node, tier: int, end: int) -> None:
        if end < node.reach[tier]:
            units = node.tokens[end - node.start : node.reach[tier] - node.start]
            for unit in units[::-1].tolist() if self._kv else ():
                self._release(self._kv.pop(unit, ()))
            self._tree.set_reach(node, tier, end)

    def _claim(self, key: Hashable) -> None:
        self.kept[key] += 1
        self.spare.pop(key, None)

    def _release(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if left := self.kept.pop(key) - 1:
                self.kept[key] = left
            else:
                self.spare[key] = None


class _CountingPolicy(ValuePolicy):
    """Tells the time by counting requests, so that all ranks of an engine decide alike."""

    tick = 1.0  # seconds for each request, adjusted until the median gap is the usual one

    def arrive(
        self, visit: Visit, previous: Visit | None, matched: int, last: Visit | None
    ) -> list[Visit]:
        if previous and previous.continued and previous.stop is not None:
            self.tick *= 1.005 if visit.time - previous.time < _USUAL_GAP else 1 / 1.005
        return super().arrive(visit, previous, matched, last)


class Mirror:
    """Positions count units of `unit` tokens. With keys for KV, a unit must imply its prefix."""

    def __init__(self, unit: int, unit_size: float, snapshot_size: float) -> None:
        """The sizes are of one unit's full KV and of one snapshot, in any common measure."""
        self._unit, self._now = unit, 0.0
        layout = _layout(unit_size, snapshot_size)
        config = replace(CacheConfig(layout, "", 0).scaled(unit), ghost_bytes=_GHOST_BYTES)
        self._policy = _CountingPolicy(config)
        self.cache = CacheManager(config, self._policy, _Claims)
        claims = cast(_Claims, self.cache.holdings)
        self._claims, self.kept, self.spare = claims, claims.kept, claims.spare
        self.ledger = self.cache.ledger
        self._sizes = {
            None: layout,
            StateClass.FULL: _layout(unit_size, 0, len(layout.snapshot_kinds)),
            StateClass.RECURRENT: _layout(0, snapshot_size),
        }
        self._rankings: dict[StateClass | None, tuple[Ranking, dict[Node, None]]] = {}

    def arrive(
        self, units: Units, marks: Iterable[Mark] = (), salt: str = "", session: str = ""
    ) -> Lease:
        """`units` are those of a prompt that can be reused. Marks count tokens."""
        self._now += self._policy.tick
        placed = tuple(Mark(at // self._unit, anchor) for at, anchor in marks)
        # The policy expects one more, which is always computed.
        prompt = Prompt(np.append(units, units.dtype.type(0)), placed, salt, Hints(session))
        return self.cache.arrive(prompt, self._now, known=len(units))

    def place(self, lease: Lease, cached: int) -> list[int]:
        """After how many tokens to take snapshots, given a hit. The last is the prompt's end."""
        protected, interval = lease.visit.anchors | {lease.fork}, self.cache.config.interval
        positions = place(cached // self._unit, lease.length, lease.marks, protected, interval)
        return [position * self._unit for position in positions]

    def admit(
        self, lease: Lease, tokens: int, restored: dict[str, int], loss: Loss | None = None
    ) -> None:
        """Count the engine's hit on a prompt of `tokens`, and find why the rest missed."""
        if loss:
            lease.lost = min(loss.position // self._unit, lease.inserted), loss.cause
        cached, hit = sum(restored.values()), self.cache.admission.lookup(lease, self._now)
        hit.position = hit.start = min(cached // self._unit, lease.inserted)
        hit.known = max(hit.known, hit.start)
        in_units = explain(lease, hit, self.cache.config.tier_names).computed
        causes = Counter({cause: units * self._unit for cause, units in in_units.items()})
        causes[next(reversed(in_units))] += tokens - cached - causes.total()
        lease.tally = Tally(self.ledger, Reuse(restored=restored, computed=+causes), repeat=False)
        lease.reuse, lease.position = lease.tally.reuse, cached

    def computed(self, lease: Lease, tokens: int) -> None:
        """The engine has computed a prompt up to `tokens`. Only now do its misses count."""
        if lease.tally and tokens > lease.position:
            lease.tally.computed(lease.position, tokens)
            lease.position = tokens

    def finish(
        self,
        lease: Lease,
        units: Units,
        points: Mapping[int, Sequence[Hashable]],
        kv: KvKeys | None,
        stop: str,
    ) -> None:
        """A request has ended with these `units`. `points` has the keys of its snapshots."""
        lease.buffer, lease.length = units, max(lease.length, len(units))
        self.cache.progress.insert(lease, max(points, default=0))
        for position in sorted(points):
            if position:
                self._claims.keep(self.cache.tree.point(lease.node, position), points[position], kv)
        self.cache.release(lease, stop, self._now)

    def disown(self, keys: Iterable[Hashable]) -> None:
        """Make spare those of the keys that no point claims."""
        self.spare.update((key, None) for key in keys if key not in self.kept)

    def evict(self, pool: StateClass | None = None) -> bool:
        """Drop the point of least value: of all its bytes, or of those that it has in one pool."""
        if pool not in self._rankings:
            policy, changed = copy(self._policy), dict.fromkeys(self.cache.tree)
            policy.weigh(self._sizes[pool])
            ranking = Ranking(DEVICE, changed, policy, slot=list(self._sizes).index(pool))
            self._rankings[pool] = ranking, changed
        fresh = self.cache.tree.changed[DEVICE]
        for other, (_, changed) in list(self._rankings.items()):
            changed.update(fresh)
            if other is not pool and len(changed) > _BACKLOG:
                del self._rankings[other]  # its pool is seldom short, and it can be made again
        fresh.clear()
        if point := self._rankings[pool][0].lowest(self._now):
            self._claims.drop(point, DEVICE)
        return point is not None


def _layout(unit_size: float, snapshot_size: float, snapshots: int = 0) -> Layout:
    """An engine cannot rebuild a window, so windows count as recurrent state."""
    parts = [Part(0, "kv", StateClass.FULL, (round(unit_size * _SCALE),), "float16")]
    if snapshot_size or snapshots:
        size = max(1, round(snapshot_size * _SCALE))
        parts.append(Part(0, "state", StateClass.RECURRENT, (size,), "float16"))
    return Layout(StateSpec(tuple(parts)), page_tokens=1)
