"""qwen4_exp's sparse attention, whose indexer chooses among groups of tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from warmturn.core.spec import DType, Part
from warmturn.models.advice import unsupported
from warmturn.models.latent import Angles, rotate_first_channels
from warmturn.models.mixers import StatefulLayer
from warmturn.models.pooled_index import PooledIndexer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch


def require_indexer(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json unchanged. transformers accepts one with no indexer, and fails later."""
    text = raw.get("text_config") or raw
    if text.get("indexer_n_heads") is None:
        raise unsupported(
            "a qwen4_exp config needs indexer_n_heads, indexer_kv_heads, indexer_head_dim, "
            "indexer_budget and indexer_compress_ratio"
        )
    return dict(raw)


class MeanPoolIndexer(PooledIndexer):
    """An indexer whose key for a group is its tokens' mean, rotated as its first token is."""

    def __init__(self, hf_layer: Any, backend: Backend, rotary_dim: int) -> None:
        self._widths = [hf_layer.index_head_dim, rotary_dim, rotary_dim]  # key, cosines and sines
        super().__init__(
            hf_layer,
            backend,
            key_dim=hf_layer.index_head_dim,
            group_size=hf_layer.compress_ratio,
            budget=hf_layer.token_budget,
        )

    def convolution(self) -> tuple[Tensor, Tensor | None]:
        """It takes the mean of a group's keys, and the angles of the group's first token."""
        size = self.hf_layer.compress_ratio
        key_dim = self.hf_layer.index_head_dim
        device = self.hf_layer.k_layernorm.weight.device
        taps = torch.zeros(size, sum(self._widths), dtype=torch.float32, device=device)
        taps[:, :key_dim] = 1 / size
        taps[0, key_dim:] = 1
        return taps, None

    def positions(self, batch: Batch, x: Tensor, angles: Angles) -> Tensor:
        """Store the tokens' index keys, and return the positions that each attends to."""
        hf_layer = self.hf_layer
        q, keys = hf_layer.index_qk_proj(x).tensor_split([-self.key_dim], 1)
        cos, sin = angles
        pooled = self.convolve(batch, torch.cat([keys, cos[0], sin[0]], 1)).to(x.dtype)
        keys, first_cos, first_sin = pooled.split(self._widths, 1)
        keys = hf_layer.k_layernorm(keys[:, None].contiguous())
        keys = self._rotate(keys, (first_cos[None], first_sin[None]))
        q = self._rotate(hf_layer.q_layernorm(q.unflatten(1, (-1, self.key_dim))), angles)
        return self.choose(batch, keys, q, q.new_ones(q.shape[:2]))

    def _rotate(self, x: Tensor, angles: Angles) -> Tensor:
        """The operator turns queries and keys by the same angles, and here theirs differ."""
        return rotate_first_channels(self.backend, x, x[:, :1], angles, is_interleaved=False)[0]


class GroupSparseAttention(StatefulLayer):
    """Grouped-query attention with an output gate, over the positions that its indexer chooses."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        rope = hf_layer.config.rope_parameters
        rotary_dim = int(hf_layer.head_dim * rope.get("partial_rotary_factor", 1.0))
        if rotary_dim % 2 or rope["rope_type"] == "proportional":
            raise unsupported("an indexer with an odd or proportional rotation is not supported")
        hf_layer.indexer = MeanPoolIndexer(hf_layer.indexer, backend, rotary_dim)

    def parts(self, dtype: DType) -> list[Part]:
        # `shape.spec_of` adds the keys and values, as for any attention.
        return [self.hf_layer.indexer.index_part(dtype)]

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, *, batch: Batch, **_: Any
    ) -> tuple[Tensor, None]:
        hf_layer, backend = self.hf_layer, self.backend
        x = hidden_states[0]
        chosen = hf_layer.indexer.positions(batch, x, position_embeddings)
        dim = hf_layer.head_dim
        q, gate = hf_layer.q_proj(x).unflatten(1, (-1, 2, dim)).unbind(2)
        q = hf_layer.q_norm(q)
        k = hf_layer.k_norm(hf_layer.k_proj(x).unflatten(1, (-1, dim)))
        q, k = rotate_first_channels(backend, q, k, position_embeddings, is_interleaved=False)
        keys, values = (self.layer, "k"), (self.layer, "v")
        backend.store_rows(batch, keys, k)
        backend.store_rows(batch, values, hf_layer.v_proj(x).unflatten(1, (-1, dim)))
        attended = backend.sparse_attention(batch, keys, values, q, chosen, scale=hf_layer.scaling)
        gated = backend.elementwise.gate(attended.out.to(x.dtype), gate, "sigmoid")
        return hf_layer.o_proj(gated.flatten(1))[None], None
