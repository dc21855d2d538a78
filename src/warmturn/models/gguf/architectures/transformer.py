"""The architectures whose layers are all like Llama's: attention, and then an MLP or experts."""

from typing import Any

import torch

from warmturn.models.gguf.architectures.common import (
    LLAMA_NAMES,
    SIGMOID,
    SOFTMAX,
    Architecture,
    Fields,
    attention_fields,
    has_attention_bias,
    head_dim_of,
    mlp_names,
    norm_epsilon,
    require_routing,
    restore_projections,
    restore_rotary_halves,
    routing_scale,
    window_layer_types,
)
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.rope import axis_sections, partial_rope_parameters, rope_parameters


def _fields(file: Description, model_type: str, partial_rope: bool = False) -> Fields:
    rope = partial_rope_parameters if partial_rope else rope_parameters
    return attention_fields(file) | {
        "model_type": model_type,
        "intermediate_size": file.inputs_of("ffn_down") or file.inputs_of("ffn_down_exps"),
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": rope(file, head_dim_of(file)),
    }


def _expert_counts(file: Description) -> Fields:
    return {
        "num_local_experts": file.integer("expert_count"),
        "num_experts_per_tok": file.integer("expert_used_count"),
    }


def _llama_config(file: Description) -> Fields:
    """Mistral and Mixtral are stored as Llama too, without any sliding window."""
    if file.has("ffn_gate_inp.weight"):
        require_routing(file, SOFTMAX)
        return _fields(file, "mixtral") | _expert_counts(file)
    return _fields(file, "llama") | {
        "attention_bias": has_attention_bias(file),
        "mlp_bias": file.has("ffn_down.bias"),
    }


def _mistral3_config(file: Description) -> Fields:
    """This is Ministral 3, or else the Mistral within a multimodal checkpoint."""
    if "attention.temperature_scale" not in file:
        return _llama_config(file)
    fields = _fields(file, "ministral3")
    rope = fields["rope_parameters"]
    if rope["rope_type"] != "yarn":
        raise file.unsupported("it scales its queries, but has no YaRN scaling")
    rope["llama_4_scaling_beta"] = file.real("attention.temperature_scale")
    return fields | {"sliding_window": None}


def _qwen2_config(file: Description) -> Fields:
    return _fields(file, "qwen2")


def _qwen3_config(file: Description) -> Fields:
    return _fields(file, "qwen3") | {"attention_bias": has_attention_bias(file)}


def _qwen3_moe_config(file: Description) -> Fields:
    require_routing(file, SOFTMAX)
    dense_layers = file.layers_with("ffn_down.weight")
    return {
        **_fields(file, "qwen3_moe"),
        **_expert_counts(file),
        "attention_bias": has_attention_bias(file),
        "mlp_only_layers": [layer for layer, is_dense in enumerate(dense_layers) if is_dense],
        "moe_intermediate_size": file.inputs_of("ffn_down_exps"),
        "norm_topk_prob": True,
    }


def _with_image_axes(file: Description, fields: Fields, model_type: str) -> Fields:
    """Make a Qwen3 model the text model of Qwen3-VL, whose rotary positions have three axes."""
    file.ignore("n_deepstack_layers")  # the projector is checked against it
    fields["rope_parameters"]["mrope_section"] = axis_sections(file)
    return fields | {"model_type": model_type}


def _qwen3_vl_config(file: Description) -> Fields:
    return _with_image_axes(file, _qwen3_config(file), "qwen3_vl_text")


def _qwen3_vl_moe_config(file: Description) -> Fields:
    return _with_image_axes(file, _qwen3_moe_config(file), "qwen3_vl_moe_text")


def _glm4_moe_config(file: Description) -> Fields:
    file.require("expert_gating_func", SIGMOID)
    expert_width = file.inputs_of("ffn_down_exps")
    return _fields(file, "glm4_moe", partial_rope=True) | {
        "attention_bias": has_attention_bias(file),
        "use_qk_norm": file.has("attn_q_norm.weight"),
        "first_k_dense_replace": sum(file.layers_with("ffn_down.weight")),
        "moe_intermediate_size": expert_width,
        "n_routed_experts": file.integer("expert_count"),
        "n_shared_experts": file.inputs_of("ffn_down_shexp") // expert_width,
        "num_experts_per_tok": file.integer("expert_used_count"),
        "n_group": file.integer("expert_group_count", 0) or 1,
        "topk_group": file.integer("expert_group_used_count", 0) or 1,
        "norm_topk_prob": bool(file.value("expert_weights_norm", False)),
        "routed_scaling_factor": routing_scale(file),
        "num_nextn_predict_layers": 0,
    }


def _minimax_m2_config(file: Description) -> Fields:
    require_routing(file, SIGMOID)
    return _fields(file, "minimax_m2", partial_rope=True) | _expert_counts(file)


def _gpt_oss_config(file: Description) -> Fields:
    fields = _fields(file, "gpt_oss") | _expert_counts(file)
    rope = fields["rope_parameters"]
    file.require("rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # as gpt-oss has it, which older files do not say
    return fields | {
        "attention_bias": has_attention_bias(file),
        "layer_types": window_layer_types(file, period=2),
        "sliding_window": file.integer("attention.sliding_window"),
    }


def _restore_gpt_oss(layer: Layer, config: Any) -> None:
    """transformers' gpt-oss alternates the outputs of the gate and up projections."""
    restore_projections(layer, config)
    layer.join("ffn_gate_up_exps.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias")
    alternating = torch.arange(2 * config.intermediate_size).view(2, -1).T.flatten()
    layer.reorder_outputs("ffn_gate_up_exps.weight", alternating)
    layer.reorder_outputs("ffn_gate_up_exps.bias", alternating)


_GPT_OSS_NAMES = LLAMA_NAMES | {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_GLM4_MOE_NAMES = LLAMA_NAMES | mlp_names("mlp.shared_experts", "_shexp")
_MINIMAX_M2_NAMES = LLAMA_NAMES | {"exp_probs_b.bias": "mlp.e_score_correction_bias"}

LLAMA = Architecture(_llama_config, LLAMA_NAMES, restore_rotary_halves)
MISTRAL3 = Architecture(_mistral3_config, LLAMA_NAMES, restore_rotary_halves)
QWEN2 = Architecture(_qwen2_config, LLAMA_NAMES, restore_projections)
QWEN3 = Architecture(_qwen3_config, LLAMA_NAMES, restore_projections)
QWEN3_MOE = Architecture(_qwen3_moe_config, LLAMA_NAMES, restore_projections)
QWEN3_VL = Architecture(_qwen3_vl_config, LLAMA_NAMES, restore_projections)
QWEN3_VL_MOE = Architecture(_qwen3_vl_moe_config, LLAMA_NAMES, restore_projections)
GLM4_MOE = Architecture(_glm4_moe_config, _GLM4_MOE_NAMES, restore_projections)
MINIMAX_M2 = Architecture(_minimax_m2_config, _MINIMAX_M2_NAMES, restore_projections)
GPT_OSS = Architecture(_gpt_oss_config, _GPT_OSS_NAMES, _restore_gpt_oss)
