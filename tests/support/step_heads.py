"""A tiny Step model with three prediction heads, and a plain reference for their guesses."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer
from transformers.models.step3p7.modeling_step3p7 import Step3p7DecoderLayer, Step3p7RMSNorm

HEADS = 3
_SLIDING = "sliding_attention"
_PUBLISHED_NAMES = {
    "mtp_block.": "",
    "norm.": "transformer.shared_head.norm.",
    "output.": "transformer.shared_head.output.",
}


def _head(seed):
    """transformers' prediction layer, with the norm and the output matrix that Step's have."""
    config = tiny.config("step3p5", moe_layers_enum="3")
    index = config.layer_types.index(_SLIDING)
    head = MtpLayer(config, Step3p7DecoderLayer, Step3p7RMSNorm, index, use_post_norm=False)
    head.norm = Step3p7RMSNorm(config.hidden_size, config.rms_norm_eps)
    head.output = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    return tiny.sensitise(head.eval(), seed)


def save_with_heads(folder):
    """Save `rig.pair`'s model with heads under their published names, and return the heads."""
    layers = tiny.save("step3p5", folder, num_nextn_predict_layers=HEADS).config.num_hidden_layers
    heads = [_head(seed) for seed in range(1, HEADS + 1)]
    file = Path(folder) / "model.safetensors"
    weights = load_file(file)
    for layer, head in enumerate(heads, layers):
        for name, weight in head.state_dict().items():
            first, dot, rest = name.partition(".")
            start = _PUBLISHED_NAMES.get(first + dot, first + dot)
            weights[f"model.layers.{layer}.{start}{rest}"] = weight
    save_file(weights, file, {"format": "pt"})
    return heads


@cache
def with_heads():
    """A folder that lasts, and its heads."""
    folder = tempfile.mkdtemp(prefix="warmturn-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder), save_with_heads(folder)


@torch.no_grad()
def reference_guesses(hf_model, heads, tokens):
    """Return each head's logits, when each drafts the token that it finds most likely.

    This is the form in which they are trained. Head k's row i has the hidden state of the row i
    before it, and the token i + k + 1. The target's hidden states are those before its last norm.
    """
    trunk = hf_model.model
    kept = []
    with trunk.norm.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])):
        trunk(input_ids=torch.tensor([tokens[:-1]]), use_cache=False)
    (hidden,) = kept
    positions = torch.arange(hidden.shape[1])[None]
    back = positions.T - positions
    mask = torch.where((back >= 0) & (back < tiny.WINDOW), 0.0, -torch.inf)[None, None]
    angles = trunk.rotary_emb(hidden, positions, _SLIDING)
    shifted = list(tokens[1:])
    guesses = []
    for head in heads:
        embedded = trunk.embed_tokens(torch.tensor([shifted]))
        hidden = head(embedded, hidden, angles, mask, positions, None)
        guesses.append(head.output(head.norm(hidden[0, -1])))
        shifted = [*shifted[1:], int(guesses[-1].argmax())]
    return torch.stack(guesses)
