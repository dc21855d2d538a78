"""The fields that say how long a reply is, and which tokens end it."""

import pytest
from scripted import scripted
from serving import END, GREEDY, greedy

from warmturn import LLM

WANTS_TO_END = {"temperature": 0, "logit_bias": {str(END): 100}}


def complete(live, prompt, **fields):
    response = live.http.post("/v1/completions", json={"prompt": prompt, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def ending(reply):
    return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({}, ("stop", 1)),
        ({"ignore_eos": True}, ("length", 9)),
        ({"min_tokens": 4}, ("stop", 5)),
        ({"min_tokens": 9}, ("length", 9)),
        ({"ignore_eos": True, "stop_token_ids": [END]}, ("stop", 1)),
    ],
)
def test_a_model_that_wants_to_end(live, fields, wanted):
    assert ending(complete(live, [20, 21], max_tokens=9, **WANTS_TO_END, **fields)) == wanted


def test_stop_token_ids_end_a_reply_once_it_has_min_tokens(live, model):
    fields = {"temperature": 0, "stop_token_ids": [302], "max_tokens": 9}
    with scripted(model, [300, 301, 302, 303, 302, 304]):
        stopped = complete(live, [20, 21], **fields)
        held_off = complete(live, [20, 21], min_tokens=3, **fields)
    assert ending(stopped) == ("stop", 3)
    assert stopped["choices"][0]["text"] == model.tokenizer.decode([300, 301])
    assert ending(held_off) == ("stop", 5)


def test_more_min_tokens_than_max_tokens_are_refused(live):
    response = live.http.post("/v1/completions", json={"prompt": "a", "min_tokens": 17})
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "min_tokens"


@pytest.mark.parametrize("n", [1, 2])
def test_no_tokens_warms_the_cache(live, model, write, n):
    prompt = model.tokenizer.encode(write.text(40))
    warmed = complete(live, prompt, max_tokens=0, n=n)
    assert ending(warmed) == ("length", 0)
    assert [choice["text"] for choice in warmed["choices"]] == [""] * n
    for later, hit in ((prompt, len(prompt) - 1), ([*prompt, 20, 21], len(prompt))):
        reply = complete(live, later, max_tokens=2, logprobs=0, **GREEDY)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == hit
        wanted = greedy(model, later, 2)[1]
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=1e-4)


def test_a_reply_says_whether_the_context_or_max_tokens_ended_it(model):
    settings = {"dtype": "float32", "device_cache": "16MiB", "disk_cache": 0, "max_context": 12}
    with LLM(model.folder, **settings) as llm:
        for max_tokens, tokens, context_full in [
            (0, 0, False),
            (7, 7, False),
            (8, 8, False),
            (9, 8, True),
            (-1, 8, True),
            (None, 8, True),
        ]:
            result = llm.complete([20, 21, 22, 23], max_tokens=max_tokens, ignore_eos=True)
            assert result.usage.completion_tokens == tokens
            assert result.choices[0].finish_reason == "length"
            assert result.choices[0].context_full is context_full
