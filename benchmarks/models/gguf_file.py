"""Writes a Llama or dense Qwen3.5 model with SmolLM2's tokenizer as an F16 file for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch

_LAYER_TENSOR_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen35" if _is_qwen(model.config) else "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_shapes(writer, model.config)
    _add_tokenizer(writer, tokenizer)
    for name, weight in model.named_parameters():
        tensor = _converted(name, weight.detach().float(), model.config)
        if tensor.ndim == 2 and "conv1d" not in name:
            tensor = tensor.half()
        writer.add_tensor(_gguf_name(name, model.config), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_qwen(config: Any) -> bool:
    return bool(config.model_type != "llama")


def _add_shapes(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if not _is_qwen(config):
        writer.add_rope_dimension_count(config.head_dim)
        return
    writer.add_rope_dimension_count(config.head_dim // 4)  # Qwen3.5 rotates a quarter of a head
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(4)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    tokens = range(len(tokenizer))
    types = [gguf.TokenType.NORMAL] * len(tokens)
    for token in tokenizer.added_tokens_decoder:
        types[token] = gguf.TokenType.CONTROL
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(tokens))
    writer.add_token_types(types)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _gguf_name(name: str, config: Any) -> str:
    """Return llama.cpp's name for one of transformers' tensors."""
    if name == "model.embed_tokens.weight":
        return "token_embd.weight"
    if name == "model.norm.weight":
        return "output_norm.weight"
    layer, part = name.removeprefix("model.layers.").split(".", 1)
    if part == "post_attention_layernorm.weight":
        norm = "post_attention_norm" if _is_qwen(config) else "ffn_norm"
        return f"blk.{layer}.{norm}.weight"
    return f"blk.{layer}.{_LAYER_TENSOR_NAMES[part]}"


def _converted(name: str, weight: torch.Tensor, config: Any) -> torch.Tensor:
    """Return one of transformers' tensors in the form that llama.cpp expects."""
    if _is_qwen(config) and name.endswith("norm.weight") and "linear_attn" not in name:
        return weight + 1  # transformers adds this one as it runs, and llama.cpp does not
    if name.endswith("A_log"):
        return -weight.exp()
    if "conv1d" in name:
        return weight.squeeze(1)
    if not _is_qwen(config) and name.endswith(("q_proj.weight", "k_proj.weight")):
        halves = weight.view(-1, 2, config.head_dim // 2, weight.shape[1])
        return halves.transpose(1, 2).flatten(0, 2)  # llama.cpp interleaves rotary pairs
    return weight
