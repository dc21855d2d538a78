"""warmturn's disk and remote tiers, as a storage back end of SGLang's HiCache."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.runtime_context import get_model

from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.integrations.plugin import require
from warmturn.integrations.sglang.loading import engine_loading
from warmturn.integrations.sglang.ranks import own_rank
from warmturn.store.keyed.outcomes import Outcome
from warmturn.store.keyed.store import Item, KeyedStore

_KV = str(PoolName.KV)
_KINDS = {str(PoolName.SWA): StateClass.WINDOW, str(PoolName.MAMBA): StateClass.RECURRENT}


class Storage(HiCacheStorage):  # type: ignore[misc]
    """A value is one page of one host pool. HiCache calls from threads of its own."""

    def __init__(self, storage_config: Any, kwargs: Any = None) -> None:
        batch = dict.fromkeys(("batch_get_v2", "batch_set_v2"), "transfers extra_info")
        require(HiCacheStorage, batch | {"batch_exists_v2": "keys pool_transfers extra_info"})
        it, self._options = storage_config, storage_config.extra_config or {}
        if self._options.get("interface_v1") or it.should_split_heads:
            raise ConfigError("warmturn's storage takes neither interface_v1 nor tp_lcm_size")
        ranks = it.pp_rank, it.pp_size, it.attn_cp_rank, it.attn_cp_size
        self._rank = f"{it.tp_rank}/{it.tp_size}"
        # Ranks with the same full KV share it. Their other pools always differ.
        self._kv_rank = "" if it.is_rank_replicated else self._rank
        # `model_name` is the served name, with the KV's logical type and format after it.
        model, rank = get_model(), own_rank()
        variant = it.model_name, model.revision, model.quantization, model.json_model_override_args
        writer = rank - it.tp_rank if it.is_rank_replicated else None
        layout = "sglang", ranks, variant
        self.shelf = KeyedStore(
            model.model_path, layout, self._options, rank, writer, engine_loading()
        )
        self._pools: dict[str, _Pool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._pools[_KV] = _Pool(mem_pool_host, _KV, self._kv_rank)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)
        own = name in _KINDS or self._kv_rank
        self._pools[name] = _Pool(host_pool, name, self._rank if own else "")

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _leading(self.shelf.has(self._pools[_KV].items(keys)))

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self._read(self._pools[_KV], key, target_location)

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> Any:
        targets = target_locations or [None] * len(keys)
        return [self.get(key, target) for key, target in zip(keys, targets, strict=True)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return all(self.shelf.write(self._pools[_KV].items(keys), [*map(_bytes, values)]))

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """The prefixes, in pages, at which every pool has what a resume needs."""
        pages = self.batch_exists(keys)
        hits, ends = {PoolName.KV: pages} if pages else {}, set(range(1, pages + 1))
        for transfer in pool_transfers or ():
            found = self.shelf.has(self._pools[str(transfer.name)].items(keys[:pages]))
            own = set(_ends(transfer, found))
            if own:
                hits[transfer.name] = max(own)
            ends &= own
        return PoolTransferResult(max(ends, default=0), hits, sorted(ends))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        results = {}
        for transfer in transfers:
            pool = self._pools[str(transfer.name)]
            results[transfer.name] = done = [False] * len(transfer.keys or ())
            for number, (key, offset) in enumerate(pool.places(transfer)):
                if (page := self._read(pool, key, None)) is not None:
                    pool.host.set_from_flat_data_page(offset, page)
                    done[number] = True
        return results

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        results = {}
        for transfer in transfers:
            pool = self._pools[str(transfer.name)]
            places = pool.places(transfer)
            pages = [_bytes(pool.host.get_data_page(at, flat=True)) for _, at in places]
            written = self.shelf.write(pool.items([key for key, _ in places]), pages)
            results[transfer.name] = written or [False] * len(transfer.keys or ())
        return results

    def outcomes(self, pool: str, keys: Sequence[str]) -> list[Outcome | None]:
        """Which tier had each page when it was last asked for, or why none did."""
        return [self.shelf.outcome(item) for item in self._pools[pool].items(keys)]

    def clear(self) -> None:
        self.shelf.clear()

    def close(self) -> None:
        self.shelf.close()

    def _read(self, pool: "_Pool", key: str, page: Any) -> Any:
        page = pool.host.get_dummy_flat_data_page() if page is None else page
        return page if self.shelf.read(pool.items([key])[0], _bytes(page)) else None


class _Pool:
    def __init__(self, host: Any, name: str, rank: str) -> None:
        self.host, self._name, self._rank = host, name, rank

    @cached_property
    def _form(self) -> tuple[bytes, int]:
        """All that decides a page's bytes, and their number."""
        page, host = self.host.get_dummy_flat_data_page(), self.host
        tag = getattr(host, "storage_format_tag", None)
        form = self._name, self._rank, page.dtype, tag, host.layout, l3_page_span(host)
        return repr(form).encode(), page.nbytes

    def items(self, keys: Sequence[str]) -> list[Item]:
        (form, size), kind = self._form, _KINDS.get(self._name, StateClass.FULL)
        return [Item(form + key.encode(), kind, size) for key in keys]

    def places(self, transfer: Any) -> list[tuple[str, int]]:
        """Each key with its page's offset, or nothing if the two do not pair up."""
        keys, indices, span = transfer.keys or [], transfer.host_indices, l3_page_span(self.host)
        if indices is None or len(indices) != len(keys) * span:
            return []
        return list(zip(keys, indices[::span].tolist(), strict=True))


def _bytes(page: Any) -> Any:
    return page.contiguous().view(-1).view(torch.uint8).numpy()


def _leading(found: Sequence[bool]) -> int:
    return next((index for index, there in enumerate(found) if not there), len(found))


def _ends(transfer: Any, found: list[bool]) -> Iterator[int]:
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        needed, run = len(transfer.keys or "."), 0
        for end, there in enumerate(found, 1):
            run = (run + 1) * there
            if run >= min(needed, end):
                yield end
    else:
        step = transfer.block_pages if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
        yield from range(step, step * _leading(found[step - 1 :: step]) + 1, step)
