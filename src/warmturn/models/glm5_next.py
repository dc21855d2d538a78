"""glm5_next's layers: Kimi's delta attention, and latent attention over groups of tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.spec import DType, Part
from warmturn.models.advice import unsupported
from warmturn.models.hyper_connections import HyperConnection
from warmturn.models.kimi import KimiDelta
from warmturn.models.latent import LatentAttention
from warmturn.models.pooled_index import PooledIndexer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.metadata import SpanRow


class BoundedDelta(KimiDelta):
    """Its forget gate bounds the decay with a sigmoid, so Kimi's fused gates do not suit it."""


class GatedPoolIndexer(PooledIndexer):
    """An indexer whose key for a group is a weighted mean. Each channel has weights of its own."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        if hf_layer.n_heads < 1:
            raise unsupported("index_n_heads must be at least 1")
        super().__init__(
            hf_layer,
            backend,
            key_dim=hf_layer.head_dim,
            group_size=hf_layer.index_kpool,
            budget=hf_layer.index_topk,
            sees_unfinished_group=hf_layer.index_kpool_always_select_tail,
        )
        self._linear = backend.batch_invariant(F.linear)
        self._sum = backend.batch_invariant(Tensor.sum)

    def convolution(self) -> tuple[Tensor, Tensor | None]:
        # Only its state is used, which has each token's key and its gate.
        return self.hf_layer.index_kpool_compress_ape.float().repeat(1, 2), None

    def convolve(self, batch: Batch, x: Tensor) -> Tensor:
        """Return the weighted sum of the keys up to each token, and beside it that of the weights.

        x has the keys, and beside them the logits of their weights.
        """
        states = batch.memory.tensors[self.layer, self.conv_part]
        keys, logits = latest_inputs(batch, states, x)[:, -self.group_size :].chunk(2, 2)
        super().convolve(batch, x)  # to advance the state
        logits = logits + self.hf_layer.index_kpool_compress_ape
        weights = logits.sub_(logits.amax(1, keepdim=True)).exp_()
        return torch.cat([self._sum(weights * keys, 1), self._sum(weights, 1)], 1)

    def positions(self, batch: Batch, x: Tensor, query_latent: Tensor) -> Tensor:
        """Store the tokens' index keys, and return the positions that each attends to."""
        hf_layer = self.hf_layer
        keys = hf_layer.k_norm(hf_layer.wk(x))
        logits = self._linear(x, hf_layer.index_kpool_compress_gate)
        total, weight = self.convolve(batch, torch.cat([keys, logits], 1)).chunk(2, 1)
        pooled = (total / weight).to(x.dtype)
        q = hf_layer.wq_b(query_latent).unflatten(1, (hf_layer.n_heads, -1))
        # The model also scales the scores by positive constants, which cannot change their order.
        return self.choose(batch, pooled[:, None], q, hf_layer.weights_proj(x))


class PooledLatentAttention(LatentAttention):
    """Sparse latent attention with no rotation. It may take the choice of the layer before it."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        if hf_layer.indexer is not None:
            hf_layer.indexer = GatedPoolIndexer(hf_layer.indexer, backend)
        elif not _has_indexer(hf_layer.config, self.layer - 1):
            # transformers hands a choice on only that far, and fails on such a model.
            raise unsupported(
                f"indexer_types has layer {self.layer} share the choice of the layer just before "
                "it, which has no indexer"
            )

    def parts(self, dtype: DType) -> list[Part]:
        indexer = self.hf_layer.indexer
        index = [] if indexer is None else [indexer.index_part(dtype)]
        return [*index, *super().parts(dtype)]

    def forward(
        self,
        hidden_states: Tensor,
        *,
        batch: Batch,
        prev_topk_indices: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        hf_layer = self.hf_layer
        x = hidden_states[0]
        query_latent = self.query_latent(x)
        chosen = prev_topk_indices
        if hf_layer.indexer is not None:
            chosen = hf_layer.indexer.positions(batch, x, query_latent)
        assert chosen is not None
        q, latent = self.queries_and_latent(x, query_latent, None)
        return self.attend_to_chosen(batch, q, latent, chosen, x.dtype)[None], None, chosen


def _has_indexer(config: Any, layer: int) -> bool:
    if layer < 0 or config.layer_types[layer] != "indexed_attention":
        return False
    return bool(config.indexer_types[layer] != "shared")


def latest_inputs(batch: Batch, states: Tensor, x: Tensor) -> Tensor:
    """Return what a convolution would see for each token, as float32 [tokens, width, channels].

    `states` and x are as for `Backend.conv`. It plans on the device, so a graph can hold it.
    """
    slots, rows = batch.shared(_plan_latest_inputs, len(x), states.shape[1])
    return torch.cat([x.float(), states[slots].flatten(0, 1)])[rows]


def _plan_latest_inputs(batch: Batch, tokens: int, history: int) -> tuple[Tensor, Tensor]:
    """Return the spans' slots, and each input's row among the tokens and then those slots' rows."""
    spans = batch.metadata.spans
    first_rows = spans[:, SpanRow._fields.index("row")].contiguous()
    own_rows = torch.arange(tokens, device=batch.device)[:, None]
    span = torch.searchsorted(first_rows, own_rows, right=True) - 1
    rows = own_rows + torch.arange(-history, 1, device=batch.device)
    in_span = rows - first_rows[span]  # negative for an input from before the span
    state_ends = tokens + (span + 1) * history
    rows = torch.where(in_span < 0, state_ends + in_span, rows)
    return spans[:, SpanRow._fields.index("slot")], rows


class Glm5NextLayer:
    """The forward pass of one decoder layer, whose hyper-connections are batch-invariant."""

    def __init__(self, layer: Any, backend: Backend) -> None:
        self._layer = layer
        self._to_mixer = HyperConnection(layer.attn_hc, backend)
        self._to_mlp = HyperConnection(layer.ffn_hc, backend)

    def __call__(self, hidden_states: Tensor, **arguments: object) -> tuple[Tensor, Tensor | None]:
        """Return the new streams, and the chosen positions if the layer has sparse attention."""
        layer = self._layer
        streams = hidden_states[0]
        x, mixing = self._to_mixer.read(streams)
        update = layer.self_attn(layer.input_layernorm(x[None]), **arguments)
        chosen = None
        if layer.block_type != "linear_attention":
            update, _, chosen = update
        streams = HyperConnection.write(streams, update[0], mixing)
        x, mixing = self._to_mlp.read(streams)
        update = layer.mlp(layer.post_attention_layernorm(x[None]))
        return HyperConnection.write(streams, update[0], mixing)[None], chosen
