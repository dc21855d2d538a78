"""Step's prediction heads, which are stored as further layers after the model's last one."""

import re
from dataclasses import replace
from typing import Any

from warmturn.models.formats import Checkpoint
from warmturn.models.prediction_heads.head import InputNames, StoredHead

_LAYERS = r"(?:model\.|language_model\.)+layers"
_OUTPUT = r"(?:transformer\.)?shared_head\.(?:output|head)\."
_OUTPUT_NORM = r"(?:transformer\.)?shared_head\.norm\."


def find_heads(checkpoint: Checkpoint) -> list[StoredHead]:
    text = checkpoint.config.text
    heads = [_head(checkpoint, index) for index in range(text.num_nextn_predict_layers or 0)]
    # Quantisation tools may leave all the heads out, and keep their count in the config.
    return heads if any(head.weights for head in heads) else []


def _head(checkpoint: Checkpoint, index: int) -> StoredHead:
    config = checkpoint.config
    layer = config.text.num_hidden_layers + index
    # A head may have a copy of the target's embedding, which is not needed.
    stored_start = re.compile(rf"{_LAYERS}\.{layer}\.(?!embed_tokens\.)")
    start = f"model.layers.{layer}."
    stored = checkpoint.weights(stored_start.match)
    weights = {stored_start.sub(start, name): value for name, value in stored.items()}
    own = "^" + re.escape(start)
    renames = {
        own + _OUTPUT: "lm_head.",
        own + _OUTPUT_NORM: "model.norm.",
        own: "model.layers.0.",
        **config.family.renames,
    }
    has_output = any(re.match(own + _OUTPUT, name) for name in weights)
    text = _one_layer(config.text, index, has_output)
    config = replace(config, family=replace(config.family, renames=renames), text=text)
    inputs = InputNames(*(f"{start}{name}.weight" for name in ("eh_proj", "enorm", "hnorm")))
    return StoredHead(config, weights, inputs, takes_normed=False)


def _one_layer(text: Any, index: int, has_output: bool) -> Any:
    """Return the config of a model whose only layer is a head's."""
    # Where the config's lists stop at the last layer, a head is like the published ones: dense,
    # with a sliding window, and without a clamp.
    usual = "sliding_attention" if "sliding_attention" in text.layer_types else "full_attention"
    fields = text.to_dict()
    fields.pop("per_layer_config", None)  # transformers makes it again from `layer_types`
    fields |= {
        "num_hidden_layers": 1,
        "num_nextn_predict_layers": 0,
        "layer_types": [text.mtp_layer_types[index] if text.mtp_layer_types else usual],
        "mlp_layer_types": [
            text.mtp_mlp_layer_types[index] if text.mtp_mlp_layer_types else "dense"
        ],
        "swiglu_limits": None,
        "swiglu_limits_shared": None,
        "vocab_size": text.vocab_size if has_output else 1,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
        "tie_word_embeddings": not has_output,
    }
    return type(text)(**fields)
