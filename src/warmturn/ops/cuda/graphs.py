"""Runs decode steps as CUDA graphs.

Before each replay the host updates a few static buffers. The graph derives all of the step's other
metadata from them, on the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from warmturn.core.spec import PageTable
from warmturn.core.step import Span
from warmturn.ops.backend import Network
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.capture import (
    Capturer,
    Forward,
    HostSyncDetector,
    NotCapturable,
    cuda_capturer,
)
from warmturn.ops.memory import Memory
from warmturn.ops.metadata import StepMetadata, build_metadata

# The batch sizes that get a graph. A batch is padded to the next of them.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
_MAX_BATCH_SIZE = BATCH_SIZES[-1]
# A static block table starts with room for this many blocks in each sequence. Growing it changes
# its address, so all graphs are then captured again.
MIN_BLOCKS = 256


class _Inputs(NamedTuple):
    """What the host sends for one sequence of the batch, besides its block tables."""

    token: int
    position: int
    slot: int
    full_kept: int
    window_start: int


# This row lives in an integer tensor, so a negative slot is what marks it as padding.
_PADDING = _Inputs(token=0, position=0, slot=-1, full_kept=0, window_start=0)


class _NoSpans:
    """Replaces a batch's spans, and raises when an operator tries to read them."""

    def __getitem__(self, index: object) -> NoReturn:
        raise NotCapturable("spans")

    def __len__(self) -> NoReturn:
        raise NotCapturable("spans")


class _GraphBatch(Batch):
    """A batch whose metadata is only on the device. An operator that plans on the host raises."""

    def __init__(
        self, memory: Memory, step: StepMetadata, tokens: Tensor, positions: Tensor
    ) -> None:
        super().__init__((), memory, tokens.device)
        no_spans: Any = _NoSpans()
        self.spans = no_spans
        self.step = step
        self._tokens = tokens
        self._positions = positions

    @property
    def tokens(self) -> Tensor:
        return self._tokens

    @property
    def positions(self) -> Tensor:
        return self._positions

    @property
    def logit_rows(self) -> Tensor:
        return torch.arange(len(self._tokens), device=self.device)

    def __iter__(self) -> NoReturn:
        raise NotCapturable("spans")


def step_of(batch: Batch) -> StepMetadata:
    """Return the metadata that the kernels read, whether or not the batch is a graph's."""
    if isinstance(batch, _GraphBatch):
        return batch.step
    return batch.shared(build_metadata)


class _StaticBlockTables:
    """Owns the device's block tables of one class of KV, with `blocks` rows for each sequence.

    It also keeps a copy on the host, so that it sends only the rows that have changed.
    """

    def __init__(self, tables: list[PageTable], min_blocks: int, device: torch.device) -> None:
        longest = max(map(len, tables))
        next_power_of_two = 1 << (longest - 1).bit_length()
        self.blocks = max(min_blocks, next_power_of_two)
        shape = (_MAX_BATCH_SIZE * self.blocks, tables[0].shape[1])
        self._host_copy = np.zeros(shape, np.int64)
        self.tensor = torch.zeros(shape, dtype=torch.int64, device=device)

    def can_hold(self, tables: list[PageTable]) -> bool:
        return max(map(len, tables)) <= self.blocks

    def update(self, tables: list[PageTable]) -> None:
        changed = []
        for sequence, table in enumerate(tables):
            first_row = sequence * self.blocks
            previous = self._host_copy[first_row : first_row + len(table)]
            changed.append(first_row + np.flatnonzero((previous != table).any(1)))
            previous[:] = table
        rows = np.concatenate(changed)
        if len(rows):
            # One transfer carries both the rows' numbers, in its first column, and their pages.
            numbered = torch.from_numpy(np.column_stack([rows, self._host_copy[rows]]))
            numbered = numbered.to(self.tensor.device)
            self.tensor.index_copy_(0, numbered[:, 0], numbered[:, 1:])


def _full_tables(spans: Sequence[Span]) -> list[PageTable]:
    return [span.full for span in spans]


def _window_tables(spans: Sequence[Span]) -> list[PageTable]:
    return [span.window for span in spans]


