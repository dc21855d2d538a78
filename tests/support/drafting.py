"""Rigs with each kind of drafter."""

import tempfile
from functools import cache
from pathlib import Path

import tiny
import trained
import transformers
from rig import Rig, pair
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from warmturn.runner.loading import load
from warmturn.runner.speculation.paired import DraftModel, Paired
from warmturn.settings import Settings

DRAFTERS = ["ngram", "model", "mtp", *trained.KINDS]


def save_with_head(folder):
    """Save a model with a prediction layer under Qwen3.5's names, and return that layer."""
    source = transformers.models.qwen3_5.modeling_qwen3_5
    hf_model, file = tiny.save("qwen3_5", folder), Path(folder) / "model.safetensors"
    index = hf_model.config.layer_types.index("full_attention")
    head = MtpLayer(hf_model.config, source.Qwen3_5DecoderLayer, source.Qwen3_5RMSNorm, index)
    tiny.sensitise(head, seed=5)
    names = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "mtp_block": "layers.0",
        "post_norm": "norm",
    }
    weights = load_file(file)
    for key, weight in head.state_dict().items():
        first, rest = key.split(".", 1)
        weights[f"mtp.{names[first]}.{rest}"] = weight
    save_file(weights, file, {"format": "pt"})
    return head.eval()


@cache
def with_head():
    """transformers' own prediction layer, and a checkpoint that has it."""
    with tempfile.TemporaryDirectory() as name:
        head = save_with_head(name)
        return head, load(Path(name), Settings(dtype="float32", disk_cache=0, speculate="mtp"))


def rig_with(drafter, folder=None, **options):
    """A rig that verifies up to four drafts at every step, whatever they cost."""
    if drafter == "mtp":
        rig = Rig("qwen3_5", folder, model=with_head()[1], draft_tokens=4, **options)
    elif drafter in trained.KINDS:
        rig = trained.rig_of(drafter, "lara_mini", folder, draft_tokens=4, **options)
    elif drafter == "model":
        model = Paired(pair("lara_mini")[1], DraftModel(pair("lfm2")[1]))
        rig = Rig(folder=folder, model=model, draft_tokens=4, **options)
    else:
        rig = Rig(folder=folder, speculate="ngram", draft_tokens=4, **options)
    return rig
