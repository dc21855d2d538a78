"""One layer's tensors, and the steps that undo what llama.cpp's converter did to them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from warmturn.ops.quantized import Format, Quantized
from warmturn.ops.weights import Rows, Source, Weight

Value = Weight | Tensor


class Layer:
    """Holds tensors by their GGUF names within the layer, such as "attn_q.weight".

    A step passes over a tensor that is not there, since layers differ in what they have. One that
    finds a tensor of the wrong shape raises ValueError. No step reads a matrix or rounds anything.
    """

    def __init__(self, index: int, tensors: dict[str, Value]) -> None:
        self.index = index
        self.tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def floats(self, name: str) -> Tensor:
        value = self.tensors[name]
        return value.floats() if isinstance(value, Weight) else value

    def reshape(self, name: str, *shape: int) -> None:
        """Reshape a small tensor. llama.cpp's tools add and drop dimensions of length 1."""
        if name in self:
            self.tensors[name] = self.floats(name).reshape(shape)

    def split(self, name: str, sizes: Mapping[str, int]) -> None:
        """Cut a tensor's outputs into consecutive parts, which have these names and sizes."""
        if name in self:
            self._require_outputs(name, sum(sizes.values()))
            whole = self.tensors.pop(name)
            cuts = torch.arange(outputs_of(whole)).split(list(sizes.values()))
            for part, outputs in zip(sizes, cuts, strict=True):
                self._add(part, _take(whole, outputs))

    def join(self, name: str, *parts: str) -> None:
        """Replace some tensors with one that has all their outputs, if they are all there."""
        if not all(part in self for part in parts):
            return
        values = [self.tensors.pop(part) for part in parts]
        if all(isinstance(value, Weight) for value in values):
            if len({(*value.shape[:-2], value.shape[-1]) for value in values}) > 1:
                raise ValueError(f"{' and '.join(parts)} do not take the same inputs")
            self._add(name, Weight.concatenate([Weight.of(value) for value in values]))
        else:
            self._add(name, torch.cat([v for v in values if isinstance(v, Tensor)], -1))

    def reorder_outputs(self, name: str, order: Tensor) -> None:
        """Make output `i` the one that is now output `order[i]`."""
        if name in self:
            self._require_outputs(name, len(order))
            self.tensors[name] = _take(self.tensors[name], order)

    def reorder_inputs(self, name: str, order: Tensor) -> None:
        """Make a matrix's input `i` the one that is now input `order[i]`."""
        if name in self:
            weight = Weight.of(self.tensors[name])
            if weight.shape[-1] != len(order):
                raise ValueError(f"{name} has {weight.shape[-1]} inputs, and not {len(order)}")
            sources = tuple(_with_inputs_reordered(source, order) for source in weight.sources)
            self.tensors[name] = replace(weight, sources=sources)

    def _add(self, name: str, value: Value) -> None:
        if name in self:
            raise ValueError(f"{name} is stored twice, once as part of another tensor")
        self.tensors[name] = value

    def _require_outputs(self, name: str, expected: int) -> None:
        if (outputs := outputs_of(self.tensors[name])) != expected:
            raise ValueError(f"{name} has {outputs} outputs, and not {expected}")


def renamed(name: str, names: Mapping[str, str]) -> str | None:
    """Look up a tensor's whole name, or else the name of the module whose weight or bias it is."""
    module, _, kind = name.rpartition(".")
    if name in names:
        return names[name]
    if module in names and kind in ("weight", "bias"):
        return f"{names[module]}.{kind}"
    return None


def outputs_of(value: Value) -> int:
    """Return the outputs of a matrix, or of a bias, in which they are the last dimension."""
    return value.shape[-2] if isinstance(value, Weight) else value.shape[-1]


def _take(value: Value, outputs: Tensor) -> Value:
    return value.take(outputs) if isinstance(value, Weight) else value[..., outputs]


def _with_inputs_reordered(source: Source, order: Tensor) -> Source:
    # Codes cannot leave the group whose scale they share, so quantised columns stay where they
    # are, and say which input each multiplies.
    stored = source.format
    new_format = replace(stored, reordered=True) if isinstance(stored, Format) else stored
    columns = order.argsort()

    def reorder(rows: Rows) -> Rows:
        if isinstance(rows, Quantized):
            assert isinstance(new_format, Format)
            return replace(rows, format=new_format, columns=columns)
        return rows[:, order]

    return source.converted(new_format, reorder)
