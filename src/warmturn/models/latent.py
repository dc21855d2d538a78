"""Multi-head latent attention (MLA), which caches one latent for each token."""

from typing import Any

import torch
from torch import Tensor

from warmturn.core.spec import DType, Part, StateClass
from warmturn.models.advice import unsupported
from warmturn.models.mixers import StatefulLayer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch

# The cosines and sines that transformers passes to each layer, both [1, tokens, rotary channels].
Angles = tuple[Tensor, Tensor]


class LatentAttention(StatefulLayer):
    """Latent attention in which nothing is rotated, as in Kimi Linear.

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

    def forward(
        self,
        hidden_states: Tensor,
        *,
        batch: Batch,
        position_embeddings: Angles | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        x = hidden_states[0]
        q, latent = self.queries_and_latent(x, self.query_latent(x), position_embeddings)
        scale = self.hf_layer.scaling
        attended = self.backend.latent_attention(batch, self.layer, q, latent, scale=scale)
        return self.hf_layer.o_proj(self.values(attended))[None], None

    def attend_to_chosen(
        self, batch: Batch, q: Tensor, latent: Tensor, chosen: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Store the latents, and return the output of attention to the chosen positions alone."""
        hf_layer = self.hf_layer
        part = (self.layer, "latent")
        self.backend.store_rows(batch, part, latent)
        attended = self.backend.sparse_attention(
            batch, part, part, q, chosen, scale=hf_layer.scaling
        )
        out: Tensor = hf_layer.o_proj(self.values(attended.out.to(dtype)))
        return out

    def query_latent(self, x: Tensor) -> Tensor:
        """Return what the queries are projected from: x, or a narrower form of it."""
        hf_layer = self.hf_layer
        return x if hf_layer.q_lora_rank is None else hf_layer.q_a_layernorm(hf_layer.q_a_proj(x))

    def queries_and_latent(
        self, x: Tensor, query_latent: Tensor, angles: Angles | None
    ) -> tuple[Tensor, Tensor]:
        """Return the queries [tokens, heads, width] and the latent [tokens, 1, width].

        A latent is `kv_lora_rank` compressed channels, then key channels that all heads share.
        """
        hf_layer = self.hf_layer
        rank = hf_layer.kv_lora_rank
        nope_dim = hf_layer.qk_nope_head_dim  # the key channels that come from the compressed part
        to_queries = hf_layer.q_proj if hf_layer.q_lora_rank is None else hf_layer.q_b_proj
        q = to_queries(query_latent).unflatten(1, (hf_layer.num_heads, -1))
        latent = hf_layer.kv_a_proj_with_mqa(x)
        shared_q, shared_k = self.rotate(q[..., nope_dim:], latent[:, None, rank:], angles)
        q = torch.cat([self._by_head(q[..., :nope_dim], self.to_keys), shared_q], 2)
        compressed = hf_layer.kv_a_layernorm(latent[:, :rank])
        return q, torch.cat([compressed[:, None], shared_k], 2)

    def rotate(self, q: Tensor, k: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor]:
        """Return the shared channels of the queries and the key, as attention takes them."""
        return q, k

    def values(self, attended: Tensor) -> Tensor:
        """Return the heads' values side by side, given attention's weighted sums of latents."""
        compressed = attended[..., : self.hf_layer.kv_lora_rank]
        return self._by_head(compressed, self.to_values).flatten(1)

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each head of x [tokens, heads, dim] by that head's matrix [outputs, dim]."""
        by_head: Tensor = self.bmm(x.transpose(0, 1), matrices.mT)
        return by_head.transpose(0, 1)


class RotaryLatentAttention(LatentAttention):
    """DeepSeek V3's latent attention, in which the shared key channels carry the position."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        config = hf_layer.config
        if config.head_dim != config.qk_rope_head_dim or config.head_dim % 2:
            raise unsupported("qk_rope_head_dim must be even, and head_dim must equal it")
        self._is_interleaved = bool(getattr(config, "rope_interleave", True))

    def rotate(self, q: Tensor, k: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor]:
        assert angles is not None
        return rotate_first_channels(self.backend, q, k, angles, self._is_interleaved)


def rotate_first_channels(
    backend: Backend, q: Tensor, k: Tensor, angles: Angles, is_interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Rotate as many of the first channels of q and k [tokens, heads, dim] as there are angles.

    Interleaved pairs are neighbours. They are put half apart, like any others, which does not
    change the product of a query and a key.
    """
    width = angles[0].shape[2]
    cos, sin = (each[0, :, : width // 2] for each in angles)  # the second half repeats the first
    if is_interleaved:
        q, k = (torch.cat([x[..., :width:2], x[..., 1:width:2], x[..., width:]], 2) for x in (q, k))
    return backend.elementwise.rotate(q, k, cos, sin)


def latent_width(attention: Any) -> int:
    """Return the number of channels that a latent attention layer caches for each token."""
    return int(attention.kv_lora_rank + attention.qk_rope_head_dim)
