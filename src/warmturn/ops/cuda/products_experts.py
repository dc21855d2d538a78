"""A layer's routed experts on a GPU, in a fixed number of launches and with no sync."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.cuda.choice import Candidate, Chooser, Unsupported
from warmturn.ops.cuda.products_matrix import triton_kernels, widened_product
from warmturn.ops.cuda.stacks import Stack
from warmturn.ops.reference import experts, linear
from warmturn.ops.reference.experts import Activation

# Takes a layer, the arguments of a `Mixture`, and a tile of rows.
_Run = Callable[["GpuMixture", Tensor, Tensor, Tensor, int], Tensor]

_DECODE_TILE = 16
_PREFILL_TILES = (64, 128)
# The most rows that an expert may have on average, for each tile but the largest. Some experts get
# more than the average, and a second tile reads their weights again.
_MOST_ROWS = {_DECODE_TILE: 8, _PREFILL_TILES[0]: 48}
# The limits of torch's `grouped_mm`.
_LIBRARY_CHIPS = (9, 10)  # the major compute capabilities: Hopper, and Blackwell for data centres
_LIBRARY_MAX_EXPERTS = 1023
_LIBRARY_ALIGNMENT = 8  # elements, which is 16 bytes


class GpuExperts:
    """Owns one matrix of each expert, in parts by format. Called as a `Grouped`, it uses torch."""

    def __init__(self, stacks: Sequence[Stack], biases: Tensor | None) -> None:
        self.stacks = stacks
        self.biases = biases
        self.count = stacks[0].experts

    @property
    def signature(self) -> Hashable:
        bias_type = None if self.biases is None else self.biases.dtype
        return *(stack.signature for stack in self.stacks), bias_type

    def __call__(self, x: Tensor, sorted_experts: Tensor) -> Tensor:
        projections = [partial(self._project, expert) for expert in range(self.count)]
        return linear.one_by_one(projections)(x, sorted_experts)

    def _project(self, expert: int, x: Tensor) -> Tensor:
        bias = None if self.biases is None else self.biases[expert]
        return widened_product(x, self.stacks, bias, expert)


class GpuMixture:
    """A `Mixture`. Its first call chooses, and so compiles, the kernels for every length."""

    def __init__(
        self, up: GpuExperts, activation: Activation, down: GpuExperts, chooser: Chooser
    ) -> None:
        self.up = up
        self.activation = activation
        self.down = down
        self._chooser = chooser
        self._runs: dict[Hashable, dict[int, _Run]] = {}  # by the inputs' kind, then by tile

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        kind = (x.dtype, chosen.dtype, weights.dtype, chosen.shape[1])
        if kind not in self._runs:
            self._runs[kind] = self._choose(kind, x, chosen, weights)
        if len(x) == 0:
            return torch.empty_like(x)
        average = chosen.numel() / self.up.count
        fitting = (tile for tile, most in _MOST_ROWS.items() if average <= most)
        tile = next(fitting, _PREFILL_TILES[-1])
        return self._runs[kind][tile](self, x.contiguous(), chosen, weights, tile)

    def _choose(
        self, kind: Hashable, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> dict[int, _Run]:
        def choose(operator: str, tiles: Sequence[int], *candidates: Candidate[_Run]) -> _Run:
            def trial(run: _Run) -> list[Tensor]:
                return [run(self, *self._trial(tile, x, chosen, weights), tile) for tile in tiles]

            signature = (self.up.signature, self.activation, self.down.signature, kind)
            return self._chooser.choose(operator, signature, candidates, _in_torch, trial, x.dtype)

        triton = Candidate[_Run]("Triton", lambda: partial(_in_triton, triton_kernels()))
        library = Candidate[_Run]("grouped_mm", partial(self._load_library, x), is_library=True)
        # `grouped_mm` is not tried in a decode, where an expert has a row or two: its smallest
        # tile has 64, and it takes three more launches.
        decode = choose("experts in a decode", [_DECODE_TILE], triton)
        prefill = choose("experts in a prefill", _PREFILL_TILES, library, triton)
        return {_DECODE_TILE: decode} | dict.fromkeys(_PREFILL_TILES, prefill)

    def _trial(
        self, tile: int, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs like these, which overflow a tile of one expert and leave others empty."""
        seeded = torch.Generator().manual_seed(0)
        tokens, top_k = tile + 3, chosen.shape[1]
        few = torch.randperm(self.up.count, generator=seeded)[: top_k + 1]
        scores = torch.rand(tokens, len(few), generator=seeded)
        scores[:, 0] = 1  # every token chooses this one
        best = scores.topk(top_k)
        inputs = torch.randn(tokens, x.shape[1], generator=seeded)
        return inputs.to(x), few[best.indices].to(chosen), (best.values / top_k).to(weights)

    def _load_library(self, x: Tensor) -> _Run:
        if not has_grouped_kernel(x.device):
            raise Unsupported("on this device it loops over the experts, and syncs")
        for product in (self.up, self.down):
            stack, *others = product.stacks
            if others or stack.format != torch.bfloat16 or x.dtype != torch.bfloat16:
                raise Unsupported("it has a kernel only for bfloat16")
            if product.biases is not None:
                raise Unsupported("it takes no biases")
            if stack.inputs % _LIBRARY_ALIGNMENT or stack.outputs % _LIBRARY_ALIGNMENT:
                raise Unsupported("its rows must be multiples of 16 bytes")
            if stack.experts > _LIBRARY_MAX_EXPERTS:
                raise Unsupported(f"it takes at most {_LIBRARY_MAX_EXPERTS} experts")
        return partial(_in_library, triton_kernels())


def has_grouped_kernel(device: torch.device) -> bool:
    """Return whether `grouped_mm` has a kernel here. If not, it runs as a loop that syncs."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device)[0] in _LIBRARY_CHIPS


def _in_torch(layer: GpuMixture, x: Tensor, chosen: Tensor, weights: Tensor, tile: int) -> Tensor:
    return experts.mixture(layer.up, layer.activation.function, layer.down)(x, chosen, weights)


def _in_triton(
    kernels: Any, layer: GpuMixture, x: Tensor, chosen: Tensor, weights: Tensor, tile: int
) -> Tensor:
    up, down = layer.up, layer.down
    routing = kernels.route(chosen, up.count)
    inner = kernels.multiply_grouped(x, routing.row_tokens, routing, up.stacks, up.biases, tile)
    inner = kernels.activate(inner, layer.activation)
    rows = kernels.multiply_grouped(inner, None, routing, down.stacks, down.biases, tile)
    out: Tensor = kernels.add_experts(rows, routing, weights)
    return out


def _in_library(
    kernels: Any, layer: GpuMixture, x: Tensor, chosen: Tensor, weights: Tensor, tile: int
) -> Tensor:
    routing = kernels.route(chosen, layer.up.count)

    def product(rows: Tensor, matrices: GpuExperts) -> Tensor:
        (stack,) = matrices.stacks
        stacked = stack.codes.view(stack.experts, stack.outputs, stack.inputs)
        return F.grouped_mm(rows, stacked.mT, offs=routing.ends)

    inner = product(x.index_select(0, routing.row_tokens), layer.up)
    rows = product(kernels.activate(inner, layer.activation), layer.down)
    out: Tensor = kernels.add_experts(rows, routing, weights)
    return out
