"""SGLang's radix cache, with warmturn's placement of snapshots and order of eviction."""

import os
import weakref
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache.kv.plan import TREE_STATE
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_disagg, get_memory

from warmturn.cache import Allocation, ExternalCacheManager, Units
from warmturn.errors import ConfigError
from warmturn.integrations.boundaries import Boundaries
from warmturn.integrations.plugin import load_boundaries, require, stop_reason
from warmturn.integrations.sglang.hits import Prefetch, explain_hit
from warmturn.integrations.sglang.ranks import own_rank
from warmturn.integrations.sglang.victims import Victims
from warmturn.telemetry.exporter import HitExporter

_STOPS = {"FINISH_LENGTH": "length", "FINISH_ABORT": "cancelled"}


@dataclass(slots=True)
class _RequestState:
    allocation: Allocation
    request: Any  # a weak reference: a request that is dropped from the queue is never released
    matched: tuple[int, int] = (0, 0)  # tokens on the device, and further ones on the host
    prefetches: list[Prefetch] = field(default_factory=list)  # until it is admitted
    captures: list[int] = field(default_factory=list)
    nodes: dict[int, int] = field(default_factory=dict)  # the ids of those that it hit or added


def create(context: Any) -> Any:
    args, params = context.server_args, context.params
    if context.disable_radix_cache or (context.is_hybrid_swa and not context.full_tokens_per_layer):
        raise ConfigError("warmturn's back end needs the radix cache, and full attention")
    if params.eviction_policy != "lru" or params.enable_session_radix_cache:
        raise ConfigError(
            "warmturn's back end evicts in its own order: leave out --radix-eviction-policy "
            "and --enable-session-radix-cache"
        )
    if get_memory().enable_lmcache or get_memory().enable_flexkv:
        raise ConfigError("warmturn's back end cannot be combined with LMCache or FlexKV")
    members = {"_evict_device_next_node": "component_type tracker", "insert": "params"}
    members |= {"_checkpoint_into_tree": "req up_to kwargs", "on_release": "req checkpointed"}
    require(UnifiedRadixCache, members | {"prefetch_from_storage": None})
    require(PrefillAdder, {"_mamba_branch_cut": "req prefix_len chunk_limit cut_alignment"})
    _cut_at_captures()
    params.tree_core_backend = "python"  # the Rust one cannot be told what to evict
    cache = create_unified_radix_cache(context, cache_class=RadixCache)
    cache.boundaries = load_boundaries(
        None if args.skip_tokenizer_init else args.tokenizer_path or args.model_path,
        revision=args.revision,
        trust_remote_code=args.trust_remote_code,
    )
    port = os.environ.get("WARMTURN_METRICS_PORT")
    cache.exporter = HitExporter(cache.ledger, port, own_rank() if port else 0)
    return cache


def _cut_at_captures() -> None:
    """A chunk keeps one state, so have it end at a capture if another would fall in it too."""
    original = PrefillAdder._mamba_branch_cut
    if hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def cut(adder: Any, req: Any, *, prefix_len: int, chunk_limit: int | None, **rest: Any) -> Any:
        cache = adder.tree_cache
        if chunk_limit and isinstance(cache, RadixCache):
            inside = [
                at for at in cache.captures(req) if prefix_len < at <= prefix_len + chunk_limit
            ]
            chunk_limit = None if len(inside) > 1 else chunk_limit
        return original(adder, req, prefix_len=prefix_len, chunk_limit=chunk_limit, **rest)

    PrefillAdder._mamba_branch_cut = cut


