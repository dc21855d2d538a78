"""Descriptions of whole residual blocks, so that a back end can run many of them as one call.

A block computes `x += out_proj(mix(in_proj(rms_norm(x))))`, where `mix` is attention, a gated delta
net or an MLP's activation. All tensors here are float32 and contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.reference.linear import Projection

# Takes (batch, hidden, cos_sin), and updates the float32 hidden states in place. A row of cos_sin
# holds a token's rotary cosines and then its sines.
Fused = Callable[[Batch, Tensor, Tensor], None]


@dataclass(frozen=True)
class AttentionMixer:
    """Attention. `in_proj` gives queries, keys, values and, if `gated`, an output gate's logits."""

    layer: int
    heads: int
    kv_heads: int
    dim: int
    scale: float
    window: int  # 0 for full attention
    q_norm: Tensor | None
    k_norm: Tensor | None
    gated: bool


@dataclass(frozen=True)
class DeltaMixer:
    """A gated delta net. `in_proj` gives queries, keys, values and the output gate's logits."""

    layer: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    gates: Projection  # from the normed input to the logits of beta, then those of the decay
    taps: Tensor  # the convolution's weights, [width, channels]
    conv_bias: Tensor | None
    # A head's log decay is `decay_rate * softplus(logit + dt_bias)`.
    decay_rate: Tensor
    dt_bias: Tensor
    out_norm: Tensor


@dataclass(frozen=True)
class Block:
    """One residual block.

    Without a mixer it is a SwiGLU MLP: the SiLU of the first half of `in_proj`'s output is
    multiplied by the second half.
    """

    norm: Tensor
    epsilon: float
    in_proj: Projection
    out_proj: Projection
    mixer: AttentionMixer | DeltaMixer | None = None

    @property
    def parts(self) -> list[PartKey]:
        """The keys in `Memory.tensors` of the state that the block reads and writes."""
        if self.mixer is None:
            return []
        names = ("k", "v") if isinstance(self.mixer, AttentionMixer) else ("conv", "scan")
        return [(self.mixer.layer, name) for name in names]
