"""The operators that a model runs on. Another chip or kernel library is another back end."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Block, Fused
from warmturn.ops.reference import attention, linear, recurrent
from warmturn.ops.reference.linear import Grouped, Projection
from warmturn.ops.reference.quantized import Quantized, QuantizedMatrix, quantize
from warmturn.ops.reference.recurrent import Gates

# "native" multiplies in the weights' own type, and "widened" in float32.
Arithmetic = Literal["native", "widened"]
Network = Callable[[Batch], Tensor]

# A call into oneDNN costs more than a smaller matrix does.
_WORTH_PACKING = 1 << 16


class Backend:
    """Plain torch, for any device. A subclass overrides what it can do faster.

    Activations are packed: their first dimension runs over the batch's tokens.
    """

    # Goes into the fingerprint. Back ends that round differently must differ in it.
    name = "torch"
    # The width to which `projection` and `experts` quantise, and the memory that this has saved.
    bits: int | None = None
    bytes_saved = 0
    fuses = False  # whether it has `fuse`

    def __init__(self) -> None:
        self._kernel = attention.in_float32_tiles(attention.plain)

    def step(self, batch: Batch, network: Network) -> Tensor:
        """Return `network(batch)`. A back end may replay a recording of it instead."""
        return network(batch)

    def projection(
        self, weight: Tensor, bias: Tensor | None, *, tied: bool = False, least_bits: int = 0
    ) -> Projection:
        """Prepare `x @ weight.T + bias`. A tied weight has another user, so a copy costs memory,
        unless the result is a `Table`. `least_bits` limits quantisation, and 16 rules it out."""
        kept = self._narrowed(weight, least_bits)
        if isinstance(kept, Quantized):
            return QuantizedMatrix(kept, bias)
        return self._dense(kept, bias, tied)

    def experts(self, weights: Tensor, biases: Tensor | None) -> Grouped:
        """Prepare a stack of projections, [experts, outputs, inputs]."""
        pairs = zip(weights, [None] * len(weights) if biases is None else biases, strict=True)
        return linear.one_by_one([self.projection(weight, bias) for weight, bias in pairs])

    def fuse(self, blocks: Sequence[Block]) -> Fused:
        """Prepare consecutive blocks, whose projections are this back end's, to run as one call."""
        raise NotImplementedError

    def _narrowed(self, weight: Tensor, least_bits: int = 0) -> Tensor | Quantized:
        if not self.bits or least_bits > 8:
            return weight
        narrow = quantize(weight, max(self.bits, least_bits))
        self.bytes_saved += weight.nbytes - narrow.nbytes
        return narrow

    def _dense(self, weight: Tensor, bias: Tensor | None, tied: bool) -> Projection:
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
        """Store k and v in the layer's pages, then attend causally. All are [tokens, heads, dim].

        `sinks` holds a score for each head, which takes a share of the softmax and adds nothing.
        """
        return attention.paged_attention(self._kernel, batch, layer, q, k, v, scale, window, sinks)

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        """Full attention in which `latent` [tokens, 1, dim], stored once, is both key and value."""
        return attention.latent_attention(self._kernel, batch, layer, q, latent, scale)

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        """A depthwise causal convolution of x [tokens, channels] by taps [width, channels].

        `states` is [slots, width - 1, channels]: the latest inputs. It also receives the captures.
        """
        return recurrent.causal_conv(batch, states, x, taps, bias)

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        """For each token: S *= decay; S += outer(k, u); yield q @ S.

        u is v, or beta * (v - k @ S) under the delta rule. Heads of v may share a head of q and k.
        `states` is [slots, heads, key dim, value dim], and also receives the captures.
        """
        return recurrent.linear_scan(batch, states, q, k, v, gates)

    def channel_scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        """`scan` under the delta rule, with a decay [tokens, heads, key dim] for each row of S."""
        return recurrent.linear_scan(batch, states, q, k, v, gates)


class CpuBackend(Backend):
    def __init__(self, dtype: torch.dtype, arithmetic: Arithmetic | None = None) -> None:
        capable = _has_arithmetic(dtype)
        self._widen = dtype != torch.float32 and (
            arithmetic == "widened" if arithmetic else not capable
        )
        self._pack = capable
        self.name = "cpu-widened" if self._widen else "cpu-native"
        flash = attention.flash_cpu
        self._kernel = attention.in_float32_tiles(flash) if self._widen else flash

    def _dense(self, weight: Tensor, bias: Tensor | None, tied: bool) -> Projection:
        if self._widen:
            return linear.widened(weight, bias)
        if self._pack and not tied and weight.numel() >= _WORTH_PACKING:
            return linear.in_few_shapes(linear.packed(weight, bias))
        project = linear.direct(weight, bias)
        # torch gives 16-bit products to oneDNN by itself.
        return project if weight.dtype == torch.float32 else linear.in_few_shapes(project)


def _has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, and can use instructions that multiply in `dtype`."""
    if not torch.backends.mkldnn.is_available():
        return False
    has = torch.cpu.get_capabilities().get
    if dtype == torch.float32:
        return bool(has("avx2"))
    if dtype == torch.bfloat16:
        found = has("avx512_bf16") or has("amx_bf16") or has("bf16")
        return bool(found and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    found = has("avx512_fp16") or has("amx_fp16")
    return bool(found and torch.ops.mkldnn._is_mkldnn_fp16_supported())
