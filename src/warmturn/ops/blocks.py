"""Descriptions of whole residual blocks, so that a back end can run many of them as one call.

A block computes `x += out_proj(mix(in_proj(rms_norm(x))))`, where `mix` is attention, a gated delta
net, an MLP's activation or that of some experts. All tensors here are float32 and contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.reference.linear import Projection


class Fused(Protocol):
    """Runs a whole `Decoder`."""

    def __call__(
        self, batch: Batch, hidden: Tensor, wanted: Tensor | None, embedded: Tensor | None = None
    ) -> Tensor:
        """Return the output for the rising rows `wanted`, or for all rows if that is None.

        `hidden` is the first block's input, and may be overwritten. `embedded` is the second input
        of a block that has a `Join`.
        """


@dataclass(frozen=True)
class AttentionMixer:
    """Attention. `in_proj` gives queries, keys, values and, if `gated`, an output gate's logits."""

    layer: int
    heads: int
    kv_heads: int
    dim: int
    scale: float
    window: int  # 0 for full attention
    # The weights of RMS norms. Each is as long as one head, or as all the heads together.
    q_norm: Tensor | None
    k_norm: Tensor | None
    gated: bool
    # The heads may be cut into equal slices, which keep their KV as the layers from `layer` on.
    slices: int = 1

    @property
    def layers(self) -> range:
        return range(self.layer, self.layer + self.slices)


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
class Routing:
    """How a token's experts, and the weight of each, follow from the router's logits."""

    experts: int
    top_k: int
    uses_sigmoid: bool  # to turn logits into scores. Otherwise it is a softmax.
    normalises: bool  # whether the chosen scores are divided by their sum
    scale: float = 1.0  # multiplies every weight
    bias: Tensor | None = None  # added to the scores to choose, but not to weigh
    # The experts are in equal groups, and only those of the best `top_groups` can be chosen.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class ExpertsMixer:
    """A mixture of SwiGLU experts. `in_proj` and `out_proj` are stacks of their matrices."""

    # From the normed input to a logit for each expert. If there is one more output, its sigmoid
    # scales the shared expert.
    router: Projection
    routing: Routing
    shared: tuple[Projection, Projection] | None  # the two projections of an expert for every token


@dataclass(frozen=True)
class Join:
    """Gives `in_proj` a token's normed embedding, and then the normed x. EAGLE-3 begins so."""

    embedding_norm: Tensor
    norms_residual: bool  # whether the block's output is added to the normed x, in place of x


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
    mixer: AttentionMixer | DeltaMixer | ExpertsMixer | None = None
    join: Join | None = None

    @property
    def parts(self) -> list[PartKey]:
        """The keys in `Memory.tensors` of the state that the block reads and writes."""
        if self.mixer is None or isinstance(self.mixer, ExpertsMixer):
            return []
        if isinstance(self.mixer, AttentionMixer):
            return [(layer, name) for layer in self.mixer.layers for name in ("k", "v")]
        return [(self.mixer.layer, name) for name in ("conv", "scan")]


@dataclass(frozen=True)
class Decoder:
    """All of a model's blocks, and the RMS norm after them. The last block must keep no state."""

    blocks: Sequence[Block]
    norm: Tensor
    # A token's rotary angles are its position times these. The cosines and sines are then scaled.
    frequencies: Tensor
    rotary_scale: float
    # The blocks whose inputs are left side by side in `batch.hidden`, for every token. The number
    # of blocks stands for the input of the last norm.
    taps: Sequence[int] = ()
