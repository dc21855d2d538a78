"""Residual blocks, described whole so that a back end can run many of them as one call.

A block adds `after(mix(before(rms_norm(x))))` to x. Its tensors are float32 and contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.reference.linear import Projection

# Updates float32 hidden states in place, given each token's rotary cosines and then its sines.
Fused = Callable[[Batch, Tensor, Tensor], None]


@dataclass(frozen=True)
class Attend:
    """Takes queries, keys, values and, if `gated`, the logits of an output gate."""

    layer: int
    heads: int
    kv_heads: int
    dim: int
    scale: float
    window: int
    q_norm: Tensor | None
    k_norm: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Delta:
    """A gated delta net. Takes queries, keys, values and the output gate."""

    layer: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    gates: Projection  # from the normed input to the logits of beta, then of the decay
    taps: Tensor
    conv_bias: Tensor | None
    rate: Tensor
    step_bias: Tensor
    out_norm: Tensor


@dataclass(frozen=True)
class Block:
    """Without a mixer, it multiplies the SiLU of its first half by its second half."""

    norm: Tensor
    epsilon: float
    before: Projection
    after: Projection
    mixer: Attend | Delta | None = None

    @property
    def parts(self) -> list[PartKey]:
        if self.mixer is None:
            return []
        names = ("k", "v") if isinstance(self.mixer, Attend) else ("conv", "scan")
        return [(self.mixer.layer, name) for name in names]
