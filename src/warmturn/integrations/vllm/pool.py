"""vLLM's pool of device blocks: which keys make a resume point, and which blocks go first."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

from warmturn.cache import ExternalCacheManager
from warmturn.errors import ConfigError
from warmturn.integrations.plugin import require

Hashes = Sequence[bytes]


class Groups:
    """A key is a block's hash and its group's number. Positions count hashes."""

    def __init__(self, managers: Sequence[Any], unit: int) -> None:
        self.unit = unit
        # Each group's number, the hashes in one of its blocks, and a snapshot's blocks.
        self.full: list[tuple[bytes, int, int]] = []
        self.snapshot_groups: list[tuple[bytes, int, int]] = []
        for manager in managers:
            group = manager.kv_cache_group_id.to_bytes(4, "big"), manager.block_size // unit
            if not manager.prefix_cacheable(manager.manager_config):
                continue
            if isinstance(manager, FullAttentionManager):
                self.full.append((*group, 0))
            elif isinstance(manager, MambaManager):
                self.snapshot_groups.append((*group, 1))
            elif isinstance(manager, SlidingWindowManager):
                window = manager.manager_config.params.sliding_window
                self.snapshot_groups.append((*group, -(-(window - 1) // manager.block_size)))
            else:
                raise ConfigError(f"warmturn's scheduler does not know {type(manager).__name__}")

    def new_cache(self) -> ExternalCacheManager:
        """All blocks of a pool are of one size."""
        kv = sum(1 / stride for _, stride, _ in self.full)
        return ExternalCacheManager(
            self.unit, kv, sum(blocks for _, _, blocks in self.snapshot_groups)
        )

    def kv(self, hashes: Hashes, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        for group, stride, _ in self.full:
            for position in range((start // stride + 1) * stride, end + 1, stride):
                yield position, hashes[position - 1] + group

    def snapshot(self, hashes: Hashes, position: int) -> list[bytes]:
        """A block that is partly filled has a key of its own, and counts as part of a snapshot."""
        last = hashes[position - 1]
        keys = [last + group for group, stride, _ in self.full if position % stride]
        for group, stride, blocks in self.snapshot_groups:
            keys.append(last + group)
            before = (position - 1) // stride
            ends = range(max(1, before - blocks + 2), before + 1)
            keys += (hashes[end * stride - 1] + group for end in ends)
        return keys


class Order:
    """Reorders the pool's queue of free blocks. A block in use is not in it, so it is safe."""

    def __init__(
        self,
        pool: Any,
        groups: Groups,
        external: ExternalCacheManager,
        is_live: Callable[[Any], bool],
    ) -> None:
        require(pool, {"get_new_blocks": "num_blocks", "deprioritize_blocks": "blocks"})
        require(pool, {"cached_block_hashes_by_block": None})
        require(pool.free_block_queue, {"_cached_head": None, "fake_free_list_head": None})
        self._pool, self._queue = pool, pool.free_block_queue
        self._external, self._is_live = external, is_live
        self._snapshot_groups = {group for group, _, _ in groups.snapshot_groups}
        self.block_of = pool.cached_block_hash_to_block.get_one_block
        self._take, pool.get_new_blocks = pool.get_new_blocks, self._new_blocks

    def _new_blocks(self, num_blocks: int) -> Any:
        # The queue begins with blocks that are empty or given up, as far as `_cached_head`.
        short, queue = num_blocks, self._queue
        block, valued = queue.fake_free_list_head.next_free_block, queue._cached_head
        while short and valued is not None and block is not valued:
            short, block = short - 1, block.next_free_block
        if short and valued is not None:
            self._give_up(short)
        return self._take(num_blocks)

    def _give_up(self, count: int) -> None:
        """Blocks are given up many at a time. They still hit until they are reused."""
        spare = self._external.spare
        while count > 0:
            if spare:
                blocks = list(map(self.block_of, spare))
                spare.clear()
            elif not (blocks := self._stray()) and not self._external.evict():
                return
            blocks = [b for b in blocks if b and not b.ref_cnt and not self._is_wanted(b)]
            self._pool.deprioritize_blocks(blocks)
            count -= len(blocks)

    def _stray(self) -> list[Any]:
        """Return the oldest cached block if no point knows it, or it would never be evicted."""
        if (block := self._queue._cached_head) is None:
            return []
        if not (self._is_kept(block) or self._is_live(block)):
            return [block]
        self._queue.remove(block)
        self._queue.append(block)
        return []

    def _is_wanted(self, block: Any) -> bool:
        """A running request holds its full KV. Its snapshots are free blocks until it ends."""
        if self._is_kept(block):
            return True
        in_snapshot = block.block_hash and block.block_hash[-4:] in self._snapshot_groups
        return bool(in_snapshot) and self._is_live(block)

    def _is_kept(self, block: Any) -> bool:
        kept, more = self._external.claimed, self._pool.cached_block_hashes_by_block
        others = more.get(block.block_id)
        return block.block_hash in kept or bool(others and not kept.keys().isdisjoint(others))
