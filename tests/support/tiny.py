"""Tiny models of every family, with weights on which lost state shows in the logits."""

import copy

import pytest
import torch
import transformers

from warmturn.models.causal_lm import causal_lm_class

WINDOW = 16

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_COMMON = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {"intermediate_size": 96}
_HEAD = {"head_dim": 16}
_WINDOW = {"sliding_window": WINDOW}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SPARSE = _ROUTED | {"shared_expert_intermediate_size": 32}
# Ministral 3 scales its queries up, one step for each multiple of the original length.
_SCALED_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 256.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.1,
}

# DeepSeek V3's layers. The first has an MLP, and the others have experts.
_LATENT = _DENSE | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
# Its YaRN also scales the attention scores.
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 128,
}
# With few heads many scores are exactly zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_topk": 8, "index_n_heads": 16, "index_head_dim": 16}


def _layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


_HYBRID = _layers(_LINEAR, _FULL, _LINEAR, _FULL)
_WINDOWED = _HEAD | _DENSE | _WINDOW | _layers(_SLIDING, _FULL, _SLIDING, _FULL)
_CONFIGS = {
    "llama": _DENSE | {"num_hidden_layers": 2},
    "qwen3": _HEAD | _DENSE | {"num_hidden_layers": 2},
    "qwen2": _DENSE | {"num_hidden_layers": 2},
    "qwen3_moe": _HEAD | _ROUTED | {"num_hidden_layers": 2, "norm_topk_prob": True},
    # Every layer has the window, so there is no full KV.
    "mistral": _DENSE | _WINDOW | {"num_hidden_layers": 2},
    "ministral": _WINDOWED,
    "ministral3": _HEAD | _DENSE | {"num_hidden_layers": 2, "rope_parameters": _SCALED_QUERIES},
    "mixtral": {"num_hidden_layers": 2, "num_local_experts": 4, "intermediate_size": 32},
    "glm4_moe": _HEAD
    | _DENSE
    | {
        "num_hidden_layers": 3,  # the first is dense
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
    },
    "minimax_m2": _HEAD
    | {
        "num_hidden_layers": 2,
        "rotary_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
    },
    "qwen3_5": _HEAD | _DENSE | _DELTA | _HYBRID,
    "qwen3_5_moe": _HEAD | _SPARSE | _DELTA | _HYBRID,
    "qwen3_vl": _HEAD | _DENSE | {"num_hidden_layers": 2},
    "qwen3_vl_moe": _HEAD | _ROUTED | {"num_hidden_layers": 2},
    "qwen3_next": _HEAD | _DENSE | _SPARSE | _DELTA | _HYBRID,
    "gemma3": _WINDOWED | {"query_pre_attn_scalar": 24},
    "gpt_oss": _WINDOWED
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "lfm2": _DENSE | _layers("conv", _FULL, "conv", _FULL) | {"block_multiple_of": 16},
    "lfm2_moe": _DENSE
    | _ROUTED
    | _layers("conv", _FULL, "conv")
    | {"num_dense_layers": 1, "routed_scaling_factor": 1.2},
    "lara_mini": _HEAD
    | _SPARSE
    | _DELTA
    | _WINDOW
    | _layers(_LINEAR, _SLIDING, _LINEAR, _FULL, _SLIDING),
    "granitemoehybrid": _DENSE
    | _HYBRID
    | {
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
    },
    "nemotron_h": _HEAD
    | _DENSE
    | {
        "layers_block_type": [_LINEAR, "moe", _FULL, _LINEAR, "mlp", _FULL],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    # Each kind of attention and of router. The index keeps 4 entries, and the clamp is low enough
    # to matter.
    "deepseek_v4": _layers(_SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
    | {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 8,
        "compress_rate_hca": 8,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 4,
        "hc_sinkhorn_iters": 3,
        "num_hash_layers": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "swiglu_limit": 1.5,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    },
    "falcon_h1": _DENSE
    | {
        "num_hidden_layers": 2,
        "mamba_d_ssm": 96,
        "mamba_n_heads": 6,
        "mamba_n_groups": 2,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "ssm_multipliers": [0.7, 1.3, 1.6, 1.2, 0.8],
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.9,
        "key_multiplier": 0.8,
        "lm_head_multiplier": 0.9,
    },
    "kimi_linear": _DENSE
    | _HYBRID
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "linear_num_heads": 4,
        "linear_head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.2,
    },
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN},
    "deepseek_v32": _LATENT | _INDEXER | {"rope_parameters": _YARN},
    "glm_moe_dsa": _LATENT
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "full", "shared"],
        "qk_nope_head_dim": 12,
        "v_head_dim": 20,
        "n_group": 1,
        "topk_group": 1,
    },
    # Its third layer takes the second's choice. The clamp is low enough to matter.
    "glm5_next": _DENSE
    | _layers(_LINEAR, _FULL, _FULL, _FULL)
    | {
        "indexer_types": ["full", "full", "shared", "full"],
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 24,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "index_n_heads": 32,
        "index_head_dim": 8,
        "index_topk": 8,
        "index_kpool": 4,
        "linear_num_heads": 4,
        "linear_head_dim": 8,
        "hc_sinkhorn_iters": 3,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "swiglu_limit": 1.0,
    },
    # Its groups of 3 tokens straddle the pages. It has many index heads, so that no score is 0.
    "qwen4_exp": _HEAD
    | _SPARSE
    | _DELTA
    | _HYBRID
    | {
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
        "output_gate_type": "sigmoid",
        "hc_lowrank": 16,
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 12,
        "indexer_budget": 9,
        "indexer_compress_ratio": 3,
        "ple_layer_ids": [3],
        "ple_embed_dim": 32,
        "ple_conv_kernel_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "make_ngram_vocab_size_divisible_by": 12,
        "split_ngram_parts": 12,
    },
    # The last three layers borrow KV, and full KV is half as wide as window KV.
    "gemma4": _WINDOWED
    | _layers(_SLIDING, _FULL, _SLIDING, _FULL, _SLIDING, _SLIDING, _FULL)
    | {
        "num_kv_shared_layers": 3,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 128,
        "hidden_size_per_layer_input": 8,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    # The text model of Step 3.7, in the fields of its published config. The clamps are low enough
    # to matter.
    "step3p5": _HEAD
    | _DENSE
    | _WINDOW
    | _layers(_FULL, _SLIDING, _SLIDING, _FULL)
    | {
        "attention_other_setting": {"num_attention_heads": 8},
        "rope_theta": [5e6, 1e4, 1e4, 5e6],
        "partial_rotary_factors": [0.5, 1.0, 1.0, 0.5],
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 2.0,
            "original_max_position_embeddings": 256,
            "low_freq_factor": 1.0,
            "high_freq_factor": 32.0,
        },
        "moe_layers_enum": "1,2,3",
        "moe_num_experts": 4,
        "moe_top_k": 2,
        "moe_intermediate_size": 32,
        "share_expert_dim": 48,
        "moe_router_scaling_factor": 3.0,
        "swiglu_limits": [0.0, 0.0, 0.7, 0.7],
        "swiglu_limits_shared": [0.0, 0.0, 0.0, 0.9],
    },
}
_TEXT_ONLY = (
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm5_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4_exp",
)
FAMILIES = tuple(_CONFIGS)

