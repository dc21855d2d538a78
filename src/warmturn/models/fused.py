"""Runs the layers of Llama-like models as fused blocks, in place of transformers' modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from warmturn.models.advice import unsupported
from warmturn.models.families import sliding_window
from warmturn.models.mixers import DeltaNet
from warmturn.ops.backend import UNQUANTIZED, Backend
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import (
    AttentionMixer,
    Block,
    Decoder,
    DeltaMixer,
    ExpertsMixer,
    Fused,
    Routing,
)
from warmturn.ops.reference.linear import Projection
from warmturn.ops.weights import Weight


class FusedDecoder(nn.Module):
    """Runs all decoder layers and the final norm, in float32, from embeddings to hidden states.

    It owns the layers' weights: building it removes the layers from transformers' model.
    """

    def __init__(self, hf_model: Any, backend: Backend, norm_offset: float) -> None:
        super().__init__()
        base = hf_model.base_model
        builder = _BlockBuilder(backend, norm_offset, hf_model.config.rms_norm_eps)
        # Whether to leave every token's output in `batch.hidden`, for a drafter.
        self.keeps_hidden = False
        blocks = []
        while base.layers:
            layer = base.layers.pop(0)
            blocks += [builder.mixer_block(layer), builder.mlp_block(layer)]
        decoder = Decoder(
            blocks,
            builder.norm_weight(base.norm),
            frequencies=base.rotary_emb.inv_freq.float().contiguous(),
            rotary_scale=base.rotary_emb.attention_scaling,
        )
        self._run = backend.fuse(decoder)
        self._backend = backend
        self._decoder = decoder
        self._first_layers: dict[int, Fused] = {}  # by the last of them

    def forward(self, batch: Batch, embedded: Tensor) -> Tensor:
        """Return the hidden states of the tokens that need logits."""
        if self.keeps_hidden:
            batch.hidden = self._run(batch, embedded, None)
            return batch.hidden[batch.logit_rows]
        if batch.overrides.added is not None:
            return self._run(batch, embedded, None)[batch.logit_rows]
        wants_all = all(span.logits == len(span.tokens) for span in batch.spans)
        return self._run(batch, embedded, None if wants_all else batch.logit_rows)

    def tap(self, layers: Sequence[int]) -> None:
        """Leave these layers' inputs in `batch.hidden` from now on. See `models/taps.py`."""
        taps = [2 * layer for layer in layers]  # a layer is two blocks
        self._run = self._backend.fuse(replace(self._decoder, taps=taps))

    def store_kv_through(self, batch: Batch, embedded: Tensor, layer: int) -> None:
        """Run the layers up to and including `layer`, for the sake of their KV alone."""
        if layer not in self._first_layers:
            blocks = self._decoder.blocks[: 2 * (layer + 1)]
            self._first_layers[layer] = self._backend.fuse(replace(self._decoder, blocks=blocks))
        self._first_layers[layer](batch, embedded, batch.logit_rows)


