"""A prompt's own log probabilities are those of transformers, however it comes to be computed."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from drafting import rig_with
from parameters import slow
from rig import TOLERANCE, Rig, Turn, words

from warmturn.core.request import Cause
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.scheduler import batching


class Scored(Turn):
    def __init__(self, tokens, new=2, **prompt):
        super().__init__(tokens, new, (), "", seed=0, **prompt)
        self.request.sampling = replace(self.request.sampling, prompt_logprobs=2)
        self.scores = []

    def scored(self, tokens):
        self.scores += tokens


def send(rig, tokens, **fields):
    turn = Scored(tokens, **fields)
    rig.add(turn)
    return turn


def check(rig, *turns):
    rig.wait(*turns)
    for turn in turns:
        assert [token.id for token in turn.scores] == turn.prompt[1:]
        rows = tiny.oracle(rig.hf_model, turn.prompt).log_softmax(-1)
        for token, row in zip(turn.scores, rows, strict=False):
            assert token.logprob == pytest.approx(row[token.id].item(), abs=TOLERANCE)
            best = torch.tensor([logprob for _, logprob in token.top])
            torch.testing.assert_close(best, row.topk(2).values, atol=TOLERANCE, rtol=0)
            surely_likelier = (row > row[token.id] + TOLERANCE).sum()
            assert surely_likelier < token.rank <= (row > row[token.id] - TOLERANCE).sum()


@pytest.mark.parametrize("family", ["lara_mini", "llama", *slow("gemma3", "qwen3_5")])
def test_a_cached_prompt_is_scored_in_full_and_stays_cached(family):
    rig, prompt = Rig(family, step_tokens=32), words(90, 1)
    rig.ask(prompt)
    turn = send(rig, prompt)
    check(rig, turn)
    assert turn.reuse.computed == {Cause.LOGPROBS: 89, Cause.LAST_TOKEN: 1}
    assert rig.ask(prompt).cached == 89
    rig.settle()


@pytest.mark.parametrize("new", [0, 2])
def test_the_shortest_prompts(new):
    rig = Rig()
    turns = [send(rig, words(length, length), new=new) for length in (1, 2, 3)]
    check(rig, *turns)
    assert [len(turn.reply) for turn in turns] == [new] * 3
    rig.settle()


def test_a_step_holds_few_rows_of_logits(monkeypatch):
    monkeypatch.setattr(batching, "_SCORED_ROWS", 12)
    rig = Rig()
    check(rig, *[send(rig, words(40, seed)) for seed in range(3)])
    assert max(sum(end - start for start, end in step) for step in rig.steps) <= 12


@pytest.mark.parametrize("cacheable", [True, False])
@pytest.mark.parametrize("family", ["lara_mini", *slow("llama", "gemma3")])
def test_a_preempted_prompt_scores_each_token_once(family, cacheable):
    rig, prompt, draw = Rig(family, step_tokens=16), words(70, 2), random.Random(0)
    rig.ask(prompt)  # so there is a hit past the tokens that have been scored
    turn = send(rig, prompt, cacheable=cacheable)
    for _ in range(3):
        rig.step()
        for _ in range(draw.randint(0, 1)):
            rig.step()
        rig.scheduler._preempt(rig.loop.sequences[turn.request], 0.0)
    assert 0 < len(turn.scores) <= 69
    check(rig, turn)
    if cacheable:
        assert turn.computed == len(prompt)
    rig.settle()


@pytest.mark.parametrize("drafter", ["mtp", *slow("ngram", "model")])
def test_a_span_of_one_scored_token_gets_no_drafts(drafter, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    monkeypatch.setattr(batching, "_SCORED_ROWS", 1)
    rig = rig_with(drafter)
    check(rig, send(rig, words(4, 3) * 4, new=8, temperature=0))
    rig.settle()
