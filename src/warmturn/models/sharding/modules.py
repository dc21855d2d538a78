"""The modules that only a sharded model has. None of them waits for the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.ops.ranks import Group


def add_up(group: Group, x: Tensor) -> Tensor:
    """Return the sum of x over the ranks. x may be overwritten."""
    if not x.is_cpu or group.size <= 2:
        return group.all_reduce(x)
    # gloo adds the ranks in an order that depends on an element's place in the tensor. A token's
    # bits would then depend on its batch, and a hit would differ from a cold run.
    first, *others = group.all_gather(x)
    total: Tensor = first.float()
    for other in others:
        total += other
    return total.to(x.dtype)


def add_up_output(group: Group, module: nn.Module, inputs: object, output: Any) -> Any:
    """A forward hook for a module of which each rank computes a part of the (first) output."""
    if isinstance(output, tuple):
        return (add_up(group, output[0]), *output[1:])
    return add_up(group, output)


class Widened(nn.Module):
    """A linear layer that holds the columns of some inputs that other ranks have, and zeroes them.

    `sources` has, for each column, the place of its input in x, or x's width for a zero.
    """

    def __init__(self, linear: nn.Module, sources: Tensor) -> None:
        super().__init__()
        self.linear = linear
        self.sources = sources

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.linear(F.pad(x, (0, 1)).index_select(-1, self.sources))
        return out


class Absent(nn.Module):
    """Stands for an MLP or for experts that have too few blocks to give this rank one."""

    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        return torch.zeros_like(x)


class NormAcrossRanks(nn.Module):
    """An RMS norm of channels that several ranks have equally many of.

    The ranks fall into `sections` of consecutive ones, and each section is normalised by itself.
    Replicated channels do not change the mean, as long as all have equally many replicas.
    """

    def __init__(self, weight: Tensor, epsilon: float, group: Group, sections: int = 1) -> None:
        super().__init__()
        self.weight = weight
        self._epsilon = epsilon
        self._group = group
        count = group.size // sections
        first = group.rank // count * count
        self._section = slice(first, first + count)

    def forward(self, x: Tensor) -> Tensor:
        values = x.float()
        by_rank = self._group.all_gather(values.square().mean(-1))[self._section]
        # With the ranks last, the order of the sum is the same for any number of tokens.
        mean_square = by_rank.movedim(0, -1).contiguous().mean(-1, keepdim=True)
        return self.weight * (values * (mean_square + self._epsilon).rsqrt()).to(x.dtype)


class GatedNormAcrossRanks(nn.Module):
    """Mamba-2's gated norm, for a group of heads that lies on several ranks."""

    def __init__(
        self, norm: NormAcrossRanks, silu: Callable[[Tensor], Tensor], norm_first: bool
    ) -> None:
        super().__init__()
        self.across = norm
        self._silu = silu
        self._norm_first = norm_first

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        factors = self._silu(gate.float())
        out: Tensor = self.across(y) * factors if self._norm_first else self.across(y * factors)
        return out


class ShardedEmbedding(nn.Module):
    """An embedding of which each rank has `count` tokens' rows."""

    def __init__(self, own: nn.Module, count: int, group: Group) -> None:
        super().__init__()
        self.own = own
        self._count = count
        self._group = group

    def forward(self, tokens: Tensor) -> Tensor:
        is_foreign = tokens // self._count != self._group.rank
        rows = self.own(tokens % self._count).masked_fill_(is_foreign[..., None], 0)
        return self._group.all_reduce(rows)  # exact in any order, since all terms but one are zero


class ShardedHead(nn.Module):
    """An output head of which each rank has some tokens' rows. All get all the logits."""

    def __init__(self, own: nn.Module, vocab_size: int, group: Group) -> None:
        super().__init__()
        self.own = own
        self._vocab_size = vocab_size
        self._group = group

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty(*x.shape[:-1], self._vocab_size)
        by_rank = self._group.all_gather(self.own(x))
        return by_rank.movedim(0, -2).flatten(-2)[..., : self._vocab_size].contiguous()
