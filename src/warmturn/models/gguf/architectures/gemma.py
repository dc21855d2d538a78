"""Gemma 3 and Gemma 4."""

from typing import Any

import torch

from warmturn.models.gguf.architectures.common import (
    FULL,
    LLAMA_NAMES,
    MODEL_NAMES,
    SLIDING,
    SOFTMAX,
    Architecture,
    Fields,
    attention_fields,
    has_attention_bias,
    head_dim_of,
    norm_epsilon,
    require_routing,
    restore_norm_offsets,
    restore_projections,
    window_layer_types,
)
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.rope import DEFAULT_THETA, rope_parameters

_WINDOW_PERIOD = 6
_GEMMA3_27B_LAYERS = 62

_GEMMA3_NAMES = LLAMA_NAMES | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = _GEMMA3_NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_GEMMA4_MODEL_NAMES = MODEL_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _fields(file: Description, model_type: str) -> Fields:
    window_theta = file.real("rope.freq_base_swa", DEFAULT_THETA)
    return {
        "model_type": model_type,
        "attention_bias": has_attention_bias(file),
        "final_logit_softcapping": file.real("final_logit_softcapping", 0) or None,
        "intermediate_size": file.inputs_of("ffn_down"),
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": {
            FULL: rope_parameters(file, head_dim_of(file)),
            SLIDING: {"rope_type": "default", "rope_theta": window_theta},
        },
    }


def _gemma3_config(file: Description) -> Fields:
    fields = _fields(file, "gemma3_text") | attention_fields(file)
    # The file does not say how attention is scaled. Like llama.cpp, know the 27B model, which is
    # the only one to differ, by its depth.
    fields["query_pre_attn_scalar"] = fields["head_dim"]
    if file.layer_count == _GEMMA3_27B_LAYERS:
        width = file.integer("embedding_length")
        fields["query_pre_attn_scalar"] = width // fields["num_attention_heads"]
    if window := file.integer("attention.sliding_window", 0):
        layer_types = window_layer_types(file, _WINDOW_PERIOD)
        return fields | {"sliding_window": window, "layer_types": layer_types}
    return fields | {"layer_types": [FULL] * file.layer_count}


def _restore_gemma3(layer: Layer, config: Any) -> None:
    restore_projections(layer, config)
    restore_norm_offsets(layer)


def _gemma4_config(file: Description) -> Fields:
    layer_types = window_layer_types(file, _WINDOW_PERIOD)
    if layer_types[-1] != FULL:
        raise file.unsupported("its last layer has a sliding window")
    first_full = layer_types.index(FULL)
    window_head_dim = file.integer("attention.key_length_swa")
    file.require("attention.value_length_swa", window_head_dim)
    file.require("rope.dimension_count_swa", window_head_dim)
    kv_heads = file.value("attention.head_count_kv")
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads] * file.layer_count
    has_keys = file.layers_with("attn_k.weight")[first_full]
    has_values = file.layers_with("attn_v.weight")[first_full]
    mlp_widths = file.value("feed_forward_length")
    fields = _fields(file, "gemma4_text") | {
        "layer_types": layer_types,
        "sliding_window": file.integer("attention.sliding_window"),
        "num_attention_heads": file.integer("attention.head_count"),
        "head_dim": window_head_dim,
        "global_head_dim": head_dim_of(file),
        "num_key_value_heads": kv_heads[layer_types.index(SLIDING)],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": has_keys and not has_values,
        "num_kv_shared_layers": file.integer("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": isinstance(mlp_widths, list) and mlp_widths[-1] != mlp_widths[0],
        "hidden_size_per_layer_input": file.integer("embedding_length_per_layer_input"),
    }
    if per_layer_embedding := file.model.tensors.get("per_layer_token_embd.weight"):
        fields["vocab_size_per_layer_input"] = per_layer_embedding.shape[0]
    if file.has("ffn_gate_inp.weight"):
        require_routing(file, SOFTMAX)
        fields |= {
            "enable_moe_block": True,
            "moe_intermediate_size": file.inputs_of("ffn_down_exps"),
            "num_experts": file.integer("expert_count"),
            "top_k_experts": file.integer("expert_used_count"),
        }
    return fields


def _restore_gemma4(layer: Layer, config: Any) -> None:
    restore_projections(layer, config)
    if "ffn_down_exps.weight" in layer:
        # With NVFP4, the router's scale for each expert is a part of that expert's own scale.
        layer.tensors.setdefault("ffn_down_exps.scale", torch.ones(config.num_experts))
    if layer.index >= config.num_hidden_layers - config.num_kv_shared_layers:
        for name in list(layer.tensors):
            if name.startswith(("attn_k.", "attn_k_norm.", "attn_v.")):
                del layer.tensors[name]  # the layer reads an earlier one's KV


GEMMA3 = Architecture(_gemma3_config, _GEMMA3_NAMES, _restore_gemma3)
GEMMA4 = Architecture(_gemma4_config, _GEMMA4_NAMES, _restore_gemma4, _GEMMA4_MODEL_NAMES)
