"""The back end that runs on the C kernels."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warmturn.ops.backend import UNQUANTIZED, CpuBackend
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Decoder, Fused
from warmturn.ops.memory import PartKey, ScanBuffer
from warmturn.ops.native import calls, scans, sparse
from warmturn.ops.native.arena import Arena, PackedMemory
from warmturn.ops.native.blocks import FusedBlocks
from warmturn.ops.native.calls import address, as_pool, as_rows, kernel_step
from warmturn.ops.native.invariant import BatchInvariantMode
from warmturn.ops.native.linear import PackedMatrix
from warmturn.ops.reference.linear import Grouped
from warmturn.ops.reference.recurrent import Gates
from warmturn.ops.reference.sparse import Attended
from warmturn.ops.weights import Weight


class NativeBackend(CpuBackend):
    """Runs every operator in C. Packed weights take their bytes from its `memory`."""

    fuses = True

    def __init__(self, dtype: torch.dtype, library: ctypes.CDLL) -> None:
        super().__init__(dtype)
        self.library = library
        # Instruction sets with different vector widths round differently. The panel size tells
        # them apart in the fingerprint.
        self.name = f"{self.name}-compiled-{library.wt_linear_panel()}"
        self.memory: PackedMemory = Arena()
        self._dtype = dtype
        calls.declare_signatures(library)
        scans.declare_signatures(library)
        sparse.declare_signatures(library)

    def projection(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None,
        *,
        tied: bool = False,
        least_bits: int = 0,
    ) -> PackedMatrix:
        # float32 is the reference mode, in which only `--quantization` may round anything.
        is_exact = self._dtype == torch.float32 and not self.bits
        accepted = self._accept(weight, least_bits)
        return PackedMatrix(self.library, self.memory, accepted, bias, keeps_inputs=is_exact)

    def experts(self, weights: Weight | Tensor, biases: Tensor | None) -> Grouped:
        return self.projection(weights, biases).grouped

    def embedding(self, weight: Weight | Tensor) -> PackedMatrix:
        accepted = self._accept(weight, UNQUANTIZED)
        return PackedMatrix(self.library, self.memory, accepted, None, only_rows=True)

    def batch_invariant(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return BatchInvariantMode(self.library).wrap(function)

    def fuse(self, decoder: Decoder) -> Fused:
        return FusedBlocks(self.library, decoder)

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
        return self._attend(batch, (layer, "k"), (layer, "v"), q, k, v, scale, window, sinks)

    def latent_attention(
        self, batch: Batch, layer: int, q: Tensor, latent: Tensor, *, scale: float
    ) -> Tensor:
        part = (layer, "latent")
        return self._attend(batch, part, part, q, latent, latent, scale, window=0, sinks=None)

    def _attend(
        self,
        batch: Batch,
        key_part: PartKey,
        value_part: PartKey,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        tensors, columns = batch.memory.tensors, batch.memory.columns
        pools = (calls.Pool * 2)(
            as_pool(tensors[key_part], columns[key_part]),
            as_pool(tensors[value_part], columns[value_part]),
        )
        sinks = None if sinks is None else sinks.float().contiguous()
        heads = q.shape[1]
        _, kv_heads, dim = k.shape
        layer = calls.Attention(heads, kv_heads, dim, window, scale, address(sinks))
        out = torch.empty(q.shape, dtype=torch.float32)
        activations = map(as_rows, (q, k, v, out))
        calls.check(self.library.wt_attention(layer, kernel_step(batch), pools, *activations))
        return out.to(q.dtype)

    def store_rows(
        self, batch: Batch, part: PartKey, rows: Tensor, *, in_window: bool = False
    ) -> None:
        sparse.store_rows(self.library, batch, part, rows, in_window)

    def choose_positions(
        self,
        batch: Batch,
        part: PartKey,
        q: Tensor,
        weights: Tensor,
        *,
        count: int,
        stride: int = 1,
    ) -> Tensor:
        return sparse.choose_positions(self.library, batch, part, q, weights, count, stride)

    def sparse_attention(
        self,
        batch: Batch,
        keys: PartKey,
        values: PartKey,
        q: Tensor,
        chosen: Tensor,
        *,
        scale: float,
        in_window: bool = False,
    ) -> Attended:
        return sparse.attend(self.library, batch, keys, values, q, chosen, scale, in_window)

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        out = torch.empty(x.shape, dtype=torch.float32)
        taps = taps.contiguous()
        width, channels = taps.shape
        layer = calls.Conv(width, channels, address(taps), address(bias))
        self.library.wt_conv(layer, kernel_step(batch), as_pool(states), as_rows(x), as_rows(out))
        return out

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        out = torch.empty(v.shape, dtype=torch.float32)
        _, heads, value_dim = v.shape
        _, key_heads, key_dim = k.shape
        layer = calls.Scan(heads, key_heads, key_dim, value_dim, gates.by_channel)
        activations = map(as_rows, (q, k, v, gates.log_decay.exp(), gates.beta, out))
        pools = scans.scan_pools(states, batch.memory.scan_buffers.get(states))
        self.library.wt_scan(layer, kernel_step(batch), pools, *activations)
        return out

    channel_scan = scan  # the C kernel handles both kinds of decay

    def flush_scan(self, buffer: ScanBuffer, slots: Tensor) -> None:
        pools = scans.scan_pools(buffer.states, buffer)
        self.library.wt_flush_scan(scans.shape_of(buffer), pools, address(slots), len(slots))
