"""The trial that an attention kernel must pass on the user's device before it is used.

It has the layer's own shapes, types and strides. Its pages are scattered, every byte that no token
owns is NaN, and its scores are sharp, so that one wrong key moves the result.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.core.spec import PageTable
from warmturn.core.step import Span
from warmturn.ops.batch import Batch, HostPlan
from warmturn.ops.cuda.attention_call import Call, Kind, readable
from warmturn.ops.cuda.capture import cuda_capturer
from warmturn.ops.memory import Memory
from warmturn.ops.metadata import SpanRow, StepMetadata
from warmturn.ops.narrow import is_narrow, read_rows, write_rows

_NAN = 0xFF  # repeated, this byte is NaN in every float type
_SHARPNESS = 3  # the standard deviation of the scores
_GRAPH_ROWS = 4


class _Sequence(NamedTuple):
    start: int
    tokens: int
    full_kept: int = 0
    window_start: int = 0


# Each trial has two steps, so that a kernel also shows that it does not keep to its first plan. The
# first has short histories and a short window. In the second they are long enough to be split.
_WINDOWS = (5, 270)
_PREFILLS = (
    (_Sequence(0, 140), _Sequence(29, 11, full_kept=35, window_start=27)),
    (_Sequence(50, 2, window_start=45), _Sequence(300, 20, window_start=31)),
)
_STEPS = {
    Kind.DECODE: (
        (_Sequence(0, 1), _Sequence(30, 3, window_start=28), _Sequence(64, 1, full_kept=65)),
        (_Sequence(300, 1, window_start=31), _Sequence(95, 1, window_start=90)),
    ),
    Kind.GRAPH: (
        (_Sequence(0, 1), _Sequence(31, 1, window_start=28), _Sequence(64, 1, full_kept=65)),
        (_Sequence(300, 1, window_start=31), _Sequence(95, 1, window_start=90)),
    ),
    Kind.PREFILL: _PREFILLS,
    Kind.LONG_PREFILL: _PREFILLS,
}

Attend = Callable[[Call], Tensor]


class Trial:
    """Owns the pools and the inputs of one trial. Each new one has the same."""

    def __init__(self, like: Call, kind: Kind) -> None:
        self._like = like
        self._device = like.q.device
        self._random = np.random.default_rng(0)
        page_tokens = like.batch.memory.page_tokens
        steps = _STEPS[kind]
        longest = max(each.start + each.tokens for step in steps for each in step)
        # Two columns for each sequence, with a block to spare, as there is after a rollback.
        shape = (sum(map(len, steps)), ceil_div(longest, page_tokens) + 1, 2)
        pages = int(np.prod(shape))
        tables = iter(self._random.permutation(pages).reshape(shape))

        keys, values = like.pools()
        self._bytes: list[Tensor] = []
        tensors = {}
        columns = {}
        for name, pool in zip(like.new_kv, (keys, values), strict=False):
            tensors[0, name] = self._poisoned_like(pool.rows, pages * page_tokens)
            columns[0, name] = int(pool.column == keys.column)
        self._memory = Memory(page_tokens, tensors, columns)
        self._calls = [
            self._call([self._span(each, next(tables)) for each in step], window)
            for step, window in zip(steps, _WINDOWS, strict=True)
        ]
        if kind is Kind.GRAPH:  # which keeps the window and the sinks that it was captured with
            first, second = self._calls
            self._calls[0] = first._replace(window=second.window, sinks=second.sinks)

    def run(self, attend: Attend) -> list[Tensor]:
        """Return the outputs of both steps, and what the pools then hold."""
        return [*(attend(call) for call in self._calls), *self._state()]

    def run_in_graph(self, attend: Attend) -> list[Tensor]:
        """As `run`, by capturing `attend` on padding and replaying it for each step."""
        first = self._calls[0]
        graph = _Graph(first, attend)
        return [*(graph.replay(call) for call in self._calls), *self._state()]

    def _state(self) -> list[Tensor]:
        pools = self._memory.tensors.values()
        values = [read_rows(pool, slice(None), torch.float32) for pool in pools]
        # The gaps between the rows belong to other layers, and must be as they were.
        return values + [data == _NAN for data in self._bytes]

    def _poisoned_like(self, pool: Tensor, rows: int) -> Tensor:
        """Return a pool with the same stride and alignment, so that it gets the same kernel."""
        offset = int(pool.storage_offset()) * pool.itemsize % 16 // pool.itemsize
        size = (offset + rows * pool.stride(0)) * pool.itemsize
        data = torch.full((size,), _NAN, dtype=torch.uint8, device=self._device)
        self._bytes.append(data)
        return data.view(pool.dtype).as_strided((rows, *pool.shape[1:]), pool.stride(), offset)

    def _span(self, sequence: _Sequence, table: PageTable) -> Span:
        """Return the sequence's span, after storing its history."""
        start, count, full_kept, window_start = sequence
        page_tokens = self._memory.page_tokens
        if self._like.window:
            stored = np.arange(window_start, start)
        else:
            stored = np.arange(max(start, full_kept))
        blocks, offsets = np.divmod(stored, page_tokens)
        for part, pool in self._memory.tensors.items():
            rows = table[blocks, self._memory.columns[part]] * page_tokens + offsets
            history = self._noise(len(rows), *pool.shape[1:])
            write_rows(pool, torch.from_numpy(rows).to(self._device), history)
        window = table[window_start // page_tokens :]
        tokens = np.zeros(count, np.int32)
        return Span(start, tokens, 0, 0, table, window, window_start, full_kept=full_kept)

    def _call(self, spans: list[Span], window: int) -> Call:
        like = self._like
        tokens = sum(len(span.tokens) for span in spans)
        _, heads, dim = like.q.shape
        # Models pass views of both kinds: with the heads outermost, and cut from wider rows.
        q = readable(self._noise(heads, tokens, dim).transpose(0, 1))
        new_kv = {
            name: readable(self._noise(tokens, 2, *new.shape[1:])[:, 1])
            for name, new in like.new_kv.items()
        }
        sinks = None
        if like.sinks is not None:
            sinks = (self._noise(heads) + 2 * _SHARPNESS).to(like.sinks.dtype)
        batch = Batch(spans, self._memory, self._device)
        return Call(batch, 0, q, new_kv, _SHARPNESS * dim**-0.5, like.window and window, sinks)

    def _noise(self, *shape: int) -> Tensor:
        values = self._random.standard_normal(shape, np.float32)
        noise = torch.from_numpy(values)
        if is_narrow(self._like.pools()[0].rows):
            # On a GPU torch divides by a constant less exactly than our kernel does. With so few
            # digits, no narrow scale is near enough to a tie for the two to round it differently.
            noise = noise.bfloat16()
        return noise.to(self._device, self._like.q.dtype)


class _StaticBatch(Batch):
    """A batch as operators see it in a graph: metadata at fixed addresses, and no spans."""

    def __init__(
        self, memory: Memory, metadata: StepMetadata, host_plans: dict[Hashable, HostPlan]
    ) -> None:
        super().__init__((), memory, metadata.spans.device)
        self._metadata = metadata
        self.host_plans = host_plans

    @property
    def metadata(self) -> StepMetadata:
        return self._metadata


class _Graph:
    """One call of attention, captured as the decode graphs capture it."""

    def __init__(self, like: Call, attend: Attend) -> None:
        step = like.batch.metadata
        self._padding = step.spans.new_zeros(_GRAPH_ROWS, len(SpanRow._fields))
        self._padding[:, SpanRow._fields.index("row")] = torch.arange(_GRAPH_ROWS)
        # The first step has the most sequences, so the other's tables fit in its own.
        self._metadata = step._replace(
            spans=self._padding.clone(), full=step.full.clone(), window=step.window.clone()
        )
        self._inputs = [x.new_zeros(_GRAPH_ROWS, *x.shape[1:]) for x in _inputs_of(like)]
        self._host_plans: dict[Hashable, HostPlan] = {}
        q, *new = self._inputs
        static = like._replace(q=q, new_kv=dict(zip(like.new_kv, new, strict=True)))

        def forward() -> None:
            batch = _StaticBatch(like.batch.memory, self._metadata, self._host_plans)
            self._out = attend(static._replace(batch=batch))

        forward()  # operators make their host plans in a first, plain pass
        self._replay = cuda_capturer(q.device)(forward) if q.is_cuda else forward

    def replay(self, call: Call) -> Tensor:
        step = call.batch.metadata
        self._metadata.spans.copy_(self._padding)
        targets = [self._metadata.spans, self._metadata.full, self._metadata.window, *self._inputs]
        sources = [step.spans, step.full, step.window, *_inputs_of(call)]
        for target, source in zip(targets, sources, strict=True):
            target[: len(source)] = source
        for plan in self._host_plans.values():
            plan.refresh(call.batch.spans)
        self._replay()
        return self._out[: len(call.q)].clone()


def _inputs_of(call: Call) -> Sequence[Tensor]:
    return [call.q, *call.new_kv.values()]
