"""The interface between a model and its kernels, with an implementation in plain torch.

To support another chip or kernel library, subclass `Backend` and return it from `select.py`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Decoder, Fused
from warmturn.ops.elementwise import Elementwise
from warmturn.ops.memory import PartKey, ScanBuffer
from warmturn.ops.quantized import Format
from warmturn.ops.reference import attention, linear, recurrent, sparse
from warmturn.ops.reference.experts import Activation, Mixture, mixture
from warmturn.ops.reference.linear import EmbeddingTable, Grouped, Projection
from warmturn.ops.reference.quantized import QuantizedMatrix, read_narrow
from warmturn.ops.reference.recurrent import Gates
from warmturn.ops.reference.sparse import Attended
from warmturn.ops.rounding import quantize, rounded_format
from warmturn.ops.weights import Part, Rows, Source, Weight

# How torch multiplies 16-bit weights on a CPU: "native" in their own type, "widened" in float32.
Arithmetic = Literal["native", "widened"]
# A model's forward pass, from a batch to its logits.
Network = Callable[[Batch], Tensor]

# Values for `least_bits` in `Backend.projection`.
AT_LEAST_INT8 = 8
UNQUANTIZED = 16

# With fewer elements than this in a matrix, the call into oneDNN costs more than the product.
_MIN_PACKED_ELEMENTS = 1 << 16


class GraphLimits(NamedTuple):
    """The largest decodes that graphs are to hold."""

    sizes: tuple[int, ...]  # the batch sizes that get a graph, rising
    # The most rows in one sequence's block tables.
    full_blocks: int
    window_blocks: int

    def size_for(self, sequences: int) -> int:
        """Return the size to which a batch is padded, or 0 if it is too large for a graph."""
        return next((size for size in self.sizes if size >= sequences), 0)


# Takes what has gone wrong on this rank, if anything, and returns what has on any rank.
Verdict = Callable[[str | None], str | None]


class Graphs(Protocol):
    """A back end's captured decode steps. It captures only when it is told to."""

    failure: str | None  # why it has given up

    @property
    def sizes(self) -> list[int]:
        """The batch sizes that have a graph."""

    def capturing(self, limits: GraphLimits, verdict: Verdict) -> AbstractContextManager[None]:
        """Within this, a decode first captures the graph of its size. A bad verdict gives up."""

    def clear(self) -> None:
        """Free the graphs. They run only in the `Memory` in which the first one was captured."""

    def give_up(self, reason: str) -> None:
        """Free the graphs, log the reason, and never capture again."""


