"""Brings each layer's KV to the ranks that do not own it, for one step's prefills."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warmturn.core.layer_split import SCRATCH_BUFFERS
from warmturn.core.spec import Part, StateClass
from warmturn.core.step import Span
from warmturn.models.layer_split.division import RowExchange
from warmturn.models.layer_split.scratch import PageMap, Scratch
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory, PartKey
from warmturn.ops.narrow import write_rows
from warmturn.ops.ranks import Group
from warmturn.ops.reference.paging import AttentionConfig, plan_writes

# The bytes that each group has broadcast, from any of its ranks, and that the ledger does not have
# yet. A draft model has its target's group, so it adds to the same count.
SENT: WeakKeyDictionary[Group, Counter[StateClass]] = WeakKeyDictionary()


class Read(NamedTuple):
    """One layer's attention, in the order of a forward pass."""

    layer: int  # whose KV it reads
    owner: int
    buffer: int
    is_held: bool  # whether an earlier layer that shares this KV has left it in the buffer


def plan_reads(layers: Sequence[int], owners: Mapping[int, int]) -> list[Read]:
    """Choose a buffer for each attention, given the layer whose KV each one reads."""
    held: list[int | None] = [None] * SCRATCH_BUFFERS
    reads = []
    buffer = -1
    for layer in layers:
        is_held = layer in held
        buffer = held.index(layer) if is_held else (buffer + 1) % SCRATCH_BUFFERS
        held[buffer] = layer
        reads.append(Read(layer, owners[layer], buffer, is_held))
    return reads


class Histories:
    """Owns one pass's broadcasts of KV. Each begins as the attention before its own does."""

    def __init__(
        self,
        whole: Batch,
        prefills: Sequence[Span],
        pieces: Sequence[Span],
        scratch: Scratch,
        reads: Sequence[Read],
        group: Group,
    ) -> None:
        """`prefills` are the spans of `whole` whose history to send, and `pieces` this rank's."""
        self._whole = whole
        self._scratch = scratch
        self._reads = reads
        self._group = group
        self._next = 0  # among the reads
        self._sent = SENT.setdefault(group, Counter())
        page_tokens = whole.memory.page_tokens
        self._maps = {kind: PageMap(prefills, kind, page_tokens) for kind in scratch.kinds}
        # For each buffer: a batch to write the step's KV with, and one to attend with.
        memories = scratch.memories(page_tokens)
        writer = Batch(self._in_scratch(whole.spans), memories[0], whole.device)
        reader = Batch(self._in_scratch(pieces), memories[0], whole.device)
        self._writers = [in_memory(writer, memory) for memory in memories]
        self._readers = [in_memory(reader, memory) for memory in memories]
        self._pool_reader = Batch(pieces, whole.memory, whole.device)
        self._start_next()

    def arrive(self, layer: int, new_kv: Sequence[Tensor], rows: RowExchange) -> None:
        """Complete a layer's KV, given this rank's rows of it."""
        read = self._advance(layer)
        if not read.is_held:
            gathered = rows.gather_together(new_kv)
            self._scratch.buffers[read.buffer].wait()
            _store(self._writer(read), self._scratch.parts[layer], gathered)

    def await_part(self, part: PartKey) -> Batch:
        """Wait for the history of one part, and return the batch with which to store its new rows.

        The layer's other parts go on arriving. So sparse attention's indexer works meanwhile.
        """
        layer, name = part
        if self._next == 0 or self._reads[self._next - 1].layer != layer:
            self._advance(layer)
        read = self._current(layer)
        self._scratch.buffers[read.buffer].wait_for(name)
        return self._writer(read)

    def reader(self, layer: int) -> Batch:
        """Return this rank's pieces in the memory with the layer's KV: the pool, or the scratch."""
        read = self._current(layer)
        return self._pool_reader if read.owner == self._group.rank else self._readers[read.buffer]

    def _writer(self, read: Read) -> Batch:
        return self._whole if read.owner == self._group.rank else self._writers[read.buffer]

    def _advance(self, layer: int) -> Read:
        """Go on to a layer's attention, and start the broadcast of the next layer's KV."""
        self._next += 1
        self._start_next()
        return self._current(layer)

    def _current(self, layer: int) -> Read:
        read = self._reads[self._next - 1]
        assert read.layer == layer, f"attention read layer {layer} in place of {read.layer}"
        return read

    def _start_next(self) -> None:
        if self._next == len(self._reads):
            return
        read = self._reads[self._next]
        parts = self._scratch.parts[read.layer]
        history = self._maps[parts[0].kind].history
        if read.is_held or not len(history):
            return
        buffer = self._scratch.buffers[read.buffer]
        buffer.wait()  # a pass that stopped early may have left a broadcast running
        memory = self._whole.memory
        planes = self._scratch.planes(read.buffer, read.layer, memory.page_tokens)
        for part, plane in zip(parts, planes, strict=True):
            rows = plane[: len(history) * memory.page_tokens]
            if read.owner == self._group.rank:
                key = (part.layer, part.name)
                pages = self._whole.indices(history[:, memory.columns[key]])
                _copy_pages(memory.tensors[key], pages, rows)
            buffer.expect(part.name, self._group.start_broadcast(rows, read.owner))
            self._sent[part.kind] += rows.nbytes

    def _in_scratch(self, spans: Sequence[Span]) -> Sequence[Span]:
        for pages in self._maps.values():
            spans = [pages.moved(span) for span in spans]
        return spans


def in_memory(batch: Batch, memory: Memory) -> Batch:
    """Return the batch in a memory with the same pages. The two share their operators' plans."""
    moved = copy.copy(batch)
    moved.memory = memory
    return moved


def _store(batch: Batch, parts: Sequence[Part], new_kv: Sequence[Tensor]) -> None:
    """Write a layer's new keys and values, or its new latents, as its attention would."""
    keys = [(part.layer, part.name) for part in parts]
    columns = (batch.memory.columns[keys[0]], batch.memory.columns[keys[-1]])
    # A plan of writes asks only whether there is a window, and nothing about the queries.
    window = int(parts[0].kind is StateClass.WINDOW)
    writes = batch.shared(plan_writes, AttentionConfig(window, columns, 1, torch.float32))
    for key, targets, new in zip(keys, (writes.keys, writes.values), new_kv, strict=False):
        write_rows(batch.memory.tensors[key], targets, new[writes.source])


def _copy_pages(pool: Tensor, pages: Tensor, target: Tensor) -> None:
    """Copy some pages of a pool, with any scales, to the rows of bytes in `target`."""
    pool_bytes = pool.view(torch.uint8)
    source = pool_bytes.as_strided((len(pool), target.shape[1]), (pool_bytes.stride(0), 1))
    # A GPU copies one element in each thread, so wide elements are much faster.
    sizes = (source.shape[1], source.stride(0), int(source.storage_offset()))
    if not any(size % torch.int64.itemsize for size in sizes):
        source, target = source.view(torch.int64), target.view(torch.int64)
    by_page = target.unflatten(0, (len(pages), -1))
    torch.index_select(source.unflatten(0, (-1, by_page.shape[1])), 0, pages, out=by_page)
