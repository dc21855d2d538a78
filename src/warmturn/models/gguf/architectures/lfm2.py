"""LFM2, which mixes short convolutions with attention."""

from typing import Any

from warmturn.models.gguf.architectures.common import (
    FULL,
    MODEL_NAMES,
    SIGMOID,
    Architecture,
    Fields,
    attention_fields,
    attention_names,
    expert_names,
    head_dim_of,
    norm_epsilon,
    require_routing,
    restore_convolution,
    restore_projections,
    routing_scale,
)
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.rope import rope_parameters

_NAMES = {
    **attention_names(),
    **expert_names("feed_forward"),
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
# Despite its name, this norm comes after the last layer.
_MODEL_NAMES = MODEL_NAMES | {"token_embd_norm": "model.embedding_norm"}


def _fields(file: Description, model_type: str) -> Fields:
    convolutions = file.layers_with("shortconv.conv.weight")
    return attention_fields(file) | {
        "model_type": model_type,
        "conv_L_cache": file.integer("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "intermediate_size": file.inputs_of("ffn_down"),
        "layer_types": ["conv" if is_convolution else FULL for is_convolution in convolutions],
        "norm_eps": norm_epsilon(file),
        "rope_parameters": rope_parameters(file, head_dim_of(file)),
    }


def _lfm2_config(file: Description) -> Fields:
    return _fields(file, "lfm2") | {"block_auto_adjust_ff_dim": False}


def _lfm2_moe_config(file: Description) -> Fields:
    require_routing(file, SIGMOID)
    return _fields(file, "lfm2_moe") | {
        "moe_intermediate_size": file.inputs_of("ffn_down_exps"),
        "norm_topk_prob": True,
        "num_dense_layers": sum(file.layers_with("ffn_down.weight")),
        "num_experts": file.integer("expert_count"),
        "num_experts_per_tok": file.integer("expert_used_count"),
        "routed_scaling_factor": routing_scale(file),
        "use_expert_bias": file.has("exp_probs_b.bias"),
    }


def _restore(layer: Layer, config: Any) -> None:
    restore_projections(layer, config)
    restore_convolution(layer, "shortconv.conv.weight")


LFM2 = Architecture(_lfm2_config, _NAMES, _restore, _MODEL_NAMES)
LFM2_MOE = Architecture(_lfm2_moe_config, _NAMES, _restore, _MODEL_NAMES)
