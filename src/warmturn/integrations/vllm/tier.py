"""warmturn's disk and remote tiers, below the CPU tier of vLLM's offloading connector."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import LookupResult, Medium
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.integrations.plugin import require
from warmturn.integrations.vllm.hits import notes_of
from warmturn.integrations.vllm.loading import engine_loading
from warmturn.store.keyed.store import OPTIONS, Item, KeyedStore

_READERS, _WRITERS = 4, 2


class _Lookups(AsyncLookupManager):  # type: ignore[misc]
    def __init__(self, tier: "SecondaryTier") -> None:
        super().__init__(tier.tier_type)
        self._tier = tier

    def batch_lookup(self, keys: list[bytes], req_context: Any) -> list[bool]:
        return self._tier.shelf.has(self._tier.items(keys, req_context))


class SecondaryTier(SecondaryTierManager):  # type: ignore[misc]
    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: Any = None,
        access_mode: str = "readwrite",
        **options: Any,
    ) -> None:
        require(AsyncLookupManager, {"batch_lookup": "keys req_context", "mark_miss": "keys"})
        if unknown := options.keys() - {*OPTIONS}:
            raise ConfigError(
                f"{min(unknown)} is not one of the tier's options: {', '.join(OPTIONS)}"
            )
        given = offloading_spec, primary_kv_view, tier_type, backpressure_detector, access_mode
        super().__init__(*given)
        config, size = offloading_spec.config, self.block_size_bytes
        self._chunks = np.asarray(primary_kv_view).view(np.uint8)
        self._kinds = {group.group_id: _kind(group) for group in config.groups}
        parallel = config.parallel
        layout = (
            ("vllm", config.model.dtype, config.groups, config.cache, size),
            (parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size),
            (config.replicated_layout, config.canonical_layout, config.kv_cache_layout),
        )
        rank = parallel.data_parallel_rank_local or 0
        self.shelf = KeyedStore(config.model.name, layout, options, rank, loading=engine_loading())
        self._lookups = _Lookups(self)
        self._readers = ThreadPoolExecutor(_READERS, "warmturn-read")
        self._writers = ThreadPoolExecutor(_WRITERS, "warmturn-write")
        self._jobs: dict[int, tuple[Any, bool, list[Future[list[bool]]]]] = {}

    def items(self, keys: Iterable[bytes], req_context: Any = None) -> list[Item]:
        kinds, size = self._kinds, self.block_size_bytes
        adapter = notes_of(req_context).adapter if req_context else None
        return [Item(key, kinds[int.from_bytes(key[-4:], "big")], size, adapter) for key in keys]

    def on_new_request(self, req_context: Any) -> Any:
        # vLLM's hashes cover an adapter's name and path, but not its weights.
        if lora := getattr(getattr(req_context, "_request_tokens", None), "lora_request", None):
            notes_of(req_context).adapter = lora.lora_path
        return super().on_new_request(req_context)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        found = self._lookups.lookup(key, req_context)
        notes_of(req_context).asked[self].add(key)
        return {None: LookupResult.RETRY, True: LookupResult.HIT, False: LookupResult.MISS}[found]

    def submit_store(self, job_metadata: Any) -> None:
        job = job_metadata
        values = [self._chunks[chunk].reshape(-1) for chunk in job.chunk_ids]
        future = self._writers.submit(
            self.shelf.write, self.items(job.keys, job.req_context), values
        )
        self._jobs[job.job_id] = job, False, [future]

    def submit_load(self, job_metadata: Any) -> None:
        def read(item: Item, chunk: int) -> list[bool]:
            return [self.shelf.read(item, self._chunks[chunk].reshape(-1))]

        job = job_metadata
        pairs = zip(self.items(job.keys, job.req_context), job.chunk_ids, strict=True)
        self._jobs[job.job_id] = job, True, [self._readers.submit(read, *pair) for pair in pairs]

    def get_finished_jobs(self) -> list[Any]:
        results = []
        for job, loads, futures in list(self._jobs.values()):
            if not all(future.done() for future in reversed(futures)):
                continue
            del self._jobs[job.job_id]
            broken = any(future.exception() for future in futures)
            done = [False] * len(job.keys) if broken else [ok for f in futures for ok in f.result()]
            good = [key for key, ok in zip(job.keys, done, strict=True) if ok]
            if loads:
                self._lookups.mark_miss({*job.keys} - {*good})
            else:
                self._lookups.mark_present(good)
            partial = good if loads and not all(done) else None
            seconds, size = time.monotonic() - job.submit_time, len(good) * self.block_size_bytes
            results.append(JobResult(job.job_id, all(done), partial, seconds, size))
        return results

    def has_pending_work(self) -> bool:
        return bool(self._jobs)

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)

    def drain_jobs(self) -> None:
        wait([future for _, _, futures in self._jobs.values() for future in futures])

    def shutdown(self) -> None:
        self._lookups.shutdown()
        self._readers.shutdown()
        self._writers.shutdown()
        self._chunks = self._chunks[:0].copy()  # vLLM unmaps the memory next
        self.shelf.close()


def _kind(group: Any) -> StateClass:
    """vLLM describes recurrent state as a window of one chunk. The class only labels counters."""
    chunks = group.sliding_window_size_in_chunks
    return {None: StateClass.FULL, 1: StateClass.RECURRENT}.get(chunks, StateClass.WINDOW)
