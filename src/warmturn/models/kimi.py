"""Kimi Linear's two kinds of layer: delta attention, and attention over a latent."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.spec import DType, Part, StateClass
from warmturn.models.mixers import Mixer, Stateful, sum_of_squares
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.reference.recurrent import Gates


class KimiDelta(Mixer):
    """A delta net in which each channel of a key decays at its own rate."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stock = self.stock
        return super().shapes() | {"scan": (stock.num_heads, stock.head_dim, stock.head_dim)}

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        stock = self.stock
        qkv = torch.cat([stock.q_proj(x), stock.k_proj(x), stock.v_proj(x)], 1)
        qkv = F.silu(self.convolve(batch, qkv), inplace=True).unflatten(1, (3, stock.num_heads, -1))
        qk = qkv[:, :2]
        qk.mul_(sum_of_squares(qk).add_(1e-6).rsqrt_())
        q, k, v = qkv.unbind(1)
        gates = Gates(stock.forget_gate(x[None])[0], stock.b_proj(x).float().sigmoid())
        y = self.scan(batch, q.mul_(stock.head_dim**-0.5), k, v, gates)
        gate = stock.g_b_proj(stock.g_a_proj(x)).view(y.shape)
        out: Tensor = stock.o_proj(stock.o_norm(y, gate).flatten(1).to(x.dtype))
        return out


class LatentAttention(Stateful):
    """Keeps one latent per token, and never expands it into the heads' keys and values.

    Both are linear in the latent, so the keys' matrix moves onto the queries, and the values'
    matrix onto the output.
    """

    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__(stock, backend)
        expand = stock.kv_b_proj.weight.unflatten(0, (stock.num_heads, -1))
        del stock.kv_b_proj
        self.to_keys: Tensor = expand[:, : stock.qk_nope_head_dim]
        self.to_values: Tensor = expand[:, stock.qk_nope_head_dim :]

    def parts(self, dtype: DType) -> list[Part]:
        return [Part(self.layer, "latent", StateClass.FULL, (1, latent_width(self.stock)), dtype)]

    def forward(self, hidden_states: Tensor, *, batch: Batch, **_: object) -> tuple[Tensor, None]:
        stock, x = self.stock, hidden_states[0]
        rank, own = stock.kv_lora_rank, stock.qk_nope_head_dim
        if stock.q_lora_rank is None:
            q = stock.q_proj(x)
        else:
            q = stock.q_b_proj(stock.q_a_layernorm(stock.q_a_proj(x)))
        q = q.unflatten(1, (stock.num_heads, -1))
        q = torch.cat([_by_head(q[..., :own], self.to_keys), q[..., own:]], 2)
        # After the compressed part come key channels that all heads share as they are.
        latent = stock.kv_a_proj_with_mqa(x)
        latent = torch.cat([stock.kv_a_layernorm(latent[:, :rank]), latent[:, rank:]], 1)
        mean = self.backend.latent_attention(
            batch, self.layer, q, latent[:, None], scale=stock.scaling
        )
        return stock.o_proj(_by_head(mean[..., :rank], self.to_values.mT).flatten(1))[None], None


def latent_width(attention: Any) -> int:
    return int(attention.kv_lora_rank + attention.qk_rope_head_dim)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """x [tokens, heads, dim] times each head's own matrix."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
