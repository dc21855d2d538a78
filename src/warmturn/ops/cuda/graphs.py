"""Decode steps as graphs. The host updates a few buffers, and the graph derives the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from warmturn.core.step import PageTable, Span
from warmturn.ops.backend import Network
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.capture import HostWatch, NeedsHost, Recorder, Work, cuda_recorder
from warmturn.ops.memory import Memory
from warmturn.ops.metadata import Step, plan_step

# The batch sizes that get a graph. Each sequence of a batch takes a lane.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
# A page table starts with room for this many blocks. When it has to grow, graphs are made anew.
LEAST_BLOCKS = 256
# A lane's token, position, slot, full_kept and window_start. No slot marks it as padding.
_PADDING = (0, 0, -1, 0, 0)


class _NoSpans:
    def __getitem__(self, index: object) -> NoReturn:
        raise NeedsHost("spans")

    def __len__(self) -> NoReturn:
        raise NeedsHost("spans")


class _GraphBatch(Batch):
    """Its spans are on the device alone, so an operator that plans on the host cannot run."""

    def __init__(self, memory: Memory, step: Step, tokens: Tensor, positions: Tensor) -> None:
        super().__init__((), memory, tokens.device)
        absent: Any = _NoSpans()
        self.spans, self.step = absent, step
        self._tokens, self._positions = tokens, positions

    @property
    def tokens(self) -> Tensor:
        return self._tokens

    @property
    def positions(self) -> Tensor:
        return self._positions

    @property
    def wanted(self) -> Tensor:
        return torch.arange(len(self._tokens), device=self.device)

    def __iter__(self) -> NoReturn:
        raise NeedsHost("spans")


def step_of(batch: Batch) -> Step:
    return batch.step if isinstance(batch, _GraphBatch) else batch.shared(plan_step)


class _Table:
    """A page table for each lane, and the host's copy by which it finds what has changed."""

    def __init__(self, tables: list[PageTable], least: int, device: torch.device) -> None:
        self.blocks = max(least, 1 << (max(map(len, tables)) - 1).bit_length())
        self._known = np.zeros((BUCKETS[-1] * self.blocks, tables[0].shape[1]), np.int64)
        self.tensor = torch.zeros(self._known.shape, dtype=torch.int64, device=device)

    def update(self, tables: list[PageTable]) -> None:
        changed = []
        for lane, table in enumerate(tables):
            known = self._known[lane * self.blocks :][: len(table)]
            changed.append(np.flatnonzero((known != table).any(1)) + lane * self.blocks)
            known[:] = table
        if len(rows := np.concatenate(changed)):
            sent = torch.from_numpy(np.column_stack([rows, self._known[rows]]))
            sent = sent.to(self.tensor.device)
            self.tensor.index_copy_(0, sent[:, 0], sent[:, 1:])


def _tables(spans: Sequence[Span]) -> tuple[list[PageTable], list[PageTable]]:
    return [span.full for span in spans], [span.window for span in spans]


class _Buffers:
    """Everything whose address is in a graph, and those graphs."""

    def __init__(self, batch: Batch, least: Sequence[int], record: Recorder) -> None:
        self.memory, self._record = batch.memory, record
        self._lanes = batch.indices([_PADDING] * BUCKETS[-1])
        pairs = zip(_tables(batch.spans), least, strict=True)
        self.tables = [_Table(tables, blocks, batch.device) for tables, blocks in pairs]
        self._graphs: dict[int, Work] = {}

    def fit(self, batch: Batch) -> bool:
        pairs = zip(self.tables, _tables(batch.spans), strict=True)
        roomy = all(max(map(len, tables)) <= held.blocks for held, tables in pairs)
        return roomy and batch.memory is self.memory

    def run(self, spans: Sequence[Span], network: Network) -> Tensor:
        size = next(size for size in BUCKETS if size >= len(spans))
        if size not in self._graphs:
            # Recording runs the work too, so it gets nothing but padding.
            self._fill([], size)
            work = partial(self._decode, size, network)
            with HostWatch():
                work()
            self._graphs[size] = self._record(work)
        self._fill(spans, size)
        for held, tables in zip(self.tables, _tables(spans), strict=True):
            held.update(tables)
        return self._graphs[size]()[: len(spans)].clone()

    def _fill(self, spans: Sequence[Span], size: int) -> None:
        # A model without recurrent state may give its spans no slot.
        lanes = [(s.tokens[0], s.start, max(s.slot, 0), s.full_kept, s.window_start) for s in spans]
        filled = np.array([*lanes, *[_PADDING] * (size - len(spans))], np.int64)
        self._lanes[:size].copy_(torch.from_numpy(filled))

    def _decode(self, size: int, network: Network) -> Tensor:
        tokens, positions, slots, kept, oldest = self._lanes[:size].T.contiguous()
        full, window = self.tables
        lane = torch.arange(size, device=tokens.device)
        count, slots = (slots >= 0).long(), slots.clamp(min=0)
        places = (kept, oldest, lane * full.blocks, lane * window.blocks)
        entries = torch.stack([lane, positions, count, slots, *places, lane, lane + count], 1)
        step = Step(entries, torch.stack([count, slots], 1), full.tensor, window.tensor, 1)
        return network(_GraphBatch(self.memory, step, tokens, positions))


class DecodeGraphs:
    """Serves one network. `recorder` makes what records a new set of graphs on a device."""

    def __init__(self, recorder: Callable[[torch.device], Recorder] = cuda_recorder) -> None:
        self._recorder = recorder
        self._buffers: _Buffers | None = None
        self._needs_host = False

    def run(self, batch: Batch, network: Network) -> Tensor | None:
        """The step's logits, or None, with no state changed, if it has to run eagerly."""
        spans = batch.spans
        decodes = all(len(span.tokens) == span.logits == 1 for span in spans)
        if self._needs_host or not decodes or batch.tape is not None or len(spans) > BUCKETS[-1]:
            return None
        if not (self._buffers and self._buffers.fit(batch)):
            least = (
                [t.blocks for t in self._buffers.tables] if self._buffers else [LEAST_BLOCKS] * 2
            )
            self._buffers = _Buffers(batch, least, self._recorder(batch.device))
        try:
            return self._buffers.run(spans, network)
        except NeedsHost:
            self._needs_host, self._buffers = True, None
            return None
