"""Each sampling field of vLLM and llama.cpp that could change a reply is honoured or refused."""

import pytest
from serving import GREEDY

BODIES = {
    "/v1/completions": {"prompt": "file test"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "file test"}]},
}
REFUSED = {
    "allowed_token_ids": [5],
    "bad_words": ["file"],
    "best_of": 3,
    "dry_multiplier": 0.8,
    "dynatemp_range": 0.5,
    "logprob_token_ids": [5],
    "lora": [{"id": 0, "scale": 1}],
    "mirostat": 2,
    "n_predict": 7,  # beside another max_tokens
    "n_probs": 2,
    "repeat_last_n": 64,  # beside a penalty
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "samplers": ["top_k"],
    "top_n_sigma": 1,
    "truncate_prompt_tokens": 2,
    "typical_p": 0.9,
    "use_beam_search": True,
    "xtc_probability": 0.5,
}
HARMLESS = {
    "bad_words": [],
    "best_of": 1,
    "cache_prompt": True,
    "dry_base": 1.75,
    "dry_multiplier": 0.0,
    "echo": False,
    "length_penalty": 2,
    "mirostat": 0,
    "mirostat_tau": 5,
    "n_predict": 3,
    "priority": 0,
    "repeat_last_n": 64,
    "repeat_penalty": 1.0,
    "top_n_sigma": -1,
    "truncate_prompt_tokens": None,
    "typical_p": 1.0,
    "use_beam_search": False,
    "user": "someone",
    "xtc_threshold": 0.1,
}


def post(live, path="/v1/completions", **fields):
    return live.http.post(path, json=BODIES[path] | fields)


@pytest.mark.parametrize("path", BODIES)
def test_a_field_that_is_not_implemented_is_refused_by_name(live, path):
    for name, value in REFUSED.items():
        response = post(live, path, max_tokens=3, repetition_penalty=1.1, **{name: value})
        assert response.status_code == 400, name
        error = response.json()["error"]
        assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_change_nothing_are_tolerated(live, path):
    plain = post(live, path, max_tokens=3, **GREEDY).json()
    assert (
        post(live, path, max_tokens=3, **GREEDY, **HARMLESS).json()["choices"] == plain["choices"]
    )


def test_llama_cpps_names_do_what_ours_do(live):
    plain = post(live, max_tokens=20, n=2, **GREEDY).json()
    ours = post(live, max_tokens=20, n=2, repetition_penalty=0.1, **GREEDY).json()
    theirs = post(live, n_predict=20, n_cmpl=2, repeat_penalty=0.1, **GREEDY).json()
    assert theirs["choices"] == ours["choices"] != plain["choices"]


def test_a_seed_of_minus_one_is_random(live):
    fields = {"seed": -1, "temperature": 100, "ignore_eos": True}
    assert post(live, **fields).json()["choices"] != post(live, **fields).json()["choices"]


def test_add_special_tokens(live, model):
    for add in (True, False):
        usage = post(live, max_tokens=0, add_special_tokens=add).json()["usage"]
        wanted = model.tokenizer.encode("file test", add_special_tokens=add)
        assert usage["prompt_tokens"] == len(wanted)
    chat = "/v1/chat/completions"
    assert post(live, chat, max_tokens=0, add_special_tokens=False).status_code == 200
    assert (
        post(live, chat, add_special_tokens=True).json()["error"]["param"] == "add_special_tokens"
    )


ONE = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1}


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["[1]"]},
        {"guided_regex": r"\[1\]", "min_tokens": 12},
        {"guided_regex": r"\[1\]", "ignore_eos": True},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": ONE}}},
    ],
)
def test_a_raw_completion_follows_its_guide(live, fields):
    for choice in post(live, n=2, **fields).json()["choices"]:
        assert (choice["text"], choice["finish_reason"]) == ("[1]", "stop")


def test_a_guide_and_a_response_format_are_refused_together(live):
    response = post(live, guided_regex="a", response_format={"type": "json_object"})
    assert response.json()["error"]["param"] == "response_format"
