"""One rank's part of a forward pass: what it does where an operator touches a layer's state.

Only a layer's owner can touch it. The other ranks get the owner's result, except for a prefill's
attention, which is too much work for one rank: for that they get the KV.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from warmturn.models.layer_split.division import Division
from warmturn.models.layer_split.histories import Histories
from warmturn.ops.batch import Batch
from warmturn.ops.ranks import Group

# Runs an operator on a batch, given tensors that have a row for each of that batch's tokens.
Operator = Callable[[Batch, Sequence[Tensor]], Tensor]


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
        return self._from_owner(layer, operator, inputs, queries.shape, queries.dtype)

    def recur(
        self, layer: int, operator: Operator, inputs: Sequence[Tensor], shape: Sequence[int]
    ) -> Tensor:
        """Return a layer's convolution or scan, which has this `shape` for each token."""
        return self._from_owner(layer, operator, inputs, (len(inputs[0]), *shape), torch.float32)

    def whole_logits(self, logits: Tensor) -> Tensor:
        return logits

    def whole_rows(self, x: Tensor) -> Tensor:
        """Return a row for each of the step's tokens, given one for each of this rank's."""
        return x

    def _from_owner(
        self,
        layer: int,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        owner = self._owners[layer]
        if owner == self._group.rank:
            out = operator(self._whole, inputs).to(dtype).contiguous()
            assert out.shape == tuple(shape)  # ranks that disagree on a size hang
        else:
            out = inputs[0].new_empty(shape, dtype=dtype)
        return self._group.broadcast(out, owner)


class DividedPass(WholePass):
    """A pass in which each rank runs the decodes, and its own pieces of the prefills."""

    def __init__(
        self,
        whole: Batch,
        owners: Mapping[int, int],
        group: Group,
        division: Division,
        histories: Histories,
    ) -> None:
        super().__init__(whole, owners, group)
        self._rows = division.tokens
        self._logit_rows = division.logits
        self._histories = histories
        spans = [*division.common_spans, *division.own_spans]
        self.local = Batch(spans, whole.memory, whole.device, fed=whole.fed)

    def attend(self, layer: int, operator: Operator, inputs: Sequence[Tensor]) -> Tensor:
        queries, *new_kv = inputs
        in_scratch = self._histories.arrive(layer, new_kv)
        owner = self._owners[layer]
        common = self._rows.common
        if owner == self._group.rank:
            out = operator(self.local, inputs).contiguous()
        else:
            out = operator(in_scratch, [x[common:] for x in inputs])
            if common:
                out = torch.cat([out.new_empty(common, *queries.shape[1:]), out]).contiguous()
        if common:
            self._group.broadcast(out[:common], owner)
        return out

    def recur(
        self, layer: int, operator: Operator, inputs: Sequence[Tensor], shape: Sequence[int]
    ) -> Tensor:
        gathered = self._rows.gather_together(inputs)
        return super().recur(layer, operator, gathered, shape)[self._rows.local]

    def whole_logits(self, logits: Tensor) -> Tensor:
        return self._logit_rows.gather(logits)

    def whole_rows(self, x: Tensor) -> Tensor:
        return self._rows.gather(x)
