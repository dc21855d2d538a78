"""warmturn's order of eviction, for the CPU tier of vLLM's offloading connector."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vllm.v1.kv_offload.cpu.policies.lru import LRUCachePolicy

from warmturn.cache import ExternalCacheManager
from warmturn.integrations.plugin import require
from warmturn.integrations.vllm.scheduler import units_of


class CachePolicy(LRUCachePolicy):  # type: ignore[misc]
    """vLLM's own policy tracks the chunks, and chooses when warmturn has no victim to offer."""

    def __init__(self, cache_capacity: int) -> None:
        super().__init__(cache_capacity)
        require(self, {"_evictable": None, "chunks": None})
        finished = "key_groups insertion_only_keys reused_keys req_context"
        require(LRUCachePolicy, {"evict": "n protected", "on_request_finished": finished})
        self._external: ExternalCacheManager | None = (
            None  # the groups are known only from a request
        )
        self._unit = 0  # tokens
        self._windows: dict[int, int] = {}  # by group: the tokens that a snapshot spans, or 0
        # The external cache learns of a request when it ends. Till then, these are its keys.
        self._running: dict[bytes, str] = {}  # the id of the latest request to use each

    def insert(self, key: bytes, chunk: Any, req_context: Any) -> None:
        super().insert(key, chunk, req_context)
        self._running[key] = req_context.req_id

    def remove(self, key: Any) -> None:
        super().remove(key)
        self._running.pop(key, None)

    def on_request_access(self, keys: Iterable[bytes], req_context: Any) -> None:
        keys = list(keys)
        super().on_request_access(keys, req_context)
        self._running.update((key, req_context.req_id) for key in keys if key in self.chunks)

    def on_request_finished(
        self, key_groups: Any, insertion_only_keys: Any, reused_keys: Any, req_context: Any
    ) -> None:
        super().on_request_finished(key_groups, insertion_only_keys, reused_keys, req_context)
        external, unit = self._external or self._learn(req_context), self._unit
        # By the unit in which they end. A key inside a unit belongs to a prompt's own snapshot.
        kv: dict[int, list[bytes]] = defaultdict(list)
        others: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
        hashes: dict[int, bytes] = {}
        for key, end in req_context._offload_key_positions.items():
            if self._running.get(key) == req_context.req_id:
                del self._running[key]
            position = -(-end // unit)
            if not end % unit:
                hashes[position] = key[:-4]
            if key in self.chunks:
                if span := self._windows[int.from_bytes(key[-4:], "big")]:
                    others[position].append((span, key))
                else:
                    kv[position].append(key)
        units = units_of([hashes[position] for position in sorted(hashes)])
        asked = min(len(units), max(0, req_context.num_prompt_tokens - 1) // unit)
        gaps = (at for at in range(len(units)) if at + 1 not in kv and 0 in self._windows.values())
        reach = next(gaps, len(units))
        points: dict[int, Sequence[bytes]] = {min(asked, reach): [], reach: []}
        if any(self._windows.values()):
            points = dict(self._points(others, reach))
        if reach == len(units) and (tail := others.get(reach + 1)):
            points[reach] = [*points.get(reach, ()), *kv[reach + 1], *(key for _, key in tail)]

        def kv_keys(start: int, end: int) -> Iterator[tuple[int, bytes]]:
            return ((at, key) for at in range(start + 1, end + 1) for key in kv.get(at, ()))

        external.finish_request(external.add_request(units[:asked]), units, points, kv_keys, "stop")
        external.offer_as_spare(
            key for keys in key_groups for key in reversed(keys) if key in self.chunks
        )

    def evict(self, n: int, protected: set[bytes]) -> list[tuple[bytes, Any]] | None:
        if len(self._evictable) - sum(key in self._evictable for key in protected) < n:
            return None
        evicted: list[Any] = []
        busy, external = [], self._external
        while external and len(evicted) < n and (external.spare or external.evict()):
            if (key := next(iter(external.spare), None)) is not None:
                del external.spare[key]
                if key in self._running:
                    continue  # it is claimed or made spare again when its request ends
                if key in self._evictable and key not in protected and not self._evictable[key]:
                    evicted.append((key, self.chunks[key]))
                    self.remove(key)
                elif key in self.chunks:
                    busy.append(key)
        if external:
            external.offer_as_spare(busy)
        for key, chunk in super().evict(n - len(evicted), protected):
            self._running.pop(key, None)
            evicted.append((key, chunk))
        return evicted

    def clear(self) -> None:
        super().clear()
        self._running.clear()
        self._external = None

    def _learn(self, context: Any) -> ExternalCacheManager:
        require(context, {"_scheduler": None, "_offload_key_positions": None})
        groups = context._scheduler.config.kv_group_configs
        self._unit = max(group.tokens_per_chunk for group in groups)
        chunks = [group.sliding_window_size_in_chunks or 0 for group in groups]
        pairs = list(zip(groups, chunks, strict=True))
        self._windows = {group.group_idx: count * group.tokens_per_chunk for group, count in pairs}
        kv = sum(self._unit / group.tokens_per_chunk for group, count in pairs if not count)
        self._external = ExternalCacheManager(self._unit, kv, sum(chunks))
        return self._external

    def _points(
        self, others: dict[int, list[tuple[int, bytes]]], reach: int
    ) -> Iterator[tuple[int, Sequence[bytes]]]:
        """The positions at which every group with a snapshot has a chunk, and those snapshots."""
        spans = [span for span in self._windows.values() if span]
        depth = -(-max(spans) // self._unit)
        for position, found in others.items():
            if position <= reach and len({key[-4:] for _, key in found}) == len(spans):
                backs = ((back, others.get(position - back, ())) for back in range(depth))
                yield (
                    position,
                    [key for back, keys in backs for span, key in keys if back * self._unit < span],
                )
