"""Each drafter against the oracle: what is accepted, what is rolled back and what is stored."""

import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from drafting import DRAFTERS, rig_with, with_head
from parameters import slow
from rig import TOLERANCE, Rig, pair, words
from trained import KINDS

from warmturn.core.ledger import Speculation
from warmturn.core.request import Mark
from warmturn.engine.drafting.drafters import Guess, look_up
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import ModelError
from warmturn.runner.loading import load
from warmturn.runner.speculation.paired import DraftModel, Paired
from warmturn.settings import Settings


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)


def half_right(rig):
    """Random drafters are never right. Have theirs run, then put a greedy prefix in its place."""
    drafter, rng = rig.loop._speculator.drafter, random.Random(0)
    propose = drafter.propose

    def corrected(rooms):
        drafts = propose(rooms)
        for sequence, tokens in zip(rooms, drafts, strict=True):
            for index in range(rng.randint(0, len(tokens))):
                known = [*sequence.tokens.ids.tolist(), *tokens[:index]]
                tokens[index] = int(tiny.oracle(rig.hf_model, known)[-1].argmax())
        return drafts

    drafter.propose = corrected


def always_guess(rig):
    """Give the n-gram drafter a guess even where random text has no match."""
    drafter = rig.loop._speculator.drafter
    if hasattr(drafter, "_guesses"):

        def chances(sequence, most):
            drafter._guesses[sequence] = Guess(2, look_up(sequence.tokens.ids, 4).tokens or [7] * 4)
            return [0.5] * most

        drafter.chances = chances
    half_right(rig)


@pytest.mark.parametrize("drafter", ["mtp", *slow("ngram", "model", *KINDS)])
def test_rejected_drafts_leave_nothing_in_any_class_or_tier(drafter, tmp_path, eager):
    rig = rig_with(drafter, tmp_path)
    always_guess(rig)
    first = rig.ask(words(30, 1), new=3 * tiny.WINDOW, temperature=0)
    account = rig.ledger.speculation
    assert 0 < account.accepted < account.drafted and len(rig.steps) < len(first.reply)
    greedy = tiny.oracle(rig.hf_model, first.history[:-1])[29:].argmax(-1).tolist()
    assert first.reply == greedy

    rig.restart()
    always_guess(rig)
    fork = rig.ask(first.history + words(5, 2), new=9, temperature=0)
    assert fork.reuse.restored == {"disk": len(first.history) - 1}
    assert bool(rig.ledger.speculation.moved_bytes) == (drafter != "ngram")


@pytest.mark.parametrize("drafter", ["ngram", *slow("model", "mtp", *KINDS)])
def test_concurrent_prefills_and_drafts_under_an_odd_budget(drafter, eager):
    rig, marks = rig_with(drafter, step_tokens=11), [Mark(at, anchor=True) for at in (9, 26)]
    always_guess(rig)
    turns = [rig.send(words(30 + n, n), 12, marks, temperature=0) for n in range(4)]
    rig.wait(*turns)
    assert rig.ledger.speculation.accepted
    assert max(sum(b - a for a, b in step) for step in rig.steps) == 11
    for turn in turns:
        assert rig.ask(turn.history, new=1).cached == len(turn.history) - 1
        assert rig.ask([*turn.prompt[:26], 1], new=1, marks=marks).cached == 26


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_repeated_prompt_hits_as_it_does_without_speculation(drafter, eager):
    rig = rig_with(drafter)
    always_guess(rig)
    assert [rig.ask(words(200, 1), new=6, temperature=0).cached for _ in range(2)] == [0, 199]


@pytest.mark.parametrize("family", ["llama", *slow("gemma3", "granitemoehybrid")])
def test_a_seed_gives_the_same_sampled_reply_with_drafts(family, eager):
    plain = Rig(family).ask(words(20, 1), new=40, temperature=0.3)
    rig = Rig(family, model=Paired(pair(family)[1], DraftModel(pair(family)[1])), draft_tokens=3)
    assert rig.ask(words(20, 1), new=40, temperature=0.3).reply == plain.reply
    assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted


def test_a_restored_draft_model_that_is_the_target_is_always_right(tmp_path, eager):
    model = Paired(pair("lara_mini")[1], DraftModel(pair("lara_mini")[1]))
    rig = Rig(folder=tmp_path, model=model, draft_tokens=4)
    first = rig.ask(words(40, 1), new=10, temperature=0)
    rig.restart()
    assert rig.ask(first.history, new=20, temperature=0).reuse.restored == {"disk": 49}
    assert rig.ledger.speculation.accepted == rig.ledger.speculation.drafted >= 15


