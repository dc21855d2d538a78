"""Runs the layers of Llama and Qwen models as fused blocks, in place of transformers' modules."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.models.mixers import DeltaNet
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Attend, Block, Delta, Fused
from warmturn.ops.libc import release_freed_memory
from warmturn.ops.reference.linear import Projection

_HEAD_NORMS = ("q_norm", "k_norm")


class Trunk(nn.Module):
    """From tokens to the last hidden states, in float32. It takes the stock model's layers."""

    def __init__(self, stock: Any, backend: Backend, norm_offset: float) -> None:
        super().__init__()
        base, self._epsilon = stock.base_model, stock.config.rms_norm_eps
        reader = _Reader(backend, norm_offset, self._epsilon)
        self._norm, self._rotary = reader.norm(base.norm), base.rotary_emb
        self.experts = nn.ModuleList()
        blocks: list[Block | _Sparse] = []
        while base.layers:
            layer = base.layers.pop(0)
            blocks.append(reader.mixer(layer))
            if hasattr(layer.mlp, "experts"):
                norm = reader.norm(layer.post_attention_layernorm)
                blocks.append(sparse := _Sparse(layer.mlp, norm, self._epsilon, stock.dtype))
                self.experts.append(sparse)
            else:
                blocks.append(reader.feed(layer))
            del layer
            release_freed_memory()
        self._stages: list[Fused] = []
        for fusable, run in groupby(blocks, lambda block: isinstance(block, Block)):
            group: list[Any] = list(run)
            self._stages += [backend.fuse(group)] if fusable else group

    def forward(self, batch: Batch, embedded: Tensor) -> Tensor:
        hidden = embedded.float()
        angles = torch.outer(batch.positions.float(), self._rotary.inv_freq)
        turns = torch.cat([angles.cos(), angles.sin()], 1).mul_(self._rotary.attention_scaling)
        for stage in self._stages:
            stage(batch, hidden, turns)
        return F.rms_norm(hidden, self._norm.shape, self._norm, self._epsilon)


class _Sparse(nn.Module):
    """A mixture of experts stays transformers' own, between the fused blocks."""

    def __init__(self, mlp: nn.Module, norm: Tensor, epsilon: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.mlp, self._norm, self._epsilon, self._dtype = mlp, norm, epsilon, dtype

    def forward(self, batch: Batch, hidden: Tensor, turns: Tensor) -> None:
        normed = F.rms_norm(hidden, self._norm.shape, self._norm, self._epsilon)
        out = self.mlp(normed.to(self._dtype)[None])
        hidden += (out[0] if isinstance(out, tuple) else out)[0]


class _Reader:
    def __init__(self, backend: Backend, norm_offset: float, epsilon: float) -> None:
        self._backend, self._offset, self._epsilon = backend, norm_offset, epsilon

    def norm(self, module: Any) -> Tensor:
        weight: Tensor = module.weight.float() + self._offset
        return weight

    def feed(self, layer: Any) -> Block:
        norm, mlp = self.norm(layer.post_attention_layernorm), layer.mlp
        before = self._joined([mlp.gate_proj, mlp.up_proj])
        return Block(norm, self._epsilon, before, self._joined([mlp.down_proj]))

    def mixer(self, layer: Any) -> Block:
        norm = self.norm(layer.input_layernorm)
        if hasattr(layer, "linear_attn"):
            return Block(norm, self._epsilon, *self._delta(layer.linear_attn))
        return Block(norm, self._epsilon, *self._attention(layer.self_attn))

    def _attention(self, stock: Any) -> tuple[Projection, Projection, Attend]:
        dim, width, queries = stock.head_dim, stock.o_proj.in_features, stock.q_proj.out_features
        order, gated = torch.arange(queries + 2 * stock.k_proj.out_features), queries > width
        if gated:  # each head's gate follows its query
            query, gate = order[:queries].view(-1, 2, dim).unbind(1)
            order = torch.cat([query.flatten(), order[queries:], gate.flatten()])
        norms = [self.norm(getattr(stock, n)) if hasattr(stock, n) else None for n in _HEAD_NORMS]
        window = getattr(stock, "sliding_window", None) or 0
        heads = (width // dim, stock.k_proj.out_features // dim)
        return (
            self._joined([stock.q_proj, stock.k_proj, stock.v_proj], order),
            self._joined([stock.o_proj]),
            Attend(stock.layer_idx, *heads, dim, stock.scaling, window, norms[0], norms[1], gated),
        )

    def _delta(self, mixer: DeltaNet) -> tuple[Projection, Projection, Delta]:
        stock = mixer.stock
        if hasattr(stock, "in_proj_qkvz"):
            linears = [stock.in_proj_qkvz], [stock.in_proj_ba]
            indices = (torch.arange(each.out_features)[None, None] for (each,) in linears)
            rows = [part.flatten() for part in stock.fix_query_key_value_ordering(*indices)]
            orders: Sequence[Tensor | None] = torch.cat(rows[:4]), torch.cat(rows[4:])
        else:
            linears = [stock.in_proj_qkv, stock.in_proj_z], [stock.in_proj_b, stock.in_proj_a]
            orders = None, None
        delta = Delta(
            mixer.layer,
            *(stock.num_v_heads, stock.num_k_heads, stock.head_k_dim, stock.head_v_dim),
            gates=self._joined(linears[1], orders[1], least_bits=16),
            taps=mixer.taps,
            conv_bias=mixer.conv_bias,
            rate=mixer.rate,
            step_bias=stock.dt_bias.float(),
            out_norm=mixer.norm_weight,
        )
        return self._joined(linears[0], orders[0]), self._joined([stock.out_proj]), delta

    def _joined(
        self, linears: list[nn.Linear], order: Tensor | None = None, least_bits: int = 0
    ) -> Projection:
        rows = slice(None) if order is None else order
        weight = torch.cat([each.weight for each in linears])[rows]
        bias = None if linears[0].bias is None else torch.cat([e.bias for e in linears])[rows]
        return self._backend.projection(weight, bias, least_bits=least_bits)
