"""Fuses an attention layer: one product, one kernel for norms and rotation, and one for a gate."""

from typing import Any

from torch import Tensor

from warmturn.models.families import sliding_window
from warmturn.models.fusing.joining import Joined
from warmturn.models.fusing.norms import norm_of
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch

# In these each head's query is followed by a gate for its output.
_GATED = ("Qwen3_5Attention", "Qwen3_5MoeAttention", "Qwen3NextAttention")
# The classes that compute no more than `_Attention` does. Gemma 4 and Ministral 3 do.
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
    "MinistralAttention",
    "MistralAttention",
    "MixtralAttention",
    "NemotronHAttention",
    "Qwen2Attention",
    "Qwen3Attention",
    "Qwen3MoeAttention",
)


def fuse_attention(module: Any, backend: Backend) -> None:
    if type(module).__name__ in _CLASSES:
        module.forward = _Attention(module, backend)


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
        self._head_norms = self._whole_norms = None
        if name == "MiniMaxM2Attention":
            self._whole_norms = q_norm, k_norm
        elif q_norm is not None:
            of_q, of_k = norm_of(q_norm), norm_of(k_norm)
            assert of_q is not None
            assert of_k is not None
            self._head_norms = of_q, of_k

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