def test_the_head_guesses_as_transformers_layer_does_after_rollbacks_and_a_restart(tmp_path, eager):
    rig, (head, model), seen = rig_with("mtp", tmp_path), with_head(), []
    half_right(rig)
    history = rig.ask(words(20, 1), new=15, temperature=0).history
    rig.restart()
    guess = model.drafter.guess
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.drafter, "guess", lambda *a: seen.append(guess(*a)) or seen[-1])
        assert rig.ask(history, new=3).cached == len(history) - 1
    trunk, ids = rig.hf_model.model, torch.tensor([history])
    positions = torch.arange(len(history))[None]
    with torch.no_grad():
        hidden = trunk(input_ids=ids).last_hidden_state.roll(1, 1)
        hidden[:, 0] = 0
        out = head(
            trunk.embed_tokens(ids),
            hidden,
            trunk.rotary_emb(hidden, positions),
            None,
            positions,
            None,
        )
        expected = rig.hf_model.lm_head(out[0, -1])
    assert (seen[0][0][0].cpu() - expected).abs().max() < TOLERANCE


def test_without_the_rollback_the_comparison_fails(eager):
    rig = rig_with("ngram")
    always_guess(rig)
    rig.executor.pool.copy_slot = lambda source, target: None
    turn = rig.send(words(30, 1), new=12, temperature=0)
    rig.until(lambda: turn.outcome)
    assert rig.error(turn) > 100 * TOLERANCE


def test_a_reply_that_stops_inside_its_drafts_is_saved_at_that_token(eager):
    model = Paired(pair("lara_mini")[1], DraftModel(pair("lara_mini")[1]))
    rig = Rig(model=model, draft_tokens=8)
    turn = rig.send(words(20, 1), new=50, temperature=0)
    take = turn.token
    turn.token = lambda token: take(token) or len(turn.reply) == 4
    rig.wait(turn)
    assert rig.ask(turn.history).cached == 23


def test_useless_drafts_die_down_and_good_ones_lengthen():
    rig = rig_with("model")
    rig.loop._speculator.pacer.threshold = lambda batch: 0.3
    rig.ask(words(20, 1), new=80)
    assert 0 < rig.ledger.speculation.drafted < 25
    assert rig.steps[-20:].count([(97, 98)]) == 1

    account = Speculation()
    pacer = DraftPacer(account)
    assert pacer.threshold(1) == 1  # nothing is drafted until plain steps have been timed
    for _ in range(3):
        pacer.observe(1, 0, 0, 1.0, 0.0)
    for _ in range(20):
        pacer.observe(1, 4, 3, 1.2, 0.0)
    assert account.net_seconds == pytest.approx(20 * (3 - 0.2))
    cheap = pacer.threshold(1)
    for _ in range(20):
        pacer.observe(1, 4, 0, 5.0, 0.0)
    assert cheap < 0.2 and pacer.threshold(1) > 0.9


def test_lookup_finds_the_longest_match_and_then_the_latest():
    rng = np.random.default_rng(0)
    for _ in range(300):
        tokens = rng.integers(0, 3, rng.integers(1, 40)).astype(np.int32)
        listed, best = tokens.tolist(), (0, 0)
        for end in range(1, len(listed)):
            lengths = range(2, min(16, end) + 1)
            best = max([best, *((n, end) for n in lengths if listed[end - n : end] == listed[-n:])])
        length, guess = look_up(tokens, 3)
        assert length == best[0]
        assert guess == ((listed[best[1] :] * 3)[:3] if length else [])


def test_a_missing_head_and_a_foreign_tokenizer_are_refused_before_the_load(tmp_path, monkeypatch):
    monkeypatch.delattr("warmturn.models.loading.UnreadModel.read")
    for name, vocab in (("target", '{"a": 0}'), ("draft", '{"b": 0}')):
        tiny.save("llama", tmp_path / name)
        (tmp_path / name / "tokenizer.json").write_text(f'{{"model": {{"vocab": {vocab}}}}}')
    with pytest.raises(ModelError, match="multi-token-prediction head"):
        load(tmp_path / "target", Settings(disk_cache=0, speculate="mtp"))
    with pytest.raises(ModelError, match="another tokenizer"):
        load(tmp_path / "target", Settings(disk_cache=0, draft_model=tmp_path / "draft"))


@pytest.mark.slow
def test_recurrent_state_does_not_drift_over_8000_decoded_tokens():
    rig = Rig("qwen3_5", model=(long := long_qwen())[1], pages=2400, speculate="ngram")
    rig.hf_model = long[0]
    assert len(rig.ask(words(10, 1), new=8000).logits) == 8000  # each is held against the oracle


def long_qwen():
    kinds = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    with tempfile.TemporaryDirectory() as name:
        hf_model = tiny.save("qwen3_5", name, max_position_embeddings=8192, **kinds)
        return hf_model, load(Path(name), Settings(dtype="float32", disk_cache=0))
