"""Keeps every local tier within its budget. A remote store does its own eviction.

The next victim in a tier is the point with the lowest score from the policy, and of equal scores
the one at the highest token position. `policy/value.py` has the default policy's score, under which
the points of waiting and running requests normally go last. A victim is offloaded to a lower tier
if `Placement` finds that worthwhile, and is then dropped.

The end of a history that the scheduler holds goes after all else (`working_set.py`).

Any point whose eviction would free bytes can be a victim. But a running sequence pins its latest
point on the device, and a pinned point loses only its snapshot, never the KV before it.

Raw and packed state share the device's pages. To free some, the evictor tries these in turn:

1. Pack the raw point with the lowest score, which loses nothing. A held point is not packed.
2. Drop the packed form of an object that is also raw, which loses nothing either.
3. Evict the point with the lowest score, whether it is raw or packed.

It goes straight to the last if that point is worth less than the time that unpacking would take.

Eviction runs when a sequence needs pages, or a lower tier is over its budget. It also runs ahead of
need, to keep some of the device's pages free (`Evictor.keep_reserve`).

A durable tier first deletes what is worth nothing. That is the files that the tree does not use
(orphans), and then the points that were thinned out or rewritten (expendable points).
"""

from math import inf
from typing import NamedTuple

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Point
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.base import Policy
from warmturn.cache.ranking import HELD_SCORE, Ranking
from warmturn.cache.tiers.packing import Packing
from warmturn.cache.tiers.placement import Placement
from warmturn.cache.tiers.prefetch import Prefetcher
from warmturn.cache.tiers.residency import Residency
from warmturn.cache.tiers.transfers import Transfers
from warmturn.cache.working_set import WorkingSet
from warmturn.core.commands import DEVICE

# One device page in this many is kept free, by packing and offloading ahead of need.
_FREE_RESERVE = 16


class _Victim(NamedTuple):
    point: Point
    score: float
    tier: int

    @property
    def is_in_use(self) -> bool:
        """Whether a waiting or running request has it on its path."""
        visit = self.point.node.visit
        return visit is None or visit.is_active


