"""DeepSeek V4 in the engine: slow restores, drafts, ranks, and a missing chat template."""

import random
import threading
import time

import numpy as np
import pytest
import tiny
import torch
from memory_store import MemoryStore
from rig import TOLERANCE, Rig, pair, words
from serving import GREEDY, save_model
from split_ranks import SplitDriver, load, saved

import warmturn
from warmturn.core.step import Capture
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import RequestError
from warmturn.ops.native import library
from warmturn.runner.speculation.paired import DraftModel, Paired

FAMILY = "deepseek_v4"
slow = pytest.mark.slow


def delay_reads(rig, tier):
    """Have a tier's reads wait for the returned event, and then end in a random order."""
    store, go, rng = rig.executor.tiers[tier], threading.Event(), random.Random(tier)
    read = store.read

    def delayed(record):
        go.wait(60)
        time.sleep(0.004 * rng.random())
        return read(record)

    store.read = delayed
    return go


@pytest.mark.parametrize(("tier", "name"), [pytest.param(1, "host", marks=slow), (2, "disk")])
def test_an_evicted_history_is_right_after_a_restore_whose_copies_are_late(tmp_path, tier, name):
    # An object has a few tokens, so most entries' slices come from two of them.
    rig = Rig(FAMILY, tmp_path, host_cache=2**24, separate_host=True, object_bytes=900)
    first = rig.ask(words(60, 1), new=3)  # 15 entries, of which the index chooses 4
    rig.settle()
    rig.push_down(tier)
    rig.settle()
    rig.executor.pool.poison()
    go = delay_reads(rig, tier)
    turn = rig.send(first.history + words(9, 2))
    rig.ask(words(11, 3), new=1)  # the engine goes on meanwhile
    assert not turn.computed
    go.set()
    rig.wait(turn)
    assert turn.reuse.restored == {name: 62}
    rig.close(flush=False)


@slow
def test_another_server_resumes_inside_a_group_from_the_remote_tier(monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda url: store)
    writer, reader = (Rig(FAMILY, remote_cache="redis://unused", patience=60) for _ in range(2))
    history = writer.ask(words(40, 1)).history
    writer.settle()
    assert reader.ask(history + words(9, 2)).reuse.restored == {"remote": 42}
    for rig in (writer, reader):
        rig.close(flush=False)


@slow
def test_rejected_drafts_leave_nothing_in_a_group_or_an_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    target = pair(FAMILY)[1]
    rig = Rig(FAMILY, tmp_path, model=Paired(target, DraftModel(target)), draft_tokens=5)
    drafter, rng = rig.loop._speculator.drafter, random.Random(0)
    propose = drafter.propose

    def spoiled(rooms):
        """The draft model is the target, so its drafts are right until one is changed here."""
        drafts = propose(rooms)
        for tokens in filter(None, drafts):
            place = rng.randrange(len(tokens))
            tokens[place] = (tokens[place] + 1) % 128
        return drafts

    drafter.propose = spoiled
    first = rig.ask(words(30, 1), new=40, temperature=0)
    assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted

    rig.restart()
    turn = rig.ask(first.history + words(5, 2), new=20, temperature=0)
    assert turn.reuse.restored == {"disk": len(first.history) - 1}
    assert rig.ledger.speculation.accepted == rig.ledger.speculation.drafted > 0
    rig.close(flush=False)


@slow
def test_hits_at_the_published_rates_equal_cold_runs_bit_for_bit(tmp_path):
    if library.load() is None:
        pytest.skip("needs the native kernels")
    rates = {"head_dim": 128, "compress_rate_hca": 128, "sliding_window": 128}
    folder = save_model(tmp_path / "model", FAMILY, **rates).folder
    settings = {"device": "cpu", "device_cache": "64MiB", "cache_dir": tmp_path / "cache"}

    def reply(llm, prompt, **options):
        result = llm.complete(prompt, max_tokens=8, logprobs=5, **GREEDY, **options)
        return list(result.choices[0].logprobs), result.usage.cache.restored

    prompt = words(251, 0)  # the reply completes a group of 128, and goes into a new page
    with warmturn.LLM(folder, step_tokens=77, **settings) as llm:
        first, _ = reply(llm, prompt)
        assert reply(llm, prompt) == (first, {"device": 250})
    prompt += [token.id for token in first] + words(140, 1)
    with warmturn.LLM(folder, step_tokens=512, **settings) as llm:
        cold, restored = reply(llm, prompt, cache_salt="cold")
        assert not restored
        assert reply(llm, prompt) == (cold, {"disk": 258})


@slow
def test_without_a_chat_template_only_conversations_are_refused(tmp_path):
    save_model(tmp_path, FAMILY)
    (tmp_path / "chat_template.jinja").unlink()
    with warmturn.LLM(tmp_path, device_cache="8MiB", disk_cache=0) as llm:
        assert llm.complete(words(5, 0), max_tokens=2, **GREEDY).usage.completion_tokens == 2
        with pytest.raises(RequestError, match=r"no chat template.*--chat-template FILE"):
            llm.chat([{"role": "user", "content": "hello"}])


@slow
def test_ranks_that_split_the_layers_give_the_logits_of_transformers():
    layers = {"layer_types": None, "compress_ratios": (4, 128, 4, 128), "num_hidden_layers": 4}
    hf_model, folder = saved(FAMILY, **layers)
    models = load(folder, 2)
    assert {part.layer for part in models[0].spec.parts} == {0, 1}
    driver = SplitDriver(models)
    text, other = (driver.open(np.array(words(70, seed))) for seed in range(2))
    fork = driver.open(text.tokens)
    fork.full, fork.window = text.full, text.window
    steps = [
        {text: text.span(0, 37, 20, captures=(Capture(30, fork.slot),)), other: other.span(0, 3)},
        {other: other.span(3, 4), text: text.span(37, 69, 2)},
        {text: text.span(69, 70), other: other.span(4, 50, 46)},
        {fork: fork.span(30, 60, 30)},
    ]
    for step in steps:
        for (sequence, span), logits in zip(step.items(), driver.run(*step.values()), strict=True):
            expected = tiny.oracle(hf_model, sequence.tokens)[span.end - span.logits : span.end]
            torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
