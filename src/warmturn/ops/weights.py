"""Weight matrices that have not been read yet.

A model is put together from these, and only then does a back end read them, a few rows at a time.
So no matrix is ever whole in memory in two forms, and one that is already packed is never read.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from warmturn.ops.quantized import Format, Quantized

# Some rows of one matrix: floats [rows, inputs], or quantised.
Rows = Tensor | Quantized
# The numbers of some rows, as int64. Consecutive ones are a range, which takes no memory: a table
# of n-grams has hundreds of millions of rows.
RowNumbers = Tensor | range

# About this many weights are read at a time.
_TILE_ELEMENTS = 1 << 21


@dataclass(frozen=True, eq=False)
class Source:
    """A matrix, or a stack of experts' matrices, whose rows all have one format."""

    # Within one checkpoint, sources with equal names and formats must have equal values, since
    # packed weights are found again by them. It is None for a tensor that no file holds.
    name: str | None
    shape: tuple[int, ...]  # (outputs, inputs), or (experts, outputs, inputs)
    format: Format | torch.dtype
    # Takes an expert, which is 0 for a single matrix, and the int64 numbers of one or more rows.
    read: Callable[[int, Tensor], Rows]

    @property
    def experts(self) -> int:
        return prod(self.shape[:-2])

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        if isinstance(self.format, Format):
            return self.experts * self.format.nbytes(self.outputs, self.inputs)
        return prod(self.shape) * self.format.itemsize

    def tiles(self, expert: int, multiple: int = 1) -> Iterator[tuple[int, Rows]]:
        """Yield a matrix's rows a `multiple` at a time, each tile after its first row's number."""
        size = max(1, _TILE_ELEMENTS // self.inputs // multiple) * multiple
        for first in range(0, self.outputs, size):
            yield first, self.read(expert, torch.arange(first, min(first + size, self.outputs)))

    def converted(self, to: Format | torch.dtype, convert: Callable[[Rows], Rows]) -> "Source":
        """Return a source whose rows pass through `convert`, which gives them the format `to`."""
        return Source(
            name=self.name and f"{self.name} from {self.format}",
            shape=self.shape,
            format=to,
            read=lambda expert, rows: convert(self.read(expert, rows)),
        )


@dataclass(frozen=True, eq=False)
class Part:
    """The rows of a `Weight` that have one format."""

    source: Source
    places: RowNumbers  # rising: the weight's output that each row of the source gives

    @cached_property
    def outputs(self) -> Tensor:
        """`places`, as a tensor."""
        return _listed(self.places)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [outputs, inputs] or a stack [experts, outputs, inputs], made of sources' rows.

    Joining and reordering rows reads nothing, and rounds nothing.
    """

    sources: tuple[Source, ...]
    # For each output, its row among those of all the sources laid end to end.
    order: RowNumbers

    @staticmethod
    def of(value: "Weight | Source | Tensor") -> "Weight":
        if isinstance(value, Weight):
            return value
        if isinstance(value, Tensor):
            value = _in_memory(value)
        return Weight((value,), range(value.outputs))

    @staticmethod
    def concatenate(weights: Sequence["Weight"]) -> "Weight":
        """Return a weight with the outputs of all `weights`, which take the same inputs."""
        sources = tuple(source for weight in weights for source in weight.sources)
        if all(weight.is_in_order for weight in weights):
            return Weight(sources, range(_row_count(sources)))
        orders = []
        first = 0
        for weight in weights:
            orders.append(_listed(weight.order) + first)
            first += _row_count(weight.sources)
        return Weight(sources, torch.cat(orders))

    @property
    def is_in_order(self) -> bool:
        """Whether its outputs are all the rows of its sources, in their own order."""
        every_row = range(_row_count(self.sources))
        if isinstance(self.order, range):
            return self.order == every_row
        return len(self.order) == len(every_row) and self.order.equal(_listed(every_row))

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.sources[0]
        return (*first.shape[:-2], len(self.order), first.inputs)

    @property
    def nbytes(self) -> int:
        return sum(part.source.nbytes for part in self.parts())

    def take(self, outputs: RowNumbers) -> "Weight":
        """Return a weight with these outputs of this one, in this order."""
        if isinstance(outputs, Tensor):
            return replace(self, order=_picked(self.order, outputs))
        if outputs.start < 0 or outputs.stop > len(self.order):
            raise IndexError(f"{outputs} is outside the weight's {len(self.order)} outputs")
        return replace(self, order=self.order[outputs.start : outputs.stop : outputs.step])

    def to(self, dtype: torch.dtype) -> "Weight":
        """Return the weight with its float rows in `dtype`. Quantised rows stay as they are."""

        def cast(source: Source) -> Source:
            if isinstance(source.format, Format) or source.format == dtype:
                return source
            return source.converted(dtype, lambda rows: as_floats(rows, dtype))

        return replace(self, sources=tuple(map(cast, self.sources)))

    def parts(self) -> list[Part]:
        """Return the rows, sorted into as few parts as their formats allow."""
        sharing: dict[object, list[int]] = {}
        for index, source in enumerate(self.sources):
            # Each reordered source may have an order of its own, so it shares with no other.
            is_reordered = isinstance(source.format, Format) and source.format.reordered
            sharing.setdefault(index if is_reordered else source.format, []).append(index)
        if len(sharing) == 1 and len(self.order):
            return [Part(_gathered(self.sources, self.order), range(len(self.order)))]
        order = _listed(self.order)
        owners, _ = _located(self.sources, order)
        parts = []
        for indices in sharing.values():
            outputs = torch.isin(owners, torch.tensor(indices)).nonzero()[:, 0]
            if len(outputs):
                parts.append(Part(_gathered(self.sources, order[outputs]), outputs))
        return parts

    def floats(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Read the whole weight, and return it dequantised."""
        result = torch.empty(self.shape, dtype=dtype)
        matrices = result.view(-1, *self.shape[-2:])
        for part in self.parts():
            for expert, matrix in enumerate(matrices):
                for first, rows in part.source.tiles(expert):
                    values = as_floats(rows, dtype).cpu()
                    matrix[part.outputs[first : first + len(values)]] = values
        return result


def as_floats(rows: Rows, dtype: torch.dtype = torch.float32) -> Tensor:
    values = rows.floats() if isinstance(rows, Quantized) else rows
    return values.to(dtype)


def _in_memory(tensor: Tensor) -> Source:
    matrices = tensor if tensor.ndim == 3 else tensor[None]
    return Source(
        None, tuple(tensor.shape), tensor.dtype, lambda expert, rows: matrices[expert][rows]
    )


def _row_count(sources: Sequence[Source]) -> int:
    return sum(source.outputs for source in sources)


def _listed(numbers: RowNumbers) -> Tensor:
    if isinstance(numbers, Tensor):
        return numbers
    return torch.arange(numbers.start, numbers.stop, numbers.step)


def _picked(numbers: RowNumbers, places: Tensor) -> Tensor:
    """Return `numbers[places]`."""
    if isinstance(numbers, Tensor):
        return numbers[places]
    if ((places < 0) | (places >= len(numbers))).any():
        raise IndexError(f"an index is outside the weight's {len(numbers)} outputs")
    return numbers.start + numbers.step * places.long()


def _located(sources: Sequence[Source], numbers: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of the sources laid end to end, return each one's source, and its row in that."""
    starts = torch.tensor([0, *accumulate(source.outputs for source in sources)])
    owners = torch.bucketize(numbers.contiguous(), starts, right=True) - 1
    return owners, numbers - starts[owners]


def _gathered(sources: Sequence[Source], order: RowNumbers) -> Source:
    """Return a source whose row i is row `order[i]` of the sources laid end to end."""

    def read(expert: int, wanted: Tensor) -> Rows:
        # One read from each source, after which the rows are put back in the wanted order.
        owners, rows = _located(sources, _picked(order, wanted))
        sorted_owners, places = owners.sort(stable=True)
        used, counts = sorted_owners.unique_consecutive(return_counts=True)
        by_source = rows[places].split(counts.tolist())
        pairs = zip(used.tolist(), by_source, strict=True)
        joined = _joined([sources[owner].read(expert, own_rows) for owner, own_rows in pairs])
        return joined if sorted_owners.equal(owners) else joined[places.argsort()]

    names = [source.name for source in sources]
    name = f"rows {_name_of(order)} of {names}" if all(names) else None
    first_owner, _ = _located(sources, _listed(order[:1]))
    first = sources[int(first_owner)]
    return Source(name, (*first.shape[:-2], len(order), first.inputs), first.format, read)


def _name_of(numbers: RowNumbers) -> str:
    if isinstance(numbers, range):
        return str(numbers)
    return hashlib.sha256(numbers.numpy().tobytes()).hexdigest()


def _joined(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    if quantized := [piece for piece in pieces if isinstance(piece, Quantized)]:
        return Quantized.concatenate(quantized)
    return torch.cat([piece for piece in pieces if isinstance(piece, Tensor)])
