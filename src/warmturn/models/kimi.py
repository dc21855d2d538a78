"""Kimi Linear's two kinds of layer: delta attention, and attention over a latent."""

from typing import Any

import torch
from torch import Tensor

from warmturn.core.spec import DType, Part, ScanInputs, StateClass
from warmturn.models.mixers import RecurrentLayer, StatefulLayer
from warmturn.ops.backend import Backend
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


class LatentAttention(StatefulLayer):
    """Multi-head latent attention (MLA), which caches one latent for each token.

    The latent is never expanded into the heads' keys and values. Both are linear in it, so the key
    matrix is applied to the queries instead, and the value matrix to attention's output. This is
    known as weight absorption.
    """

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        by_head = hf_layer.kv_b_proj.weight.unflatten(0, (hf_layer.num_heads, -1))
        del hf_layer.kv_b_proj  # or `layers.replace_stateless` would pack a copy that is never used
        # Both are [heads, outputs, inputs], and contiguous, as the native product needs them.
        self.to_keys: Tensor = by_head[:, : hf_layer.qk_nope_head_dim].mT.contiguous()
        self.to_values: Tensor = by_head[:, hf_layer.qk_nope_head_dim :].contiguous()
        self.bmm = backend.batch_invariant(torch.bmm)

    def parts(self, dtype: DType) -> list[Part]:
        shape = (1, latent_width(self.hf_layer))
        return [Part(self.layer, "latent", StateClass.FULL, shape, dtype)]

    def forward(self, hidden_states: Tensor, *, batch: Batch, **_: object) -> tuple[Tensor, None]:
        hf_layer = self.hf_layer
        x = hidden_states[0]
        rank = hf_layer.kv_lora_rank
        nope_dim = hf_layer.qk_nope_head_dim  # the key channels that come from the compressed part
        if hf_layer.q_lora_rank is None:
            q = hf_layer.q_proj(x)
        else:
            q = hf_layer.q_b_proj(hf_layer.q_a_layernorm(hf_layer.q_a_proj(x)))
        q = q.unflatten(1, (hf_layer.num_heads, -1))
        q = torch.cat([self._by_head(q[..., :nope_dim], self.to_keys), q[..., nope_dim:]], 2)
        # A latent is `rank` compressed channels, then key channels that all heads use unchanged.
        latent = hf_layer.kv_a_proj_with_mqa(x)
        latent = torch.cat([hf_layer.kv_a_layernorm(latent[:, :rank]), latent[:, rank:]], 1)
        attended = self.backend.latent_attention(
            batch, self.layer, q, latent[:, None], scale=hf_layer.scaling
        )
        values = self._by_head(attended[..., :rank], self.to_values)
        return hf_layer.o_proj(values.flatten(1))[None], None

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each head of x [tokens, heads, dim] by that head's matrix [outputs, dim]."""
        by_head: Tensor = self.bmm(x.transpose(0, 1), matrices.mT)
        return by_head.transpose(0, 1)


def latent_width(attention: Any) -> int:
    """Return the number of channels that a latent attention layer caches for each token."""
    return int(attention.kv_lora_rank + attention.qk_rope_head_dim)
