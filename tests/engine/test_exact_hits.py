"""On the native kernels, every kind of hit gives exactly the numbers of a cold run."""

import pytest
import tiny
import torch
from drafting import rig_with
from rig import Rig, words
from serving import GREEDY, save_model

import warmturn
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.models import load_model
from warmturn.ops.native import library

SETTINGS = {"device": "cpu", "device_cache": "64MiB"}


@pytest.fixture(autouse=True)
def native_kernels():
    if library.load() is None:
        pytest.skip("needs the native kernels")


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)


def reply(llm, prompt, **options):
    """Return a reply's tokens with their log-probabilities, and how its prompt was served."""
    result = llm.complete(prompt, max_tokens=12, logprobs=5, **GREEDY, **options)
    return list(result.choices[0].logprobs), result.usage.cache


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {"dtype": "bfloat16", "quantization": "int8"}),
        pytest.param("lara_mini", {"dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param(
            "gpt_oss", {"dtype": "float16", "quantization": "int4"}, marks=pytest.mark.slow
        ),
    ],
)
def test_hits_on_the_device_and_on_disk(tmp_path, family, options):
    folder = save_model(tmp_path / "model", family).folder
    settings = SETTINGS | options | {"cache_dir": tmp_path / "cache"}
    prompt = words(300, 0)
    with warmturn.LLM(folder, step_tokens=77, **settings) as llm:
        first, _ = reply(llm, prompt)
        again, cache = reply(llm, prompt)
        assert cache.restored == {"device": 299}
        assert again == first

        # This prompt's state was computed partly by prefill, and partly by decode.
        prompt += [token.id for token in first] + words(9, 1)
        second, cache = reply(llm, prompt)
        assert cache.restored == {"device": 311}
        cold, cache = reply(llm, prompt, cache_salt="cold")
        assert not cache.restored
        assert second == cold

    prompt += [token.id for token in second] + words(9, 2)
    with warmturn.LLM(folder, step_tokens=512, **settings) as llm:
        third, cache = reply(llm, prompt)
        assert cache.restored == {"disk": 332}
        cold, cache = reply(llm, prompt, cache_salt="colder")
        assert not cache.restored
        assert third == cold


def logits_of(rig, prompt):
    turn = rig.send(prompt, new=14, temperature=0)
    rig.until(lambda: turn.outcome)
    return turn, torch.stack(turn.logits)


def cold_logits(model, turn):
    """Return the logits of a turn's reply, from a new engine that computes it without drafts."""
    cold, logits = logits_of(Rig(model=model), turn.prompt)
    assert cold.cached == 0
    return logits


@pytest.mark.parametrize("drafter", ["model", "mtp"])
@pytest.mark.slow
def test_a_hit_on_a_reply_whose_drafts_were_rolled_back(tmp_path, drafter):
    rig = rig_with(drafter, tmp_path, step_tokens=23)
    first, _ = logits_of(rig, words(50, 0))
    assert rig.ledger.speculation.accepted < rig.ledger.speculation.drafted
    rig.restart()
    turn, logits = logits_of(rig, first.history + words(5, 1))
    assert turn.reuse.restored == {"disk": len(first.history) - 1}
    assert torch.equal(logits, cold_logits(rig.model.target, turn))


@pytest.mark.slow
def test_accepted_drafts_give_the_log_probabilities_of_plain_decoding(tmp_path):
    folder = save_model(tmp_path, "qwen3_5").folder
    settings = SETTINGS | {"dtype": "float32", "quantization": "int8", "disk_cache": 0}
    with warmturn.LLM(folder, draft_model=folder, draft_tokens=4, **settings) as llm:
        first, _ = reply(llm, words(70, 0))
        prompt = words(70, 0) + [token.id for token in first] + words(5, 1)
        second, cache = reply(llm, prompt)
        assert cache.restored == {"device": 81}
        assert llm._service.engine.status().result().ledger.speculation.accepted
    with warmturn.LLM(folder, **settings) as llm:
        assert reply(llm, prompt)[0] == second


@pytest.mark.slow
def test_a_hit_that_rebuilds_its_window(tmp_path):
    tiny.save("gemma3", tmp_path)
    model = load_model(tmp_path, "cpu", quantization="int8")
    rig = Rig(model=model, interval=1000)
    logits_of(rig, words(200, 0))
    turn, logits = logits_of(rig, words(200, 0)[:131] + words(5, 1))
    assert turn.reuse.computed["rebuilt"] == rig.layout.replay_tokens
    assert turn.cached == 131 - rig.layout.replay_tokens
    assert torch.equal(logits, cold_logits(model, turn))
