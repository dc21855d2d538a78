"""Checks a DeepSeek V4 config.json, and gives it the type under which transformers reads it."""

from collections.abc import Mapping
from typing import Any

from warmturn.models.advice import unsupported

# The rates of the published models, which are the only ones that `compress_ratios` can name.
_RATIOS = (0, 4, 128)
_PRO_WIDTH = 7168


def deepseek_v4_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config for transformers, or raise ModelError."""
    for ratio in raw.get("compress_ratios") or ():
        if ratio not in _RATIOS:
            raise unsupported(f"compress_ratios has {ratio!r}, and only {_RATIOS} are supported")
    if (raw.get("sliding_window", 1) or 0) < 1:
        raise unsupported("every layer of DeepSeek V4 has a window, and the config has none")
    if (raw.get("index_topk", 1) or 0) < 1:
        raise unsupported("index_topk must be at least 1")
    # SGLang's copy of Flash has the type "deepseek_ref", and leaves out some fields. transformers
    # fills in Flash's values, and for Pro that would scale the experts wrongly.
    if raw.get("hidden_size") == _PRO_WIDTH and "routed_scaling_factor" not in raw:
        raise unsupported("a config of DeepSeek V4 Pro needs its routed_scaling_factor")
    return {**raw, "model_type": "deepseek_v4"}
