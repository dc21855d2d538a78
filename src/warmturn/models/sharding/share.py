"""Which of a model's heads, channels and tokens one rank has."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, lcm

import torch
from torch import Tensor

from warmturn.ops.backend import Backend
from warmturn.ops.ranks import Group

# A GPU's products are fastest when the rows of 16-bit matrices are a multiple of 16 bytes.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Share:
    """One rank's place among the ranks that divide each layer."""

    group: Group
    backend: Backend  # which will hold the matrices, and may round them in blocks

    def heads(self, count: int) -> range:
        """Return its heads. If there are fewer than ranks, neighbouring ranks have the same one."""
        first = self.group.rank * count // self.group.size
        return range(first, first + max(1, count // self.group.size))

    def channels(self, count: int, dim: int = 1) -> Tensor:
        """Return the channels of its heads, among `count` heads that have `dim` each."""
        heads = self.heads(count)
        return torch.arange(heads.start * dim, heads.stop * dim)

    def fused_channels(self, *sections: tuple[int, int]) -> Tensor:
        """Return its channels of several outputs that lie side by side, each as (heads, dim)."""
        return side_by_side([(self.channels(count, dim), count * dim) for count, dim in sections])

    def width(self, width: int, block: int, turn: int) -> range:
        """Return its part of an MLP's width, in whole blocks. That may be nothing.

        The blocks that are left over go to other ranks on each `turn`, so that the ranks' memory
        evens out over the layers.
        """
        block = lcm(block, _ALIGNMENT)
        each, left_over = divmod(ceil(width / block), self.group.size)
        place = (self.group.rank - turn * left_over) % self.group.size
        first = place * each + min(place, left_over)
        count = each + (place < left_over)
        return range(min(first * block, width), min((first + count) * block, width))

    def tokens(self, vocab_size: int) -> range:
        """Return its token ids. All ranks have equally many, so the last may pass the end."""
        count = ceil(vocab_size / (self.group.size * _ALIGNMENT)) * _ALIGNMENT
        return range(self.group.rank * count, (self.group.rank + 1) * count)


def side_by_side(sections: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Return channels of a fused output, from each section's chosen channels and whole width."""
    chosen = []
    start = 0
    for channels, width in sections:
        chosen.append(start + channels)
        start += width
    return torch.cat(chosen)