class _BlockBuilder:
    """Builds `Block`s from the weights of transformers' decoder layers."""

    def __init__(self, backend: Backend, norm_offset: float, epsilon: float) -> None:
        self._backend = backend
        self._norm_offset = norm_offset
        self._epsilon = epsilon

    def norm_weight(self, norm: Any) -> Tensor:
        """Return the factors by which an RMS norm module scales its output."""
        weight: Tensor = norm.weight.float() + self._norm_offset
        return weight

    def mlp_block(self, layer: Any) -> Block:
        """Return the block for a layer's MLP or mixture of experts."""
        norm = self.norm_weight(layer.post_attention_layernorm)
        if hasattr(layer.mlp, "experts"):
            return self._experts_block(norm, layer.mlp)
        return Block(norm, self._epsilon, *self._mlp_projections(layer.mlp))

    def mixer_block(self, layer: Any) -> Block:
        """Return the block for a layer's attention or gated delta net."""
        norm = self.norm_weight(layer.input_layernorm)
        if hasattr(layer, "linear_attn"):
            return self._delta_block(norm, layer.linear_attn)
        return self._attention_block(norm, layer.self_attn)

    def _mlp_projections(self, mlp: Any) -> tuple[Projection, Projection]:
        return self._projection([mlp.gate_proj, mlp.up_proj]), self._projection([mlp.down_proj])

    def _experts_block(self, norm: Tensor, moe: Any) -> Block:
        routers = [Weight.of(moe.gate.weight)]
        if hasattr(moe, "shared_expert_gate"):
            routers.append(Weight.of(moe.shared_expert_gate.weight))
        router = self._backend.projection(Weight.concatenate(routers), None, least_bits=UNQUANTIZED)
        shared = getattr(moe, "shared_expert", None) or getattr(moe, "shared_experts", None)
        has_shared = shared is not None and shared.up_proj.out_features > 0
        mixer = ExpertsMixer(
            router, _routing_of(moe), self._mlp_projections(shared) if has_shared else None
        )
        in_proj = self._backend.projection(moe.experts.gate_up_proj, None)
        out_proj = self._backend.projection(moe.experts.down_proj, None)
        return Block(norm, self._epsilon, in_proj, out_proj, mixer)

    def _attention_block(self, norm: Tensor, attention: Any) -> Block:
        dim = attention.head_dim
        heads_width = attention.o_proj.in_features
        q_width = attention.q_proj.out_features
        kv_width = attention.k_proj.out_features
        order = torch.arange(q_width + 2 * kv_width)
        gated = q_width > heads_width
        if gated:
            # In q_proj each head's gate follows its query. The kernel wants all the gates last.
            query_rows, gate_rows = order[:q_width].view(-1, 2, dim).unbind(1)
            order = torch.cat([query_rows.flatten(), order[q_width:], gate_rows.flatten()])
        mixer = AttentionMixer(
            layer=attention.layer_idx,
            heads=heads_width // dim,
            kv_heads=kv_width // dim,
            dim=dim,
            scale=attention.scaling,
            window=sliding_window(attention),
            q_norm=self.norm_weight(attention.q_norm) if hasattr(attention, "q_norm") else None,
            k_norm=self.norm_weight(attention.k_norm) if hasattr(attention, "k_norm") else None,
            gated=gated,
        )
        in_proj = self._projection([attention.q_proj, attention.k_proj, attention.v_proj], order)
        return Block(norm, self._epsilon, in_proj, self._projection([attention.o_proj]), mixer)

    def _delta_block(self, norm: Tensor, delta_net: DeltaNet) -> Block:
        hf_layer = delta_net.hf_layer
        input_order = gate_order = None
        if hasattr(hf_layer, "in_proj_qkvz"):
            input_linears = [hf_layer.in_proj_qkvz]
            gate_linears = [hf_layer.in_proj_ba]
            input_order, gate_order = deinterleaved_rows(hf_layer)
        else:
            input_linears = [hf_layer.in_proj_qkv, hf_layer.in_proj_z]
            gate_linears = [hf_layer.in_proj_b, hf_layer.in_proj_a]
        mixer = DeltaMixer(
            layer=delta_net.layer,
            heads=hf_layer.num_v_heads,
            key_heads=hf_layer.num_k_heads,
            key_dim=hf_layer.head_k_dim,
            value_dim=hf_layer.head_v_dim,
            gates=self._projection(gate_linears, gate_order, least_bits=UNQUANTIZED),
            taps=delta_net.taps,
            conv_bias=delta_net.conv_bias,
            decay_rate=delta_net.decay_rate,
            dt_bias=hf_layer.dt_bias.float(),
            out_norm=delta_net.norm_weight,
        )
        in_proj = self._projection(input_linears, input_order)
        return Block(norm, self._epsilon, in_proj, self._projection([hf_layer.out_proj]), mixer)

    def _projection(
        self, linears: list[nn.Linear], order: Tensor | None = None, least_bits: int = 0
    ) -> Projection:
        """Return one projection that gives the outputs of all `linears`, permuted by `order`."""
        weight = Weight.concatenate([Weight.of(linear.weight) for linear in linears])
        rows = torch.arange(weight.shape[0]) if order is None else order
        bias = None
        if linears[0].bias is not None:
            bias = torch.cat([linear.bias for linear in linears])[rows]
        return self._backend.projection(weight.take(rows), bias, least_bits=least_bits)


def _routing_of(moe: Any) -> Routing:
    router = moe.gate
    # GLM's and MiniMax's routers, which take a sigmoid, are the ones that have a bias.
    holders = [owner for owner in (router, moe) if hasattr(owner, "e_score_correction_bias")]
    routing = Routing(
        experts=router.num_experts,
        top_k=router.top_k,
        uses_sigmoid=bool(holders),
        normalises=bool(getattr(router, "norm_topk_prob", True)),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        bias=holders[0].e_score_correction_bias.float() if holders else None,
        groups=getattr(router, "num_group", 1),
        top_groups=getattr(router, "topk_group", 1),
    )
    _check_routing(routing)
    return routing


def _check_routing(routing: Routing) -> None:
    """Refuse sizes that do not fit together. The kernel would choose an expert twice, or crash."""
    experts, groups, top_groups = routing.experts, routing.groups, routing.top_groups
    if not groups or not top_groups or not 0 < top_groups <= groups or experts % groups:
        raise unsupported(
            f"the config's n_group ({groups}) and topk_group ({top_groups}) "
            f"do not fit its {experts} experts"
        )
    eligible = experts // groups * top_groups
    if not 0 < routing.top_k <= eligible:
        raise unsupported(
            f"the config's num_experts_per_tok is {routing.top_k}, and must be from 1 to {eligible}"
        )


def deinterleaved_rows(hf_layer: Any) -> tuple[Tensor, Tensor]:
    """Return the orders that sort Qwen3-Next's two projections into (q, k, v, z) and (b, a).

    Their rows are interleaved by key head. transformers has a method that sorts the outputs, and
    passing row numbers through it reveals the order.
    """
    qkvz_rows = torch.arange(hf_layer.in_proj_qkvz.out_features)[None, None]
    ba_rows = torch.arange(hf_layer.in_proj_ba.out_features)[None, None]
    parts = hf_layer.fix_query_key_value_ordering(qkvz_rows, ba_rows)
    q, k, v, z, b, a = (part.flatten() for part in parts)
    return torch.cat([q, k, v, z]), torch.cat([b, a])
