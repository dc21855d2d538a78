"""Joins linear layers that have one input, so that one product gives all their outputs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from warmturn.models.layers import NEVER_QUANTISED
from warmturn.ops.backend import UNQUANTIZED, Backend
from warmturn.ops.weights import Weight

# Kernels read whole vectors only from rows and slices that start at a multiple of this many values.
_ALIGNMENT = 16


class Joined:
    """Computes several linear layers of `owner`, in as few products as their formats allow.

    Each product takes the place of its first layer, whose name still says whether it is quantised
    or offloaded. The other layers are removed.
    """

    def __init__(self, owner: nn.Module, names: Sequence[str], backend: Backend) -> None:
        self._owner = owner
        self._widths: dict[str, list[int]] = {}  # by the name of a product: those of its layers
        kinds = {name: _kind(getattr(owner, name), name, backend) for name in names}
        for _, alike in groupby(names, kinds.__getitem__):
            first, *others = alike
            linears = [getattr(owner, name) for name in (first, *others)]
            self._widths[first] = [linear.out_features for linear in linears] if others else []
            if others:
                _extend(linears[0], linears[1:])
            for name in others:
                delattr(owner, name)

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Return each layer's output. They may be slices of one tensor."""
        outputs: list[Tensor] = []
        for name, widths in self._widths.items():
            product = getattr(self._owner, name)(x)
            outputs += product.split(widths, -1) if widths else [product]
        return outputs

    def side_by_side(self, x: Tensor) -> Tensor:
        """Return the layers' outputs as one tensor."""
        products: list[Tensor] = [getattr(self._owner, name)(x) for name in self._widths]
        return products[0] if len(products) == 1 else torch.cat(products, -1)


def _kind(linear: Any, name: str, backend: Backend) -> object:
    """Return a value that is equal for layers that gain from being joined."""
    if type(linear) is not nn.Linear or not linear.out_features:
        return object()
    least_bits = UNQUANTIZED if NEVER_QUANTISED.search(name) else 0
    formats = {source.format for source in backend.as_held(linear.weight, least_bits).sources}
    if len(formats) > 1 or any(getattr(format, "reordered", False) for format in formats):
        return object()
    return formats.pop(), linear.bias is None, linear.out_features % _ALIGNMENT == 0


def _extend(first: Any, others: Sequence[Any]) -> None:
    """Add the outputs of the other layers to the first."""
    linears = [first, *others]
    weight = Weight.concatenate([Weight.of(linear.weight) for linear in linears])
    del first.weight
    first.weight = weight
    first.out_features = weight.shape[0]
    if first.bias is not None:
        bias = torch.cat([linear.bias for linear in linears])
        first.bias = nn.Parameter(bias, requires_grad=False)
