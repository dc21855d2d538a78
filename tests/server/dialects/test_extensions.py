"""The fields that vLLM and llama.cpp add to a conversation mean the same in every API."""

import pytest
from scripted import qwen_reply

from warmturn.api.extensions import REASONING_BUDGETS

HI = [{"role": "user", "content": "Hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "The file is"}]
HISTORY_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
}
each_api = pytest.mark.parametrize("path", HISTORY_FIELDS)


def post(live, path, messages=HI, **fields):
    return live.http.post(path, json={HISTORY_FIELDS[path]: messages, "max_tokens": 20} | fields)


@each_api
@pytest.mark.parametrize("name", REASONING_BUDGETS)
def test_a_budget_ends_the_reasoning(live, script, path, name):
    script.reply = qwen_reply("file test value error line cache", "Done")
    response = post(live, path, **{name: 2})
    assert '"file test"' in response.text


@each_api
def test_they_say_where_the_reply_begins(live, script, path):
    post(live, path, BEGUN, continue_final_message=True)
    assert script.seen[-1].text.endswith("The file is")
    for fields in ({"continue_final_message": False}, {"add_generation_prompt": True}):
        post(live, path, BEGUN, **fields)
        assert script.seen[-1].text.endswith("is<|im_end|>\n<|im_start|>assistant\n<think>\n")
    post(live, path, add_generation_prompt=False)
    assert script.seen[-1].text.endswith("Hi<|im_end|>\n")


@each_api
def test_what_is_not_served_is_named(live, path):
    refused = [
        {"continue_final_message": True},
        {"chat_template": "{{ messages }}"},
        {"documents": [{"text": "Tea"}]},
        {"min_tokens": 10**9, "max_tokens": -1},
    ]
    if path == "/v1/chat/completions":
        refused += [{"reasoning_format": "none"}, {"separate_reasoning": False}]
    else:
        refused.append({"response_format": {"type": "json_object"}})
    for fields in refused:
        response = post(live, path, **fields)
        assert response.status_code == 400, fields
        assert next(iter(fields)) in response.json()["error"]["message"]
    harmless = {"response_format": {"type": "text"}, "reasoning_format": "auto", "documents": []}
    assert post(live, path, **harmless).status_code == 200
