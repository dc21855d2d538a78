"""Works out a model's state and its FLOPs for each token. Neither needs the weights."""

from math import inf
from typing import Any, NamedTuple

import torch

from warmturn.core.spec import DType, Part, StateClass, StateSpec
from warmturn.models.compressed import flops_per_position
from warmturn.models.config import Config, meta_model
from warmturn.models.families import query_heads, sliding_window
from warmturn.models.files import find_config
from warmturn.models.latent import latent_width
from warmturn.models.layers import is_experts, kv_layer, replace_mixers
from warmturn.models.mixers import StatefulLayer
from warmturn.models.sharding.model import Sharding
from warmturn.ops.backend import Backend
from warmturn.ops.ranks import Group

# For each channel of each head and each earlier token: a multiply and an add for the score, and the
# same for the weighted value.
_ATTENTION_FLOPS_PER_CHANNEL = 4
_INDEX_FLOPS_PER_CHANNEL = 2  # an indexer has only scores
# These attend to a fixed number of tokens, so only their indexer's cost grows with the history.
_SPARSE_ATTENTION = (
    "DeepseekV32Attention",
    "Glm5NextTextAttention",
    "GlmMoeDsaAttention",
    "Qwen4ExpTextAttention",
)


class Cost(NamedTuple):
    """A token that follows d others takes about `2 * parameters + attention_flops * d` FLOPs."""

    # The active parameters for one token, without the embeddings and the output head.
    parameters: int
    # This counts full attention only, since the cost of a sliding window stops growing with d.
    attention_flops: int

    @property
    def depth_scale(self) -> float:
        """The context length at which attention has doubled the cost of a token."""
        return 2 * self.parameters / self.attention_flops if self.attention_flops else inf


def read_spec(name_or_folder: str, dtype: str = "auto", revision: str | None = None) -> StateSpec:
    """Return the state that a model needs, from its config alone."""
    return spec_from(find_config(name_or_folder, revision), dtype)


def spec_from(config: Config, dtype: str, tensor_parallel_size: int = 1) -> StateSpec:
    """Return the state that each rank needs. Raise ConfigError if there cannot be so many."""
    hf_model = meta_model(config)
    backend = Backend()
    sharding = Sharding(hf_model, config.family, Group(size=tensor_parallel_size), backend)
    sharding.cut_layers(only_stateful=True)
    replace_mixers(hf_model, config.family, backend)
    return spec_of(hf_model, config, config.dtype(dtype))


def read_cost(name_or_folder: str, revision: str | None = None) -> Cost:
    """Return a model's cost, from its config alone."""
    config = find_config(name_or_folder, revision)
    return cost_of(meta_model(config), config)


def cost_of(hf_model: Any, config: Config) -> Cost:
    """Return the cost of a model that is as `meta_model` made it."""
    parameters = 0
    for module in hf_model.base_model.modules():
        count = sum(weight.numel() for weight in module.parameters(recurse=False))
        if is_experts(module):
            parameters += count // module.num_experts * _experts_per_token(config.text)
        elif not isinstance(module, torch.nn.Embedding):
            parameters += count
    channels = 0  # of all heads of the full attention layers
    index_channels = 0  # of all the indexers' heads
    compressed_flops = 0
    for attention in _attention_layers(hf_model, config):
        if _is_compressed(attention):
            compressed_flops += flops_per_position(attention)
        elif type(attention).__name__ in _SPARSE_ATTENTION:
            if indexer := attention.indexer:
                index_channels += _index_channels(indexer)
        elif not sliding_window(attention):
            is_latent = _is_latent(attention)
            width = latent_width(attention) if is_latent else attention.head_dim
            channels += query_heads(attention) * width
    flops = _ATTENTION_FLOPS_PER_CHANNEL * channels + _INDEX_FLOPS_PER_CHANNEL * index_channels
    return Cost(parameters, flops + compressed_flops)


def spec_of(hf_model: Any, config: Config, dtype: DType) -> StateSpec:
    """Return the state that a model needs. Its mixers must be replaced, and nothing else."""
    parts: list[Part] = []
    window = 0
    for module in hf_model.modules():
        if isinstance(module, StatefulLayer):
            parts += module.parts(dtype)
            window = module.window or window
    for attention in _attention_layers(hf_model, config):
        if _is_latent(attention) or _is_compressed(attention):
            continue  # it declared its own parts above
        if kv_layer(attention) != attention.layer_idx:
            continue  # it shares another layer's KV
        kind = StateClass.FULL
        if sliding_window(attention):
            kind = StateClass.WINDOW
            window = sliding_window(attention)
        kv_heads = attention.k_proj.out_features // attention.head_dim
        shape = (kv_heads, attention.head_dim)
        parts += [Part(attention.layer_idx, name, kind, shape, dtype) for name in ("k", "v")]
    return StateSpec(tuple(sorted(parts, key=lambda part: part.layer)), window)


def _attention_layers(hf_model: Any, config: Config) -> list[Any]:
    class_name = config.family.prefix + config.family.attention
    return [module for module in hf_model.modules() if type(module).__name__ == class_name]


def _index_channels(indexer: Any) -> int:
    """Return the channels of all its heads, divided among the tokens that share a key."""
    if hasattr(indexer, "compress_ratio"):
        return int(indexer.index_n_heads * indexer.index_head_dim // indexer.compress_ratio)
    return int(indexer.n_heads * indexer.head_dim // getattr(indexer, "index_kpool", 1))


def _experts_per_token(text: Any) -> int:
    return int(getattr(text, "top_k_experts", None) or text.num_experts_per_tok)


def _is_latent(attention: Any) -> bool:
    return hasattr(attention, "kv_lora_rank")


def _is_compressed(attention: Any) -> bool:
    return hasattr(attention, "compressor")
