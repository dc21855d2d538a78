"""Works out which tiers a hit in SGLang came from, and how much of it faults in them have lost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sglang.srt.mem_cache.hicache_storage import PoolName

from warmturn.core.request import Cause, Loss
from warmturn.integrations.sglang.storage import Storage
from warmturn.store.keyed.outcomes import ValueOutcome, loss_beyond


class Prefetch(NamedTuple):
    """One of HiCache's copies from its storage backend to host RAM."""

    operation: Any
    start: int  # the position in the prompt of its first page


def explain_hit(
    cache: Any, req: Any, matched: tuple[int, int], prefetches: Sequence[Prefetch]
) -> tuple[dict[str, int], Loss | None]:
    """Return the tokens of a request's hit by tier, and what was lost to a slow or damaged tier.

    Call this after the request's first chunk has run, since only then has SGLang split the hit
    between device, host and storage. A decode server runs no prefill and never makes that split.
    There `matched` is used instead: the tokens that matched on the device and on the host.
    """
    if not req._cache_breakdown_computed:
        on_device, on_host = matched
        return {"device": on_device, "host": on_host}, None
    restored = Counter(device=req.cached_tokens_device, host=req.cached_tokens_host)
    from_storage = req.cached_tokens_storage
    hit = restored.total() + from_storage
    if not (from_storage or prefetches):
        return dict(restored), None

    kv_outcomes = dict(_page_outcomes(cache, prefetches, str(PoolName.KV)))
    storage_start = hit - from_storage if req.storage_hit_start is None else req.storage_hit_start
    storage_end = storage_start + from_storage
    # A page has no outcome if the storage backend is not warmturn's.
    default_tier = "disk" if cache.cache_controller.storage_backend_type == "file" else "remote"
    for start in range(storage_start, storage_end, cache.page_size):
        outcome = kv_outcomes.get(start + cache.page_size)
        tier = outcome.tier if outcome else default_tier
        restored[tier] += min(cache.page_size, storage_end - start)

    outcomes = list(kv_outcomes.items())
    for pool in _other_pools(prefetches):
        outcomes += _page_outcomes(cache, prefetches, pool)
    loss = loss_beyond(hit, outcomes) or _loss_to_abandoned_prefetch(cache, prefetches, hit)
    return dict(restored), loss


def _other_pools(prefetches: Sequence[Prefetch]) -> set[str]:
    """Return the names of the host pools that these prefetches filled besides full KV's."""
    pools = set()
    for prefetch in prefetches:
        for transfer in prefetch.operation.pool_transfers or ():
            pools.add(str(transfer.name))
    return pools


def _page_outcomes(
    cache: Any, prefetches: Sequence[Prefetch], pool: str
) -> Iterator[tuple[int, ValueOutcome | None]]:
    """Yield the end position and the outcome of each page that warmturn's storage was asked for."""
    storage = cache.cache_controller.storage_backend
    if not isinstance(storage, Storage):
        return
    for operation, start in prefetches:
        outcomes = storage.outcomes(pool, operation.all_hash_values or ())
        for page_count, outcome in enumerate(outcomes, 1):
            yield start + page_count * cache.page_size, outcome


def _loss_to_abandoned_prefetch(
    cache: Any, prefetches: Sequence[Prefetch], hit: int
) -> Loss | None:
    """Return what was lost because SGLang stopped waiting for a prefetch, or found it too short."""
    end = 0
    for operation, start in prefetches:
        tokens_found = getattr(operation, "storage_hit_count", 0)
        stopped_waiting = operation.deadline_expired or cache.prefetch_stop_policy == "best_effort"
        if tokens_found and (stopped_waiting or tokens_found < cache.prefetch_threshold):
            end = max(end, operation.storage_start + tokens_found)
        elif operation.deadline_expired:
            # Even the lookup was not answered in time, so all that it asked for counts as lost.
            end = max(end, start + operation.stats_requested_tokens)
    return Loss(end, Cause.SLOW_TIER) if end > hit else None
