"""Replacements for transformers' recurrent layers: their weights, on our operators and state."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.core.spec import DType, Part, StateClass
from warmturn.errors import ModelError
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.reference.recurrent import Gates


class Stateful(nn.Module):
    """A layer that declares its own state. `stock` is the module that it replaces."""

    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__()
        self.stock: Any = stock
        self.backend = backend
        self.layer: int = stock.layer_idx

    def parts(self, dtype: DType) -> list[Part]:
        """Its state, in a model whose activations are of type `dtype`."""
        raise NotImplementedError


class Mixer(Stateful):
    """A recurrent layer with a causal convolution."""

    conv_name: ClassVar[str] = "conv1d"

    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__(stock, backend)
        activation = getattr(stock, "activation", "silu")
        if activation not in ("silu", "swish"):
            raise ModelError(f"recurrent layers with activation {activation!r} are not supported")
        conv = getattr(stock, self.conv_name)
        self.taps: Tensor = conv.weight[:, 0].T.float().contiguous()
        self.conv_bias: Tensor | None = None if conv.bias is None else conv.bias.float()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, channels = self.taps.shape
        return {"conv": (width - 1, channels)}

    def parts(self, dtype: DType) -> list[Part]:
        return [
            Part(self.layer, name, StateClass.RECURRENT, shape, "float32")
            for name, shape in self.shapes().items()
        ]

    def forward(self, hidden_states: Tensor, *, batch: Batch, **_: object) -> Tensor:
        return self.mix(batch, hidden_states[0])[None]

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        raise NotImplementedError

    def convolve(self, batch: Batch, x: Tensor) -> Tensor:
        states = batch.memory.tensors[self.layer, "conv"]
        if batch.tape is not None:
            batch.tape.append(lambda again, rows: self.convolve(again, x[rows]))
        return self.backend.conv(batch, states, x, self.taps, self.conv_bias)

    def scan(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
        if batch.tape is not None:
            batch.tape.append(
                lambda again, rows: self.scan(again, q[rows], k[rows], v[rows], gates.of(rows))
            )
        scan = self.backend.channel_scan if gates.by_channel else self.backend.scan
        return scan(batch, batch.memory.tensors[self.layer, "scan"], q, k, v, gates)


class ShortConv(Mixer):
    conv_name = "conv"

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        before, after, inner = self.stock.in_proj(x).chunk(3, -1)
        mixed = self.convolve(batch, before * inner).mul_(after)
        out: Tensor = self.stock.out_proj(mixed.to(x.dtype))
        return out


class DeltaNet(Mixer):
    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__(stock, backend)
        self.rate: Tensor = -stock.A_log.float().exp()
        self.norm_weight: Tensor = stock.norm.weight.float()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stock = self.stock
        return super().shapes() | {"scan": (stock.num_v_heads, stock.head_k_dim, stock.head_v_dim)}

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's input, the output gate, and the logits of beta and of the decay."""
        stock = self.stock
        return stock.in_proj_qkv(x), stock.in_proj_z(x), stock.in_proj_b(x), stock.in_proj_a(x)

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        stock = self.stock
        qkv, gate, beta, step = self.project(x)
        qkv = F.silu(self.convolve(batch, qkv), inplace=True)
        qk = qkv[:, : 2 * stock.key_dim].unflatten(1, (2, -1, stock.head_k_dim))
        v = qkv[:, 2 * stock.key_dim :].unflatten(1, (-1, stock.head_v_dim))
        scale = sum_of_squares(qk).add_(1e-6).rsqrt_()
        scale[:, 0].mul_(stock.head_k_dim**-0.5)
        q, k = qk.mul_(scale).unbind(1)
        gates = Gates(self.rate * F.softplus(step.float() + stock.dt_bias), beta.float().sigmoid())
        y = self.scan(batch, q, k, v, gates)
        mean_square = sum_of_squares(y).div_(stock.head_v_dim)
        y.mul_(mean_square.add_(stock.norm.variance_epsilon).rsqrt_()).mul_(self.norm_weight)
        out: Tensor = stock.out_proj(y.flatten(1).to(x.dtype).mul_(F.silu(gate)))
        return out


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next fuses the projections, and orders their rows by key head."""

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        stock = self.stock
        parts = stock.fix_query_key_value_ordering(
            stock.in_proj_qkvz(x)[None], stock.in_proj_ba(x)[None]
        )
        q, k, v, gate, beta, step = (part[0].flatten(1) for part in parts)
        return torch.cat([q, k, v], 1), gate, beta, step


class Mamba2(Mixer):
    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__(stock, backend)
        self.rate: Tensor = -stock.A_log.float().exp()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stock = self.stock
        return super().shapes() | {"scan": (stock.num_heads, stock.ssm_state_size, stock.head_dim)}

    def project(self, x: Tensor) -> Tensor:
        projected: Tensor = self.stock.in_proj(x)
        return projected

    def gated(self, y: Tensor, gate: Tensor) -> Tensor:
        out: Tensor = self.stock.norm(y, gate)
        return out

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        stock = self.stock
        width = stock.intermediate_size
        gate, inner, step = self.project(x).split([width, stock.conv_dim, stock.num_heads], 1)
        inner = F.silu(self.convolve(batch, inner), inplace=True)
        v = inner[:, :width].unflatten(1, (stock.num_heads, -1))
        k, q = inner[:, width:].unflatten(1, (2, stock.n_groups, -1)).unbind(1)
        step = F.softplus(step.float() + stock.dt_bias).clamp_(*stock.time_step_limit)
        y = self.scan(batch, q, k, v * step[..., None], Gates(self.rate * step))
        y.addcmul_(v, stock.D[:, None])
        out: Tensor = stock.out_proj(self.gated(y.flatten(1), gate).to(x.dtype))
        return out


class ScaledMamba2(Mamba2):
    """Falcon-H1 scales the input and each part of its projection, and may have no norm."""

    def project(self, x: Tensor) -> Tensor:
        scales: Tensor = self.stock.mup_vector[0]
        return super().project(x * self.stock.ssm_in_multiplier) * scales

    def gated(self, y: Tensor, gate: Tensor) -> Tensor:
        return super().gated(y, gate) if self.stock.mamba_rms_norm else y * F.silu(gate)


def sum_of_squares(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norm.square_()
