"""Products with experts' weights and with narrow weights on a GPU.

`stacks.py` holds the weights. `products_matrix.py` and `products_experts.py` choose the kernels of
a projection and of a layer's experts, and `products_triton.py` launches ours.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from warmturn.ops.backend import Backend
from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.cuda.products_experts import GpuExperts, GpuMixture
from warmturn.ops.cuda.products_matrix import GpuMatrix
from warmturn.ops.cuda.stacks import Stack, read_stack
from warmturn.ops.reference.experts import Activation, Mixture
from warmturn.ops.reference.linear import Grouped, Projection
from warmturn.ops.weights import Part, Weight


class GpuProducts(Backend):
    """The products of `GpuBackend`. A matrix of one float type is left to torch, and so cuBLAS."""

    chooser: Chooser

    def experts(self, weights: Weight | Tensor, biases: Tensor | None) -> Grouped:
        return GpuExperts(self._stacks(self._accept(weights).parts()), self._held_bias(biases))

    def mixture(self, up: Grouped, activation: Activation, down: Grouped) -> Mixture:
        assert isinstance(up, GpuExperts) and isinstance(down, GpuExperts)
        return GpuMixture(up, activation, down, self.chooser)

    def _matrix(
        self, parts: Sequence[Part], expert: int, bias: Tensor | None, tied: bool
    ) -> Projection:
        if len(parts) == 1 and isinstance(parts[0].source.format, torch.dtype):
            return super()._matrix(parts, expert, bias, tied)
        return GpuMatrix(self._stacks(parts), self._held_bias(bias), self.chooser)

    def _stacks(self, parts: Sequence[Part]) -> list[Stack]:
        stacks = [read_stack(part.source, self.device, self._allocate) for part in parts]
        if len(parts) == 1:
            return stacks
        pairs = zip(stacks, parts, strict=True)
        return [replace(stack, places=part.outputs.to(self.device)) for stack, part in pairs]

    def _held_bias(self, bias: Tensor | None) -> Tensor | None:
        """Copy it, since a slice of a larger tensor may not be aligned as the trial's bias was."""
        if bias is None:
            return None
        return bias.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """See `stacks.Allocate`."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        return tensor, tensor
