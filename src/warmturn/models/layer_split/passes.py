"""One rank's part of a forward pass: what it does where an operator touches a layer's state.

Only a layer's owner can touch it. The other ranks get the owner's result, except for a prefill's
attention, which is too much work for one rank: for that they get the KV.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from warmturn.core.layer_split import PIECES_PER_RANK
from warmturn.core.step import Span
from warmturn.models.layer_split.division import Division
from warmturn.models.layer_split.histories import Histories
from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.ranks import Group

# Runs an operator on a batch, given tensors that have a row for each of that batch's tokens.
Operator = Callable[[Batch, Sequence[Tensor]], Tensor]
# Stores a row for each of a batch's tokens.
Store = Callable[[Batch, Tensor], None]


class WholePass:
    """A pass in which every rank runs all the tokens, as in a decode. A graph can capture it."""

    def __init__(self, whole: Batch, owners: Mapping[int, int], group: Group) -> None:
        self._whole = whole
        self._owners = owners
        self._group = group
        self.local = whole  # the batch that this rank's network runs

    def attend(self, layer: int, operator: Operator, inputs: Sequence[Tensor]) -> Tensor:
        """Return a layer's attention. `inputs` are the queries, and then the new KV."""
        queries = inputs[0]
        return self._from_owner(layer, operator, self._whole, inputs, queries.shape, queries.dtype)

    def store(self, part: PartKey, store: Store, rows: Tensor) -> None:
        """Store one part of a sparse attention layer's new KV."""
        if self._owners[part[0]] == self._group.rank:
            store(self._whole, rows)

    def read(
        self,
        layer: int,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        """Run an operator that reads what `store` has stored, and gives `shape` for each token."""
        shape = (len(inputs[0]), *shape)
        return self._from_owner(layer, operator, self._whole, inputs, shape, dtype)

    def recur(
        self, layer: int, operator: Operator, inputs: Sequence[Tensor], shape: Sequence[int]
    ) -> Tensor:
        """Return a layer's convolution or scan, which has this `shape` for each token."""
        shape = (len(inputs[0]), *shape)
        return self._from_owner(layer, operator, self._whole, inputs, shape, torch.float32)

    def whole_logits(self, logits: Tensor) -> Tensor:
        return logits

    def whole_rows(self, x: Tensor) -> Tensor:
        """Return a row for each of the step's tokens, given one for each of this rank's."""
        return x

    def _from_owner(
        self,
        layer: int,
        operator: Operator,
        batch: Batch,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        owner = self._owners[layer]
        if owner == self._group.rank:
            out = operator(batch, inputs).to(dtype).contiguous()
            assert out.shape == tuple(shape)  # ranks that disagree on a size hang
        else:
            out = inputs[0].new_empty(shape, dtype=dtype)
        return self._group.broadcast(out, owner)


class DividedPass(WholePass):
    """A pass in which each rank runs the decodes, and its own pieces of the prefills.

    The scratch may lack room for some prefills' history. Their tokens are divided all the same, but
    the owner attends for them, as it does for the decodes.
    """

    def __init__(
        self,
        whole: Batch,
        owners: Mapping[int, int],
        group: Group,
        prefills: Collection[int],
        in_scratch: Sequence[int],
        start_histories: Callable[[Batch, Sequence[Span], Sequence[Span]], Histories],
    ) -> None:
        """`prefills` has the indices of the spans to divide, and `in_scratch` some of those."""
        super().__init__(whole, owners, group)
        left_out = [index for index in sorted(prefills) if index not in in_scratch]
        division = Division(whole, [*left_out, *in_scratch], group)
        self._rows = division.tokens
        self._logit_rows = division.logits
        self.local = Batch(division.spans, whole.memory, whole.device, fed=whole.fed)

        # This rank's last rows are its pieces of the prefills in the scratch. The rows before them
        # are its part of the batch for which the owner attends.
        pieces = division.spans[-PIECES_PER_RANK * len(in_scratch) :]
        self._own_rows = sum(len(piece.tokens) for piece in pieces)
        others = [index for index in range(len(whole.spans)) if index not in in_scratch]
        self._for_owner = Batch([whole.spans[i] for i in others], whole.memory, whole.device)
        divided = [others.index(index) for index in left_out]
        self._owner_rows = Division(self._for_owner, divided, group).tokens if others else None
        self._histories = start_histories(whole, [whole.spans[i] for i in in_scratch], pieces)

    def attend(self, layer: int, operator: Operator, inputs: Sequence[Tensor]) -> Tensor:
        queries, *new_kv = inputs
        self._histories.arrive(layer, new_kv, self._rows)
        return self.read(layer, operator, inputs, queries.shape[1:], queries.dtype)

    def store(self, part: PartKey, store: Store, rows: Tensor) -> None:
        gathered = self._rows.gather(rows)
        store(self._histories.await_part(part), gathered)

    def read(
        self,
        layer: int,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        own = operator(self._histories.reader(layer), [x[-self._own_rows :] for x in inputs])
        if self._owner_rows is None:
            return own
        gathered = self._owner_rows.gather_together([x[: -self._own_rows] for x in inputs])
        shape = (len(gathered[0]), *shape)
        out = self._from_owner(layer, operator, self._for_owner, gathered, shape, dtype)
        return torch.cat([self._owner_rows.select(out), own])

    def recur(
        self, layer: int, operator: Operator, inputs: Sequence[Tensor], shape: Sequence[int]
    ) -> Tensor:
        gathered = self._rows.gather_together(inputs)
        return self._rows.select(super().recur(layer, operator, gathered, shape))

    def whole_logits(self, logits: Tensor) -> Tensor:
        return self._logit_rows.gather(logits)

    def whole_rows(self, x: Tensor) -> Tensor:
        return self._rows.gather(x)
