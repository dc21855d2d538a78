"""The back end that runs on the compiled kernels."""

import ctypes

import torch
from torch import Tensor

from warmturn.ops.backend import CpuBackend
from warmturn.ops.linear import Grouped
from warmturn.ops.native.linear import Arena, PackedMatrix


class NativeBackend(CpuBackend):
    def __init__(self, dtype: torch.dtype, library: ctypes.CDLL) -> None:
        super().__init__(dtype)
        self.library = library
        self.name = f"{self.name}-compiled-{library.wt_linear_panel()}"
        self._arena = Arena()

    def projection(
        self, weight: Tensor, bias: Tensor | None, *, tied: bool = False, least_bits: int = 0
    ) -> PackedMatrix:
        return PackedMatrix(self.library, self._arena, [self._narrowed(weight, least_bits)], bias)

    def experts(self, weights: Tensor, biases: Tensor | None) -> Grouped:
        stack = [self._narrowed(weight) for weight in weights]
        return PackedMatrix(self.library, self._arena, stack, biases).grouped
