"""Qwen models with published layer shapes and seeded random weights.

Their text is noise, but their cost and state are real. They borrow SmolLM2's tokenizer, so the
head has 49,152 rows and not 248,320, and they use the real Qwen3.5 chat template.
"""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
    Qwen3NextConfig,
)

from benchmarks.common.templates import trl_template

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CONTEXT = 262144
# With transformers' own decay, a recurrent layer forgets within a few tokens. That would hide a
# stale recurrent state.
_LOG_DECAY_RANGE = (-7.0, -2.0)
# llama-server answers 500 when a reply holds half a character, so such tokens are made unlikely.
_PARTIAL_CHARACTER_GAIN = 0.1

_TINY = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "initializer_range": 0.06,
}
DENSE_SHAPES: dict[str, dict[str, Any]] = {
    "qwen35-0.8b": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "qwen35-tiny": _TINY,
    "qwen35-tiny64": {
        **_TINY,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}
_MOE_SHAPE: dict[str, Any] = {  # Qwen3.5-35B-A3B's
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def write_qwen3_next_config(folder: Path | str) -> None:
    """Write Qwen3-Next-80B's config in bfloat16. transformers' defaults are that model's shapes."""
    Qwen3NextConfig(dtype="bfloat16").save_pretrained(folder)


def qwen_tokenizer() -> Any:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.chat_template = trl_template("qwen3_5_think")
    tokenizer.model_max_length = _CONTEXT
    return tokenizer


def random_dense_model(name: str, tokenizer: Any, **overrides: Any) -> Any:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        tie_word_embeddings=True, **_shared_fields(tokenizer), **DENSE_SHAPES[name] | overrides
    )
    model = AutoModelForCausalLM.from_config(config)
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("A_log"):
            weight.data.uniform_(*_LOG_DECAY_RANGE)
    head = model.get_input_embeddings().weight.data
    head[_is_partial_character(tokenizer)] *= _PARTIAL_CHARACTER_GAIN
    return model.to(torch.bfloat16)


def write_moe_model(folder: Path, layers: int) -> None:
    """Write the first layers of Qwen3.5-35B-A3B's shapes, in the published tensor layout.

    One shard is in memory at a time, so the model may be larger than memory.
    """
    tokenizer = qwen_tokenizer()
    config = Qwen3_5MoeTextConfig(
        num_hidden_layers=layers,
        dtype="bfloat16",
        architectures=["Qwen3_5MoeForCausalLM"],
        **_shared_fields(tokenizer),
        **_MOE_SHAPE,
    )
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(0)
    weight_map: dict[str, str] = {}
    # A name begins as model.layers.N, so each layer gets a shard of its own.
    shards = groupby(skeleton, lambda name: name.split(".")[:3])
    for number, (_, names) in enumerate(shards):
        shard = {name: _random_weight(name, skeleton[name].shape).bfloat16() for name in names}
        if "lm_head.weight" in shard:
            shard["lm_head.weight"][_is_partial_character(tokenizer)] *= _PARTIAL_CHARACTER_GAIN
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _shared_fields(tokenizer: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": _CONTEXT,
    }


def _is_partial_character(tokenizer: Any) -> list[bool]:
    """Return, for each token, whether its bytes are not whole UTF-8 characters."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return ["\ufffd" in text for text in texts]


def _random_weight(name: str, shape: torch.Size) -> torch.Tensor:
    if name.endswith("A_log"):
        return torch.empty(shape).uniform_(*_LOG_DECAY_RANGE)
    if name.endswith(("dt_bias", "linear_attn.norm.weight")):
        return torch.ones(shape)
    if name.endswith("norm.weight"):  # these norms add one to their weights
        return torch.zeros(shape)
    return torch.empty(shape).normal_(std=0.02)
