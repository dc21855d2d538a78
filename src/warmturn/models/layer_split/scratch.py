"""The buffers into which a rank receives other ranks' KV, and the pages of a step in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.core.layer_split import SCRATCH_BUFFERS, scratch_buffer_bytes, widest_layer
from warmturn.core.layout import ceil_div
from warmturn.core.spec import PageTable, Part, StateClass, StateSpec
from warmturn.core.step import Span
from warmturn.errors import ConfigError
from warmturn.ops.memory import Memory, PartKey
from warmturn.settings import format_size


class ScratchBuffer:
    """Holds one layer's KV at a time. It owns the broadcasts that are filling it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self._waits: dict[str, Callable[[], object]] = {}  # by the name of a part

    def planes(self, parts: Sequence[Part], rows: int) -> list[Tensor]:
        """Return the bytes of each of a layer's parts, as [rows, bytes of a token]."""
        sizes = [rows * part.nbytes for part in parts]
        return [plane.view(rows, -1) for plane in self._bytes[: sum(sizes)].split(sizes)]

    def expect(self, name: str, wait: Callable[[], object]) -> None:
        self._waits[name] = wait

    def wait_for(self, name: str) -> None:
        """Let one part's broadcast finish before later work. On a GPU the host does not wait."""
        if wait := self._waits.pop(name, None):
            wait()

    def wait(self) -> None:
        """Do `wait_for` for all its parts."""
        for name in list(self._waits):
            self.wait_for(name)


class Scratch:
    """Owns a rank's scratch buffers, and describes each to the operators as a `Memory`."""

    def __init__(self, spec: StateSpec, context: int, device: torch.device) -> None:
        """`spec` has all the layers."""
        self._size = scratch_buffer_bytes(spec, context)
        try:
            self.buffers = [ScratchBuffer(self._size, device) for _ in range(SCRATCH_BUFFERS)]
        except RuntimeError as error:
            raise ConfigError(
                f"layer_split needs {format_size(self.nbytes)} of scratch buffers on each rank for "
                f"a context of {context} tokens, and there is no room: lower max_context ({error})"
            ) from error
        self.parts: dict[int, list[Part]] = {}  # each attention layer's KV
        for part in spec.parts:
            if part.kind is not StateClass.RECURRENT:
                self.parts.setdefault(part.layer, []).append(part)
        self.kinds = {parts[0].kind for parts in self.parts.values()}
        self._token_bytes = {kind: widest_layer(spec, kind) for kind in self.kinds}
        self._memories: dict[int, list[Memory]] = {}  # by the tokens in a page

    @property
    def nbytes(self) -> int:
        return self._size * SCRATCH_BUFFERS

    def pages(self, kind: StateClass, page_tokens: int) -> int:
        """Return how many pages a buffer has, for any layer of this class."""
        return self._size // (self._token_bytes[kind] * page_tokens)

    def planes(self, buffer: int, layer: int, page_tokens: int) -> list[Tensor]:
        parts = self.parts[layer]
        rows = self.pages(parts[0].kind, page_tokens) * page_tokens
        return self.buffers[buffer].planes(parts, rows)

    def memories(self, page_tokens: int) -> list[Memory]:
        """Return each buffer as a memory in which all the layers lie over each other."""
        if page_tokens not in self._memories:
            buffers = range(len(self.buffers))
            self._memories[page_tokens] = [self._memory(each, page_tokens) for each in buffers]
        return self._memories[page_tokens]

    def fitting(self, prefills: Mapping[int, Span], page_tokens: int) -> list[int]:
        """Return the keys of as many prefills as a buffer has pages for. Longer ones go first."""
        # One page takes the writes that no prefill reads. See `PageMap`.
        room = {kind: self.pages(kind, page_tokens) - 1 for kind in self.kinds}
        chosen = []
        for key, span in sorted(prefills.items(), key=lambda item: -len(item[1].tokens)):
            needed = {kind: len(_blocks(span, kind, span.end, page_tokens)) for kind in room}
            if all(needed[kind] <= room[kind] for kind in room):
                chosen.append(key)
                room = {kind: room[kind] - needed[kind] for kind in room}
        return chosen

    def _memory(self, buffer: int, page_tokens: int) -> Memory:
        tensors: dict[PartKey, Tensor] = {}
        for layer, parts in self.parts.items():
            for part, plane in zip(parts, self.planes(buffer, layer, page_tokens), strict=True):
                values = plane[:, : part.value_bytes].view(getattr(torch, part.dtype))
                tensors[layer, part.name] = values.view(len(plane), *part.shape)
        return Memory(page_tokens, tensors, dict.fromkeys(tensors, 0))


class PageMap:
    """Gives each block of one class of KV that a step's prefills read a page in the scratch.

    The blocks with history come first, so that one broadcast carries them. A block that several
    prefills share has one page. All other blocks map to one last page, which nothing reads.
    """

    def __init__(self, prefills: Sequence[Span], kind: StateClass, page_tokens: int) -> None:
        self._kind = kind
        past = [_blocks(span, kind, _history_end(span, kind), page_tokens) for span in prefills]
        read = [_blocks(span, kind, span.end, page_tokens) for span in prefills]
        # The rows of the prefills' block tables that must be broadcast.
        self.history = _distinct(np.concatenate(past))
        # A block is known by its first page in the pool.
        blocks = _distinct(np.concatenate([self.history, *read]))[:, 0]
        self._pages = np.full(blocks.max() + 2, len(blocks))
        self._pages[blocks] = np.arange(len(blocks))

    def moved(self, span: Span) -> Span:
        """Return the span with its block table of this class in the scratch's pages."""
        if self._kind is StateClass.WINDOW:
            return replace(span, window=self._table(span.window))
        return replace(span, full=self._table(span.full))

    def _table(self, table: PageTable) -> PageTable:
        pages: PageTable = self._pages.take(table[:, :1], mode="clip")
        return pages


def _history_end(span: Span, kind: StateClass) -> int:
    """Return the position up to which a span reads KV that this step does not write."""
    if kind is StateClass.WINDOW:
        return span.start
    return min(max(span.start, span.full_kept), span.end)


def _blocks(span: Span, kind: StateClass, end: int, page_tokens: int) -> PageTable:
    """Return the rows of a span's block table with the positions that it sees before `end`."""
    table, start = (span.window, span.window_start) if kind is StateClass.WINDOW else (span.full, 0)
    if end <= start:
        return table[:0]
    return table[: ceil_div(end, page_tokens) - start // page_tokens]


def _distinct(table: PageTable) -> NDArray[np.int64]:
    """Return the rows without repeats, in their order, which keeps a history's pages together."""
    _, first_seen = np.unique(table[:, 0], return_index=True)
    return table[np.sort(first_seen)]
