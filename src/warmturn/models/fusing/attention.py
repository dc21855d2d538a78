"""Fuses an attention layer: one product, one kernel for norms and rotation, and one for a gate."""

from typing import Any

import torch
from torch import Tensor

from warmturn.models.families import sliding_window
from warmturn.models.fusing.joining import Joined
from warmturn.models.fusing.norms import known_norm
from warmturn.models.layers import kv_layer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch

# In these each head's query is followed by a gate for its output.
_GATED = ("Qwen3_5Attention", "Qwen3_5MoeAttention", "Qwen3NextAttention")
# The classes that compute no more than `_Attention` does.
_CLASSES = (
    *_GATED,
    "FalconH1Attention",
    "Gemma3Attention",
    "Glm4MoeAttention",
    "GptOssAttention",
    "GraniteMoeHybridAttention",
    "LaraMiniAttention",
    "Lfm2Attention",
    "Lfm2MoeAttention",
    "LlamaAttention",
    "MiniMaxM2Attention",
    "Ministral3Attention",
    "MinistralAttention",
    "MistralAttention",
    "MixtralAttention",
    "NemotronHAttention",
    "Qwen2Attention",
    "Qwen3Attention",
    "Qwen3MoeAttention",
    "Qwen3VLMoeTextAttention",
    "Qwen3VLTextAttention",
)


def fuse_attention(module: Any, backend: Backend) -> None:
    if type(module).__name__ in _CLASSES:
        module.forward = _Attention(module, backend)
    elif type(module).__name__ in ("Gemma4TextAttention", "Gemma4UnifiedTextAttention"):
        module.forward = _Gemma4Attention(module, backend)


class _Attention:
    """The forward pass of one attention module."""

    def __init__(self, module: Any, backend: Backend) -> None:
        name = type(module).__name__
        self._module = module
        self._ops = backend.elementwise
        self._project = Joined(module, ["q_proj", "k_proj", "v_proj"], backend)
        self._out_name = "o_proj" if hasattr(module, "o_proj") else "out_proj"
        self._is_gated = name in _GATED
        self._window = sliding_window(module)
        self._key_multiplier = getattr(module, "key_multiplier", 1)
        # The others' tables of angles have each angle twice.
        self._repeats = 1 if name == "GptOssAttention" else 2
        suffix = "layernorm" if hasattr(module, "q_layernorm") else "norm"
        q_norm, k_norm = (getattr(module, f"{of}_{suffix}", None) for of in "qk")
        self._head_norms = None
        self._whole_norms: tuple[Any, Any] | None = None
        if name == "MiniMaxM2Attention":
            self._whole_norms = q_norm, k_norm
        elif q_norm is not None:
            self._head_norms = known_norm(q_norm), known_norm(k_norm)
        self._query_growth = None
        if name == "Ministral3Attention":
            rope = module.config.rope_parameters
            self._query_growth = (
                rope["llama_4_scaling_beta"],
                rope["original_max_position_embeddings"],
            )

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        *,
        batch: Batch,
        backend: Backend,
        **_: object,
    ) -> tuple[Tensor, None]:
        module = self._module
        q, k, v = self._project(hidden_states[0])
        if self._whole_norms:
            q, k = (norm(x) for norm, x in zip(self._whole_norms, (q, k), strict=True))
        if self._key_multiplier != 1:
            k = k * self._key_multiplier
        q, k, v = (x.unflatten(1, (-1, module.head_dim)) for x in (q, k, v))
        if self._is_gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        q, k = self._place(q, k, position_embeddings)
        if self._query_growth:
            q = q * batch.shared(_query_scales, *self._query_growth, q.dtype)
        sinks = getattr(module, "sinks", None)
        out = backend.attention(
            batch, module.layer_idx, q, k, v, scale=module.scaling, window=self._window, sinks=sinks
        )
        if self._is_gated:
            out = self._ops.gate(out, gate, "sigmoid")
        return getattr(module, self._out_name)(out.flatten(1)[None]), None

    def _place(
        self, q: Tensor, k: Tensor, angles: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Return q and k after their norms and their rotation, if the layer has those."""
        if angles is not None:
            cos, sin = (table[0, :, : table.shape[2] // self._repeats] for table in angles)
            return self._ops.rotate(q, k, cos, sin, self._head_norms)
        if self._head_norms:
            q_norm, k_norm = self._head_norms
            return self._ops.norm(q, q_norm), self._ops.norm(k, k_norm)
        return q, k


def _query_scales(batch: Batch, growth: float, period: int, dtype: torch.dtype) -> Tensor:
    """Ministral 3 scales its queries up, one step for each multiple of its original context."""
    periods = (batch.positions // period).float()
    return (1 + growth * periods.log1p()).to(dtype)[:, None, None]


class _Gemma4Attention:
    """Gemma 4 also norms its values. Its keys may serve as them, or a layer may borrow both."""

    def __init__(self, module: Any, backend: Backend) -> None:
        self._module = module
        self._ops = backend.elementwise
        names = [name for name in ("q_proj", "k_proj", "v_proj") if getattr(module, name, None)]
        self._project = Joined(module, names, backend)
        q_norm = known_norm(module.q_norm)
        self._norms = q_norm, q_norm if module.is_kv_shared_layer else known_norm(module.k_norm)
        self._layer = kv_layer(module)
        self._window = sliding_window(module)

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *,
        shared_kv_states: Any,
        batch: Batch,
        backend: Backend,
        **_: object,
    ) -> tuple[Tensor, None]:
        module = self._module
        cos, sin = (table[0, :, : table.shape[2] // 2] for table in position_embeddings)
        q, *own = (x.unflatten(1, (-1, module.head_dim)) for x in self._project(hidden_states[0]))
        if module.is_kv_shared_layer:
            # The operator wants keys too, so one head of q stands in for them.
            q = self._ops.rotate(q, q[:, :1], cos, sin, self._norms)[0]
            k, v = shared_kv_states[module.layer_type]
        else:
            q, k = self._ops.rotate(q, own[0], cos, sin, self._norms)
            v = module.v_norm(own[-1][None])[0]
        if module.store_full_length_kv:
            shared_kv_states[module.layer_type] = k, v
        out = backend.attention(
            batch, self._layer, q, k, v, scale=module.scaling, window=self._window
        )
        return module.o_proj(out.flatten(1)[None]), None
