"""`prompt_logprobs`, and `echo` with `logprobs`, against transformers."""

import json

import pytest
import tiny
from serving import END, GREEDY, prompt_ids

from warmturn import LLM, RequestError
from warmturn.api import prompt_logprobs

RAW = "/v1/completions"


def oracle(model, ids):
    """Return the log probabilities after each token, and those of the tokens that follow."""
    rows = tiny.oracle(model.hf_model, ids).log_softmax(-1)
    return rows, [row[token].item() for row, token in zip(rows, ids[1:], strict=False)]


def choices_of(live, stream, **fields):
    """Return a response's choices. A stream's are joined."""
    response = live.http.post(RAW, json={"stream": stream, **fields})
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()["choices"]
    choices = {}
    for line in response.text.split("\n\n")[:-2]:
        [piece] = json.loads(line.removeprefix("data: "))["choices"]
        choice = choices.setdefault(piece["index"], piece)
        if choice is not piece:
            assert "prompt_logprobs" not in piece
            choice["text"] += piece["text"]
            for name, values in (piece["logprobs"] or {}).items():
                choice["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_every_choice_its_prompts_logprobs(live, model, write, stream, max_tokens):
    texts = [write.text(150) + " é€", write.text(3), ""]
    fields = {"prompt": texts, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "n": 2}
    for _ in ("cold", "cached"):
        choices = choices_of(live, stream, **fields, **GREEDY)
        assert len(choices) == 6
        for index, choice in enumerate(choices):
            text, logprobs = texts[index // 2], choice["logprobs"]
            ids = model.tokenizer.encode(text)
            rows, wanted = oracle(model, ids)
            assert choice["text"].startswith(text) and "prompt_logprobs" not in choice
            assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
            assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
            assert logprobs["token_logprobs"][1 : len(ids)] == pytest.approx(wanted, abs=1e-4)
            best = [max(top.values()) for top in logprobs["top_logprobs"][1 : len(ids)]]
            assert best == pytest.approx(rows[:-1].max(-1).values.tolist(), abs=1e-4)
            assert logprobs["tokens"][0] == "<s>"
            for name, offset in zip(
                logprobs["tokens"][1 : len(ids)], logprobs["text_offset"][1:], strict=False
            ):
                assert name.startswith("bytes:") or text.startswith(name, offset)


def test_an_end_token_has_an_entry_after_an_echoed_prompt(live, model):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {END: 100}}
    [choice] = choices_of(live, False, prompt=[20, 21, 22], **fields)
    _, wanted = oracle(model, [20, 21, 22, END])
    assert choice["finish_reason"] == "stop"
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-4)


def check_vllm_form(entries, model, ids):
    rows, wanted = oracle(model, ids)
    assert entries[0] is None
    for entry, token, logprob, row in zip(entries[1:], ids[1:], wanted, rows[:-1], strict=True):
        best = int(row.argmax())
        assert list(entry) == list(dict.fromkeys([str(token), str(best)]))
        assert entry[str(best)]["rank"] == 1
        assert entry[str(token)]["logprob"] == pytest.approx(logprob, abs=1e-4)
        assert abs(entry[str(token)]["rank"] - 1 - (row > logprob).sum()) <= 1
        assert entry[str(token)]["decoded_token"] == model.tokenizer.decode([token])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [{}, {"echo": True, "logprobs": 3}])
def test_prompt_logprobs_have_vllms_form(live, model, write, stream, more):
    ids = model.tokenizer.encode(write.text(9))
    for choice in choices_of(live, stream, prompt=ids, prompt_logprobs=1, n=2, **more):
        check_vllm_form(choice["prompt_logprobs"], model, ids)


def test_too_many_are_refused_at_once(live, monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "MAX_PROMPT_LOGPROBS", 24)
    fields = {"prompt": [20, 21, 22], "max_tokens": 0, "n": 2}
    assert live.http.post(RAW, json=fields | {"prompt_logprobs": 3}).status_code == 200
    for too_many in (4, 21, -1):
        response = live.http.post(RAW, json=fields | {"prompt_logprobs": too_many})
        assert response.status_code == 400
        assert response.json()["error"]["param"] == "prompt_logprobs"
    assert live.http.post(RAW, json={"prompt": [[]], "prompt_logprobs": 0}).status_code == 400


def test_the_python_api_scores_a_conversation(model, write):
    messages = [write.say("user")]
    ids = prompt_ids(model, messages)
    with LLM(model.folder, dtype="float32", device_cache="16MiB", disk_cache=0) as llm:
        [choice] = llm.chat(messages, max_tokens=0, prompt_logprobs=0).choices
        with pytest.raises(RequestError, match="bad_words is not supported"):
            llm.complete("file", bad_words=["test"])
    assert [token.id for token in choice.prompt_logprobs] == ids
    logprobs = [token.logprob for token in choice.prompt_logprobs]
    assert logprobs == pytest.approx([None, *oracle(model, ids)[1]], abs=1e-4)
