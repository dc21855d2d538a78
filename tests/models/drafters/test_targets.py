"""Trained drafters for latent, sparse and compressed targets, and with too little memory."""

import pytest
from ranked import RankedRig
from rig import TOLERANCE, Rig, words
from trained import difference, drafts_of, paired, rig_of, save, usual_folder, windows

from warmturn.scheduler.budget import budget_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("eagle3", "deepseek_v3"),
        ("dflash", "deepseek_v32"),
        ("dspark", "glm_moe_dsa"),
        ("dspark", "deepseek_v4"),
        ("eagle3", "glm5_next"),
    ],
)
def test_drafts_after_a_restart_are_those_of_a_cold_run(kind, family, tmp_path):
    rig = rig_of(kind, family, tmp_path)
    [first], _ = drafts_of(rig, words(30, 1), new=12)
    assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted
    rig.restart()
    [hit], guessed = drafts_of(rig, first.history)
    [cold], expected = drafts_of(rig, first.history, salt="cold")
    rig.wait(first, hit, cold)
    assert (hit.reuse.restored, cold.cached) == ({"disk": 41}, 0)
    assert guessed.keys() == expected.keys()
    assert difference(guessed, expected) < TOLERANCE
    rig.close(flush=False)


def test_a_sparse_model_whose_layers_are_split_drafts_as_on_one_rank():
    _, expected = drafts_of(rig_of("dspark", "glm_moe_dsa"), words(70, 1))
    options = {"draft_model": usual_folder("dspark"), "draft_tokens": 3, "layer_split": 2}
    with RankedRig("glm_moe_dsa", **options) as rig:
        turns, guessed = drafts_of(rig, words(70, 1))
        rig.wait(*turns)
    assert difference(guessed, expected) < TOLERANCE


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_preempted_replies_draft_as_if_they_had_run_alone(kind):
    # No width is a whole number of vectors, and each reply runs into the context's limit.
    layer = windows(1, 1) | {"head_dim": 18, "intermediate_size": 33}
    model = paired(save(kind, layer=layer, draft_vocab_size=37), "llama")
    options = {"model": model, "draft_tokens": 3, "step_tokens": 16, "max_context": 32}
    prompts = [words(8, seed) for seed in range(3)]
    roomy = Rig("llama", **options)
    tight = Rig("llama", device_cache=budget_for(roomy.layout, 8, 16, 32), **options)
    _, expected = drafts_of(roomy, *prompts, new=24)
    turns, guessed = drafts_of(tight, *prompts, new=24)
    tight.wait(*turns)
    assert (tight.ledger.preemptions > 0, roomy.ledger.preemptions) == (True, 0)
    for history in guessed.keys() & expected.keys():
        for own, right in zip(guessed[history][1], expected[history][1], strict=False):
            assert (own - right).abs().max() < TOLERANCE  # the tight one may have fewer drafts
    assert sum(len(history) > 24 for history in guessed.keys() & expected.keys()) >= 3