for _class in (
    causal_lm_class("Step3p7", "step3p7"),
    causal_lm_class("Glm5Next", "glm5_next"),
    causal_lm_class("Qwen3VL", "qwen3_vl"),
    causal_lm_class("Qwen3VLMoe", "qwen3_vl_moe"),
):
    transformers.AutoModelForCausalLM.register(_class.config_class, _class, exist_ok=True)


def families(quick=("lara_mini", "gemma3")):
    """Every family as a test's parameter. By default the quick ones have every class of state."""
    return [
        pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in FAMILIES
    ]


def config(family, **overrides):
    kind = f"{family}_text" if family in _TEXT_ONLY else family
    fields = copy.deepcopy(_COMMON | _CONFIGS[family.removesuffix("_unified")] | overrides)
    return transformers.AutoConfig.for_model(kind, **fields)


@torch.no_grad()
def sensitise(model, seed=0):
    """Give matrices unit gain and recurrent layers a long memory. Stock weights have neither."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(-2.7 + 0.5 * noise)
        elif name.endswith("dt_bias"):
            weight.copy_(-2 + 0.1 * noise)
        elif weight.ndim == 1:
            weight.add_(0.1 * noise)
        else:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
    for name, bias in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):  # they steer the routers
            bias.copy_(0.2 * torch.randn(bias.shape, generator=generator))
        elif name.endswith("tid2eid"):  # a hash router's experts for each token
            bias.random_(model.config.n_routed_experts, generator=generator)
    if model.config.model_type.startswith("glm5_next"):
        for name, weight in model.named_parameters():  # its decay is a sigmoid of their product
            if name.endswith("A_log"):
                weight.add_(2.7).mul_(0.3)
            elif name.endswith("dt_bias"):
                weight.sub_(3.5)
    if model.config.model_type.startswith("gemma4"):
        for name, weight in model.state_dict().items():
            if name.endswith("q_norm.weight"):  # nothing else scales its attention scores
                weight.div_(len(weight) ** 0.5)
            elif name.endswith("layer_scalar"):
                weight.uniform_(0.7, 1.1, generator=generator)
    return model


def build(family, seed=0, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            config(family, **overrides), dtype=torch.float32
        )
    return sensitise(model.eval(), seed)


def save(family, folder, seed=0, **overrides):
    model = build(family, seed, **overrides)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def oracle(model, tokens):
    """The logits after every token, from one untouched forward."""
    ids = torch.tensor([[int(token) for token in tokens]])
    return model(input_ids=ids, use_cache=False).logits[0].float()
