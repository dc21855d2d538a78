"""Which tier a hit in SGLang came from, and what the storage's faults cost it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sglang.srt.mem_cache.hicache_storage import PoolName

from warmturn.core.request import Cause, Loss
from warmturn.integrations.sglang.storage import Storage
from warmturn.store.keyed.outcomes import Outcome, loss_beyond


class Prefetch(NamedTuple):
    """HiCache's fetch from storage to the host, of the pages that follow `start` tokens."""

    operation: Any
    start: int


def explain_hit(
    cache: Any, req: Any, matched: tuple[int, int], prefetches: Sequence[Prefetch]
) -> tuple[dict[str, int], Loss | None]:
    """For a request whose first chunk has run, by which time SGLang has split its hit by level."""
    if not req._cache_breakdown_computed:  # a decode server runs no prefill
        return {"device": matched[0], "host": matched[1]}, None
    restored = Counter(device=req.cached_tokens_device, host=req.cached_tokens_host)
    stored = req.cached_tokens_storage
    hit = restored.total() + stored
    if not (stored or prefetches):
        return dict(restored), None

    pages = dict(_pages(cache, prefetches, str(PoolName.KV)))
    first = hit - stored if req.storage_hit_start is None else req.storage_hit_start
    other = "disk" if cache.cache_controller.storage_backend_type == "file" else "remote"
    for start in range(first, first + stored, cache.page_size):
        outcome = pages.get(start + cache.page_size)
        restored[outcome.tier if outcome else other] += min(cache.page_size, first + stored - start)

    transfers = [each for fetch in prefetches for each in fetch.operation.pool_transfers or ()]
    values = list(pages.items())
    for pool in {str(transfer.name) for transfer in transfers}:
        values += _pages(cache, prefetches, pool)
    return dict(restored), loss_beyond(hit, values) or _given_up(cache, prefetches, hit)


def _pages(
    cache: Any, prefetches: Sequence[Prefetch], pool: str
) -> Iterator[tuple[int, Outcome | None]]:
    """Where each page that was asked of warmturn's storage ends, and what became of it."""
    storage = cache.cache_controller.storage_backend
    if isinstance(storage, Storage):
        for operation, start in prefetches:
            outcomes = storage.outcomes(pool, operation.all_hash_values or ())
            for number, outcome in enumerate(outcomes, 1):
                yield start + number * cache.page_size, outcome


def _given_up(cache: Any, prefetches: Sequence[Prefetch], hit: int) -> Loss | None:
    """SGLang may stop waiting for a fetch, or find it too short to be worth its time."""
    end = 0
    for operation, start in prefetches:
        found = getattr(operation, "storage_hit_count", 0)
        impatient = operation.deadline_expired or cache.prefetch_stop_policy == "best_effort"
        if found and (impatient or found < cache.prefetch_threshold):
            end = max(end, operation.storage_start + found)
        elif operation.deadline_expired:  # not even the question was answered in time
            end = max(end, start + operation.stats_requested_tokens)
    return Loss(end, Cause.SLOW_TIER) if end > hit else None