class _GraphSet:
    """Owns the graph of each batch size, and the static buffers whose addresses are in them."""

    _full: _StaticBlockTables
    _window: _StaticBlockTables

    def __init__(self, batch: Batch, previous: "_GraphSet | None", capture: Capturer) -> None:
        """Make buffers that can hold `batch`, and are no smaller than those of `previous`."""
        full_blocks = previous._full.blocks if previous else MIN_BLOCKS
        window_blocks = previous._window.blocks if previous else MIN_BLOCKS
        self._full = _StaticBlockTables(_full_tables(batch.spans), full_blocks, batch.device)
        self._window = _StaticBlockTables(_window_tables(batch.spans), window_blocks, batch.device)
        self._inputs = batch.indices([_PADDING] * _MAX_BATCH_SIZE)
        self._memory = batch.memory
        self._capture = capture
        self._replays: dict[int, Forward] = {}  # by batch size

    def can_run(self, batch: Batch) -> bool:
        return (
            batch.memory is self._memory
            and self._full.can_hold(_full_tables(batch.spans))
            and self._window.can_hold(_window_tables(batch.spans))
        )

    def run(self, spans: Sequence[Span], network: Network) -> Tensor:
        """Return the spans' logits. The first batch of each size captures that size's graph."""
        size = next(size for size in BATCH_SIZES if size >= len(spans))
        if size not in self._replays:
            # Checking and capturing both run the forward pass. On padding it changes no state.
            self._send_inputs([], size)
            forward = partial(self._forward, size, network)
            with HostSyncDetector():
                forward()
            self._replays[size] = self._capture(forward)
        self._send_inputs(spans, size)
        self._full.update(_full_tables(spans))
        self._window.update(_window_tables(spans))
        logits = self._replays[size]()
        return logits[: len(spans)].clone()  # the next replay overwrites the graph's own

    def _send_inputs(self, spans: Sequence[Span], size: int) -> None:
        rows = [_PADDING] * size
        for index, span in enumerate(spans):
            slot = max(span.slot, 0)  # a model without recurrent state may give its spans no slot
            rows[index] = _Inputs(
                span.tokens[0], span.start, slot, span.full_kept, span.window_start
            )
        self._inputs[:size].copy_(torch.from_numpy(np.array(rows, np.int64)))

    def _forward(self, size: int, network: Network) -> Tensor:
        """Build what `build_metadata` would, from the static buffers alone, and run the network."""
        tokens, positions, slots, full_kept, window_start = self._inputs[:size].T.contiguous()
        rows = torch.arange(size, device=tokens.device)
        token_counts = (slots >= 0).long()  # one for a sequence, and none for padding
        slots = slots.clamp(min=0)
        entry_fields = [  # in the order of `SpanRow`
            rows,
            positions,
            token_counts,
            slots,
            full_kept,
            window_start,
            rows * self._full.blocks,
            rows * self._window.blocks,
            rows,  # each sequence has one stop, at its end
            rows + token_counts,
        ]
        entries = torch.stack(entry_fields, 1)
        stops = torch.stack([token_counts, slots], 1)
        step = StepMetadata(entries, stops, self._full.tensor, self._window.tensor, longest=1)
        return network(_GraphBatch(self._memory, step, tokens, positions))


class DecodeGraphs:
    """Owns the graphs of one network, and knows whether that network can be captured at all."""

    def __init__(self, new_capturer: Callable[[torch.device], Capturer] = cuda_capturer) -> None:
        """`new_capturer` is called once for each new set of graphs."""
        self._new_capturer = new_capturer
        self._graphs: _GraphSet | None = None
        self._capturable = True

    def run(self, batch: Batch, network: Network) -> Tensor | None:
        """Return the step's logits, or None, with no state changed, if it has to run eagerly."""
        if not (self._capturable and _is_plain_decode(batch)):
            return None
        if self._graphs is None or not self._graphs.can_run(batch):
            self._graphs = _GraphSet(batch, self._graphs, self._new_capturer(batch.device))
        try:
            return self._graphs.run(batch.spans, network)
        except NotCapturable:
            self._capturable = False
            self._graphs = None
            return None


def _is_plain_decode(batch: Batch) -> bool:
    """Return whether a graph can hold the batch: one token for each sequence, and no drafts."""
    if batch.tape is not None or len(batch.spans) > _MAX_BATCH_SIZE:
        return False
    return all(len(span.tokens) == span.logits == 1 for span in batch.spans)
