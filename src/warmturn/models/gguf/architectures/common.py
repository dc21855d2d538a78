"""The names, config fields and steps that most architectures share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer, outputs_of

Fields = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
# Values of `expert_gating_func`.
SOFTMAX = 1
SIGMOID = 2

MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}


@dataclass(frozen=True)
class Architecture:
    """Each table maps GGUF's name of a tensor, or of a module, to transformers' name."""

    # Returns the fields of config.json that are the family's own.
    config: Callable[[Description], Fields]
    layer_names: Mapping[str, str]
    # Undoes the converter's changes to a layer, given transformers' config. It is also called on
    # the tensors outside the layers.
    restore: Callable[[Layer, Any], None]
    model_names: Mapping[str, str] = field(default_factory=lambda: MODEL_NAMES)
    # What a prediction head has besides a layer. If this is empty, the heads are left out.
    head_names: Mapping[str, str] = field(default_factory=dict)


def attention_names(module: str = "self_attn") -> dict[str, str]:
    return {
        "attn_q": f"{module}.q_proj",
        "attn_k": f"{module}.k_proj",
        "attn_v": f"{module}.v_proj",
        "attn_output": f"{module}.o_proj",
        "attn_q_norm": f"{module}.q_norm",
        "attn_k_norm": f"{module}.k_norm",
    }


def mlp_names(module: str = "mlp", suffix: str = "") -> dict[str, str]:
    """The `suffix` of a shared expert is "_shexp"."""
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def expert_names(module: str = "mlp") -> dict[str, str]:
    return {
        "ffn_gate_inp": f"{module}.gate",
        "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias",
        "ffn_gate_up_exps.weight": f"{module}.experts.gate_up_proj",
        "ffn_down_exps.weight": f"{module}.experts.down_proj",
    }


# Architectures differ in their name for the second norm.
LLAMA_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **attention_names(),
    **mlp_names(),
    **expert_names(),
}


def head_dim_of(file: Description) -> int:
    default = file.integer("embedding_length") // file.integer("attention.head_count")
    head_dim = file.integer("attention.key_length", default)
    file.require("attention.value_length", head_dim)
    return head_dim


def attention_fields(file: Description) -> Fields:
    heads = file.integer("attention.head_count")
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": file.integer("attention.head_count_kv", heads),
        "head_dim": head_dim_of(file),
    }


def norm_epsilon(file: Description) -> float:
    return file.real("attention.layer_norm_rms_epsilon")


def has_attention_bias(file: Description) -> bool:
    return file.has("attn_q.bias") or file.has("attn_qkv.bias")


def routing_scale(file: Description) -> float:
    return file.real("expert_weights_scale", 0) or 1.0


def require_routing(file: Description, gating: int) -> None:
    """Refuse other routing than the family's own, in which the chosen weights are normalised."""
    file.require("expert_gating_func", gating)
    file.require("expert_weights_norm", True)


def hybrid_layer_types(file: Description) -> list[str]:
    return [LINEAR if is_recurrent else FULL for is_recurrent in file.layers_with("ssm_a")]


def window_layer_types(file: Description, period: int) -> list[str]:
    """Unless the file lists its layers, the last of every `period` has full attention."""
    pattern = file.value("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or (i + 1) % pattern != 0 for i in range(file.layer_count)]
    return [SLIDING if pattern[layer] else FULL for layer in range(file.layer_count)]


def restore_projections(layer: Layer, config: Any, gated_queries: bool = False) -> None:
    """Separate queries, keys and values, and join the experts' gate and up projections.

    The converter stores either of them both ways, depending on its options.
    """
    layer.join("ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight")
    if "attn_qkv.weight" in layer and "attn_output.weight" in layer:
        queries = layer.tensors["attn_output.weight"].shape[-1] * (2 if gated_queries else 1)
        keys = (outputs_of(layer.tensors["attn_qkv.weight"]) - queries) // 2
        for kind in ("weight", "bias"):
            sizes = {f"attn_q.{kind}": queries, f"attn_k.{kind}": keys, f"attn_v.{kind}": keys}
            layer.split(f"attn_qkv.{kind}", sizes)


def restore_rotary_halves(layer: Layer, config: Any) -> None:
    """Llama's converter puts the two channels of each rotary pair side by side.

    transformers has the first channels of all pairs in one half of a head, and the second in the
    other.
    """
    restore_projections(layer, config)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for module, count in heads.items():
        if f"{module}.weight" in layer:
            outputs = outputs_of(layer.tensors[f"{module}.weight"])
            order = torch.arange(outputs).view(count, -1, 2).transpose(1, 2).flatten()
            layer.reorder_outputs(f"{module}.weight", order)
            layer.reorder_outputs(f"{module}.bias", order)


def restore_norm_offsets(layer: Layer) -> None:
    """Take back the 1 that the converter adds to norms that scale by `1 + weight`."""
    for name in layer.tensors:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer.tensors[name] = layer.floats(name) - 1


def restore_recurrence(layer: Layer) -> None:
    """Restore `A_log`, which is stored as -exp(A_log), and the shapes of other small tensors."""
    if "ssm_a" in layer:
        if (layer.floats("ssm_a") > 0).any():
            raise ValueError("ssm_a is positive")
        layer.tensors["ssm_a"] = layer.floats("ssm_a").neg().log()
    for name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
        layer.reshape(name, -1)
    restore_convolution(layer, "ssm_conv1d.weight")


def restore_convolution(layer: Layer, name: str) -> None:
    if name in layer:
        layer.reshape(name, -1, 1, layer.tensors[name].shape[-1])
