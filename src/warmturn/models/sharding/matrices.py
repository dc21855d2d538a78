"""Cuts the matrices and small parameters of transformers' modules, in place.

A matrix is an unread `Weight`, unless the model is on the meta device or uses it as a tensor.
"""

from math import lcm
from typing import Any

import torch
from torch import Tensor, nn

from warmturn.models.sharding.modules import Widened
from warmturn.models.sharding.share import Share
from warmturn.ops.columns import column_block, stored_order, take_blocks
from warmturn.ops.weights import Weight


def set_value(module: nn.Module, name: str, value: Weight | Tensor) -> None:
    """Replace a parameter, buffer or unread weight with a value of the same kind."""
    if isinstance(getattr(module, name), nn.Parameter):
        assert isinstance(value, Tensor)
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, name, value)


def keep(module: nn.Module, name: str, entries: Tensor, dim: int = 0) -> None:
    """Keep these entries of a module's tensor, if it has one, or these outputs of its weight."""
    value = getattr(module, name, None)
    if isinstance(value, Weight):
        set_value(module, name, value.take(entries))
    elif value is not None:
        set_value(module, name, value.index_select(dim, entries.to(value.device)))


def keep_outputs(linear: Any, outputs: Tensor) -> None:
    keep(linear, "weight", outputs)
    keep(linear, "bias", outputs)
    linear.out_features = len(outputs)


def keep_channels(conv: Any, channels: Tensor) -> None:
    """Keep these channels of a depthwise convolution."""
    keep(conv, "weight", channels)
    keep(conv, "bias", channels)


def keep_inputs(owner: nn.Module, name: str, inputs: Tensor, share: Share) -> None:
    """Make the output projection `name` of `owner` take only these inputs, which are consecutive.

    A quantised block cannot be cut. So the rank holds every block with one of its inputs, and gives
    zeros for the other inputs in those blocks.
    """
    linear = getattr(owner, name)
    if share.group.rank > 0:
        clear_bias(linear, "bias")
    if not isinstance(linear.weight, Weight):
        keep(linear, "weight", inputs, dim=1)
        linear.in_features = len(inputs)
        return
    block = block_of(linear.weight, share)
    order = stored_order(linear.weight)
    blocks = (order.argsort()[inputs] // block).unique()
    held = order[torch.isin(torch.arange(len(order)) // block, blocks)]
    linear.weight = take_blocks(linear.weight, block, blocks.tolist())
    linear.in_features = len(held)
    if not held.equal(inputs):
        is_own = torch.isin(held, inputs)
        sources = torch.where(is_own, held - inputs[0], len(inputs))
        setattr(owner, name, Widened(linear, sources.to(share.backend.device)))


def clear_bias(module: nn.Module, name: str) -> None:
    """Zero an output's bias. All ranks but one do so, or their sum would have it several times."""
    bias = getattr(module, name, None)
    if bias is not None:
        set_value(module, name, torch.zeros_like(bias))


def block_of(weight: Weight | Tensor, share: Share) -> int:
    """Return how many of a weight's stored columns must stay together, as the back end holds it."""
    if not isinstance(weight, Weight):
        return 1
    return lcm(*map(column_block, share.backend.as_held(weight).sources))
