"""Saves a trained head in the format of the `speculators` package."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import LlamaConfig

from benchmarks.eagle.head import ROPE_THETA, Head

# What each rotary pair of a fixed head adds to the score of the query's own position. Any other
# position then scores at least 15 less.
_OWN_SCORE = 32.0


def save_head(folder: Path, head: Head, config: dict[str, Any], vocabulary: Tensor) -> None:
    """Write the head, which will draft only the rising token ids in `vocabulary`."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "model.safetensors": save(_tensors(head, vocabulary), {"format": "pt"}),
        "config.json": json.dumps(config, indent=2).encode(),
    }
    for name, content in files.items():
        # A server may be reading the last checkpoint.
        partial = folder / f"{name}.partial"
        partial.write_bytes(content)
        partial.replace(folder / name)


def head_config(
    head: Head, model: str, target: Any, layers: list[int], vocabulary_size: int
) -> dict[str, Any]:
    """Return the content of config.json. `target` is the config of the model named `model`."""
    shape = head.shape
    layer = LlamaConfig(
        vocab_size=target.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=1,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        head_dim=shape.head_dim,
        attention_bias=True,
        rms_norm_eps=shape.epsilon,
        max_position_embeddings=target.max_position_embeddings,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
        tie_word_embeddings=False,
    )
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": model, "architectures": target.architectures},
        },
        "transformer_layer_config": layer.to_diff_dict(),
        "draft_vocab_size": vocabulary_size,
        "eagle_aux_hidden_state_layer_ids": layers,
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": True,
        "dtype": "bfloat16",
    }


@torch.no_grad()
def _tensors(head: Head, vocabulary: Tensor) -> dict[str, Tensor]:
    gate, up = head.gate_up.weight.chunk(2)
    weights = {
        # If this is left out, `speculators` does not always take the target's in its place.
        "embed_tokens.weight": head.target_embedding,
        "fc.weight": head.fc_weight(),
        **_attention(head),
        "layers.0.mlp.gate_proj.weight": gate,
        "layers.0.mlp.up_proj.weight": up,
        "layers.0.mlp.down_proj.weight": head.down.weight,
        "lm_head.weight": head.unembeddings[vocabulary] @ head.readout.weight,
    }
    norms = ["norm", *(f"fc_norm.{tap}" for tap in range(len(head.tap_whiteners)))]
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        norms.append(f"layers.0.{name}")
    weights |= {f"{norm}.weight": torch.ones(head.shape.width) for norm in norms}
    tensors = {name: weight.bfloat16().contiguous() for name, weight in weights.items()}
    if len(vocabulary) < len(head.unembeddings):
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(len(head.unembeddings)), vocabulary)
    return tensors


def _attention(head: Head) -> dict[str, Tensor]:
    """Return the four projections, with the fixed heads before the context heads."""
    shape = head.shape
    passed = shape.passed_width
    # A fixed head's query and key are one constant vector. After the rotary embedding, their
    # product is largest where their positions are equal.
    constant = torch.zeros(passed // shape.head_dim, shape.head_dim)
    constant[:, : shape.head_dim // 2] = (_OWN_SCORE * shape.head_dim**0.5) ** 0.5
    nothing = torch.zeros(passed, passed + shape.width)
    fixed = {
        "q": (nothing, constant.flatten()),
        "k": (nothing, constant.flatten()),
        "v": (torch.eye(passed, passed + shape.width), torch.zeros(passed)),
    }
    tensors = {"o_proj.weight": head.out.weight, "o_proj.bias": head.out.bias}
    learnt = zip(head.qkv.weight.chunk(3), head.qkv.bias.chunk(3), strict=True)
    for (name, (fixed_weight, fixed_bias)), (weight, bias) in zip(
        fixed.items(), learnt, strict=True
    ):
        of_whitened, of_hidden = torch.cat([fixed_weight, weight]).split([passed, shape.width], 1)
        of_embedding = of_whitened @ head.embedding_whitener.T
        tensors[f"{name}_proj.weight"] = torch.cat([of_embedding, of_hidden], 1)
        shift = of_embedding @ head.embedding_mean
        tensors[f"{name}_proj.bias"] = torch.cat([fixed_bias, bias]) - shift
    return {f"layers.0.self_attn.{name}": tensor for name, tensor in tensors.items()}
