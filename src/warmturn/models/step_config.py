"""Turns the config.json of Step 3.5 or 3.7 into the one that transformers' text model reads.

transformers skips the fields that it does not know, and keeps only one rotary setting for each
type of layer. So a config that asks for anything else is refused here.
"""

from collections.abc import Mapping
from typing import Any

from warmturn.models.advice import unsupported

# The outer config's fields that also describe the text model.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
# transformers' names for the number of routed experts.
_EXPERT_COUNTS = ("n_routed_experts", "moe_num_experts", "num_local_experts")
# Its ways to say which layers have experts.
_EXPERT_LAYERS = ("mlp_layer_types", "moe_layers_enum", "moe_layer_freq")


def step_text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's config. Its fields may be in `text_config`, or at the top."""
    text = dict(raw)
    if isinstance(raw.get("text_config"), dict):
        text = raw["text_config"] | {name: raw[name] for name in _INHERITED if name in raw}
    text["model_type"] = "step3p5"
    _respell(text)
    _check_rotary(text)
    if not text.get("sliding_window"):  # transformers' forward pass needs one, for any layers
        raise unsupported("Step models without a sliding_window are not supported")
    # "swigluoai" is how some checkpoints declare SiLU with a clamp.
    if text.get("hidden_act", "silu") not in ("silu", "swigluoai"):
        raise unsupported(f"Step models with hidden_act: {text['hidden_act']!r} are not supported")
    return text


def _respell(text: dict[str, Any]) -> None:
    """Give transformers' names to two fields that some configs spell as DeepSeek's do."""
    if "num_experts" in text and not any(text.get(name) for name in _EXPERT_COUNTS):
        text["n_routed_experts"] = text.pop("num_experts")
    has_layers = any(text.get(name) is not None for name in _EXPERT_LAYERS)
    if "first_k_dense_replace" in text and not has_layers:
        first = text.pop("first_k_dense_replace")
        text["moe_layers_enum"] = list(range(first, text["num_hidden_layers"]))


def _check_rotary(text: Mapping[str, Any]) -> None:
    if not all(text.get("use_rope_layers") or ()):
        raise unsupported("Step layers without rotation (use_rope_layers) are not supported")
    scaled_types = text.get("yarn_only_types", ["full_attention"])
    if text.get("rope_scaling") and scaled_types != ["full_attention"]:
        raise unsupported(
            f"Step models with yarn_only_types: {scaled_types!r} are not supported: "
            "rope_scaling can apply only to full_attention layers"
        )
    for name in ("rope_theta", "partial_rotary_factors"):
        values = text.get(name)
        if isinstance(values, list):
            kinds = text.get("layer_types") or ["full_attention"] * len(values)
            settings = set(zip(kinds, values, strict=False))
            if len(settings) > len(set(kinds)):
                raise unsupported(
                    f"Step layers of one type that differ in {name} are not supported"
                )
