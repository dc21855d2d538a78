"""Runs the layers of Llama and Qwen models as fused blocks, in place of transformers' modules."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.models.families import sliding_window
from warmturn.models.mixers import DeltaNet
from warmturn.ops.backend import UNQUANTIZED, Backend
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import AttentionMixer, Block, DeltaMixer, Fused
from warmturn.ops.libc import release_freed_memory
from warmturn.ops.reference.linear import Projection
from warmturn.ops.weights import Weight


class FusedDecoder(nn.Module):
    """Runs all decoder layers and the final norm, in float32, from embeddings to hidden states.

    It owns the layers' weights: building it removes the layers from transformers' model.
    """

    def __init__(
        self, hf_model: Any, backend: Backend, norm_offset: float, dtype: torch.dtype
    ) -> None:
        super().__init__()
        base = hf_model.base_model
        self._epsilon = hf_model.config.rms_norm_eps
        builder = _BlockBuilder(backend, norm_offset, self._epsilon)
        self._norm = builder.norm_weight(base.norm)
        self._rotary = base.rotary_emb
        # Registered as submodules, so that `layers.replace_stateless` finds their matrices.
        self.experts = nn.ModuleList()
        blocks: list[Block | _MoeBlock] = []
        # Take the layers one at a time, so that only one is ever in memory in both forms.
        while base.layers:
            layer = base.layers.pop(0)
            blocks.append(builder.mixer_block(layer))
            if hasattr(layer.mlp, "experts"):
                norm = builder.norm_weight(layer.post_attention_layernorm)
                moe = _MoeBlock(layer.mlp, norm, self._epsilon, dtype)
                blocks.append(moe)
                self.experts.append(moe)
            else:
                blocks.append(builder.mlp_block(layer))
            del layer
            release_freed_memory()
        self._stages: list[Fused] = []
        for is_fusable, run in groupby(blocks, lambda block: isinstance(block, Block)):
            group: list[Any] = list(run)
            if is_fusable:
                self._stages.append(backend.fuse(group))
            else:
                self._stages.extend(group)

    def forward(self, batch: Batch, embedded: Tensor) -> Tensor:
        hidden = embedded.float()
        angles = torch.outer(batch.positions.float(), self._rotary.inv_freq)
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1).mul_(self._rotary.attention_scaling)
        for stage in self._stages:
            stage(batch, hidden, cos_sin)
        return F.rms_norm(hidden, self._norm.shape, self._norm, self._epsilon)


class _MoeBlock(nn.Module):
    """Runs transformers' own mixture-of-experts module as a residual block, between fused ones."""

    def __init__(self, mlp: nn.Module, norm: Tensor, epsilon: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.mlp = mlp
        self._norm = norm
        self._epsilon = epsilon
        self._dtype = dtype

    def forward(self, batch: Batch, hidden: Tensor, cos_sin: Tensor) -> None:
        normed = F.rms_norm(hidden, self._norm.shape, self._norm, self._epsilon)
        out = self.mlp(normed.to(self._dtype)[None])
        if isinstance(out, tuple):
            out = out[0]
        hidden += out[0]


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
        norm = self.norm_weight(layer.post_attention_layernorm)
        in_proj = self._projection([layer.mlp.gate_proj, layer.mlp.up_proj])
        return Block(norm, self._epsilon, in_proj, self._projection([layer.mlp.down_proj]))

    def mixer_block(self, layer: Any) -> Block:
        """Return the block for a layer's attention or gated delta net."""
        norm = self.norm_weight(layer.input_layernorm)
        if hasattr(layer, "linear_attn"):
            return self._delta_block(norm, layer.linear_attn)
        return self._attention_block(norm, layer.self_attn)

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
            input_order, gate_order = _deinterleaved_rows(hf_layer)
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


def _deinterleaved_rows(hf_layer: Any) -> tuple[Tensor, Tensor]:
    """Return the orders that sort Qwen3-Next's two projections into (q, k, v, z) and (b, a).

    Their rows are interleaved by key head. transformers has a method that sorts the outputs, and
    passing row numbers through it reveals the order.
    """
    qkvz_rows = torch.arange(hf_layer.in_proj_qkvz.out_features)[None, None]
    ba_rows = torch.arange(hf_layer.in_proj_ba.out_features)[None, None]
    parts = hf_layer.fix_query_key_value_ordering(qkvz_rows, ba_rows)
    q, k, v, z, b, a = (part.flatten() for part in parts)
    return torch.cat([q, k, v, z]), torch.cat([b, a])