class Evictor:
    """Owns a `Ranking` for each local tier, and evicts in its order."""

    def __init__(
        self,
        config: CacheConfig,
        tree: Tree,
        pool: PagePool,
        residency: Residency,
        transfers: Transfers,
        prefetcher: Prefetcher,
        policy: Policy,
        placement: Placement,
        packing: Packing,
        working_set: WorkingSet,
    ) -> None:
        self._packed_tier = config.packed_tier
        self._off_device_tiers = config.off_device_tiers
        self._pool = pool
        self._residency = residency
        self._transfers = transfers
        self._occupancy = transfers.occupancy
        self._prefetcher = prefetcher
        self._policy = policy
        self._placement = placement
        self._packing = packing
        self._rankings = [
            Ranking(tier, dirty, policy, tier, working_set) for tier, dirty in enumerate(tree.dirty)
        ]

    def free_soon(self, pages: int, now: float) -> None:
        """Evict until `pages` are free or will be once the pending copies end, if possible."""
        while self._occupancy.pages_free_soon < pages:
            if self._free_without_loss(now):
                continue
            victim = self._lowest_on_device(now)
            if victim is None:
                return
            self._evict(victim, now)

    def free_now(self, pages: int, now: float) -> bool:
        """Free `pages` at once, revoking offloads if need be. Return whether that was possible."""
        pool = self._pool
        while pool.free < pages:
            if self._occupancy.drop_duplicate():
                continue
            victim = self._lowest_on_device(now)
            if victim is not None and victim.tier == self._packed_tier:
                # An offload would keep its pages in use, so none is started.
                self._residency.drop(victim.point, victim.tier)
            elif pool.free + pool.freeing >= pages:
                self._transfers.revoke_offloads(pages)
                break
            elif victim is not None:
                self._evict(victim, now)
            else:
                break
        return pool.free >= pages

    def free_ahead(self, pages: int, now: float, max_score: float = inf) -> None:
        """Like `free_soon`, but for pages that nothing needs yet.

        It stops at a point that a waiting or running request uses, or that scores over `max_score`.
        """
        while self._occupancy.pages_free_soon < pages:
            if self._free_without_loss(now, spare_in_use=True):
                continue
            victim = self._lowest_on_device(now)
            if victim is None or victim.is_in_use or victim.score > max_score:
                return
            self._evict(victim, now)

    def keep_reserve(self, now: float) -> None:
        """Free some pages ahead of need, so that requests seldom wait for a copy."""
        reserve = self._pool.count // _FREE_RESERVE
        if self._packed_tier:
            self._keep_room_to_pack(self._packed_tier, now)
        if self._off_device_tiers:
            self.free_ahead(reserve, now)
        else:
            self.pack_ahead(reserve, now)  # whatever left the device would be lost

    def pack_ahead(self, pages: int, now: float) -> None:
        """Pack idle state until `pages` will be free, as far as that is possible. Evict nothing."""
        if not (self._packed_tier and self._packing.is_on(self._packed_tier)):
            return
        while self._occupancy.pages_free_soon < pages:
            raw = self._lowest(DEVICE, now)
            if raw is None or raw.is_in_use or self._is_eviction_cheaper(raw, now):
                return
            if not self._pack(raw):
                return

    def next_victim_score(self, now: float) -> float:
        """Return the score of what the device would evict next, or 0 if it has nothing."""
        victim = self._lowest_on_device(now)
        return 0.0 if victim is None else victim.score

    def fit_lower_tiers(self, now: float) -> None:
        """Evict from each tier off the device until it is within its budget, the fastest first."""
        for tier in self._off_device_tiers:
            self._delete_worthless(tier)
            while self._transfers.spare_bytes(tier) < 0:
                victim = self._lowest(tier, now)
                if victim is None:
                    break
                self._evict(victim, now)
                self._delete_worthless(tier)

    def _lowest(self, tier: int, now: float) -> _Victim | None:
        lowest = self._rankings[tier].lowest(now)
        return None if lowest is None else _Victim(*lowest, tier)

    def _lowest_on_device(self, now: float) -> _Victim | None:
        raw = self._lowest(DEVICE, now)
        packed = self._lowest(self._packed_tier, now) if self._packed_tier else None
        if raw is None or packed is None:
            return raw or packed
        return raw if raw.score < packed.score else packed

    def _free_without_loss(self, now: float, spare_in_use: bool = False) -> bool:
        """Pack a point, or drop a duplicate. Return False if a point should be evicted instead."""
        raw = self._lowest(DEVICE, now)
        if raw is not None and not raw.is_in_use:
            if self._is_eviction_cheaper(raw, now):
                return False
            return self._pack(raw) or self._occupancy.drop_duplicate()
        if self._occupancy.drop_duplicate():
            return True
        if raw is None or spare_in_use or self._is_eviction_cheaper(raw, now):
            return False
        return self._pack(raw)

    def _is_eviction_cheaper(self, raw: _Victim, now: float) -> bool:
        """Whether packing would slow a busy session's turns, only to keep one that is long gone."""
        packed = self._lowest(self._packed_tier, now) if self._packed_tier else None
        if packed is None:
            return False
        overhead = self._packing.overhead(packed.point.position)
        return not self._policy.prefers_packing(raw.score, packed.score, overhead)

    def _pack(self, raw: _Victim) -> bool:
        """Move a raw point to the packed tier, if that is possible."""
        tier = self._packed_tier
        if tier is None or not self._packing.is_on(tier) or not self._occupancy.has_room_to_pack:
            return False
        if raw.score == HELD_SCORE:
            # It is about to resume, in both forms at once. Under overload, waiting for that room
            # costs more turns than packing saves.
            return False
        if not self._packing.could_unpack(raw.point.position):
            return False
        # Files that an earlier run left may have divided the KV into larger objects.
        largest = self._residency.largest_object_lacking(raw.point, tier)
        packed_pages = self._occupancy.packed_pages
        if packed_pages.pages_for(largest) > packed_pages.working_room:
            return False
        self._residency.offload(raw.point, tier)
        self._drop(raw)
        return True

    def _keep_room_to_pack(self, tier: int, now: float) -> None:
        """Have the packed tier give up some of its own pages, if its writes cannot start."""
        if self._occupancy.packed_pages.being_written:
            return
        while not self._occupancy.has_room_to_pack and self._transfers.is_packing:
            if self._occupancy.drop_duplicate():
                continue
            victim = self._lowest(tier, now)
            if victim is None or victim.is_in_use:
                return
            self._evict(victim, now)

    def _delete_worthless(self, tier: int) -> None:
        """Delete orphans and expendable points while the tier is full.

        Other models' files count towards being full here, so that those outlast worthless files.
        """
        orphans = self._occupancy.orphans[tier]
        expendable = self._residency.expendable[tier]
        while self._transfers.spare_bytes(tier) < orphans.size + orphans.foreign_bytes:
            if self._occupancy.delete_orphan(tier):
                continue
            if not expendable:
                return
            self._residency.drop(next(iter(expendable)), tier)

    def _evict(self, victim: _Victim, now: float) -> None:
        point = victim.point
        is_on_device = victim.tier in (DEVICE, self._packed_tier)
        stays_on_device = DEVICE in point.resume_tiers and self._packed_tier in point.resume_tiers
        below = None
        if not (is_on_device and stays_on_device):
            below = self._placement.destination(point, victim.tier, now)
        if below is not None:
            self._residency.offload(point, below)
            node = point.node
            if is_on_device and node.visit and not node.children_with_kv[victim.tier]:
                self._prefetcher.offloaded(node.visit, now)
        self._drop(victim)

    def _drop(self, victim: _Victim) -> None:
        if victim.tier == DEVICE and victim.point.pins:
            self._residency.drop_snapshot(victim.point, DEVICE)  # a running sequence needs its KV
        else:
            self._residency.drop(victim.point, victim.tier)
