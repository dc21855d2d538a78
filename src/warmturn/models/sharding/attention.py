"""Cuts attention by its heads."""

from typing import Any

from warmturn.models.families import query_heads
from warmturn.models.sharding.matrices import keep, keep_inputs, keep_outputs
from warmturn.models.sharding.modules import NormAcrossRanks
from warmturn.models.sharding.share import Share


def cut_attention(attention: Any, share: Share) -> None:
    """Keep some query heads, and the KV heads that they read."""
    heads = query_heads(attention)
    kv_heads = heads // attention.num_key_value_groups
    attention.num_key_value_groups = len(share.heads(heads)) // len(share.heads(kv_heads))
    for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
        _cut_input(attention, name, count, share)
    keep(attention, "sinks", share.channels(heads))
    if hasattr(attention, "g_proj"):  # Step has an output gate for each head
        keep_outputs(attention.g_proj, share.channels(heads))
        attention.num_heads = len(share.heads(heads))
    output = "o_proj" if hasattr(attention, "o_proj") else "out_proj"
    value_dim = getattr(attention, output).in_features // heads
    keep_inputs(attention, output, share.channels(heads, value_dim), share)


def _cut_input(attention: Any, name: str, heads: int, share: Share) -> None:
    """Cut the projection to the queries, keys or values, and its norm if that spans the heads."""
    linear = getattr(attention, f"{name}_proj", None)
    if linear is None:
        return  # Gemma 4 may use an earlier layer's KV, or its keys as values
    # A query's output gate follows it within its head, so the two stay together.
    channels = share.channels(heads, linear.out_features // heads)
    keep_outputs(linear, channels)
    norm = getattr(attention, f"{name}_norm", None)
    if norm is not None and any(len(weight) > attention.head_dim for weight in norm.parameters()):
        keep(norm, "weight", channels)
        across = NormAcrossRanks(norm.weight, norm.variance_epsilon, share.group)
        setattr(attention, f"{name}_norm", across)


def cut_latent_attention(attention: Any, share: Share) -> None:
    """Keep some heads. All of them read the one latent, so every rank computes and caches it."""
    heads = attention.num_heads
    attention.num_heads = len(share.heads(heads))
    to_queries = attention.q_proj if attention.q_lora_rank is None else attention.q_b_proj
    for linear in (to_queries, attention.kv_b_proj):
        keep_outputs(linear, share.channels(heads, linear.out_features // heads))
    keep_inputs(attention, "o_proj", share.channels(heads, attention.v_head_dim), share)


def cut_compressed_attention(attention: Any, share: Share) -> None:
    """Keep some groups of heads. Every rank has the whole window, compressor and indexer."""
    heads = attention.num_heads
    attention.num_heads = len(share.heads(heads))
    keep_outputs(attention.q_b_proj, share.channels(heads, attention.head_dim))
    keep(attention, "sinks", share.channels(heads))
    by_group = attention.o_a_proj
    channels = share.channels(by_group.n_groups, by_group.out_features // by_group.n_groups)
    by_group.n_groups = len(share.heads(by_group.n_groups))
    keep_outputs(by_group, channels)
    keep_inputs(attention, "o_b_proj", channels, share)
