"""Describes a trained drafter's decoder layers as blocks, and their KV as parts of the state."""

from typing import cast

from warmturn.core.spec import DType, Part, StateClass
from warmturn.models.drafters.config import DrafterConfig, EagleOptions
from warmturn.models.drafters.weights import DrafterWeights
from warmturn.ops.blocks import AttentionMixer, Block, Decoder, Join


def decoder_of(config: DrafterConfig, weights: DrafterWeights) -> Decoder:
    blocks = []
    for layer in range(config.layer.num_hidden_layers):
        blocks += [_attention(config, weights, layer), _mlp(config, weights, layer)]
    frequencies, scale = config.rotary()
    norm = weights.small("norm.weight")
    return Decoder(blocks, norm, frequencies.to(weights.backend.device), scale)


def mixers_of(decoder: Decoder) -> list[AttentionMixer]:
    return [cast(AttentionMixer, block.mixer) for block in decoder.blocks[::2]]


def kv_parts(config: DrafterConfig, dtype: DType) -> tuple[Part, ...]:
    shape = (config.layer.num_key_value_heads, config.layer.head_dim)
    return tuple(
        Part(layer, name, StateClass.WINDOW if window else StateClass.FULL, shape, dtype)
        for layer, window in enumerate(config.windows)
        for name in ("k", "v")
    )


def _attention(config: DrafterConfig, weights: DrafterWeights, layer: int) -> Block:
    prefix = f"layers.{layer}"
    attention = f"{prefix}.self_attn"
    has_norms = f"{attention}.q_norm.weight" in weights
    mixer = AttentionMixer(
        layer=layer,
        heads=config.layer.num_attention_heads,
        kv_heads=config.layer.num_key_value_heads,
        dim=config.layer.head_dim,
        scale=config.layer.head_dim**-0.5,
        window=config.windows[layer],
        q_norm=weights.small(f"{attention}.q_norm.weight") if has_norms else None,
        k_norm=weights.small(f"{attention}.k_norm.weight") if has_norms else None,
        gated=False,
    )
    norm = weights.small(f"{prefix}.input_layernorm.weight")
    join = None
    if isinstance(config.options, EagleOptions) and layer == 0:
        # In this layer, `input_layernorm` is for the embedding.
        join = Join(norm, config.options.norm_before_residual)
        norm = weights.small(f"{prefix}.hidden_norm.weight")
    in_proj = weights.projection(*(f"{attention}.{name}_proj" for name in "qkv"))
    out_proj = weights.projection(f"{attention}.o_proj")
    return Block(norm, config.layer.rms_norm_eps, in_proj, out_proj, mixer, join)


def _mlp(config: DrafterConfig, weights: DrafterWeights, layer: int) -> Block:
    norm = weights.small(f"layers.{layer}.post_attention_layernorm.weight")
    mlp = f"layers.{layer}.mlp"
    in_proj = weights.projection(f"{mlp}.gate_proj", f"{mlp}.up_proj")
    return Block(norm, config.layer.rms_norm_eps, in_proj, weights.projection(f"{mlp}.down_proj"))