class RadixCache(UnifiedRadixCache):  # type: ignore[misc]
    boundaries: Boundaries | None = None

    def __init__(self, params: Any) -> None:
        super().__init__(params)
        self._states = self.component_of(TREE_STATE) if self.supports_mamba() else None
        self._hybrid = bool(self._states or self.supports_swa())
        # A decode server is sent the last window and state alone.
        self._places = self._hybrid and get_disagg().disaggregation_mode != "decode"
        self._grid = self._states.mamba_checkpoint_grid if self._states else self.page_size
        if self._states:
            self._states.mamba_max_states_per_path = -1  # the external cache thins them
        # Each class has a pool of its own, and is weighed alone.
        self._external = ExternalCacheManager(1, 1, self._hybrid)
        self._victims = Victims(self, self._external, self._running_nodes)
        self._tracked: dict[str, _RequestState] = {}
        self._inserting: _RequestState | None = None
        self.ledger = self._external.ledger

    def captures(self, req: Any) -> list[int]:
        return tracked.captures if (tracked := self._tracked.get(req.rid)) else []

    def match_prefix(self, params: Any) -> Any:
        result, req = super().match_prefix(params), params.req
        if req is None or req.skip_radix_cache_insert:
            return result
        tracked = self._tracked.get(req.rid)
        if tracked is None or tracked.request() is not req:
            tracked = self._arrive(req)
        hit = result.device_prefix_len + result.host_hit_length
        tracked.matched = result.device_prefix_len, result.host_hit_length
        tracked.nodes[hit] = result.best_match_node
        if not self._places:
            return result
        planned = self._external.plan_snapshots(tracked.allocation, hit)[:-1]
        planned += filter(None, [result.mamba_branching_seqlen or result.swa_branching_seqlen])
        tracked.captures = sorted({at - at % self._grid for at in planned})
        name = "mamba_branching_seqlen" if self._states else "swa_branching_seqlen"
        return result._replace(**{name: _following(tracked, hit)})

    def prefetch_from_storage(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = self.ongoing_prefetch.get(request)
        decision = super().prefetch_from_storage(request, *args, **kwargs)
        ongoing, tracked = self.ongoing_prefetch.get(request), self._tracked.get(request.rid)
        if tracked and tracked.allocation.reuse is None and ongoing and not earlier:
            tracked.prefetches.append(Prefetch(ongoing.operation, ongoing.operation.storage_start))
        return decision

    def insert(self, params: Any) -> Any:
        result = super().insert(params)
        if self._inserting and not result.rotation_tail_declined:
            self._inserting.nodes[len(params.key)] = result.last_device_node
            result.swa_branch_inserted = False  # or the chunk's later windows would be freed now
        return result

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        if req.finished() and (tracked := self._tracked.pop(req.rid, None)):
            if req.already_computed:  # an abort leaves its last chunk out of the tree
                self._count(tracked, req, req.already_computed)
            stop = _STOPS.get(type(req.finished_reason).__name__, "stop")
            units = _units(req.origin_input_ids + req.output_ids)
            self._finish(tracked, units, stop_reason(self.boundaries, stop, req.output_ids))

    def _checkpoint_into_tree(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        tracked = self._inserting = self._tracked.get(req.rid)
        if tracked is None:
            super()._checkpoint_into_tree(req, up_to=up_to, **kwargs)
            return
        asked, original = len(req.origin_input_ids), super()._checkpoint_into_tree
        self._count(tracked, req, up_to)
        try:
            if not self._states:  # a chunk's windows are all still there: insert up to each in turn
                for position in tracked.captures:
                    if req.kv.cache_protected_len < position < up_to:
                        req.swa_branching_seqlen = position
                        original(req, up_to=up_to, **kwargs)
                req.swa_branching_seqlen = None
            elif up_to == asked:  # SGLang keeps a state in mid-request only at a branch
                req.mamba_branching_seqlen = req.kv.mamba_last_track_seqlen
            original(req, up_to=up_to, **kwargs)
        finally:
            self._inserting = None
        if self._states:
            req.mamba_branching_seqlen = _following(tracked, up_to)

    def _evict_device_next_node(self, component_type: Any, tracker: Any) -> Any:
        self._victims.point_at_next(component_type, tracker)
        return super()._evict_device_next_node(component_type, tracker)

    def _count(self, tracked: _RequestState, req: Any, computed: int) -> None:
        asked = len(req.origin_input_ids)
        if tracked.allocation.reuse is None:
            restored, loss = explain_hit(self, req, tracked.matched, tracked.prefetches)
            self._external.record_hit(tracked.allocation, asked, restored, loss)
            tracked.prefetches.clear()
        self._external.record_progress(tracked.allocation, min(computed, asked))

    def _running_nodes(self) -> set[int]:
        return {node for tracked in self._tracked.values() for node in tracked.nodes.values()}

    def _arrive(self, req: Any) -> _RequestState:
        for rid, left in list(self._tracked.items()):
            if rid == req.rid or (old := left.request()) is None or old.finished():
                self._finish(self._tracked.pop(rid), left.allocation.tokens.ids[:-1], "cancelled")
        units = _units(req.origin_input_ids)
        marks = self.boundaries.marks(units) if self.boundaries and self._hybrid else ()
        marks = tuple(
            mark._replace(position=mark.position // self._grid * self._grid) for mark in marks
        )
        salt = repr((req.extra_key, req.cache_salt))
        allocation = self._external.add_request(units, marks, salt, req.session_id or "")
        self._tracked[req.rid] = tracked = _RequestState(allocation, weakref.ref(req))
        return tracked

    def _finish(self, tracked: _RequestState, units: Units, stop: str) -> None:
        nodes = tracked.nodes.items()
        points = {
            at: [node] for at, node in nodes if at <= len(units) and self._victims.resumes(node)
        }
        self._external.finish_request(tracked.allocation, units, points, None, stop)
        self._external.spare.clear()  # any node that is not kept is spare


def _following(tracked: _RequestState, position: int) -> int | None:
    index = bisect_right(tracked.captures, position)
    return tracked.captures[index] if index < len(tracked.captures) else None


def _units(ids: Any) -> Units:
    return np.asarray(ids).astype(np.int32)
