"""An EAGLE-3 head, in a form that learns from little text. `export.py` gives it the usual form.

It differs from the usual form in two ways:

- Embeddings and hidden states are whitened by fixed matrices, which are later folded into weights.
- EAGLE-3's residual stream has only the hidden state, so the newest token gets in only through
  attention. Here most heads are fixed to attend to their own position and pass its embedding on.
  Training need not compute them. Only the others, the context heads, learn where to look.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import rotate_half

# With so large a base, most of a key hardly turns, and can match a token at any distance.
ROPE_THETA = 1e8
_DAMPING = 0.02  # of the mean variance, added to each direction's before whitening


@dataclass(frozen=True)
class Shape:
    width: int
    head_dim: int
    mlp_width: int
    epsilon: float

    @property
    def heads(self) -> int:
        """About a third more than fill the width. transformers wants a divisor of the width."""
        most = max(2, self.width * 4 // (3 * self.head_dim))
        return max(count for count in range(2, most + 1) if self.width % count == 0)

    @property
    def context_heads(self) -> int:
        return max(1, self.heads // 3)

    @property
    def passed_width(self) -> int:
        """How many of an embedding's directions the fixed heads pass on."""
        return (self.heads - self.context_heads) * self.head_dim


class Keys(NamedTuple):
    """The context heads' keys and values, each [heads, rows, head_dim]."""

    keys: Tensor
    values: Tensor

    def take(self, rows: Tensor | slice) -> "Keys":
        return Keys(self.keys[:, rows], self.values[:, rows])


def _whitener(rows: Tensor, weights: Tensor) -> Tensor:
    """Return the matrix that gives weighted rows unit variance, with the main directions first."""
    variances, directions = torch.linalg.eigh(((rows.T * weights) @ rows).double())
    scales = (variances + _DAMPING * variances.mean()).rsqrt()
    whitener: Tensor = (directions * scales).flip(1)
    return whitener.float()


def _linear(inputs: int, outputs: int, gain: float = 1.0, bias: bool = False) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(linear.weight, std=gain / inputs**0.5)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


class Head(nn.Module):
    """Owns the weights that are trained, and the fixed tables and whiteners."""

    def __init__(
        self, shape: Shape, embedding: Tensor, unembedding: Tensor, shares: Tensor, states: Tensor
    ) -> None:
        """`shares` are the tokens' frequencies, and `states` a sample of the tapped states."""
        super().__init__()
        self.shape = shape
        width = shape.width
        # The square root keeps the commonest few tokens from deciding everything.
        weights = shares.sqrt() / shares.sqrt().sum()
        self.target_embedding = embedding
        embedding = self._normed(embedding)
        self.embedding_mean = weights @ embedding
        centred = embedding - self.embedding_mean
        self.embedding_whitener = _whitener(centred, weights)[:, : shape.passed_width]
        self.embeddings = centred @ self.embedding_whitener
        centred = unembedding - weights @ unembedding  # a softmax ignores the mean
        self.unembeddings = centred @ _whitener(centred, weights) * (4 / width**0.5)
        evenly = torch.tensor(1 / len(states))
        self.tap_whiteners = torch.stack([_whitener(tap, evenly) for tap in states.split(width, 1)])

        context_width = shape.context_heads * shape.head_dim
        self.fc = _linear(states.shape[1], width)
        self.qkv = _linear(shape.passed_width + width, 3 * context_width, 0.5, bias=True)
        self.out = _linear(shape.passed_width + context_width, width, bias=True)
        self.gate_up = _linear(width, 2 * shape.mlp_width)
        self.down = _linear(shape.mlp_width, width, 0.5)
        self.readout = nn.Linear(width, width, bias=False)
        self.readout.weight.data = torch.eye(width) / 4

    def fc_weight(self) -> Tensor:
        """Return the matrix that mixes the tapped states, with their whitening folded in."""
        by_tap = torch.unflatten(self.fc.weight, 1, (-1, self.shape.width)).transpose(0, 1)
        return (by_tap @ self.tap_whiteners.mT).transpose(0, 1).flatten(1)

    def begin(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Keys]:
        """Run the layer up to its attention. Return the residual, the queries and the keys."""
        hidden = self._normed(hidden)
        projected = self.qkv(torch.cat([self.embeddings[tokens], hidden], 1))
        dim = self.shape.head_dim
        queries, keys, values = projected.unflatten(1, (3, -1, dim)).permute(1, 2, 0, 3)
        angles = (positions[:, None] * ROPE_THETA ** (-torch.arange(0, dim, 2) / dim)).repeat(1, 2)
        queries, keys = (x * angles.cos() + rotate_half(x) * angles.sin() for x in (queries, keys))
        return hidden, queries, Keys(keys, values)

    def finish(self, tokens: Tensor, residual: Tensor, attended: Tensor) -> Tensor:
        """Run the rest of the layer, and return the normed output, which the next draft takes."""
        mixed = torch.cat([self.embeddings[tokens], attended.transpose(0, 1).flatten(1)], 1)
        hidden = residual + self.out(mixed)
        gate, up = self.gate_up(self._normed(hidden)).chunk(2, 1)
        return self._normed(hidden + self.down(F.silu(gate) * up))

    def _normed(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.shape.epsilon)
