"""vLLM's scheduler, with warmturn's placement of snapshots and order of eviction."""

import os
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import RequestStatus

from warmturn.cache import Allocation, Units
from warmturn.core.request import Mark
from warmturn.errors import ConfigError
from warmturn.integrations.plugin import load_boundaries, require, stop_reason
from warmturn.integrations.vllm.hits import explain_hit
from warmturn.integrations.vllm.pool import Groups, Hashes, Order
from warmturn.telemetry.exporter import HitExporter

_SPLIT = "request num_new_tokens num_new_local_computed_tokens num_external_computed_tokens"
_CACHE = "request num_tokens retention_interval replay_boundaries"
_STOPS = {RequestStatus.FINISHED_STOPPED: "stop", RequestStatus.FINISHED_LENGTH_CAPPED: "length"}


@dataclass(slots=True)
class _RequestState:
    """Positions count tokens."""

    allocation: Allocation
    captures: list[int] | None = None  # planned once its hit is known
    states: set[int] = field(default_factory=set)  # where vLLM has cached recurrent state


def units_of(hashes: Hashes) -> Units:
    """Eight bytes of each hash, which implies the salt and all tokens before it."""
    data = np.frombuffer(b"".join(hashes), np.int64)
    return data[:: len(data) // len(hashes)] if hashes else data


class Scheduler(VllmScheduler):  # type: ignore[misc]
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "Scheduler":
        """vLLM picks its asynchronous scheduler only where no class is named."""
        overlaps = cls is Scheduler and vllm_config.scheduler_config.async_scheduling
        return object.__new__(_AsyncScheduler if overlaps else cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        require(VllmScheduler, {"_mamba_block_aligned_split": _SPLIT, "_free_blocks": "request"})
        require(VllmScheduler, {"_update_after_schedule": "scheduler_output"})
        if not vllm_config.cache_config.enable_prefix_caching:
            raise ConfigError("warmturn's scheduler needs --enable-prefix-caching")
        if vllm_config.diffusion_config is not None:
            raise ConfigError("diffusion models need vLLM's own scheduler")
        super().__init__(vllm_config, *args, **kwargs)
        managers = self.kv_cache_manager.coordinator.single_type_managers
        self._groups = Groups(managers, self.hash_block_size)
        self._external = self._groups.new_cache()
        pool = self.kv_cache_manager.block_pool
        self._order = Order(pool, self._groups, self._external, self._is_live)
        self._tracked: dict[str, _RequestState] = {}
        self._watch_snapshots(managers)
        self._watch_admissions()
        model = vllm_config.model_config
        self._boundaries = load_boundaries(
            None if model.skip_tokenizer_init else model.tokenizer,
            revision=model.tokenizer_revision,
            trust_remote_code=model.trust_remote_code,
        )
        self.ledger = self._external.ledger
        port = os.environ.get("WARMTURN_METRICS_PORT")
        rank = vllm_config.parallel_config.data_parallel_rank_local or 0
        self._exporter = HitExporter(self.ledger, port, rank)

    def add_request(self, request: Any) -> None:
        if request.request_id not in self.requests:
            ahead, marks = self.num_hash_lookahead_tokens, []
            if self._boundaries and self._groups.snapshot_groups and request.prompt_token_ids:
                # A block's hash may cover tokens after it, which a fork must share too.
                found = self._boundaries.marks(np.asarray(request.prompt_token_ids, np.int32))
                size = self.block_size
                marks = [Mark((at - ahead) // size * size, anchor) for at, anchor in found]
            reusable = max(0, request.num_prompt_tokens - 1 - ahead) // self.hash_block_size
            units, session = units_of(request.block_hashes[:reusable]), request.session_id or ""
            allocation = self._external.add_request(units, marks, request.cache_salt or "", session)
            self._tracked[request.request_id] = _RequestState(allocation)
        super().add_request(request)

    def shutdown(self) -> None:
        self._exporter.close()
        super().shutdown()

    def _mamba_block_aligned_split(
        self,
        request: Any,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """Recurrent state can be kept only where a chunk ends, so end one at the next capture."""
        hit = num_new_local_computed_tokens, num_external_computed_tokens
        count: int = super()._mamba_block_aligned_split(request, num_new_tokens, *hit)
        start = request.num_computed_tokens + sum(hit)
        captures = self._captures(request, start)
        following = bisect_right(captures, start)
        return min(count, captures[following] - start) if following < len(captures) else count

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        super()._update_after_schedule(scheduler_output)
        for request_id in scheduler_output.num_scheduled_tokens:
            if tracked := self._tracked.get(request_id):
                request = self.requests[request_id]
                done = min(request.num_computed_tokens, request.num_prompt_tokens)
                self._external.record_progress(tracked.allocation, done)

    def _free_blocks(self, request: Any) -> None:
        computed = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
        super()._free_blocks(request)
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return
        groups, unit, hashes = self._groups, self.hash_block_size, request.block_hashes
        end, kv = min(computed // unit, len(hashes)), partial(groups.kv, hashes)
        ends = request.num_prompt_tokens - 1, request.num_prompt_tokens, computed
        places = {*tracked.states, *(tracked.captures or ()), tracked.allocation.inserted * unit}
        places.update(at - at % self.block_size for at in (*ends, request.shared_prefix_boundary))
        if tracked.allocation.reuse:
            places.add(tracked.allocation.reuse.cached_tokens)
        points: dict[int, list[bytes]] = {}
        unused: list[bytes] = []
        for position in (at // unit for at in places if 0 < at // unit <= end):
            keys = groups.snapshot(hashes, position)
            if all(map(self._order.block_of, keys)):
                points[position] = keys
            else:
                unused += filter(self._order.block_of, keys)
        stop = _STOPS.get(request.status, "cancelled")
        stop = stop_reason(self._boundaries, stop, request.output_token_ids)
        self._external.finish_request(tracked.allocation, units_of(hashes), points, kv, stop)
        self._external.offer_as_spare(
            [*unused, *(key for _, key in kv(max(points, default=0), end))]
        )

    def _captures(self, request: Any, start: int) -> list[int]:
        """In ascending order. The prompt's end is left out: vLLM keeps that by itself."""
        if (tracked := self._tracked.get(request.request_id)) is None:
            return []
        if tracked.captures is not None:
            return tracked.captures
        planned = (
            self._external.plan_snapshots(tracked.allocation, start)[:-1]
            if self._groups.snapshot_groups
            else []
        )
        return sorted({at - at % self.block_size for at in planned})

    def _watch_snapshots(self, managers: list[Any]) -> None:
        def cache_blocks(
            original: Any, request: Any, *args: Any, replay_boundaries: Any, **kwargs: Any
        ) -> None:
            tracked = self._tracked.get(request.request_id)
            if tracked and tracked.captures:
                replay_boundaries = (*replay_boundaries, *tracked.captures)
            original(request, *args, replay_boundaries=replay_boundaries, **kwargs)

        def note_state(request_id: str, block: Any) -> None:
            """In place of vLLM's own note, by which it would evict a history's older states."""
            if (tracked := self._tracked.get(request_id)) and block.block_hash_num_tokens:
                tracked.states.add(block.block_hash_num_tokens)

        for manager in managers:
            require(manager, {"cache_blocks": _CACHE})
            if not isinstance(manager, FullAttentionManager):
                manager.cache_blocks = partial(cache_blocks, manager.cache_blocks)
            if isinstance(manager, MambaManager):
                require(manager, {"_record_tip": "request_id block"})
                manager._record_tip = note_state

    def _watch_admissions(self) -> None:
        allocate = self.kv_cache_manager.allocate_slots

        def allocate_slots(request: Any, *args: Any, **kwargs: Any) -> Any:
            tracked = self._tracked.get(request.request_id)
            if tracked is None or tracked.captures is not None:
                return allocate(request, *args, **kwargs)
            local = kwargs.get("num_new_computed_tokens", 0)
            hit = local + kwargs.get("num_external_computed_tokens", 0)
            tracked.captures = self._captures(request, hit)
            if (blocks := allocate(request, *args, **kwargs)) is None:
                tracked.captures = None
            else:
                restored, loss = explain_hit(self.connector, request.request_id, local, hit)
                self._external.record_hit(
                    tracked.allocation, request.num_prompt_tokens, restored, loss
                )
            return blocks

        self.kv_cache_manager.allocate_slots = allocate_slots

    def _is_live(self, block: Any) -> bool:
        """Whether a request that has not ended yet left this block behind."""
        if block.block_hash is None or not block.block_hash_num_tokens:
            return False
        index, wanted = (
            block.block_hash_num_tokens // self.hash_block_size - 1,
            block.block_hash[:-4],
        )
        return any(
            each.block_hashes[index : index + 1] == [wanted] for each in self.requests.values()
        )


class _AsyncScheduler(Scheduler, AsyncScheduler):  # type: ignore[misc]
    pass
