"""One layer's call of attention, and the runs of spans into which a GPU divides it."""

from collections.abc import Callable
from enum import Enum
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from warmturn.ops.batch import Batch

_MAX_DECODE_TOKENS = 8  # spans up to this length count as a decode, which may have drafts
MAX_RUNS = 4  # each costs launches, and a blended prompt may alternate hundreds of times
_UNKNOWN_CONTEXT = 1 << 30


class Pool(NamedTuple):
    """Where a layer's keys or values are stored."""

    rows: Tensor  # [token, head, dim]
    column: int  # of the block table

    def has_offsets_of(self, other: "Pool") -> bool:
        """Return whether each token's row lies equally far into both pools."""
        return self.column == other.column and self.rows.stride(0) == other.rows.stride(0)


class Call(NamedTuple):
    """The arguments of `Backend.attention`, or of `Backend.latent_attention`."""

    batch: Batch
    layer: int
    q: Tensor
    # By the name of its part: the new keys and then the values, or one latent that serves as both.
    new_kv: dict[str, Tensor]
    scale: float
    window: int = 0
    sinks: Tensor | None = None

    @property
    def is_latent(self) -> bool:
        return len(self.new_kv) == 1

    def pools(self) -> tuple[Pool, Pool]:
        """Return the pool of the keys and that of the values."""
        memory = self.batch.memory
        parts = [(self.layer, name) for name in self.new_kv]
        pools = [Pool(memory.tensors[part], memory.columns[part]) for part in parts]
        return pools[0], pools[-1]


class Kind(Enum):
    """The kinds of work for which a kernel is chosen. The values name them in the log."""

    DECODE = "decode attention"
    GRAPH = "decode attention in graphs"
    PREFILL = "prefill attention"
    # Its queries alone keep the whole GPU busy, so its keys need not be split.
    LONG_PREFILL = "long prefill attention"


class Run(NamedTuple):
    """Consecutive spans of a batch, for which one kernel attends."""

    first_span: int
    spans: int
    first_row: int
    rows: int
    longest: int  # the most tokens in one of the spans
    context: int  # no span ends later than this
    is_decode: bool

    @property
    def row_slice(self) -> slice:
        return slice(self.first_row, self.first_row + self.rows)


# Attends for a run's queries over pools that already hold the step's KV, and fills the run's rows
# of the last argument, which is [tokens, heads, value dim].
Reader = Callable[[Call, Run, Tensor], None]


def runs_of(batch: Batch) -> list[Run]:
    """Separate the decodes from the prefills. Call it through `batch.shared`.

    A decode is limited by memory and a prefill by arithmetic, so no one kernel suits both. The
    scheduler puts each tenant's decodes first, which usually makes one run of each.
    """
    if batch.host_plans is not None:
        step = batch.metadata
        spans = len(step.spans)
        return [Run(0, spans, 0, spans * step.longest, step.longest, _UNKNOWN_CONTEXT, True)]
    by_length = groupby(batch.spans, lambda span: len(span.tokens) <= _MAX_DECODE_TOKENS)
    groups = [list(spans) for _, spans in by_length]
    if len(groups) > MAX_RUNS:
        rest = [span for group in groups[MAX_RUNS - 1 :] for span in group]
        groups = [*groups[: MAX_RUNS - 1], rest]
    runs = []
    first_span = first_row = 0
    for group in groups:
        counts = [len(span.tokens) for span in group]
        rows = sum(counts)
        longest = max(counts)
        context = max(span.end for span in group)
        is_decode = longest <= _MAX_DECODE_TOKENS
        runs.append(Run(first_span, len(group), first_row, rows, longest, context, is_decode))
        first_span += len(group)
        first_row += rows
    return runs


def readable(x: Tensor) -> Tensor:
    """Return x [tokens, heads, dim], or a copy of it if the kernels cannot read it where it is.

    Triton compiles anew for a stride or an address that is no multiple of 16. In a transposed view
    those depend on the number of tokens, so only views in which all are multiples are kept.
    """
    token_stride, head_stride, dim_stride = x.stride()
    _, heads, dim = x.shape
    if int(x.storage_offset()) * x.itemsize % 16 == 0 and dim_stride == 1:
        is_aligned = all(size % 16 == 0 for size in (token_stride, head_stride, dim))
        if is_aligned or (token_stride, head_stride) == (heads * dim, dim):
            return x
    # `contiguous` would keep the stride of a dimension of length 1.
    return x.new_empty(x.shape).copy_(x)
