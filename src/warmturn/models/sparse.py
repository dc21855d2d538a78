"""DeepSeek's sparse attention: an indexer chooses the latents that each query attends to."""

from typing import Any, ClassVar

from torch import Tensor

from warmturn.core.spec import DType, Part, StateClass
from warmturn.models.advice import unsupported
from warmturn.models.latent import Angles, RotaryLatentAttention, rotate_first_channels
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch


class SparseLatentAttention(RotaryLatentAttention):
    """DeepSeek V3.2's attention. Beside each latent it caches a key for its indexer."""

    is_index_interleaved: ClassVar[bool] = False  # the layout of the indexer's rotary channels

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        config = hf_layer.config
        if min(config.index_topk, config.index_n_heads) < 1:
            raise unsupported("index_topk and index_n_heads must be at least 1")
        if config.index_head_dim < config.qk_rope_head_dim:
            raise unsupported("index_head_dim must be at least qk_rope_head_dim")
        if hf_layer.indexer is None and self.layer == 0:
            raise unsupported("the first layer has no earlier indexer to share: see indexer_types")
        self._top_k: int = min(config.index_topk, config.max_position_embeddings)

    def parts(self, dtype: DType) -> list[Part]:
        indexer = self.hf_layer.indexer
        if indexer is None:
            return super().parts(dtype)
        # The index is needed first, and a layer split sends the parts in this order.
        index = Part(self.layer, "index", StateClass.FULL, (1, indexer.head_dim), dtype)
        return [index, *super().parts(dtype)]

    def forward(
        self,
        hidden_states: Tensor,
        *,
        batch: Batch,
        position_embeddings: Angles | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        out, _chosen = self.attend(batch, hidden_states[0], position_embeddings, None)
        return out[None], None

    def attend(
        self, batch: Batch, x: Tensor, angles: Angles | None, chosen: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the chosen positions. Without an indexer, those are `chosen`."""
        hf_layer = self.hf_layer
        assert angles is not None
        query_latent = self.query_latent(x)
        if hf_layer.indexer is not None:
            chosen = self._choose(batch, x, query_latent, angles)
        assert chosen is not None
        q, latent = self.queries_and_latent(x, query_latent, angles)
        return self.attend_to_chosen(batch, q, latent, chosen, x.dtype), chosen

    def _choose(self, batch: Batch, x: Tensor, query_latent: Tensor, angles: Angles) -> Tensor:
        """Store the tokens' index keys, and return the positions that each attends to."""
        indexer = self.hf_layer.indexer
        q = indexer.wq_b(query_latent).unflatten(1, (indexer.n_heads, -1))
        key = indexer.k_norm(indexer.wk(x))[:, None]
        q, key = rotate_first_channels(self.backend, q, key, angles, self.is_index_interleaved)
        part = (self.layer, "index")
        self.backend.store_rows(batch, part, key)
        # The model also scales the scores by positive constants, which cannot change their order.
        weights = indexer.weights_proj(x)
        return self.backend.choose_positions(batch, part, q, weights, count=self._top_k)


class GlmSparseAttention(SparseLatentAttention):
    """GLM-5's. A layer may have no indexer, and then takes the choice of the layer before it."""

    is_index_interleaved = True

    def forward(
        self,
        hidden_states: Tensor,
        *,
        batch: Batch,
        position_embeddings: Angles | None = None,
        prev_topk_indices: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        out, chosen = self.attend(batch, hidden_states[0], position_embeddings, prev_topk_indices)
        return out[None], None, chosen
