"""Batches over poisoned pools for the tests of GPU attention, and the comparison with torch."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from warmturn.core.layout import Layout, ceil_div
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.core.step import Span
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.narrow import write_rows
from warmturn.store.device_pool import DevicePool

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Sequence(NamedTuple):
    start: int
    tokens: int
    full_kept: int = 0
    window_start: int = 0
    shares_table: bool = False  # with the sequence before it, as the spans of a blended prompt do


@dataclass
class Layer:
    """A layer's shapes. Without `v_dim` the values are as wide as the keys."""

    heads: int = 4
    kv_heads: int = 2
    dim: int = 16
    v_dim: int = 0
    dtype: torch.dtype = torch.float32
    narrow: str = "auto"
    window: int = 0
    sinks: bool = False
    latent: bool = False
    page: int = 32
    columns: tuple[int, int] = (0, 0)

    @property
    def shapes(self):
        if self.latent:
            return {"latent": (1, self.dim)}
        return {"k": (self.kv_heads, self.dim), "v": (self.kv_heads, self.v_dim or self.dim)}


PUBLISHED = {
    "Qwen3": Layer(32, 8, 128),
    "Qwen3.5": Layer(16, 4, 256),
    "gpt-oss": Layer(64, 8, 64, window=128, sinks=True),
    "Gemma 4": Layer(16, 2, 512),
    "Phi-3": Layer(32, 32, 96, window=2047),
    "Kimi Linear": Layer(32, dim=576, latent=True),
    "unequal widths": Layer(16, 4, 192, v_dim=128),
}
# Each of those in bfloat16, and some in the other types.
PUBLISHED_LAYERS = {
    **{name: replace(layer, dtype=torch.bfloat16) for name, layer in PUBLISHED.items()},
    "Qwen3 in float32": PUBLISHED["Qwen3"],
    "Qwen3 with int8 KV": replace(PUBLISHED["Qwen3"], dtype=torch.float16, narrow="int8"),
    "Qwen3.5 with fp8 KV": replace(PUBLISHED["Qwen3.5"], dtype=torch.bfloat16, narrow="fp8"),
}


@dataclass
class Step:
    """One batch, with its histories in a real pool. Two with equal arguments have equal values."""

    layer: Layer
    sequences: list[Sequence]
    seed: int = 0
    device: torch.device = DEVICE
    spans: list[Span] = field(init=False)

    def __post_init__(self):
        layer = self.layer
        self._generator = torch.Generator(self.device).manual_seed(self.seed)
        blocks = ceil_div(max(each.start + each.tokens for each in self.sequences), layer.page)
        shape = (len(self.sequences), blocks, max(layer.columns) + 1)
        tables = np.random.default_rng(self.seed).permutation(np.prod(shape)).reshape(shape)
        self.pool = self._pool(tables.size)
        parts = [(0, name) for name in layer.shapes]
        columns = dict(zip(parts, layer.columns, strict=False))
        self.memory = Memory(layer.page, {part: self.pool.tensors[part] for part in parts}, columns)
        self.spans = []
        for index, sequence in enumerate(self.sequences):
            if sequence.shares_table:
                tables[index] = tables[index - 1]
            self.spans.append(self._span(sequence, tables[index]))
        self.batch = Batch(self.spans, self.memory, self.device)
        tokens = sum(each.tokens for each in self.sequences)
        self.q = self._noise(layer.heads, tokens, layer.dim).transpose(0, 1)
        self.new = [self._noise(tokens, 2, *shape)[:, 1] for shape in layer.shapes.values()]
        self.sinks = self._noise(layer.heads) + 4 if layer.sinks else None

    def _pool(self, pages):
        """Another layer's wider part leaves a gap after each of this one's rows."""
        dtype = str(self.layer.dtype).removeprefix("torch.")
        widest = max(heads * dim for heads, dim in self.layer.shapes.values())
        parts = [
            Part(0, n, StateClass.FULL, shape, dtype) for n, shape in self.layer.shapes.items()
        ]
        parts.append(Part(1, "k", StateClass.FULL, (1, widest + 16), dtype))
        layout = Layout(StateSpec(tuple(parts)).narrowed(self.layer.narrow), self.layer.page)
        pool = DevicePool(layout, pages, 0, self.device)
        pool.poison()
        return pool

    def _span(self, sequence, table):
        start, count, kept, oldest, _ = sequence
        page = self.layer.page
        stored = np.arange(oldest, start) if self.layer.window else np.arange(max(start, kept))
        for part, pool in self.memory.tensors.items():
            rows = table[stored // page, self.memory.columns[part]] * page + stored % page
            history = self._noise(len(rows), *pool.shape[1:])
            write_rows(pool, torch.from_numpy(rows).to(self.device), history)
        full, window = (
            (table[:0], table[oldest // page :]) if self.layer.window else (table, table[:0])
        )
        return Span(start, np.zeros(count, np.int32), 1, 0, full, window, oldest, full_kept=kept)

    def _noise(self, *shape):
        values = torch.randn(shape, generator=self._generator, device=self.device)
        return values.to(self.layer.dtype)

    def attend(self, backend):
        # So sharp a softmax keeps the outputs near 1, where an average of all values would not be.
        scale = 3 * self.layer.dim**-0.5
        if self.layer.latent:
            return backend.latent_attention(self.batch, 0, self.q, *self.new, scale=scale)
        options = {"scale": scale, "window": self.layer.window, "sinks": self.sinks}
        return backend.attention(self.batch, 0, self.q, *self.new, **options)


def assert_equals_torch(backend, layer, sequences, seed=0):
    own, right = (Step(layer, sequences, seed) for _ in range(2))
    out = own.attend(backend)
    assert out.isfinite().all()
    tolerance = TOLERANCES[layer.dtype]
    torch.testing.assert_close(out, right.attend(Backend()), atol=tolerance, rtol=tolerance)
    assert torch.equal(own.pool.by_page, right.pool.by_page)


def kernels_of(backend):
    """The names of the kernels that attention has chosen, by kind of work."""
    chosen = backend.chooser.chosen.items()
    return {operator: names for operator, names in chosen if "attention" in operator}
