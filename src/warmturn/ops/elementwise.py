"""The operators between a layer's products, in torch. Each token's row is computed by itself.

On a GPU they take little time but many launches, so `cuda/elementwise.py` makes each one kernel.
Inputs may be slices of a wider tensor, but their last dimension has no gaps.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.blocks import Routing
from warmturn.ops.reference.recurrent import Gates

GateFunction = Literal["silu", "sigmoid", "gelu_tanh"]

# Added under the square root when a delta net scales its queries and keys to unit length.
L2_NORM_EPSILON = 1e-6


class Norm(NamedTuple):
    """An RMS norm over the last dimension of [tokens, heads, dim]."""

    weight: Tensor | None  # float32: [dim] if the heads share it, and else [heads, dim]
    epsilon: float


class Decay(NamedTuple):
    """The log of a scan's decay is `rate * softplus(logits + bias)`."""

    rate: Tensor  # [heads]
    bias: Tensor  # [heads], or [heads, key dim] if each channel of a key has its own decay


class ScanArguments(NamedTuple):
    """The arguments of `Backend.scan`, in float32."""

    q: Tensor
    k: Tensor
    v: Tensor
    gates: Gates


class Elementwise:
    """Runs each operator as several of torch's. It has no state."""

    def __init__(self, batch_invariant: Callable[[Any], Callable[..., Tensor]]) -> None:
        """`batch_invariant` is the back end's."""
        self._silu = batch_invariant(F.silu)
        self._sigmoid = batch_invariant(torch.sigmoid)
        self._softplus = batch_invariant(F.softplus)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Return the norm of x [tokens, heads, dim], in x's type."""
        return _normed(x, norm).to(x.dtype)

    def add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return `x + residual` and its norm. Both have one shape and type."""
        total = x + residual
        return total, _normed(total, norm).to(x.dtype)

    def gated_norm(
        self, x: Tensor, gate: Tensor, function: GateFunction, norm: Norm, *, gate_first: bool
    ) -> Tensor:
        """Return the norm of x, gated either before or after it, in the gate's type."""
        factors = self._activate(gate.float(), function)
        out = _normed(x * factors, norm) if gate_first else _normed(x, norm) * factors
        return out.to(gate.dtype)

    def gate(
        self, x: Tensor, gate: Tensor, function: GateFunction, addend: Tensor | None = None
    ) -> Tensor:
        """Return `x * function(gate) + addend` in x's type, for x of [tokens, heads, dim].

        The gate's last dimension may have the size 1.
        """
        out = x * self._activate(gate.float(), function)
        return (out if addend is None else out + addend).to(x.dtype)

    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: tuple[Norm, Norm] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return q and k [tokens, heads, dim], normed by head if so asked, and then rotated.

        `cos` and `sin` are [tokens, n]. Channel i turns with channel i + n, and channels from 2n
        on stay as they are.
        """
        turned = []
        pairs = cos.shape[1]
        cos, sin = cos[:, None].float(), sin[:, None].float()
        for x, norm in zip((q, k), norms or (None, None), strict=True):
            wide = x.float() if norm is None else _normed(x, norm)
            first, second, rest = wide.tensor_split([pairs, 2 * pairs], 2)
            pieces = [first * cos - second * sin, second * cos + first * sin, rest]
            turned.append(torch.cat(pieces, 2).to(x.dtype))
        return turned[0], turned[1]

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return each token's weights in float32, and its experts, both [tokens, top k]."""
        scores = logits.float().sigmoid() if routing.uses_sigmoid else logits.float().softmax(1)
        ranks = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.groups:
            by_group = ranks.unflatten(1, (routing.groups, -1))
            best_groups = by_group.topk(2).values.sum(2).topk(routing.top_groups).indices
            is_out = torch.ones_like(by_group[..., 0], dtype=torch.bool)
            is_out.scatter_(1, best_groups, False)
            ranks = by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        chosen = ranks.topk(routing.top_k).indices
        weights = scores.gather(1, chosen)
        if routing.normalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * routing.scale, chosen

    def delta_inputs(
        self,
        mixed: Tensor,
        beta_logits: Tensor,
        decay_logits: Tensor,
        decay: Decay,
        key_shape: tuple[int, int],
    ) -> ScanArguments:
        """Return a delta net's inputs, from its convolution's output, which may be overwritten.

        `mixed` has q, k and v side by side. `key_shape` is the heads and the dimension of q and k.
        """
        key_heads, key_dim = key_shape
        mixed = self._silu(mixed, inplace=True)
        qk = mixed[:, : 2 * key_heads * key_dim].unflatten(1, (2, -1, key_dim))
        v = mixed[:, 2 * key_heads * key_dim :].unflatten(1, (len(decay.rate), -1))

        # Scale q and k to unit length, and q also by 1 / sqrt(dim).
        scale = sum_of_squares(qk).add_(L2_NORM_EPSILON).rsqrt_()
        scale[:, 0].mul_(key_dim**-0.5)
        q, k = qk.mul_(scale).unbind(1)
        rate = decay.rate if decay.bias.ndim == 1 else decay.rate[:, None]
        log_decay = rate * self._softplus(decay_logits.float() + decay.bias)
        return ScanArguments(q, k, v, Gates(log_decay, self._sigmoid(beta_logits.float())))

    def delta_output(self, y: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        """Return a delta net's `gated_norm` of its scan's output, which may be overwritten.

        It rounds before the gate, as transformers does. `gate` and the result are [tokens, width].
        """
        assert norm.weight is not None
        mean_square = sum_of_squares(y).div_(y.shape[2])
        y.mul_(mean_square.add_(norm.epsilon).rsqrt_()).mul_(norm.weight)
        return y.flatten(1).to(gate.dtype).mul_(self._silu(gate))

    def mamba_inputs(
        self,
        mixed: Tensor,
        dt_logits: Tensor,
        decay: Decay,
        key_shape: tuple[int, int],
        dt_limits: tuple[float, float],
    ) -> tuple[ScanArguments, Tensor]:
        """Return Mamba-2's inputs, and v as it was before it was scaled by dt.

        `mixed` has v, k and q side by side. The other arguments are as for `delta_inputs`.
        """
        key_heads, key_dim = key_shape
        width = mixed.shape[1] - 2 * key_heads * key_dim
        mixed = self._silu(mixed, inplace=True)
        v = mixed[:, :width].unflatten(1, (len(decay.rate), -1))
        k, q = mixed[:, width:].unflatten(1, (2, key_heads, -1)).unbind(1)
        dt = self._softplus(dt_logits.float() + decay.bias).clamp_(*dt_limits)
        return ScanArguments(q, k, v * dt[..., None], Gates(decay.rate * dt)), v

    def add_product(self, y: Tensor, x: Tensor, factors: Tensor) -> None:
        """Add `x * factors` to y."""
        y.add_(x * factors)  # addcmul_ may round some elements once and others twice

    def _activate(self, x: Tensor, function: GateFunction) -> Tensor:
        if function == "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        return self._silu(x) if function == "silu" else self._sigmoid(x)


def sum_of_squares(x: Tensor) -> Tensor:
    """Return the sum of squares over the last dimension, which is kept with size 1."""
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norm.square_()


def _normed(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    x = x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    return x if norm.weight is None else x * norm.weight
