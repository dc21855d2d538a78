"""Kimi Linear's delta attention. Its other layers are in `latent.py`."""

import torch
from torch import Tensor

from warmturn.core.spec import ScanInputs
from warmturn.models.mixers import RecurrentLayer
from warmturn.ops.batch import Batch
from warmturn.ops.elementwise import L2_NORM_EPSILON, ScanArguments, sum_of_squares
from warmturn.ops.reference.recurrent import Gates


class KimiDelta(RecurrentLayer):
    """A delta net in which each channel of a key decays at its own rate."""

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        hf_layer = self.hf_layer
        scan_shape = (hf_layer.num_heads, hf_layer.head_dim, hf_layer.head_dim)
        return super().state_shapes() | {"scan": scan_shape}

    def scan_inputs(self) -> ScanInputs:
        return ScanInputs(self.hf_layer.num_heads, by_channel=True)

    def project(self, x: Tensor) -> Tensor:
        """Return the convolution's input: q, k and v, side by side."""
        hf_layer = self.hf_layer
        return torch.cat([hf_layer.q_proj(x), hf_layer.k_proj(x), hf_layer.v_proj(x)], 1)

    def scan_arguments(self, x: Tensor, mixed: Tensor) -> ScanArguments:
        """Return the scan's arguments, from the layer's input and the convolution's output."""
        hf_layer = self.hf_layer
        qkv = self.silu(mixed, inplace=True).unflatten(1, (3, hf_layer.num_heads, -1))
        qk = qkv[:, :2]
        qk.mul_(sum_of_squares(qk).add_(L2_NORM_EPSILON).rsqrt_())
        q, k, v = qkv.unbind(1)
        gates = Gates(hf_layer.forget_gate(x[None])[0], self.sigmoid(hf_layer.b_proj(x).float()))
        return ScanArguments(q.mul_(hf_layer.head_dim**-0.5), k, v, gates)

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        hf_layer = self.hf_layer
        mixed = self.convolve(batch, self.project(x))
        y = self.scan(batch, *self.scan_arguments(x, mixed))
        gate = hf_layer.g_b_proj(hf_layer.g_a_proj(x)).view(y.shape)
        out: Tensor = hf_layer.o_proj(hf_layer.o_norm(y, gate).flatten(1).to(x.dtype))
        return out
