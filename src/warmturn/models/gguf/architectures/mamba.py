"""Falcon-H1, Granite and Nemotron-H, which mix Mamba-2 with attention."""

from typing import Any

from warmturn.models.gguf.architectures.common import (
    FULL,
    LINEAR,
    LLAMA_NAMES,
    MODEL_NAMES,
    SIGMOID,
    SOFTMAX,
    Architecture,
    Fields,
    attention_fields,
    attention_names,
    expert_names,
    has_attention_bias,
    head_dim_of,
    hybrid_layer_types,
    mlp_names,
    norm_epsilon,
    require_routing,
    restore_projections,
    restore_recurrence,
    restore_rotary_halves,
    routing_scale,
)
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.rope import rope_parameters


def _mamba_names(module: str) -> dict[str, str]:
    return {
        "ssm_in": f"{module}.in_proj",
        "ssm_conv1d": f"{module}.conv1d",
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_a": f"{module}.A_log",
        "ssm_d": f"{module}.D",
        "ssm_norm": f"{module}.norm",
        "ssm_out": f"{module}.out_proj",
    }


def _mamba_fields(file: Description) -> Fields:
    heads = file.integer("ssm.time_step_rank")
    return {
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_d_conv": file.integer("ssm.conv_kernel"),
        "mamba_d_head": file.integer("ssm.inner_size") // heads,
        "mamba_d_state": file.integer("ssm.state_size"),
        "mamba_n_groups": file.integer("ssm.group_count"),
        "mamba_n_heads": heads,
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _falcon_h1_config(file: Description) -> Fields:
    """The converter multiplies the weights by the config's multipliers, which default to 1."""
    return {
        **attention_fields(file),
        **_mamba_fields(file),
        "model_type": "falcon_h1",
        "attention_bias": has_attention_bias(file),
        "intermediate_size": file.inputs_of("ffn_down"),
        "mamba_d_ssm": file.integer("ssm.inner_size"),
        "mamba_norm_before_gate": False,
        "mamba_rms_norm": file.has("ssm_norm.weight"),
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": rope_parameters(file, head_dim_of(file)),
    }


def _restore_falcon_h1(layer: Layer, config: Any) -> None:
    restore_projections(layer, config)
    restore_recurrence(layer)
    if "ffn_norm" in layer:  # the converter leaves ".weight" off this one name
        layer.join("ffn_norm.weight", "ffn_norm")


def _granite_config(file: Description) -> Fields:
    """A Granite with no Mamba layer is stored as "granite" or "granitemoe"."""
    head_dim = head_dim_of(file)
    has_rope = file.value("rope.scaling.finetuned", True)
    has_experts = file.has("ffn_gate_inp.weight")
    shared_width = file.inputs_of("ffn_down_shexp" if has_experts else "ffn_down")
    if not shared_width:
        raise file.unsupported("it has no shared expert, as Granite 4 has")
    fields = attention_fields(file) | {
        "model_type": "granitemoehybrid",
        "attention_bias": has_attention_bias(file),
        "attention_multiplier": file.real("attention.scale", 0) or head_dim**-0.5,
        "embedding_multiplier": file.real("embedding_scale", 0) or 1.0,
        "logits_scaling": file.real("logit_scale", 0) or 1.0,
        "residual_multiplier": file.real("residual_scale", 0) or 1.0,
        "intermediate_size": file.inputs_of("ffn_down_exps") or shared_width,
        "shared_intermediate_size": shared_width,
        "layer_types": hybrid_layer_types(file),
        "num_local_experts": file.integer("expert_count", 0),
        "num_experts_per_tok": file.integer("expert_used_count", 0),
        "position_embedding_type": "rope" if has_rope else "nope",
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": rope_parameters(file, head_dim),
    }
    require_routing(file, SOFTMAX)
    if not file.has("ssm_a"):
        file.ignore("ssm.")
        return fields | {"mamba_n_heads": 1}  # transformers checks that it divides the width
    expansion = file.integer("ssm.inner_size") // file.integer("embedding_length")
    return fields | _mamba_fields(file) | {"mamba_expand": expansion}


def _restore_granite(layer: Layer, config: Any) -> None:
    restore_rotary_halves(layer, config)
    restore_recurrence(layer)
    layer.join("ffn_gate_up.weight", "ffn_gate.weight", "ffn_up.weight")
    layer.join("ffn_gate_up.weight", "ffn_gate_shexp.weight", "ffn_up_shexp.weight")


def _nemotron_h_config(file: Description) -> Fields:
    file.ignore("rope.")  # its attention has no rotary embeddings
    mamba = _mamba_fields(file)
    has_rms_epsilon = "attention.layer_norm_rms_epsilon" in file
    fields = attention_fields(file) | {
        "model_type": "nemotron_h",
        "attention_bias": has_attention_bias(file),
        "layers_block_type": _nemotron_h_layer_types(file),
        "layer_norm_epsilon": (
            norm_epsilon(file) if has_rms_epsilon else file.real("attention.layer_norm_epsilon")
        ),
        "intermediate_size": file.inputs_of("ffn_down"),
        "mlp_bias": file.has("ffn_down.bias"),
        "conv_kernel": mamba["mamba_d_conv"],
        "mamba_head_dim": mamba["mamba_d_head"],
        "mamba_num_heads": mamba["mamba_n_heads"],
        "n_groups": mamba["mamba_n_groups"],
        "ssm_state_size": mamba["mamba_d_state"],
        "use_bias": mamba["mamba_proj_bias"],
        "use_conv_bias": mamba["mamba_conv_bias"],
    }
    if not file.has("ffn_gate_inp.weight"):
        # transformers' config has experts by default, and the converter writes them down.
        file.ignore("expert_")
        return fields
    file.require("expert_gating_func", SIGMOID)
    return fields | {
        "moe_intermediate_size": file.inputs_of("ffn_down_exps"),
        "moe_latent_size": file.integer("moe_latent_size", 0) or None,
        "moe_shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp"),
        "n_routed_experts": file.integer("expert_count"),
        "num_experts_per_tok": file.integer("expert_used_count"),
        "n_group": file.integer("expert_group_count", 0) or 1,
        "topk_group": file.integer("expert_group_used_count", 0) or 1,
        "norm_topk_prob": bool(file.value("expert_weights_norm", False)),
        "routed_scaling_factor": routing_scale(file),
    }


