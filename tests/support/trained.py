"""Tiny trained drafters with random weights, rigs that serve them, and a record of their drafts."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import tiny
import torch
from ranked import checkpoint
from rig import Rig
from safetensors.torch import save_file

from warmturn.models.drafters.loading import peek_drafter_config
from warmturn.models.drafters.weights import shapes_of
from warmturn.runner.loading import load
from warmturn.settings import Settings

KINDS = ["eagle3", "dflash", "dspark"]
_LAYER = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_BLOCKS = {"mask_token_id": 5, "block_size": 5}
_USUAL = {"eagle3": {}, "dflash": _BLOCKS, "dspark": _BLOCKS | {"markov_rank": 8}}


def windows(*is_sliding):
    """The fields of a layer config in which some layers have a window of six tokens."""
    kinds = ["sliding_attention" if each else "full_attention" for each in is_sliding]
    window = {"sliding_window": 6, "use_sliding_window": True}
    return window | {"num_hidden_layers": len(kinds), "layer_types": kinds}


def config_of(kind, layer=(), taps=(0, 2, 1), **options):
    """A config.json, without the fields that only the `speculators` package reads."""
    is_eagle = kind == "eagle3"
    usual = {"model_type": "llama", "num_hidden_layers": 1}
    if not is_eagle:
        usual = {"model_type": "qwen3", "num_hidden_layers": 2}
    taps_field = "eagle_aux_hidden_state_layer_ids" if is_eagle else "aux_hidden_state_layer_ids"
    config = {
        "speculators_model_type": kind,
        "transformer_layer_config": _LAYER | usual | dict(layer),
        "draft_vocab_size": 40,
        taps_field: taps and list(taps),
    }
    return config | _USUAL[kind] | options


def new_folder():
    folder = Path(tempfile.mkdtemp(prefix="warmturn-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def drafted_ids(count, seed=0):
    """The rising ids of the target's tokens that a drafter knows."""
    order = torch.randperm(128, generator=torch.Generator().manual_seed(seed))
    return order[:count].sort().values


def save(kind, seed=0, **options):
    """Return the folder of a new drafter, whose matrices have unit gain."""
    folder = new_folder()
    (folder / "config.json").write_text(json.dumps(config_of(kind, **options)))
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    taps = len(options.get("taps", range(3)))
    for name, shape in shapes_of(peek_drafter_config(str(folder)), taps).items():
        noise = torch.randn(shape, generator=generator)
        weights[name] = noise / shape[1] ** 0.5 if len(shape) == 2 else 1 + 0.1 * noise
    if "d2t" in weights:
        count = len(weights["d2t"])
        weights["d2t"] = drafted_ids(count) - torch.arange(count)
    save_file(weights, folder / "model.safetensors")
    return folder


def paired(folder, family, **settings):
    fields = {"dtype": "float32", "disk_cache": 0, "draft_model": folder} | settings
    return load(checkpoint(family), Settings(**fields))


@cache
def usual_folder(kind):
    """Only DSpark has window layers, so that the three keep different classes of state."""
    return save(kind, layer=windows(1, 0) if kind == "dspark" else ())


@cache
def usual(kind, family):
    return paired(usual_folder(kind), family)


def rig_of(kind, family, folder=None, **options):
    return Rig(family, folder, model=usual(kind, family), **{"draft_tokens": 3} | options)


def drafts_of(rig, *prompts, new=6, corrects=True, **prompt):
    """Ask for greedy replies together. Return the turns, and what was guessed after each history.

    A guess is the drafts, their logits and their confidences. Random drafters are hardly ever
    right, so by default some of the drafts are then corrected, as the history alone decides.
    """
    network, drafter = rig.model.drafter, rig.loop._speculator.drafter
    guesses, propose = network.guesses, drafter.propose
    rounds = []
    guessed = {}

    def noted(*arguments):
        for guess in guesses(*arguments):
            rounds.append((guess.logits.cpu(), guess.confidences))
            yield guess

    def corrected(rooms):
        rounds.clear()
        drafts = propose(rooms)
        rows = sorted(rooms, key=lambda sequence: -rooms[sequence].drafts)
        for sequence, tokens in zip(rooms, drafts, strict=True):
            history = tuple(sequence.model_tokens(0, sequence.length).tolist())
            row, own = rows.index(sequence), rounds[: len(tokens)]
            logits = torch.stack([logits[row] for logits, _ in own])
            confidences = torch.tensor([confidences[row] for _, confidences in own])
            guessed[history] = (list(tokens), logits, confidences)
            for index in range(min(len(tokens), sum(history) % 4) if corrects else 0):
                known = [*history, *tokens[:index]]
                tokens[index] = int(tiny.oracle(rig.hf_model, known)[-1].argmax())
        return drafts

    network.guesses, drafter.propose = noted, corrected
    rig.loop._speculator.pacer.threshold = lambda batch: 0.0
    try:
        turns = [rig.send(tokens, new, temperature=0, **prompt) for tokens in prompts]
        rig.until(lambda: all(turn.outcome for turn in turns))
    finally:
        del network.guesses
        drafter.propose = propose
    assert guessed
    return turns, guessed


def difference(guessed, expected):
    """The largest difference in two runs' logits, after the histories that both drafted for."""
    histories = guessed.keys() & expected.keys()
    assert histories
    errors = [(guessed[history][1] - expected[history][1]).abs().max() for history in histories]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()
