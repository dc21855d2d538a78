"""EAGLE-3, DFlash and DSpark against the `speculators` package's own forward."""

import pytest
import torch
from rig import TOLERANCE, Rig, words
from safetensors.torch import load_file, save_file
from speculators_reference import Reference
from trained import KINDS, drafts_of, paired, windows

pytestmark = pytest.mark.slow


def with_nan_embedding(folder):
    """This tells the package to take the target's embedding."""
    weights = load_file(folder / "model.safetensors")
    weights["embed_tokens.weight"].fill_(torch.nan)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


QWEN3 = {"model_type": "qwen3"}
BIASES = {"attention_bias": True, "mlp_bias": True}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
WIDE = {"num_key_value_heads": 4, "head_dim": 32}  # four times the target's KV
GELU = {"hidden_act": "gelu_pytorch_tanh"}
SHARED = {"edit": with_nan_embedding}
RNN = {"markov_head_type": "rnn"}
CASES = {
    "eagle": ("eagle3", {}),
    "eagle, norms": ("eagle3", {"norm_before_residual": True, "norm_before_fc": True}),
    "eagle 3.1": ("eagle3", {"fc_norm": True, "norm_output": True, "taps": (2, 0)}),
    "eagle, odd vocabulary": ("eagle3", {"draft_vocab_size": 13}),
    "eagle, whole vocabulary": ("eagle3", {"draft_vocab_size": 128}),
    "eagle, scaled embedding": ("eagle3", {"family": "gemma3", "layer": GELU} | SHARED),
    "eagle, default taps": ("eagle3", {"family": "gemma4", "taps": None}),
    "eagle, two layers": ("eagle3", {"layer": BIASES | WIDE | {"num_hidden_layers": 2}}),
    "eagle, windows": ("eagle3", {"layer": QWEN3 | windows(1, 1) | {"rope_parameters": YARN}}),
    "dflash": ("dflash", {"family": "qwen3_5"}),
    "dflash, from the anchor": ("dflash", {"sample_from_anchor": True, "block_size": 3}),
    "dflash, the target's head": ("dflash", {"family": "gemma3", "draft_vocab_size": 128}),
    "dflash, windows": ("dflash", {"layer": windows(1, 0, 1) | BIASES | GELU | WIDE}),
    "dflash, non-causal windows": (
        "dflash",
        {"layer": windows(1, 1) | {"model_type": "llama"}, "sliding_window_non_causal": True},
    ),
    "dspark": ("dspark", {}),
    "dspark, gated": (
        "dspark",
        {"markov_head_type": "gated", "confidence_head_with_markov": False},
    ),
    "dspark, rnn": ("dspark", RNN),
    "dspark, rnn after the anchor": ("dspark", RNN | {"sample_from_anchor": False}),
    "dspark, no heads": ("dspark", {"markov_rank": 0, "enable_confidence_head": False}),
}


@pytest.mark.parametrize("case", CASES)
def test_drafts_are_those_of_the_package(case):
    kind, options = CASES[case]
    reference = Reference(kind, **options)
    for kernels in ("auto", "torch"):
        model = paired(reference.folder, reference.family, kernels=kernels)
        rig = Rig(reference.family, model=model, draft_tokens=3, step_tokens=13)
        turns, guessed = drafts_of(rig, words(1, 1), words(21, 2), new=8)
        rig.wait(*turns)
        assert max(len(drafts) for drafts, _, _ in guessed.values()) == 3
        assert reference.error(guessed) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_and_so_are_they_after_a_restart(kind, tmp_path):
    reference = Reference(kind, "lara_mini", taps=(1, 5, 3))
    rig = Rig("lara_mini", tmp_path, model=paired(reference.folder, "lara_mini"), draft_tokens=3)
    [first], _ = drafts_of(rig, words(30, 1))
    rig.restart()
    [turn], guessed = drafts_of(rig, first.history)
    assert turn.reuse.restored == {"disk": 35}
    assert reference.error(guessed) < TOLERANCE
    rig.close(flush=False)
