"""Qwen3.5 and Qwen3-Next, which mix gated delta nets with attention."""

from typing import Any

import torch
from torch import Tensor

from warmturn.models.gguf.architectures.common import (
    LLAMA_NAMES,
    SOFTMAX,
    Architecture,
    Fields,
    attention_fields,
    has_attention_bias,
    head_dim_of,
    hybrid_layer_types,
    mlp_names,
    norm_epsilon,
    require_routing,
    restore_norm_offsets,
    restore_projections,
    restore_recurrence,
)
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.rope import partial_rope_parameters

_NAMES = {
    **LLAMA_NAMES,
    **mlp_names("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_HEAD_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def _fields(file: Description, model_type: str) -> Fields:
    value_heads = file.integer("ssm.time_step_rank")
    return attention_fields(file) | {
        "model_type": model_type,
        "attention_bias": has_attention_bias(file),
        "layer_types": hybrid_layer_types(file),
        "linear_conv_kernel_dim": file.integer("ssm.conv_kernel"),
        "linear_key_head_dim": file.integer("ssm.state_size"),
        "linear_num_key_heads": file.integer("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.integer("ssm.inner_size") // value_heads,
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": partial_rope_parameters(file, head_dim_of(file)),
    }


def _expert_fields(file: Description) -> Fields:
    require_routing(file, SOFTMAX)
    return {
        "moe_intermediate_size": file.inputs_of("ffn_down_exps"),
        "num_experts": file.integer("expert_count"),
        "num_experts_per_tok": file.integer("expert_used_count"),
        "shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp"),
    }


def _qwen3_5_config(file: Description) -> Fields:
    return _fields(file, "qwen3_5_text") | {"intermediate_size": file.inputs_of("ffn_down")}


def _qwen3_5_moe_config(file: Description) -> Fields:
    return _fields(file, "qwen3_5_moe_text") | _expert_fields(file)


def _qwen3_next_config(file: Description) -> Fields:
    return _fields(file, "qwen3_next") | _expert_fields(file) | {"norm_topk_prob": True}


def _restore(layer: Layer, config: Any) -> None:
    restore_projections(layer, config, gated_queries=True)
    restore_norm_offsets(layer)
    restore_recurrence(layer)
    layer.reshape("ffn_gate_inp_shexp.weight", 1, -1)


def _widths(config: Any) -> tuple[int, int]:
    """Return the channels of all of a delta net's keys, and of all its values."""
    return (
        config.linear_num_key_heads * config.linear_key_head_dim,
        config.linear_num_value_heads * config.linear_value_head_dim,
    )


def _restore_qwen3_5(layer: Layer, config: Any) -> None:
    _restore(layer, config)
    keys, values = _widths(config)
    heads = config.linear_num_value_heads
    # Newer converters merge projections that take the same input.
    layer.split(
        "attn_qkv_gate.weight", {"attn_qkv.weight": 2 * keys + values, "attn_gate.weight": values}
    )
    layer.split("ssm_beta_alpha.weight", {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})
    if heads == config.linear_num_key_heads:
        return

    head_order = _value_order(config, 1)
    for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
        layer.reorder_outputs(name, head_order)
    value_order = _value_order(config, config.linear_value_head_dim)
    layer.reorder_outputs("attn_gate.weight", value_order)
    layer.reorder_inputs("ssm_out.weight", value_order)
    qkv_order = torch.cat([torch.arange(2 * keys), 2 * keys + value_order])
    layer.reorder_outputs("attn_qkv.weight", qkv_order)
    if "ssm_conv1d.weight" in layer:
        taps = layer.floats("ssm_conv1d.weight")
        layer.tensors["ssm_conv1d.weight"] = taps.view(len(qkv_order), 1, -1)[qkv_order]


def _value_order(config: Any, channels: int) -> Tensor:
    """Return where the file has each channel of the value heads, which have `channels` each.

    transformers keeps together the value heads of each key head. The file has the first value head
    of every key head, then the second of every one, and so on.
    """
    stored = torch.arange(config.linear_num_value_heads * channels)
    return stored.view(-1, config.linear_num_key_heads, channels).transpose(0, 1).flatten()


def _restore_qwen3_next(layer: Layer, config: Any) -> None:
    _restore(layer, config)
    # Older converters leave this projection whole, as `ssm_in`. It has the queries, keys, values
    # and gates of the first key head, then those of the second, and so on.
    if "attn_gate.weight" in layer:
        layer.join("ssm_in.weight", "attn_qkv.weight", "attn_gate.weight")
        keys, values = _widths(config)
        parts = torch.arange(2 * keys + 2 * values).split([keys, keys, values, values])
        by_head = [part.view(config.linear_num_key_heads, -1) for part in parts]
        layer.reorder_outputs("ssm_in.weight", torch.cat(by_head, 1).flatten())


QWEN3_5 = Architecture(_qwen3_5_config, _NAMES, _restore_qwen3_5, head_names=_HEAD_NAMES)
QWEN3_5_MOE = Architecture(_qwen3_5_moe_config, _NAMES, _restore_qwen3_5, head_names=_HEAD_NAMES)
QWEN3_NEXT = Architecture(_qwen3_next_config, _NAMES, _restore_qwen3_next)