def _nemotron_h_layer_types(file: Description) -> list[str]:
    """Each layer is only one of a mixer, an MLP and a set of experts."""
    layer_types = ["mlp"] * file.layer_count
    marks = {"ssm_a": LINEAR, "attn_output.weight": FULL, "ffn_gate_inp.weight": "moe"}
    for tensor, layer_type in marks.items():
        for layer, is_there in enumerate(file.layers_with(tensor)):
            if is_there:
                layer_types[layer] = layer_type
    return layer_types


def _restore_nemotron_h(layer: Layer, config: Any) -> None:
    restore_rotary_halves(layer, config)
    restore_recurrence(layer)


_FALCON_H1_NAMES = {
    **attention_names(),
    **_mamba_names("mamba"),
    **mlp_names("feed_forward"),
    "attn_norm": "input_layernorm",
    "ffn_norm": "pre_ff_layernorm",
}
_GRANITE_NAMES = {
    **LLAMA_NAMES,
    **_mamba_names("mamba"),
    **expert_names("block_sparse_moe"),
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_up": "shared_mlp.input_linear",
    "ffn_down": "shared_mlp.output_linear",
    "ffn_down_shexp": "shared_mlp.output_linear",
}
_NEMOTRON_H_NAMES = {
    **attention_names("mixer"),
    **_mamba_names("mixer"),
    **mlp_names("mixer"),
    **mlp_names("mixer.shared_experts", "_shexp"),
    **expert_names("mixer"),
    "attn_norm": "norm",
    "ffn_up_exps.weight": "mixer.experts.up_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}

FALCON_H1 = Architecture(
    _falcon_h1_config,
    _FALCON_H1_NAMES,
    _restore_falcon_h1,
    MODEL_NAMES | {"output_norm": "model.final_layernorm"},
)
GRANITE = Architecture(_granite_config, _GRANITE_NAMES, _restore_granite)
NEMOTRON_H = Architecture(
    _nemotron_h_config,
    _NEMOTRON_H_NAMES,
    _restore_nemotron_h,
    MODEL_NAMES | {"token_embd": "model.embeddings", "output_norm": "model.norm_f"},
)
