"""The back end that runs on the compiled kernels."""

import ctypes

import torch

from warmturn.ops.backend import CpuBackend


class NativeBackend(CpuBackend):
    def __init__(self, dtype: torch.dtype, library: ctypes.CDLL) -> None:
        super().__init__(dtype)
        self.library = library
        self.name = f"{self.name}-compiled"
