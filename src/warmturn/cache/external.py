"""The cache's tree and policy, over state that another engine (vLLM or SGLang) holds.

That engine names each piece of its state by a key. Resume points claim keys, and a key that loses
its last claim becomes spare, which tells the engine to reuse it first. Nothing here frees anything.
So if this cache is out of step with its engine, that costs hits and never changes an answer.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from warmturn.cache.allocation import Allocation
from warmturn.cache.causes import explain
from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.manager import CacheManager
from warmturn.cache.policy.value import ValuePolicy
from warmturn.cache.ranking import Ranking
from warmturn.cache.snapshots import place
from warmturn.cache.stats import RequestStats
from warmturn.cache.tiers.residency import Residency
from warmturn.core.commands import DEVICE
from warmturn.core.layout import Layout
from warmturn.core.request import Hints, Loss, Mark, Prompt, Reuse
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.core.tokens import TokenBuffer

# A sequence as the tree sees it here: one number for each unit, such as a token or a block's hash.
Units = NDArray[Any]
# Given two positions, yields the engine's keys for the full KV between them, each with its end.
KvKeys = Callable[[int, int], Iterable[tuple[int, Hashable]]]

_SIZE_SCALE = 1024  # sizes are multiplied by this, since a layout needs whole numbers
_GHOST_BYTES = 256 * 2**20
_MOST_DIRTY_NODES = 20_000  # of a ranking that is not in use
_USUAL_GAP = 20.0  # about the median seconds between two turns of a session
_CLOCK_ADJUSTMENT = 1.005


class _KeyResidency(Residency):
    """Owns the claims on the engine's keys, which take the place of references to pages."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.claims: Counter[Hashable] = Counter()
        self.spare: dict[Hashable, None] = {}  # the oldest first
        self._kv_keys: dict[int, list[Hashable]] = {}  # by the unit at which their KV ends
        self._snapshot_keys: dict[Point, Sequence[Hashable]] = {}

    def add_point(self, point: Point, snapshot: Sequence[Hashable], kv: KvKeys | None) -> None:
        for node, end in self._nodes_short_of(point, DEVICE):
            if kv is not None:
                for position, key in kv(node.kv_end[DEVICE], end):
                    unit = int(node.tokens[position - 1 - node.start])
                    self._kv_keys.setdefault(unit, []).append(key)
                    self._claim(key)
            node.computed_end = max(node.computed_end, end)
            self._set_kv_end(node, DEVICE, end)
        for key in snapshot:
            self._claim(key)
        self._unclaim(self._snapshot_keys.get(point, ()))
        self._snapshot_keys[point] = snapshot
        self._add(point, DEVICE, has_snapshot=True)

    def drop_snapshot(self, point: Point, tier: int) -> None:
        super().drop_snapshot(point, tier)
        self._unclaim(self._snapshot_keys.pop(point, ()))

    def _release_kv(self, node: Node, tier: int, end: int) -> None:
        if not self._kv_keys:
            return
        units = node.tokens[end - node.start : node.kv_end[tier] - node.start]
        for unit in reversed(units.tolist()):
            self._unclaim(self._kv_keys.pop(unit, ()))

    def _claim(self, key: Hashable) -> None:
        self.claims[key] += 1
        self.spare.pop(key, None)

    def _unclaim(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            remaining = self.claims.pop(key) - 1
            if remaining:
                self.claims[key] = remaining
            else:
                self.spare[key] = None


class _RequestClockPolicy(ValuePolicy):
    """The default policy on a clock that counts requests, so that all ranks decide alike.

    The length of a tick is adjusted until the median gap between turns is the usual one.
    """

    seconds_per_request = 1.0

    def request_arrived(
        self, visit: Visit, previous: Visit | None, matched: int, same_session: Visit | None
    ) -> list[Visit]:
        if previous and previous.continued and not previous.is_active:
            is_short = visit.last_active - previous.last_active < _USUAL_GAP
            self.seconds_per_request *= _CLOCK_ADJUSTMENT if is_short else 1 / _CLOCK_ADJUSTMENT
        return super().request_arrived(visit, previous, matched, same_session)


class ExternalCacheManager(CacheManager):
    """The plug-ins' way into the cache. It owns the request clock, and a ranking for each pool.

    A request's calls come in this order:

        add_request -> plan_snapshots -> record_hit -> record_progress... -> finish_request

    Positions in the tree count units of `unit` tokens. If the engine gives keys for its KV, each
    unit must identify its whole prefix, as a chained block hash does.
    """

    _residency_type = _KeyResidency

    def __init__(self, unit: int, unit_size: float, snapshot_size: float) -> None:
        """The sizes are of one unit's full KV and of one snapshot, in any common measure."""
        layout = _layout(unit_size, snapshot_size)
        config = replace(CacheConfig(layout, "", 0).scaled(unit), ghost_bytes=_GHOST_BYTES)
        self._policy = _RequestClockPolicy(config)
        super().__init__(config, self._policy)
        self._unit = unit
        self._now = 0.0
        self._keys = cast(_KeyResidency, self._residency)
        self.claimed = self._keys.claims  # the keys that some resume point needs
        self.spare = self._keys.spare  # keys that none needs any more; the caller removes them
        # How to weigh a point, for an engine with one pool (None) or a pool for each class.
        self._pool_layouts = {
            None: layout,
            StateClass.FULL: _layout(unit_size, 0, needs_snapshots=bool(snapshot_size)),
            StateClass.RECURRENT: _layout(0, snapshot_size),
        }
        self._rankings: dict[StateClass | None, tuple[Ranking, dict[Node, None]]] = {}

    def add_request(
        self, units: Units, marks: Iterable[Mark] = (), salt: str = "", session: str = ""
    ) -> Allocation:
        """`units` are those of a prompt that could be reused. The marks' positions count tokens."""
        self._now += self._policy.seconds_per_request
        in_units = tuple(Mark(position // self._unit, anchor) for position, anchor in marks)
        # The cache expects a last token that is always computed, so add a filler for it.
        with_filler = np.append(units, units.dtype.type(0))
        prompt = Prompt(with_filler, in_units, salt, Hints(session))
        tokens = TokenBuffer(with_filler)
        return self._enter(prompt, with_filler[:-1], tokens, next_turn_prefix=0, now=self._now)

    def plan_snapshots(self, allocation: Allocation, cached_tokens: int) -> list[int]:
        """Return after how many tokens to take snapshots. The last is at the prompt's end."""
        protected = set(allocation.visit.anchors)
        if allocation.link.fork is not None:
            protected.add(allocation.link.fork)
        marks = [mark.position for mark in allocation.prompt.marks]
        resume = cached_tokens // self._unit
        positions = place(resume, allocation.tokens.length, marks, protected, self.config.interval)
        return [position * self._unit for position in positions]

    def record_hit(
        self,
        allocation: Allocation,
        prompt_tokens: int,
        restored: dict[str, int],
        loss: Loss | None = None,
    ) -> None:
        """Count the tokens that the engine restored from each tier, and explain the others."""
        if loss:
            position = min(loss.position // self._unit, allocation.inserted)
            allocation.note_loss(Loss(position, loss.cause))
        cached_tokens = sum(restored.values())
        position = min(cached_tokens // self._unit, allocation.inserted)
        hit = self.lookup(allocation, self._now)
        computed_end = max(hit.computed_end, position)
        hit = replace(hit, kv_reused=position, compute_from=position, computed_end=computed_end)
        in_units = explain(allocation, hit, self.config.tier_names).computed
        causes = Counter({cause: units * self._unit for cause, units in in_units.items()})
        # The prompt is no whole number of units. The last cause takes up the difference.
        causes[next(reversed(in_units))] += prompt_tokens - cached_tokens - causes.total()
        computed = {cause: tokens for cause, tokens in causes.items() if tokens > 0}
        # From here on, the allocation's position counts tokens, as its stats do.
        allocation.advance(cached_tokens)
        expected = Reuse(restored=restored, computed=computed)
        allocation.begin_stats(RequestStats(self.ledger, expected, repeat=False))

    def record_progress(self, allocation: Allocation, tokens: int) -> None:
        """The engine has computed a prompt up to `tokens`. Only now do its misses count."""
        if allocation.stats and tokens > allocation.position:
            allocation.advance(tokens)

    def finish_request(
        self,
        allocation: Allocation,
        units: Units,
        points: Mapping[int, Sequence[Hashable]],
        kv: KvKeys | None,
        stop: str,
    ) -> None:
        """A request has ended with these `units`. `points` has its snapshots' keys by position."""
        allocation.tokens.replace(units)
        self._growth.insert(allocation, max(points, default=0))
        for position in sorted(points):
            if position:
                point = self._tree.point(allocation.node, position)
                self._keys.add_point(point, points[position], kv)
        self.release(allocation, stop, self._now)

    def offer_as_spare(self, keys: Iterable[Hashable]) -> None:
        """Make spare those of the keys that no point claims."""
        for key in keys:
            if key not in self.claimed:
                self.spare[key] = None

    def evict(self, pool: StateClass | None = None) -> bool:
        """Drop the point that is worth least. Return whether there was one.

        If the engine has a pool for each class, only a point's bytes in `pool` count against it.
        """
        if pool not in self._rankings:
            self._rankings[pool] = self._new_ranking(pool)
        newly_dirty = self._tree.dirty[DEVICE]
        for other_pool, (_, dirty) in list(self._rankings.items()):
            dirty.update(newly_dirty)
            if other_pool is not pool and len(dirty) > _MOST_DIRTY_NODES:
                del self._rankings[other_pool]  # that pool is seldom full, so rank it afresh then
        newly_dirty.clear()
        ranking, _ = self._rankings[pool]
        lowest = ranking.lowest(self._now)
        if lowest is None:
            return False
        point, _ = lowest
        self._keys.drop(point, DEVICE)
        return True

    def _new_ranking(self, pool: StateClass | None) -> tuple[Ranking, dict[Node, None]]:
        policy = copy(self._policy)  # it shares what the original has learned, and goes on to learn
        policy.use_sizes(self._pool_layouts[pool])
        dirty = dict.fromkeys(self._tree)
        key = list(self._pool_layouts).index(pool)
        return Ranking(DEVICE, dirty, policy, key), dirty


def _layout(unit_size: float, snapshot_size: float, needs_snapshots: bool = False) -> Layout:
    """Describe the engine's state. It cannot rebuild window KV, so that counts as recurrent."""
    parts = [Part(0, "kv", StateClass.FULL, (round(unit_size * _SIZE_SCALE),), "float16")]
    if snapshot_size or needs_snapshots:
        size = max(1, round(snapshot_size * _SIZE_SCALE))
        parts.append(Part(0, "state", StateClass.RECURRENT, (size,), "float16"))
    return Layout(StateSpec(tuple(parts)), page_tokens=1)
