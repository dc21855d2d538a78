"""Replacements for transformers' recurrent layers.

Each uses the original layer's weights, but runs on the back end's operators and keeps its state in
the batch's `Memory`. `families.py` says which class replaces which layer.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.core.spec import DType, Part, ScanInputs, StateClass
from warmturn.models.advice import unsupported
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.elementwise import Decay, Norm
from warmturn.ops.reference.recurrent import Gates


class StatefulLayer(nn.Module):
    """A layer that declares the state that it needs. It owns `hf_layer`, which it replaces."""

    window = 0  # how many tokens it sees, if it declares window KV

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__()
        self.hf_layer: Any = hf_layer
        self.backend = backend
        self.layer: int = hf_layer.layer_idx

    def parts(self, dtype: DType) -> list[Part]:
        """Return the parts of its state, in a model whose activations are of type `dtype`."""
        raise NotImplementedError


class RecurrentLayer(StatefulLayer):
    """A recurrent layer with a causal convolution.

    A subclass implements `mix` with `convolve` and `scan`. If it scans, it also adds the shape of
    that state to `state_shapes`, and implements `scan_inputs`.
    """

    conv_name: ClassVar[str] = "conv1d"  # the attribute of `hf_layer` that holds the convolution
    conv_part: ClassVar[str] = "conv"  # the name of its state, which is unique within a layer

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        activation = getattr(hf_layer, "activation", "silu")
        if activation not in ("silu", "swish"):
            raise unsupported(f"recurrent layers with activation {activation!r} are not supported")
        self.taps, self.conv_bias = self.convolution()
        self.silu = backend.batch_invariant(F.silu)
        self.sigmoid = backend.batch_invariant(torch.sigmoid)
        self.elementwise = backend.elementwise

    def convolution(self) -> tuple[Tensor, Tensor | None]:
        """Return the taps, [width, channels] with the oldest first, and the bias, in float32."""
        conv = getattr(self.hf_layer, self.conv_name)
        bias = None if conv.bias is None else conv.bias.float()
        return conv.weight[:, 0].T.float().contiguous(), bias

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each part of one sequence's state, by the part's name."""
        width, channels = self.taps.shape
        return {self.conv_part: (width - 1, channels)}

    def scan_inputs(self) -> ScanInputs | None:
        return None

    def parts(self, dtype: DType) -> list[Part]:
        kind = StateClass.RECURRENT
        inputs = {"scan": self.scan_inputs()}
        return [
            Part(self.layer, name, kind, shape, "float32", scan_inputs=inputs.get(name))
            for name, shape in self.state_shapes().items()
        ]

    def forward(self, hidden_states: Tensor, *, batch: Batch, **_: object) -> Tensor:
        return self.mix(batch, hidden_states[0])[None]

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        """Return the layer's output for the batch's hidden states x, [tokens, hidden size]."""
        raise NotImplementedError

    def convolve(self, batch: Batch, x: Tensor) -> Tensor:
        """Run `Backend.conv` on this layer's state, and record the update if there is a tape."""
        states = batch.memory.tensors[self.layer, self.conv_part]
        if batch.tape is not None:
            batch.tape.append(lambda accepted, rows: self.convolve(accepted, x[rows]))
        return self.backend.conv(batch, states, x, self.taps, self.conv_bias)

    def scan(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
        """Run `Backend.scan` on this layer's state, and record the update if there is a tape."""
        if batch.tape is not None:

            def redo(accepted: Batch, rows: Tensor) -> Tensor:
                return self.scan(accepted, q[rows], k[rows], v[rows], gates.of(rows))

            batch.tape.append(redo)
        scan = self.backend.channel_scan if gates.by_channel else self.backend.scan
        return scan(batch, batch.memory.tensors[self.layer, "scan"], q, k, v, gates)


class ShortConv(RecurrentLayer):
    """LFM2's gated short convolution. It has no scan."""

    conv_name = "conv"

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        in_gate, out_gate, inner = self.hf_layer.in_proj(x).chunk(3, -1)
        mixed = self.convolve(batch, in_gate * inner).mul_(out_gate)
        out: Tensor = self.hf_layer.out_proj(mixed.to(x.dtype))
        return out


class DeltaNet(RecurrentLayer):
    """A gated delta net, as in Qwen3.5."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        self.decay_rate: Tensor = -hf_layer.A_log.float().exp()
        self.norm_weight: Tensor = hf_layer.norm.weight.float()

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        hf_layer = self.hf_layer
        scan_shape = (hf_layer.num_v_heads, hf_layer.head_k_dim, hf_layer.head_v_dim)
        return super().state_shapes() | {"scan": scan_shape}

    def scan_inputs(self) -> ScanInputs:
        return ScanInputs(self.hf_layer.num_k_heads)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the convolution's input, and the logits of the output gate, beta and the decay."""
        hf_layer = self.hf_layer
        return (
            hf_layer.in_proj_qkv(x),
            hf_layer.in_proj_z(x),
            hf_layer.in_proj_b(x),
            hf_layer.in_proj_a(x),
        )

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        hf_layer = self.hf_layer
        qkv, gate, beta_logits, dt_logits = self.project(x)
        decay = Decay(self.decay_rate, hf_layer.dt_bias)
        key_shape = (hf_layer.num_k_heads, hf_layer.head_k_dim)
        mixed = self.convolve(batch, qkv)
        arguments = self.elementwise.delta_inputs(mixed, beta_logits, dt_logits, decay, key_shape)
        y = self.scan(batch, *arguments)
        norm = Norm(self.norm_weight, hf_layer.norm.variance_epsilon)
        if hf_layer.norm.activation == "sigmoid":  # qwen4_exp may have this in place of SiLU
            by_head = gate.unflatten(1, y.shape[1:])
            gated = self.elementwise.gated_norm(y, by_head, "sigmoid", norm, gate_first=False)
        else:
            gated = self.elementwise.delta_output(y, gate, norm)
        out: Tensor = hf_layer.out_proj(gated.flatten(1))
        return out


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next's delta net, which fuses the projections and orders their rows by key head."""

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        hf_layer = self.hf_layer
        parts = hf_layer.fix_query_key_value_ordering(
            hf_layer.in_proj_qkvz(x)[None], hf_layer.in_proj_ba(x)[None]
        )
        q, k, v, gate, beta_logits, dt_logits = (part[0].flatten(1) for part in parts)
        return torch.cat([q, k, v], 1), gate, beta_logits, dt_logits


class Mamba2(RecurrentLayer):
    """A Mamba-2 layer. Its x, B and C are the scan's v, k and q."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        self.decay_rate: Tensor = -hf_layer.A_log.float().exp()

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        hf_layer = self.hf_layer
        scan_shape = (hf_layer.num_heads, hf_layer.ssm_state_size, hf_layer.head_dim)
        return super().state_shapes() | {"scan": scan_shape}

    def scan_inputs(self) -> ScanInputs:
        return ScanInputs(self.hf_layer.n_groups)

    def project(self, x: Tensor) -> Tensor:
        """Return the output gate, the convolution's input and the logits of dt, side by side."""
        projected: Tensor = self.hf_layer.in_proj(x)
        return projected

    def apply_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        out: Tensor = self.hf_layer.norm(y, gate)
        return out

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        hf_layer = self.hf_layer
        width = hf_layer.intermediate_size
        sizes = [width, hf_layer.conv_dim, hf_layer.num_heads]
        gate, inner, dt_logits = self.project(x).split(sizes, 1)
        arguments, v = self.elementwise.mamba_inputs(
            self.convolve(batch, inner),
            dt_logits,
            Decay(self.decay_rate, hf_layer.dt_bias),
            (hf_layer.n_groups, hf_layer.ssm_state_size),
            hf_layer.time_step_limit,
        )
        y = self.scan(batch, *arguments)
        self.elementwise.add_product(y, v, hf_layer.D[:, None])
        out: Tensor = hf_layer.out_proj(self.apply_gate(y.flatten(1), gate).to(x.dtype))
        return out


class ScaledMamba2(Mamba2):
    """Falcon-H1's Mamba-2, which scales its input and its projection, and may have no norm."""

    def project(self, x: Tensor) -> Tensor:
        scales: Tensor = self.hf_layer.mup_vector[0]
        return super().project(x * self.hf_layer.ssm_in_multiplier) * scales

    def apply_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        if self.hf_layer.mamba_rms_norm:
            return super().apply_gate(y, gate)
        out: Tensor = y * self.silu(gate)
        return out
