"""An index with one key for each group of consecutive tokens, which are chosen together.

A group's key is full KV, in the row of the group's last token. So a row depends on no later token,
and KV can be cut anywhere. The inputs of the unfinished group are recurrent state. They are kept as
a convolution's latest inputs, so that snapshots, rollback and `--layer-split` need nothing new.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.spec import DType, Part, StateClass
from warmturn.models.advice import unsupported
from warmturn.models.mixers import RecurrentLayer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.reference.sparse import NO_POSITION


class PooledIndexer(RecurrentLayer):
    """Owns a layer's index. A subclass pools the keys with `convolve`, and calls `choose`."""

    conv_part = "index_group"

    def __init__(
        self,
        hf_layer: Any,
        backend: Backend,
        *,
        key_dim: int,
        group_size: int,
        budget: int,
        sees_unfinished_group: bool = True,
    ) -> None:
        """`budget` is how many tokens a query chooses, besides those of its unfinished group."""
        if budget < group_size:
            raise unsupported(f"the indexer's {budget} tokens are not even one group of them")
        super().__init__(hf_layer, backend)
        if group_size == 1:
            # The cache cannot keep a recurrent state of no bytes, so add a tap that has no effect.
            self.taps = F.pad(self.taps, (0, 0, 1, 0))
        self.key_dim = key_dim
        self.group_size = group_size
        self._chosen_groups = budget // group_size
        self._sees_unfinished_group = sees_unfinished_group

    def index_part(self, dtype: DType) -> Part:
        """Its attention declares this before any other KV. A layer split sends them in order."""
        return Part(self.layer, "index", StateClass.FULL, (1, self.key_dim), dtype)

    def choose(self, batch: Batch, keys: Tensor, q: Tensor, weights: Tensor) -> Tensor:
        """Store the keys of the groups that end in this batch, and return each query's positions.

        `keys` is [tokens, 1, dim]: for each token, the key of a group that would end with it. `q`
        and `weights` are as for `Backend.choose_positions`.
        """
        size = self.group_size
        part = (self.layer, "index")
        positions = batch.positions[:, None].int()
        unfinished = (positions + 1) % size  # how many tokens the query's own group has so far
        # The other rows are never read, and zeros take no room in a packed tier.
        self.backend.store_rows(batch, part, keys.masked_fill(unfinished[..., None] > 0, 0))
        last_positions = self.backend.choose_positions(
            batch, part, q, weights, count=self._chosen_groups, stride=size
        )

        steps_back = torch.arange(size - 1, -1, -1, dtype=torch.int32, device=positions.device)
        chosen = (last_positions[..., None] - steps_back).flatten(1).clamp_(min=NO_POSITION)
        if not self._sees_unfinished_group:
            return chosen
        steps_back = steps_back[1:]
        latest = (positions - steps_back).masked_fill_(steps_back >= unfinished, NO_POSITION)
        return torch.cat([chosen, latest], 1)
