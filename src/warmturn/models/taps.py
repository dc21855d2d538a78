"""Has a model hand out the hidden states of some of its layers, which a trained drafter reads."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from warmturn.models.model import Model
from warmturn.ops.batch import Batch


def tap_layers(model: Model, layers: Sequence[int]) -> None:
    """Have each forward pass leave these layers' inputs side by side in `batch.hidden`.

    The number of layers stands for the last one's output, before the final norm. CUDA graphs and
    `--layer-split` pass `batch.hidden` on, so this must only come before any graph is captured.
    """
    network: Any = model.network
    if hasattr(network, "fused_decoder"):
        network.fused_decoder.tap(layers)
        return
    modules = network.base_model.layers
    for index, layer in enumerate(layers):
        keep = _Tap(index, len(layers))
        if layer < len(modules):
            modules[layer].register_forward_pre_hook(keep.input, with_kwargs=True)
        else:
            modules[-1].register_forward_hook(keep.output, with_kwargs=True)


class _Tap:
    """The hooks that fill one of `count` equal parts of the rows of `batch.hidden`."""

    def __init__(self, index: int, count: int) -> None:
        self._index = index
        self._count = count

    def input(self, layer: object, args: Sequence[Tensor], kwargs: dict[str, Any]) -> None:
        self._keep(kwargs["batch"], args[0] if args else kwargs["hidden_states"])

    def output(self, layer: object, args: object, kwargs: dict[str, Any], result: Any) -> None:
        self._keep(kwargs["batch"], result[0] if isinstance(result, tuple) else result)

    def _keep(self, batch: Batch, hidden: Tensor) -> None:
        if hidden.ndim == 4:
            hidden = _mean_of_streams(hidden)
        _, tokens, width = hidden.shape
        if batch.hidden is None:
            batch.hidden = hidden.new_empty(tokens, self._count * width)
        # A copy, since a layer may change its input in place.
        batch.hidden.narrow(1, self._index * width, width).copy_(hidden[0])


def _mean_of_streams(streams: Tensor) -> Tensor:
    """Join hyper-connections' streams [1, tokens, streams, width], as vLLM does for its drafters.

    They are added one by one, since torch's own mean may round differently in another batch.
    """
    total = reduce(torch.add, streams.float().unbind(2))
    return (total / streams.shape[2]).to(streams.dtype)
