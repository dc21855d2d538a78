from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

from warmturn.core.request import Sampling
from warmturn.engine.checks import check_sampling
from warmturn.errors import RequestError, WarmturnError
from warmturn.runner.sampler import Sampler


def sampler(prompt=(0,), **fields):
    return Sampler(Sampling(**fields), np.array(prompt, np.int32), torch.device("cpu"))


def draws(logits, count, **fields):
    chooser = sampler(**fields)
    return [chooser.choose(logits).id for _ in range(count)]


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [hf.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 1.7, "top_k": 6, "top_p": 0.8},
            [hf.TemperatureLogitsWarper(1.7), hf.TopKLogitsWarper(6), hf.TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_draws_follow_the_distribution_of_transformers(fields, warpers):
    logits = torch.randn(10, generator=torch.Generator().manual_seed(0))
    wanted = hf.LogitsProcessorList(warpers)(None, logits[None].clone())[0].softmax(-1)
    counts = Counter(draws(logits, 2000, seed=1, **fields))
    assert set(counts) == set(wanted.nonzero().flatten().tolist())
    assert max(abs(counts[i] / 2000 - wanted[i]) for i in range(10)) < 0.04


def test_top_p_reaches_past_the_shortlist():
    chosen = draws(-torch.arange(2000) * 1e-6, 300, top_p=0.5, seed=0)
    assert 900 < max(chosen) <= 1000


@pytest.mark.parametrize("fields", [{"top_p": 0.6}, {"top_k": 1500}, {"top_k": 1500, "top_p": 0.6}])
def test_a_wide_cut_draws_as_a_stable_sort_would_and_without_one(fields, monkeypatch):
    logits = torch.randint(40, (3000,), generator=torch.Generator().manual_seed(0)) / 32
    weights, ids = (logits - logits.max()).exp().sort(descending=True, stable=True)
    weights = weights[: fields.get("top_k")]
    weights = weights[weights.cumsum(0) - weights < fields.get("top_p", 2) * weights.sum()]
    sums = weights.double().cumsum(0)
    points = sums[-1] * (1 - torch.from_numpy(np.random.default_rng(3).random(50)))
    monkeypatch.setattr(torch.Tensor, "sort", None)
    assert draws(logits, 50, seed=3, **fields) == ids[torch.searchsorted(sums, points)].tolist()


def test_a_seed_fixes_the_draws():
    logits = torch.zeros(1000)
    assert draws(logits, 8, seed=-5) == draws(logits, 8, seed=-5) != draws(logits, 8, seed=5)
    assert draws(logits, 8) != draws(logits, 8)


@pytest.mark.parametrize(
    "fields", [{"temperature": t} for t in (0, 1e-320, 2e-5)] + [{"top_p": 0}, {"top_p": 1e-320}]
)
def test_extreme_settings_choose_the_best(fields):
    assert draws(torch.tensor([1e3, 3e4, -torch.inf]), 5, **fields) == [1] * 5


def test_penalties():
    logits = torch.tensor([3.0, 2.5, 0.2])
    assert draws(logits, 4, temperature=0, presence_penalty=1) == [0, 1, 0, 0]
    assert draws(logits, 4, temperature=0, frequency_penalty=1) == [0, 1, 0, 1]
    assert draws(logits, 3, temperature=0, repetition_penalty=2) == [1, 0, 0]


def test_logprobs_are_the_models_own():
    logits = torch.tensor([3.0, 2.0, 1.0])
    token = sampler(temperature=0.5, logit_bias={2: 100}, logprobs=2).choose(logits)
    wanted = torch.tensor([3.0, 2.0, 1.0]).log_softmax(-1).tolist()
    assert token[:3] == (2, wanted[2], ((0, wanted[0]), (1, wanted[1])))


def test_nan_logits_are_an_error():
    with pytest.raises(WarmturnError, match="not finite"):
        sampler(temperature=0).choose(torch.tensor([0.0, torch.nan]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 1.1),
        ("max_tokens", -2),
        ("min_tokens", -1),
        ("repetition_penalty", 0),
        ("logit_bias", {10: 1}),
        ("logit_bias", {1: 101}),
    ],
)
def test_bad_values_are_named(name, value):
    with pytest.raises(RequestError) as caught:
        check_sampling(Sampling(**{name: value}), 10)
    assert caught.value.param == name


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}, {}])
def test_a_mask_outranks_biases(fields):
    chooser = sampler(logit_bias={11: 100, 9: -100}, **fields)
    for token in range(10):
        only_that_token = (1 << token).to_bytes(2, "little")
        assert chooser.choose(torch.zeros(12), only_that_token).id == token
    with pytest.raises(WarmturnError, match="no next token"):
        chooser.choose(torch.zeros(12), bytes(2))


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 9, "stop_tokens": frozenset({0, 99})},
        {"ignored_end_tokens": frozenset({0})},
    ],
)
def test_an_end_is_put_off_unless_the_grammar_allows_nothing_else(fields, temperature):
    chooser = sampler(temperature=temperature, **fields)
    logits = torch.tensor([50.0, 0, 0, 40])
    assert chooser.choose(logits, bytes([0b0101])).id == 2
    assert chooser.choose(logits, bytes([0b0001])).id == 0
