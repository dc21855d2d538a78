"""Refuses the features that Kimi K3 adds to Kimi Linear, since transformers implements none.

K3's text config has the `model_type` "kimi_linear". transformers accepts it and skips the new
fields, and some of them have no weights of their own whose loading would fail.
"""

from collections.abc import Mapping
from typing import Any

from warmturn.models.advice import unsupported

# Each feature, by the field that turns it on.
_FEATURES = {
    "attn_res_block_size": "attention residuals",
    "routed_expert_hidden_size": "experts in a latent space",
    "mla_use_output_gate": "an output gate on latent attention",
    "index_topk": "sparse attention",
}
# The same for the fields of `linear_attn_config`.
_DELTA_FEATURES = {
    "gate_lower_bound": "a lower bound on delta attention's decay",
    "use_full_rank_gate": "a full-rank output gate on delta attention",
}
# The outer config's fields that also describe the text model.
_INHERITED = ("dtype", "quantization_config", "tie_word_embeddings", "index_topk")


def kimi_text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of a Kimi Linear model, which may be the text model of a "kimi_k3"."""
    text = dict(raw)
    if raw.get("model_type") == "kimi_k3":
        inherited = {name: raw[name] for name in _INHERITED if name in raw}
        text = raw["text_config"] | inherited | {"model_type": "kimi_linear"}
    if missing := _missing_features(text):
        raise unsupported(
            "this model needs features of Kimi K3 that transformers has no reference for, and "
            f"that are not supported: {', '.join(missing)}"
        )
    return text


def _missing_features(text: Mapping[str, Any]) -> list[str]:
    missing = []
    if text.get("hidden_act") == "situ":
        missing.append("the SiTU activation (hidden_act)")
    delta = text.get("linear_attn_config") or {}
    for fields, features in ((text, _FEATURES), (delta, _DELTA_FEATURES)):
        for name, feature in features.items():
            value = fields.get(name)
            if value is not None and value is not False:  # a bound of 0 is still a bound
                missing.append(f"{feature} ({name})")
    return missing
