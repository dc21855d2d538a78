"""The back end that runs on the compiled kernels."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from warmturn.ops.backend import CpuBackend
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Block, Fused
from warmturn.ops.native import calls
from warmturn.ops.native.blocks import FusedBlocks
from warmturn.ops.native.calls import address, pool, rows, step_of
from warmturn.ops.native.library import DTYPES
from warmturn.ops.native.linear import Arena, PackedMatrix
from warmturn.ops.reference.linear import Grouped
from warmturn.ops.reference.recurrent import Gates


class NativeBackend(CpuBackend):
    fuses = True

    def __init__(self, dtype: torch.dtype, library: ctypes.CDLL) -> None:
        super().__init__(dtype)
        self.library = library
        self.name = f"{self.name}-compiled-{library.wt_linear_panel()}"
        self._arena, self._dtype = Arena(), dtype
        calls.declare(library)

    def projection(
        self, weight: Tensor, bias: Tensor | None, *, tied: bool = False, least_bits: int = 0
    ) -> PackedMatrix:
        return PackedMatrix(self.library, self._arena, [self._narrowed(weight, least_bits)], bias)

    def experts(self, weights: Tensor, biases: Tensor | None) -> Grouped:
        stack = [self._narrowed(weight) for weight in weights]
        return PackedMatrix(self.library, self._arena, stack, biases).grouped

    def fuse(self, blocks: Sequence[Block]) -> Fused:
        return FusedBlocks(self.library, blocks, self._dtype)

    def attention(
        self,
        batch: Batch,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return self._attend(batch, [(layer, "k"), (layer, "v")], q, k, v, scale, window, sinks)

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        return self._attend(batch, [(layer, "latent")] * 2, q, latent, latent, scale, 0, None)

    def _attend(
        self,
        batch: Batch,
        parts: list[tuple[int, str]],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        tensors, columns = batch.memory.tensors, batch.memory.columns
        pools = (calls.Pool * 2)(*(pool(tensors[part], columns[part]) for part in parts))
        sinks = None if sinks is None else sinks.float().contiguous()
        sizes = (q.shape[1], *k.shape[1:], window, DTYPES[tensors[parts[0]].dtype])
        layer = calls.Attention(*sizes, scale, address(sinks))
        out = torch.empty(q.shape, dtype=torch.float32)
        calls.check(
            self.library.wt_attention(layer, step_of(batch), pools, *map(rows, (q, k, v, out)))
        )
        return out.to(q.dtype)

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        out, taps = torch.empty(x.shape, dtype=torch.float32), taps.contiguous()
        layer = calls.Conv(*taps.shape, address(taps), address(bias))
        self.library.wt_conv(layer, step_of(batch), pool(states), rows(x), rows(out))
        return out

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        out = torch.empty(v.shape, dtype=torch.float32)
        layer = calls.Scan(v.shape[1], *k.shape[1:], v.shape[2], gates.by_channel)
        activations = (q, k, v, gates.log_decay.exp(), gates.beta, out)
        self.library.wt_scan(layer, step_of(batch), pool(states), *map(rows, activations))
        return out

    channel_scan = scan
