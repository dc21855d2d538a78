"""Sparse attention chooses transformers' positions, and reads nothing else."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from parameters import slow
from rig import pair
from split_ranks import saved

from warmturn.models import load_model

TOKENS = np.random.default_rng(2).integers(3, 128, 64)
TOP_K = 8
# DeepSeek's indexer rotates pairs that are half apart, and GLM's rotates neighbours.
FAMILIES = ["deepseek_v32", "glm_moe_dsa"]


def model_on(kernels, family):
    return (
        pair(family)[1]
        if kernels == "auto"
        else load_model(Path(saved(family)[1].name), kernels=kernels)
    )


def transformers_choices(hf_model):
    """Return the logits, and for each layer each query's set of positions."""
    choices = []
    hooks = [
        layer.self_attn.indexer.register_forward_hook(lambda *call: choices.append(call[2][0]))
        if layer.self_attn.indexer
        else layer.register_forward_hook(lambda *_: choices.append(choices[-1]))
        for layer in hf_model.model.layers
    ]
    logits = tiny.oracle(hf_model, TOKENS)
    for hook in hooks:
        hook.remove()
    return logits, [[set(row) - {-1} for row in layer.tolist()] for layer in choices]


@pytest.mark.parametrize("kernels", ["auto", *slow("torch")])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_chosen_positions_and_the_logits_are_those_of_transformers(drive, family, kernels):
    logits, expected = transformers_choices(pair(family)[0])
    model = model_on(kernels, family)
    attend = model.backend.sparse_attention
    with patch.object(model.backend, "sparse_attention", wraps=attend) as attention:
        torch.testing.assert_close(drive(model).logits(TOKENS), logits, atol=1e-4, rtol=0)
    found = [[] for _ in expected]
    for _, (layer, _), _, _, chosen in (call.args for call in attention.call_args_list):
        found[layer] += [set(row) - {-1} for row in chosen.tolist()]
    assert found == expected
    assert [len(row) for row in found[-1]] == [min(TOP_K, 1 + at) for at in range(len(TOKENS))]


@pytest.mark.parametrize("kernels", ["auto", *slow("torch")])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_decode_reads_the_index_and_the_chosen_latents_only(drive, family, kernels):
    logits, choices = transformers_choices(pair(family)[0])
    driver = drive(model_on(kernels, family))
    last = len(TOKENS) - 1
    slot, table = driver.open(len(TOKENS))
    driver.run(driver.span(TOKENS, 0, last, slot, table))
    page = driver.memory.page_tokens

    def poison(layer, positions):
        rows = [table[at // page, 0] * page + at % page for at in positions]
        driver.memory.tensors[layer, "latent"][rows] = torch.nan

    def decode():
        return driver.run(driver.span(TOKENS, last, last + 1, slot, table))[0]

    for layer, chosen in enumerate(choices):
        poison(layer, set(range(last)) - chosen[last])
    torch.testing.assert_close(decode(), logits[last], atol=1e-4, rtol=0)
    poison(len(choices) - 1, [min(choices[-1][last])])
    assert decode().isnan().all()