class Backend:
    """Runs every operator in plain torch, on any device. A subclass overrides what it does faster.

    It owns the quantisation setting and the count of weight bytes. The state of sequences is in
    `batch.memory`. Activations are packed: their first dimension runs over all the batch's tokens.
    """

    # Part of the model's fingerprint. Back ends that round differently must have different names.
    name = "torch"
    # The width to which `projection` and `experts` quantise float weights, or None.
    bits: int | None = None
    weight_bytes = 0  # of all the matrices that it has been given, as it holds them
    device = torch.device("cpu")  # where it puts them
    fuses = False  # whether it implements `fuse`
    # Whether its `elementwise` is faster than transformers' modules, and should replace them.
    fuses_elementwise = False
    graphs: Graphs | None = None
    may_capture = True  # whether `step` may replay a graph

    def __init__(self) -> None:
        self._kernel = attention.in_float32_tiles(attention.plain)

    @cached_property
    def elementwise(self) -> Elementwise:
        """Its norms, rotations, gates and routers."""
        return Elementwise(self.batch_invariant)

    def chosen_kernels(self) -> dict[str, set[str]]:
        """Return the names of each operator's kernels, if it has chosen among several."""
        return {}

    def step(self, batch: Batch, network: Network) -> Tensor:
        """Return `network(batch)`. A back end may replay a captured graph of it instead."""
        return network(batch)

    def projection(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None,
        *,
        tied: bool = False,
        least_bits: int = 0,
    ) -> Projection:
        """Return a function that computes `x @ weight.T + bias`.

        If `tied`, the result is also an `EmbeddingTable`, so that the embedding needs no copy.
        Float weights are not quantised below `least_bits`, and not at all with `UNQUANTIZED`.
        """
        return self._matrix(self._accept(weight, least_bits).parts(), 0, bias, tied)

    def experts(self, weights: Weight | Tensor, biases: Tensor | None) -> Grouped:
        """Return a grouped product with the experts' weights, [experts, outputs, inputs]."""
        parts = self._accept(weights).parts()
        projections = [
            self._matrix(parts, expert, None if biases is None else biases[expert], tied=False)
            for expert in range(weights.shape[0])
        ]
        return linear.one_by_one(projections)

    def mixture(self, up: Grouped, activation: Activation, down: Grouped) -> Mixture:
        """Return a layer's routed experts. `experts` made the two products."""
        activate = self.batch_invariant(activation.function)
        return mixture(up, activate, down, self.batch_invariant(Tensor.sum))

    def embedding(self, weight: Weight | Tensor) -> EmbeddingTable:
        """Return a table of the weight's rows. Float weights are never quantised here."""
        table = self.projection(weight, None, tied=True, least_bits=UNQUANTIZED)
        assert isinstance(table, EmbeddingTable)
        return table

    def batch_invariant(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, made to give a token the same bits in any batch if that is possible.

        `function` is a part of a model that runs in torch. Only the native back end can do this.
        """
        return function

    def fuse(self, decoder: Decoder) -> Fused:
        """Return one call that runs a whole decoder. This back end made its projections."""
        raise NotImplementedError

    def as_held(self, weight: Weight | Tensor, least_bits: int = 0) -> Weight:
        """Return the weight in the formats in which it would be held. This reads nothing."""
        weight = Weight.of(weight)
        if self.bits and least_bits <= AT_LEAST_INT8:
            bits = max(self.bits, least_bits)
            sources = tuple(self._rounded(source, bits) for source in weight.sources)
            weight = replace(weight, sources=sources)
        return weight

    def _accept(self, weight: Weight | Tensor, least_bits: int = 0) -> Weight:
        weight = self.as_held(weight, least_bits)
        self.weight_bytes += weight.nbytes
        return weight

    def _rounded(self, source: Source, bits: int) -> Source:
        if isinstance(source.format, Format):
            return source  # rounding twice would lose more than it saves

        def convert(rows: Rows) -> Rows:
            assert isinstance(rows, Tensor)
            return quantize(rows.to(self.device), bits)

        return source.converted(rounded_format(bits), convert)

    def _matrix(
        self, parts: Sequence[Part], expert: int, bias: Tensor | None, tied: bool
    ) -> Projection:
        """Return the projection of one of a weight's matrices."""
        projections = []
        for part in parts:
            own_bias = None if bias is None else bias[part.outputs].to(self.device)
            projections.append(self._part(part.source, expert, own_bias, tied))
        if len(parts) == 1:
            return projections[0]
        outputs = torch.cat([part.outputs for part in parts])
        return linear.side_by_side(projections, outputs.to(self.device))

    def _part(self, source: Source, expert: int, bias: Tensor | None, tied: bool) -> Projection:
        weight = self._read(source, expert)
        if not isinstance(weight, Tensor):
            return QuantizedMatrix(weight, source.inputs, bias)
        project = self._float_projection(weight, bias, tied)
        return linear.FloatMatrix(weight, project) if tied else project

    def _read(self, source: Source, expert: int) -> Rows:
        return read_matrix(source, expert, self.device)

    def _float_projection(self, weight: Tensor, bias: Tensor | None, tied: bool) -> Projection:
        return linear.direct(weight, bias)

    def attention(
        self,
        batch: Batch,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Store k and v in the layer's pages, then return causal attention over the history.

        q, k and v are [tokens, heads, dim]. `window` is a sliding window's length, or 0 for full
        attention. `sinks` holds one more logit for each head, which joins the softmax and has no
        value to contribute.
        """
        return attention.paged_attention(self._kernel, batch, layer, q, k, v, scale, window, sinks)

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        """Return full attention in which `latent` [tokens, 1, dim] is both key and value (MLA).

        The latent is stored once.
        """
        return attention.latent_attention(self._kernel, batch, layer, q, latent, scale)

    def store_rows(
        self, batch: Batch, part: PartKey, rows: Tensor, *, in_window: bool = False
    ) -> None:
        """Store each token's row [tokens, heads, dim] in a KV part, for the two operators below.

        `in_window` says that the part is window KV. Full KV that is cached is not overwritten.
        """
        sparse.store_rows(batch, part, rows, in_window)

    def choose_positions(
        self,
        batch: Batch,
        part: PartKey,
        q: Tensor,
        weights: Tensor,
        *,
        count: int,
        stride: int = 1,
    ) -> Tensor:
        """Return each query's `count` best positions, up to its own, as int32 [tokens, count].

        `part` is full KV, with an index key [1, dim] at the last of every `stride` positions. A
        key's score is the sum over the heads of `weights * relu(q @ key)`, where q is [tokens,
        heads, dim] and `weights` [tokens, heads]. Of equal scores the earlier position wins. The
        positions ascend, and `NO_POSITION` pads them.
        """
        return sparse.choose_positions(batch, part, q, weights, count, stride)

    def sparse_attention(
        self,
        batch: Batch,
        keys: PartKey,
        values: PartKey,
        q: Tensor,
        chosen: Tensor,
        *,
        scale: float,
        in_window: bool = False,
    ) -> Attended:
        """Return each query's attention over the stored positions in its row of `chosen`.

        `keys` and `values` are parts of one layer and shape, or one latent twice. `chosen` is
        int32. A row has no position twice, and may have `NO_POSITION` anywhere. No other
        position's KV is used.
        """
        return sparse.sparse_attention(batch, keys, values, q, chosen, scale, in_window)

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Return the depthwise causal convolution of x [tokens, channels].

        `taps` is [width, channels]. `states` is [slots, width - 1, channels], and holds each
        sequence's latest inputs. Each span's slot is updated, and so are the slots of its captures.
        """
        return recurrent.causal_conv(batch, states, x, taps, bias)

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        """Return the outputs of a linear recurrence, as in Mamba-2 or a gated delta net.

        With S as a head's state, each token does: S *= decay; S += outer(k, u); out = q @ S.
        u is v, or beta * (v - k @ S) under the delta rule. Heads of v may share a head of q and k.
        `states` is [slots, heads, key dim, value dim]. Each span's slot is updated, and so are the
        slots of its captures.
        """
        return recurrent.linear_scan(batch, states, q, k, v, gates)

    def channel_scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        """Run `scan` under the delta rule, where each row of S has its own decay.

        `gates.log_decay` is [tokens, heads, key dim].
        """
        return recurrent.linear_scan(batch, states, q, k, v, gates)

    def flush_scan(self, buffer: ScanBuffer, slots: Tensor) -> None:
        """Apply the tokens in these slots' buffers to their states, and empty the buffers.

        If `batch.memory.scan_buffers` has its state, a scan leaves most decodes' tokens there.
        """
        recurrent.flush_scan(buffer, slots)


class CpuBackend(Backend):
    """Runs on torch's own CPU kernels: oneDNN for products, and flash attention."""

    def __init__(self, dtype: torch.dtype, arithmetic: Arithmetic | None = None) -> None:
        self._use_onednn = _onednn_multiplies_in(dtype)
        if dtype == torch.float32:
            self._widen = False
        elif arithmetic:
            self._widen = arithmetic == "widened"
        else:
            self._widen = not self._use_onednn
        self.name = "cpu-widened" if self._widen else "cpu-native"
        flash = attention.flash_cpu
        self._kernel = attention.in_float32_tiles(flash) if self._widen else flash

    def _float_projection(self, weight: Tensor, bias: Tensor | None, tied: bool) -> Projection:
        if self._widen:
            return linear.widened(weight, bias)
        if self._use_onednn and not tied and weight.numel() >= _MIN_PACKED_ELEMENTS:
            return linear.with_bucketed_rows(linear.packed(weight, bias))
        project = linear.direct(weight, bias)
        # torch sends 16-bit products to oneDNN by itself, so they need the buckets too.
        return project if weight.dtype == torch.float32 else linear.with_bucketed_rows(project)


def read_matrix(source: Source, expert: int, device: torch.device) -> Rows:
    """Return one of a source's matrices on `device`, as the torch back ends hold it."""
    if isinstance(source.format, Format):
        return read_narrow(source, expert, device)
    weight = torch.empty(source.shape[-2:], dtype=source.format, device=device)
    for first, rows in source.tiles(expert):
        assert isinstance(rows, Tensor)
        weight[first : first + len(rows)] = rows
    return weight


def _onednn_multiplies_in(dtype: torch.dtype) -> bool:
    """Return whether oneDNN is available, and can use this CPU's instructions for `dtype`."""
    if not torch.backends.mkldnn.is_available():
        return False
    cpu_has = torch.cpu.get_capabilities().get
    if dtype == torch.float32:
        return bool(cpu_has("avx2"))
    if dtype == torch.bfloat16:
        has_instructions = cpu_has("avx512_bf16") or cpu_has("amx_bf16") or cpu_has("bf16")
        return bool(has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    has_instructions = cpu_has("avx512_fp16") or cpu_has("amx_fp16")
    return bool(has_instructions and torch.ops.mkldnn._is_mkldnn_fp16_supported())
