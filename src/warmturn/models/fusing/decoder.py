"""Fuses each addition to the residual stream with the norm that follows it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from warmturn.models.fusing.norms import known_norm
from warmturn.ops.backend import Backend
from warmturn.ops.elementwise import Elementwise, Norm

# These add `mixer(input_layernorm(x))` to x, and then `mlp(post_attention_layernorm(x))`.
_CLASSES = (
    "DeepseekV32DecoderLayer",
    "DeepseekV3DecoderLayer",
    "Glm4MoeDecoderLayer",
    "GptOssDecoderLayer",
    "KimiLinearDecoderLayer",
    "LaraMiniDecoderLayer",
    "LlamaDecoderLayer",
    "MiniMaxM2DecoderLayer",
    "Ministral3DecoderLayer",
    "MinistralDecoderLayer",
    "MistralDecoderLayer",
    "MixtralDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen3_5DecoderLayer",
    "Qwen3_5MoeDecoderLayer",
    "Qwen3DecoderLayer",
    "Qwen3MoeDecoderLayer",
    "Qwen3NextDecoderLayer",
    "Qwen3VLMoeTextDecoderLayer",
    "Qwen3VLTextDecoderLayer",
)


def fuse_decoder_layers(layers: Sequence[Any], backend: Backend) -> None:
    if not all(type(layer).__name__ in _CLASSES for layer in layers):
        return
    for layer in layers:
        layer.forward = _DecoderLayer(layer, backend.elementwise)
    for layer, following in pairwise(layers):
        layer.forward.following = following.forward


class _DecoderLayer:
    """The forward pass of one layer. Its last kernel also computes the following layer's norm."""

    def __init__(self, layer: Any, ops: Elementwise) -> None:
        self._layer = layer
        self._ops = ops
        self._mixer_name = "linear_attn" if hasattr(layer, "linear_attn") else "self_attn"
        self._mixer_norm = known_norm(layer.input_layernorm)
        self._mlp_norm = known_norm(layer.post_attention_layernorm)
        self.following: _DecoderLayer | None = None
        # Between two calls: the output of the layer before, and this layer's norm of it.
        self._handed: tuple[Tensor, Tensor] | None = None

    def __call__(self, hidden_states: Tensor, **arguments: object) -> Tensor:
        handed, self._handed = self._handed, None
        if handed is not None and handed[0] is hidden_states:
            normed = handed[1]
        else:
            normed = self._layer.input_layernorm(hidden_states)
        mixed = getattr(self._layer, self._mixer_name)(hidden_states=normed, **arguments)
        residual, normed = self._add_and_norm(_output(mixed), hidden_states, self._mlp_norm)
        update = _output(self._layer.mlp(normed))
        if self.following is None:
            return residual + update
        total, normed = self._add_and_norm(update, residual, self.following._mixer_norm)
        self.following._handed = total, normed
        return total

    def _add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """transformers' tensors are [1, tokens, width], and the operator's [tokens, 1, width]."""
        total, normed = self._ops.add_and_norm(x[0, :, None], residual[0, :, None], norm)
        return total.view(x.shape), normed.view(x.shape)


def _output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Attention and some MLPs return more than their output."""
    return result[0] if isinstance(result, tuple) else result
