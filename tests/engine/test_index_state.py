"""Latents and index keys are one resume point, in every tier."""

import time

import pytest
import tiny
import torch
from memory_store import MemoryStore
from parameters import slow
from rig import TOLERANCE, Rig, pair, words
from sharing import shared

from warmturn.core.request import Handover
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.models import load_model
from warmturn.runner.speculation.paired import DraftModel, Paired

FAMILIES = ["glm_moe_dsa", *slow("deepseek_v32", "deepseek_v3")]
HOST = {"host_cache": 2**24, "separate_host": True, "save_delay": 100}
TIERS = {"host": 1, "disk": 2}


def evict(rig, tier):
    """Move all state to a tier, and fill the device's pages with NaN."""
    rig.settle()
    rig.push_down(TIERS[tier])
    rig.settle()
    rig.executor.pool.poison()


def delay_each_layer(rig, monkeypatch):
    """Have a copy pause before each plane, which has one layer's rows. Return a list of them."""
    pool, planes = rig.executor.pool, []
    pieces = pool.pieces

    def by_plane(copy, data):
        for paged, flat in pieces(copy, data):
            for plane in range(len(paged)):
                time.sleep(0.002)
                planes.append(plane)
                yield paged[plane : plane + 1], flat[plane : plane + 1]

    monkeypatch.setattr(pool, "gathers", False)
    monkeypatch.setattr(pool, "pieces", by_plane)
    return planes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_history_that_comes_back_layer_by_layer_answers_as_if_cold(family, tmp_path, monkeypatch):
    rig = Rig(family, tmp_path, **HOST)
    turn = rig.ask(words(60, 1))
    turn = rig.ask(turn.history + words(5, 2))
    assert turn.reuse.restored == {"device": 62}
    planes = delay_each_layer(rig, monkeypatch)
    for tier in TIERS:
        evict(rig, tier)
        planes.clear()
        beside = rig.send(words(9, TIERS[tier] + 10), new=6)  # keeps the loop stepping meanwhile
        restored = len(turn.history) - 1
        turn = rig.ask(turn.history + words(5, 3))
        rig.wait(beside)
        assert turn.reuse.restored == {tier: restored}
        assert set(planes) == set(range(rig.layout.planes))
    rig.close(flush=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_engine_resumes_from_the_remote_tier(family, monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda url: store)
    first, second = (Rig(family, remote_cache="redis://unused", patience=60) for _ in range(2))
    prompt = shared(first, words(41, 1), new=1, handover=Handover.SEND).prompt
    turn = shared(second, prompt, new=9, handover=Handover.RECEIVE)
    assert turn.reuse.restored == {"remote": 40}

    first.restart(flush=False)  # it has no disk
    assert first.ask(turn.history + words(5, 2)).reuse.restored == {"remote": 49}
    for rig in (first, second):
        rig.close(flush=False)


@pytest.mark.parametrize("family", ["glm_moe_dsa", *slow("deepseek_v32")])
def test_latents_without_one_layers_index_fail_the_comparison(family):
    rig = Rig(family)
    first = rig.ask(words(60, 1))
    rig.settle()
    rig.executor.pool.tensors[1, "index"].zero_()
    turn = rig.send(first.history + words(5, 2))
    rig.until(lambda: turn.outcome)
    assert turn.cached == 62
    assert rig.error(turn) > 100 * TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", *slow("float32")])
def test_a_hit_has_a_cold_runs_bits_where_most_scores_are_tied(dtype, tmp_path):
    # With one head, half of all scores are zero. With a negative weight, those are the best.
    tiny.save("glm_moe_dsa", tmp_path / "model", index_n_heads=1)
    model = load_model(tmp_path / "model", "cpu", dtype)
    if "compiled" not in model.backend.name:
        pytest.skip("only the native kernels round a token alike in any batch")
    rig = Rig("glm_moe_dsa", tmp_path / "cache", model=model, **HOST)

    def run(tokens, salt=""):
        turn = rig.send(tokens, new=4, salt=salt, temperature=0)
        rig.until(lambda: turn.outcome)
        return turn

    history = run(words(70, 1)).history
    for tier in TIERS:
        evict(rig, tier)
        prompt = history + words(7, 2)
        hit, cold = run(prompt), run(prompt, salt=tier)
        assert (hit.reuse.restored, cold.cached) == ({tier: len(history) - 1}, 0)
        assert torch.equal(torch.stack(hit.logits), torch.stack(cold.logits))
        history = hit.history
    rig.close(flush=False)


@pytest.mark.parametrize("drafter", slow("ngram", "deepseek_v32"))
def test_rejected_drafts_leave_no_index_key_behind(drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    if drafter == "ngram":
        rig = Rig("glm_moe_dsa", tmp_path, speculate="ngram", draft_tokens=4)
    else:
        model = Paired(pair("glm_moe_dsa")[1], DraftModel(pair(drafter)[1]))
        rig = Rig("glm_moe_dsa", tmp_path, model=model, draft_tokens=4)
    # Every token has been seen before, so there is always a guess.
    prompt = [*range(128), *words(20, 1)]
    first = rig.ask(prompt, new=20, temperature=0)
    account = rig.ledger.speculation
    assert account.accepted < account.drafted
    rig.restart()
    assert rig.ask(first.history + words(5, 2)).reuse.restored == {"disk": len(first.history) - 1}
    rig.close(flush=False)
