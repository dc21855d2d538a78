"""Describes a trained drafter's decoder layers as blocks, and their KV as parts of the state."""

from dataclasses import replace
from typing import cast

from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.models.drafters.base import Ingredients
from warmturn.models.drafters.config import DrafterConfig, EagleOptions
from warmturn.models.drafters.weights import DrafterWeights
from warmturn.ops.blocks import AttentionMixer, Block, Decoder, Join

# On a GPU, wider rows are put up with unless this share of each would stay empty.
_MOST_WASTE = 1 / 8


def decoder_of(ingredients: Ingredients) -> Decoder:
    config, weights = ingredients.config, ingredients.weights
    slices = _slices(ingredients)
    blocks = []
    for layer in range(config.layer.num_hidden_layers):
        blocks += [_attention(config, weights, layer, slices), _mlp(config, weights, layer)]
    frequencies, scale = config.rotary()
    norm = weights.small("norm.weight")
    return Decoder(blocks, norm, frequencies.to(weights.backend.device), scale)


def mixers_of(decoder: Decoder) -> list[AttentionMixer]:
    return [cast(AttentionMixer, block.mixer) for block in decoder.blocks[::2]]


def kv_parts(ingredients: Ingredients, decoder: Decoder) -> list[Part]:
    """Return the parts. Their `layers` say how many windows a replay must recompute for them."""
    # An EAGLE-3 layer's KV comes from the layer before it. All of DFlash's comes straight from the
    # target's states, so one window restores every layer.
    is_stacked = isinstance(ingredients.config.options, EagleOptions)
    windowed = [mixer.layer for mixer in mixers_of(decoder) if mixer.window]
    replayed = windowed if is_stacked else windowed[:1]
    parts = []
    for mixer in mixers_of(decoder):
        like = _kv_part(ingredients, mixer.slices)
        kind = StateClass.WINDOW if mixer.window else StateClass.FULL
        for layer in mixer.layers:
            count = 1 if layer in replayed else 0  # a layer's first slice counts for all of them
            parts += [replace(like, layer=layer, name=n, kind=kind, layers=count) for n in "kv"]
    return parts


def _slices(ingredients: Ingredients) -> int:
    """Return into how many slices to cut a layer's heads, so that the pool's rows need not widen.

    Wider rows would spread out each of the target's layers. A CPU then reads its KV far more
    slowly, and the rest of a row may stay empty. On a GPU, each slice costs launches.
    """
    row, whole = ingredients.target_row_bytes, _kv_part(ingredients, 1).nbytes
    if ingredients.target.device.type != "cpu" and whole % row <= _MOST_WASTE * whole:
        return 1
    heads: int = ingredients.config.layer.num_key_value_heads
    divisors = (count for count in range(1, heads) if heads % count == 0)
    return next((count for count in divisors if _kv_part(ingredients, count).nbytes <= row), heads)


def _kv_part(ingredients: Ingredients, slices: int) -> Part:
    """Return a part of the size and the type of one slice's keys."""
    layer = ingredients.config.layer
    shape = (layer.num_key_value_heads // slices, layer.head_dim)
    spec = StateSpec((Part(0, "k", StateClass.FULL, shape, ingredients.dtype),))
    return spec.narrowed(ingredients.kv_cache_dtype).parts[0]


def _attention(config: DrafterConfig, weights: DrafterWeights, layer: int, slices: int) -> Block:
    prefix = f"layers.{layer}"
    attention = f"{prefix}.self_attn"
    has_norms = f"{attention}.q_norm.weight" in weights
    mixer = AttentionMixer(
        layer=layer * slices,
        heads=config.layer.num_attention_heads,
        kv_heads=config.layer.num_key_value_heads,
        dim=config.layer.head_dim,
        scale=config.layer.head_dim**-0.5,
        window=config.windows[layer],
        q_norm=weights.small(f"{attention}.q_norm.weight") if has_norms else None,
        k_norm=weights.small(f"{attention}.k_norm.weight") if has_norms else None,
        gated=False,
        slices=slices,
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
