"""A field of Chat Completions or Messages is honoured or refused, unless it changes nothing."""

import json

import pytest
import tiny
from dialects import Chat, Messages
from scripted import qwen_reply
from serving import GREEDY, TOOLS, prompt_ids

from warmturn.api.messages import History
from warmturn.api.options import validate
from warmturn.server.dialects.anthropic import Prompt
from warmturn.server.dialects.base import ServedModel

HI = [{"role": "user", "content": "Hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "The file is"}]
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
both_ways = pytest.mark.parametrize("stream", [False, True])
both_apis = pytest.mark.parametrize("dialect", [Chat, Messages])


def named(name, kind="function"):
    return {"type": kind, kind: {"name": name}}


def allowing(mode, *names):
    allowed = {"mode": mode, "tools": [named(name) for name in names]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def edits(*edits):
    return {"context_management": {"edits": list(edits)}}


def tokens(count):
    return {"type": "input_tokens", "value": count}


REFUSED = {
    Chat.path: [
        {"chat_template": "{{ messages }}"},
        {"documents": [{"text": "Tea"}]},
        {"web_search_options": {}},
        {"audio": {"voice": "ash"}},
        {"moderation": {"model": "any"}},
        {"function_call": {"name": "f"}},
        {"add_special_tokens": True},
        {"max_completion_tokens": -2},
        {"prompt_logprobs": 1, "stream": True},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": True, "messages": BEGUN},
        {"response_format": {"type": "json_object"}, "guided_choice": ["a"]},
        {"response_format": {"type": "json_object"}, "guided_json": {}},
        {"tool_choice": allowing("auto", "other"), "tools": TOOLS},
        {"tool_choice": allowing("required"), "tools": TOOLS},
    ],
    Messages.path: [
        {"mcp_servers": [{"type": "url", "name": "a", "url": "u"}]},
        {"container": "container_1"},
        {"compaction": {"type": "summarize"}},
        {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
        {"resumption": {"type": "enabled", "token": "t"}},
        {"output_config": {"task_budget": {"type": "tokens", "total": 9}}},
        {"output_config": {"format": SCHEMA}, "guided_regex": "a"},
        {"tools": [{"type": "browser_toolset_20260801"}]},
        {"n": 2},
        {"prompt_logprobs": 0},
        edits({"type": "not_yet_invented"}),
        edits({"type": "compact_20260112", "trigger": tokens(5)}),
    ],
}
TOLERATED = {
    Chat.path: {
        "user": "ann",
        "metadata": {"a": "b"},
        "store": True,
        "service_tier": "flex",
        "prediction": {"type": "content", "content": "Done"},
        "prompt_cache_retention": "24h",
        "verbosity": "medium",
        "documents": [],
        "thinking_token_budget": -1,
    },
    Messages.path: {
        "metadata": {"user_id": "ann"},
        "speed": "fast",
        "mcp_servers": [],
        "thread": {"type": "create"},
        "resumption": {"type": "enabled"},
        "thinking": {"type": "adaptive"},
        **edits({"type": "clear_thinking_20251015", "keep": "all"}, {"type": "compact_20260112"}),
    },
}


@pytest.mark.parametrize("path", REFUSED)
def test_a_field_that_is_not_served_is_named(live, path):
    for fields in REFUSED[path]:
        response = live.http.post(path, json={"messages": HI, "max_tokens": 1} | fields)
        assert response.status_code == 400, fields
        assert next(iter(fields)) in response.json()["error"]["message"]


@pytest.mark.parametrize("path", TOLERATED)
def test_a_field_that_cannot_change_the_reply_is_tolerated(live, model, script, path):
    assert "Done" in live.http.post(path, json={"messages": HI} | TOLERATED[path]).text
    assert script.check() == prompt_ids(model, HI)


@pytest.mark.parametrize(
    ("fields", "variables", "budget"),
    [
        ({"enable_thinking": False}, {"enable_thinking": False}, None),
        ({"thinking": False}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True}, 9),
        ({"reasoning": {"effort": "low", "max_tokens": 5}}, {"reasoning_effort": "low"}, 5),
    ],
)
def test_chat_takes_other_apis_settings_for_reasoning(fields, variables, budget):
    read = validate(History, {"messages": HI} | fields).conversation()
    assert (read.variables, read.reasoning_budget) == (variables, budget)


def test_chats_fields_reach_the_conversation():
    strict = {"type": "function", "function": {"name": "f", "strict": True}}
    body = {"messages": HI, "tools": [*TOOLS, strict], "tool_choice": allowing("required", "f")}
    read = validate(History, body | {"thinking_token_budget": 0}).conversation()
    assert (read.tool_choice, read.allowed_tools, read.strict_tools) == ("required", {"f"}, {"f"})
    assert read.reasoning_budget == 0 and len(read.tools) == 2 and "strict" not in str(read.tools)


def test_messages_fields_reach_the_conversation():
    results = [{"is_error": True}, {"status": "failed"}, {"status": "running"}, {}]
    blocks = [{"type": "tool_result", "tool_use_id": "a", **result} for result in results]
    later = {"role": "system", "output_config": {"effort": "low"}}
    body = {
        "messages": [{"role": "user", "content": blocks}, later],
        "tools": [{"name": "f", "input_schema": {}, "strict": True, "input_examples": [{"a": 1}]}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "high"},
    }
    read = validate(Prompt, body).conversation(ServedModel(None, ""))
    assert [message.is_error for message in read.messages] == [True, True, False, False]
    assert "still running" in read.messages[2].parts[0]
    assert (read.strict_tools, read.reasoning_budget) == ({"f"}, 1024)
    assert read.variables["reasoning_effort"] == "low"
    assert read.tools[0]["function"]["description"].endswith('{"a": 1}')


@both_apis
def test_a_guide_is_enforced(live, script, dialect):
    script.reply = qwen_reply("Hmm", "maybe")
    assert dialect(live).ask(HI, extra_body={"guided_choice": ["yes"]}).text == "yes"
    assert dialect(live).ask(HI, extra_body={"guided_json": {"const": 7}}).text == "7"


@both_ways
def test_a_reply_goes_on_from_a_prefill(live, script, stream):
    script.reply = " state"
    api = Messages(live)
    reply = api.ask(BEGUN, stream=stream)
    prompt = script.check()
    assert reply.text == " state" and script.seen[-1].text.endswith("The file is")
    assert api.client.messages.count_tokens(model="", messages=BEGUN).input_tokens == len(prompt)
    fields = {"continue_final_message": True, "echo": True}
    assert Chat(live).ask(BEGUN, stream=stream, extra_body=fields).text == "The file is state"
    assert script.check() == prompt


def test_an_empty_prefill_is_none_and_the_generation_prompt_can_be_left_out(live, model, script):
    Messages(live).ask([*HI, {"role": "assistant", "content": ""}])
    assert script.check() == prompt_ids(model, HI)
    Chat(live).ask(HI, extra_body={"add_generation_prompt": False})
    assert script.seen[-1].text.endswith("Hi<|im_end|>\n")


@both_ways
def test_max_tokens_of_zero_warms_the_cache(live, script, write, stream):
    messages = [write.say("user", 60)]
    warmed = Messages(live).ask(messages, stream=stream, max_tokens=0)
    assert (warmed.echo[0]["content"], warmed.ending) == ([], "max_tokens")
    reply = Chat(live).ask(messages, max_completion_tokens=-1)
    assert reply.text == "Done" and reply.cached >= len(script.check()) - 2
    empty = Chat(live).ask(messages, max_tokens=9, max_completion_tokens=0)
    assert (empty.reasoning, empty.ending) == ("", "length")


@both_ways
def test_a_full_context_has_its_own_stop_reason(live, model, stream):
    room = 4096 - len(prompt_ids(model, HI)) - 3
    messages = [{"role": "user", "content": "Hi" + " file" * room}]
    reply = Messages(live).ask(messages, stream=stream, extra_body=GREEDY)
    assert reply.ending == "model_context_window_exceeded"


def test_messages_takes_the_sampling_extensions(live, model, script):
    script.reply = ""
    body = {"messages": HI, "max_tokens": 5}
    assert live.http.post(Messages.path, json=body).json()["stop_reason"] == "end_turn"
    reply = live.http.post(Messages.path, json=body | {"ignore_eos": True}).json()
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 5)


def test_reasoning_can_be_left_out_of_a_chat_reply(live, script):
    reply = Chat(live).ask(HI, extra_body={"include_reasoning": False})
    assert (reply.reasoning, reply.text) == ("", "Done")


def test_a_system_message_can_last_until_the_next_user_message(live, script):
    reminder = {"role": "system", "content": "Mind the kettle.", "clear_at": "next_user_message"}
    first = Messages(live).ask([*HI, reminder])
    assert "kettle" in script.seen[-1].text
    Messages(live).ask([*HI, reminder], then=[*first.echo, *HI])
    assert "kettle" not in script.seen[-1].text


def rounds(write, count):
    messages = [write.say("user")]
    for number in range(count):
        call, result = write.tool_round()
        call["tool_calls"][0]["function"]["arguments"] = json.dumps({"path": f"in{number}"})
        messages += [call, {**result, "content": f"out{number} {write.text(40)}"}]
    return messages


@pytest.mark.parametrize(
    ("settings", "inputs", "outputs"),
    [
        ({}, "0123", "0123"),
        ({"trigger": tokens(100)}, "0123", "123"),
        ({"trigger": tokens(100), "clear_at_least": tokens(1000)}, "0123", "0123"),
        ({"trigger": tokens(100), "exclude_tools": ["read_file"]}, "0123", "0123"),
        ({"trigger": {"type": "tool_uses", "value": 4}}, "0123", "0123"),
        ({"trigger": {"type": "tool_uses", "value": 3}, "clear_tool_inputs": True}, "123", "123"),
        ({"trigger": tokens(1), "keep": {"type": "tool_uses", "value": 1}}, "0123", "3"),
    ],
)
def test_old_tool_results_are_cleared(live, script, write, settings, inputs, outputs):
    api = Messages(live)
    body = {"model": "", "messages": api.body(rounds(write, 4))["messages"]}
    whole = api.client.messages.count_tokens(**body).input_tokens
    body |= edits({"type": "clear_tool_uses_20250919", **settings})
    with api.client.beta.messages.stream(**body, max_tokens=1) as events:
        report = events.get_final_message().context_management
    prompt, length = script.seen[-1].text, len(script.seen[-1].ids)
    assert "".join(digit for digit in "0123" if f"in{digit}" in prompt) == inputs
    assert "".join(digit for digit in "0123" if f"out{digit}" in prompt) == outputs
    assert api.client.beta.messages.count_tokens(**body).input_tokens == length
    applied = report.applied_edits if report else []
    assert sum(edit.cleared_tool_uses for edit in applied) == 4 - len(outputs)
    assert sum(edit.cleared_input_tokens for edit in applied) == whole - length


def test_old_thinking_is_cleared(live, write):
    body = Messages(live).body([*rounds(write, 2), write.say("assistant"), *rounds(write, 2)])
    body |= edits({"type": "clear_thinking_20251015"})
    read = validate(Prompt, body).read(ServedModel(live.service, ""))
    calling = [message for message in read.conversation.messages if message.tool_calls]
    assert [bool(message.reasoning) for message in calling] == [False, False, True, True]
    assert read.applied_edits[0]["cleared_thinking_turns"] == 1


def test_chat_returns_the_prompts_log_probabilities(live, model):
    body = {"messages": HI, "max_tokens": 1, "prompt_logprobs": 1}
    first, *rest = live.http.post(Chat.path, json=body).json()["prompt_logprobs"]
    ids = prompt_ids(model, HI)
    wanted = tiny.oracle(model.hf_model, ids).log_softmax(-1)
    assert first is None
    for position, (token, candidates) in enumerate(zip(ids[1:], rest, strict=True)):
        logprob = wanted[position, token].item()
        assert candidates[str(token)]["logprob"] == pytest.approx(logprob, abs=1e-3)
