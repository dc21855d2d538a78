"""Qwen3.5's one prediction head, whose weights' names start with `mtp.`."""

import copy
import re
from dataclasses import replace

from warmturn.models.formats import Checkpoint
from warmturn.models.prediction_heads.head import InputNames, StoredHead

_HEAD = re.compile(r"(model\.)?mtp\.")
_INPUTS = InputNames(
    "mtp.fc.weight", "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"
)


def find_heads(checkpoint: Checkpoint) -> list[StoredHead]:
    stored = checkpoint.weights(_HEAD.match)
    weights = {name.removeprefix("model."): value for name, value in stored.items()}
    if not set(_INPUTS) <= set(weights):
        return []
    text = copy.deepcopy(checkpoint.config.text)
    text.num_hidden_layers = 1
    text.layer_types = ["full_attention"]
    text.vocab_size = 1
    text.pad_token_id = None
    text.tie_word_embeddings = True
    family = replace(checkpoint.config.family, renames={r"^mtp\.": "model."})
    config = replace(checkpoint.config, family=family, text=text)
    return [StoredHead(config, weights, _INPUTS, takes_normed=True)]
