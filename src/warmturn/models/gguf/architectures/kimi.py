"""Kimi Linear, which mixes delta attention with latent attention."""

from typing import Any

import torch
from torch import Tensor

from warmturn.models.gguf.architectures.common import (
    LLAMA_NAMES,
    SIGMOID,
    Architecture,
    Fields,
    hybrid_layer_types,
    mlp_names,
    norm_epsilon,
    require_routing,
    restore_convolution,
    restore_projections,
    restore_recurrence,
    routing_scale,
)
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.ops.weights import Source, Weight

_NAMES = {
    **LLAMA_NAMES,
    **mlp_names("mlp.shared_experts", "_shexp"),
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "ssm_conv1d": "self_attn.conv1d",
    "ssm_a": "self_attn.forget_gate.A_log",
    "ssm_dt.bias": "self_attn.forget_gate.dt_bias",
    "ssm_f_a": "self_attn.forget_gate.f_a_proj",
    "ssm_f_b": "self_attn.forget_gate.f_b_proj",
    "ssm_beta": "self_attn.b_proj",
    "ssm_g_a": "self_attn.g_a_proj",
    "ssm_g_b": "self_attn.g_b_proj",
    "ssm_norm": "self_attn.o_norm",
}
_CONVOLUTIONS = ("ssm_conv1d_q.weight", "ssm_conv1d_k.weight", "ssm_conv1d_v.weight")


def _config(file: Description) -> Fields:
    require_routing(file, SIGMOID)
    heads = file.integer("attention.head_count")
    shared_key_dim = file.integer("rope.dimension_count")
    # Those channels are never rotated, and the other keys describe llama.cpp's cache of latents.
    for start in ("rope.", "attention.head_count_kv", "attention.key_len", "attention.value_len"):
        file.ignore(start)
    expert_width = file.inputs_of("ffn_down_exps")
    dense_layers = file.layers_with("ffn_down.weight")
    return {
        "model_type": "kimi_linear",
        "layer_types": hybrid_layer_types(file),
        "rms_norm_eps": norm_epsilon(file),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "kv_lora_rank": file.integer("attention.kv_lora_rank"),
        "q_lora_rank": file.integer("attention.q_lora_rank", 0) or None,
        "qk_nope_head_dim": file.integer("attention.key_length_mla") - shared_key_dim,
        "qk_rope_head_dim": shared_key_dim,
        "v_head_dim": file.integer("attention.value_length_mla"),
        "linear_conv_kernel_dim": file.integer("ssm.conv_kernel"),
        "linear_head_dim": file.integer("kda.head_dim"),
        "linear_num_heads": file.shape("ssm_beta.weight")[0],
        "mlp_layer_types": ["dense" if is_dense else "sparse" for is_dense in dense_layers],
        "intermediate_size": file.inputs_of("ffn_down"),
        "moe_intermediate_size": expert_width,
        "moe_renormalize": True,
        "num_experts": file.integer("expert_count"),
        "num_experts_per_token": file.integer("expert_used_count"),
        "num_expert_group": file.integer("expert_group_count", 0) or 1,
        "topk_group": file.integer("expert_group_used_count", 0) or 1,
        "num_shared_experts": file.inputs_of("ffn_down_shexp") // expert_width,
        "routed_scaling_factor": routing_scale(file),
    }


def _restore(layer: Layer, config: Any) -> None:
    restore_projections(layer, config)
    restore_recurrence(layer)
    layer.reshape("ssm_a", 1, 1, -1, 1)
    if all(name in layer for name in _CONVOLUTIONS):
        for name in _CONVOLUTIONS:
            restore_convolution(layer, name)
        taps = [layer.floats(name) for name in _CONVOLUTIONS]
        layer.tensors["ssm_conv1d.weight"] = torch.cat(taps)
        for name in _CONVOLUTIONS:
            del layer.tensors[name]
    # Older converters leave `attn_kv_b` whole.
    if "attn_k_b.weight" in layer and "attn_v_b.weight" in layer:
        to_keys = Weight.of(layer.tensors.pop("attn_k_b.weight"))
        to_values = Weight.of(layer.tensors.pop("attn_v_b.weight"))
        layer.tensors["attn_kv_b.weight"] = _latent_expansion(layer.index, to_keys, to_values)


def _latent_expansion(index: int, to_keys: Weight, to_values: Weight) -> Weight:
    """Join each head's key matrix, which is stored transposed, and its value matrix.

    The result is floats, since a transposed matrix has its scales along the wrong dimension.
    """
    heads, rank, key_dim = to_keys.shape
    _, value_dim, _ = to_values.shape
    if to_values.shape != (heads, value_dim, rank):
        raise ValueError("attn_k_b and attn_v_b differ in their heads or their rank")

    def read(expert: int, rows: Tensor) -> Tensor:
        by_head = torch.cat([to_keys.floats().mT, to_values.floats()], 1)
        return by_head.flatten(0, 1)[rows]

    shape = (heads * (key_dim + value_dim), rank)
    return Weight.of(Source(f"blk.{index}.attn_kv_b.weight", shape, torch.float32, read))


KIMI_LINEAR = Architecture(_config, _NAMES, _restore)
