"""The static buffers from which decode graphs read their inputs.

Before each replay the host sends six numbers for each sequence, and the rows of the block tables
that have changed. The graph derives all of the step's other metadata from them, on the device.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from warmturn.core.spec import PageTable
from warmturn.core.step import Span
from warmturn.ops.backend import GraphLimits
from warmturn.ops.batch import Batch, HostPlan, fill_in
from warmturn.ops.cuda.capture import NotCapturable
from warmturn.ops.memory import Memory
from warmturn.ops.metadata import SpanRow, StepMetadata
from warmturn.ops.uploads import upload

_PLANS_ON_HOST = "an operator plans its work on the host"


class _Sequence(NamedTuple):
    """What the host sends for one sequence of the batch, besides its block tables."""

    token: int
    position: int
    rotary_position: int
    slot: int
    full_kept: int
    window_start: int


# This row lives in an integer tensor, so a negative slot is what marks it as padding.
_PADDING = _Sequence(token=0, position=0, rotary_position=0, slot=-1, full_kept=0, window_start=0)


class _NoSpans:
    """Replaces a batch's spans, and raises when an operator tries to read them."""

    def __getitem__(self, index: object) -> NoReturn:
        raise NotCapturable(_PLANS_ON_HOST)

    def __len__(self) -> NoReturn:
        raise NotCapturable(_PLANS_ON_HOST)


class _GraphBatch(Batch):
    """A batch whose metadata is only on the device. An operator that plans on the host raises."""

    def __init__(
        self,
        memory: Memory,
        metadata: StepMetadata,
        tokens: Tensor,
        positions: Tensor,
        rotary_positions: Tensor,
        rows: Tensor,
    ) -> None:
        super().__init__((), memory, tokens.device)
        no_spans: Any = _NoSpans()
        self.spans = no_spans
        self._metadata = metadata
        self._tokens = tokens
        self._positions = positions
        self._rotary_positions = rotary_positions
        self._rows = rows

    @property
    def tokens(self) -> Tensor:
        return self._tokens

    @property
    def positions(self) -> Tensor:
        return self._positions

    @property
    def rotary_positions(self) -> Tensor:
        return self._rotary_positions

    @property
    def logit_rows(self) -> Tensor:
        return self._rows

    @property
    def metadata(self) -> StepMetadata:
        return self._metadata

    def indices(self, values: ArrayLike) -> NoReturn:
        raise NotCapturable(_PLANS_ON_HOST)

    def __iter__(self) -> NoReturn:
        raise NotCapturable(_PLANS_ON_HOST)


class _Changes(NamedTuple):
    """Some rows of a block table."""

    rows: NDArray[np.int64]
    pages: PageTable


class _BlockTables:
    """Owns the device's block tables of one class of KV, with `blocks` rows for each sequence.

    It also keeps a copy on the host, so that only the rows that have changed need to be sent.
    """

    def __init__(self, sequences: int, blocks: int, columns: int, device: torch.device) -> None:
        self.blocks = blocks
        self._columns = columns  # none, if the model has no KV of this class
        self._host_copy = np.zeros((sequences * blocks, columns), np.int64)
        self.tensor = torch.zeros(self._host_copy.shape, dtype=torch.int64, device=device)

    def can_hold(self, table: PageTable) -> bool:
        return len(table) <= self.blocks or not self._columns

    def changes(self, tables: Sequence[PageTable]) -> _Changes:
        """Return the rows in which the sequences' tables differ from the device's."""
        rows = [np.empty(0, np.int64)]
        pages = [self._host_copy[:0]]
        for sequence, table in enumerate(tables if self._columns else ()):
            first_row = sequence * self.blocks
            differs = self._host_copy[first_row : first_row + len(table)] != table
            if differs.any():
                changed = np.flatnonzero(differs.any(1))
                rows.append(first_row + changed)
                pages.append(table[changed])
        return _Changes(np.concatenate(rows), np.concatenate(pages))

    def write(self, changes: _Changes, rows: Tensor, pages: Tensor) -> None:
        """Make the changes, which the device has as `rows` and `pages`."""
        if len(rows):
            self.tensor.index_copy_(0, rows, pages)
            self._host_copy[changes.rows] = changes.pages  # last, since an upload may fail


class GraphInputs:
    """Owns the buffers whose addresses are in the graphs of every batch size."""

    def __init__(self, example: Batch, limits: GraphLimits) -> None:
        """The graphs will run in the memory of `example`, with tables as wide as its own."""
        self._memory = example.memory
        self._device = device = example.device
        most = max(limits.sizes)
        span = example.spans[0]
        self._full = _BlockTables(most, limits.full_blocks, span.full.shape[1], device)
        self._window = _BlockTables(most, limits.window_blocks, span.window.shape[1], device)
        # A row for each field of `_Sequence`. An even length keeps each aligned to 16 bytes.
        self._fields = torch.zeros(len(_PADDING), most + most % 2, dtype=torch.int64, device=device)

    def can_hold(self, batch: Batch) -> bool:
        return batch.memory is self._memory and all(
            self._full.can_hold(span.full) and self._window.can_hold(span.window)
            for span in batch.spans
        )

    def send(self, spans: Sequence[Span], size: int, fed: Tensor | None = None) -> None:
        """Make these spans, padded to `size`, the next replay's input. The host does not wait.

        The last replay may still be running. It is safe from the writes, which are on its stream.
        """
        sequences = [_PADDING] * size
        for index, span in enumerate(spans):
            slot = max(span.slot, 0)  # a model without recurrent state may give its spans no slot
            rotary = span.start + span.rotary_shift
            sequences[index] = _Sequence(
                int(span.tokens[0]), span.start, rotary, slot, span.full_kept, span.window_start
            )
        full = self._full.changes([span.full for span in spans])
        window = self._window.changes([span.window for span in spans])
        fields, *tables = upload([np.transpose(sequences), *full, *window], self._device)
        if fed is not None:
            fields[0] = fill_in(fields[0], fed)
        self._fields[:, :size] = fields
        self._full.write(full, *tables[:2])
        self._window.write(window, *tables[2:])

    def batch(self, size: int, host_plans: dict[Hashable, HostPlan]) -> Batch:
        """Build a batch from the buffers alone, with operations that a graph can hold."""
        tokens, positions, rotary, slots, full_kept, window_start = self._fields[:, :size]
        rows = torch.arange(size, device=self._device)
        token_counts = (slots >= 0).long()  # one for a sequence, and none for padding
        slots = slots.clamp(min=0)
        columns = {
            "row": rows,
            "start": positions,
            "tokens": token_counts,
            "slot": slots,
            "full_kept": full_kept,
            "window_start": window_start,
            "full_row": rows * self._full.blocks,
            "window_row": rows * self._window.blocks,
            "first_stop": rows,  # each sequence has one stop, at its end
            "end_stop": rows + token_counts,
        }
        metadata = StepMetadata(
            spans=torch.stack([columns[name] for name in SpanRow._fields], 1),
            stops=torch.stack([token_counts, slots], 1),
            full=self._full.tensor[: size * self._full.blocks],
            window=self._window.tensor[: size * self._window.blocks],
            longest=1,
        )
        batch = _GraphBatch(self._memory, metadata, tokens, positions, rotary, rows)
        batch.host_plans = host_plans
        return batch
