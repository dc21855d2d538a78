"""What each dialect does through its official SDK."""

import json
import threading

import anthropic
import openai
import pytest
from dialects import DIALECTS, Chat, Messages, Responses
from scripted import qwen_reply
from serving import TOOLS, prompt_ids

from warmturn.api.caller import Caller
from warmturn.api.options import validate
from warmturn.api.tools import MAX_TOOLS
from warmturn.server import handler
from warmturn.server.dialects.anthropic import Prompt
from warmturn.server.dialects.base import ServedModel
from warmturn.server.hints import MAX_SESSION_LENGTH, read_caller

BAD_REQUEST = (openai.BadRequestError, anthropic.BadRequestError)
READS = [("read_file", {"path": "file"}), ("read_file", {"path": "é"})]
HI = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_tool_round_trip(api, script, write, stream):
    messages = [write.say("user")]
    script.reply = qwen_reply("Read both", "Reading", READS)
    first = api.ask(messages, TOOLS, stream)
    assert (first.reasoning, first.text) == ("Read both", "Reading")
    assert [call[1:] for call in first.calls] == READS and first.calls[0][0] != first.calls[1][0]
    assert first.ending == {Chat: "tool_calls", Messages: "tool_use"}.get(type(api), "completed")
    said = script.seen[-1].text + script.reply

    script.reply = qwen_reply("Seen", "Done")
    second = api.ask(messages, TOOLS, stream, [*first.echo, *api.results(first.calls, "state")])
    assert (second.text, second.calls) == ("Done", [])
    assert second.ending == {Chat: "stop", Messages: "end_turn"}.get(type(api), "completed")
    assert script.seen[-1].text.startswith(said)
    assert script.seen[-1].text.count("<tool_response>\nstate") == 2
    assert second.prompt == len(script.check())
    assert second.cached >= len(script.model.tokenizer.encode(said, add_special_tokens=False))


def test_one_history_hits_across_dialects(live, model, script, write):
    parts = [{"type": "text", "text": write.text()} for _ in range(2)]
    messages = [write.say("system"), {"role": "user", "content": parts}, *write.tool_round()]
    wanted = prompt_ids(model, messages, TOOLS)
    hits = []
    for dialect in DIALECTS:
        hits.append(dialect(live).ask(messages, TOOLS).cached)
        assert script.check() == wanted
    assert min(hits[1:]) >= len(wanted) - 2 > hits[0]
    api = Messages(live)
    body = {name: v for name, v in api.body(messages, TOOLS).items() if name != "max_tokens"}
    assert api.client.messages.count_tokens(**body).input_tokens == len(wanted)


def test_a_forced_call_and_a_schema_are_enforced(api, script):
    schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    assert json.loads(api.ask(HI, **api.shape(schema)).text) == {"ok": 1}
    function = {"name": "finish", "description": "End.", "parameters": schema}
    tools = [*TOOLS, {"type": "function", "function": function}]
    assert api.ask(HI, tools, **api.force("finish")).calls[0][1:] == ("finish", {"ok": 1})
    with pytest.raises(BAD_REQUEST, match="not in tools"):
        api.ask(HI, tools, **api.force("other"))


@pytest.mark.slow
def test_silence_is_filled_with_events(api, live, script, monkeypatch):
    """The model is held before its first token, and in the middle of a call."""
    monkeypatch.setattr(handler, "KEEP_ALIVE", 0.01)
    ids = script.model.tokenizer.encode(qwen_reply("A", "Go", READS[:1]), add_special_tokens=False)
    holds = [threading.Event(), threading.Event()]

    def held(_):
        assert holds[0].wait(30)
        yield from ids[:-3]
        holds[1].clear()
        assert holds[1].wait(30)
        yield from ids[-3:]

    script.reply, lines, quiet = held, [], []
    mark = {Chat: '"delta":{}', Messages: '"ping"', Responses: "in_progress"}[type(api)]
    with live.http.stream("POST", api.path, json=api.body(HI, TOOLS) | {"stream": True}) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                lines.append(line)
            if len(lines) > 3 and all(mark in line for line in lines[-3:]):
                quiet.append(any('"o"' in line or 'Go"' in line for line in lines))
                holds[quiet[-1]].set()
    assert set(quiet) == {False, True} and "read_file" in "".join(lines)
    script.reply = qwen_reply("A", "Go", READS)
    monkeypatch.setattr(handler, "KEEP_ALIVE", 0.002)
    assert [call[1:] for call in api.ask(HI, TOOLS, stream=True).calls] == READS


@both_ways
def test_overflow_is_the_error_that_clients_compact_on(api, live, stream):
    messages = [{"role": "user", "content": " file" * 4096}]
    reply = live.http.post(api.path, json=api.body(messages) | {"stream": stream})
    if stream and isinstance(api, Responses):  # Codex compacts only on this event
        assert "response.failed" in reply.text and "context_length_exceeded" in reply.text
        return
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    if isinstance(api, Messages):
        count = live.http.post(f"{api.path}/count_tokens", json=api.body(messages)).json()
        wanted = f"prompt is too long: {count['input_tokens']} tokens > 4095 maximum"
        assert (reply.json()["type"], error["message"]) == ("error", wanted)
    else:
        assert error["code"] == "context_length_exceeded"


def test_input_past_a_limit_is_refused_while_a_stream_goes_on(api, live, script):
    script.reply = "file " * 40
    other = live.client.chat.completions.create(model="", messages=HI, stream=True)
    body = api.body(HI)
    deep = json.loads("[" * 300 + "]" * 300)
    for bad, cause in [
        (api.body(HI, TOOLS * (MAX_TOOLS + 1)), str(MAX_TOOLS)),
        (api.body(HI * 16385), "16384"),
        (body | {"cache_salt": "x" * 257}, "cache_salt"),
        (body | {"metadata": deep}, "recursion limit"),
    ]:
        reply = live.http.post(api.path, json=bad)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert (
        live.http.post(api.path, content=iter([b" " * handler.MAX_BODY, b" "])).status_code == 413
    )
    assert list(other)[-1].choices[0].finish_reason == "stop" and len(script.seen) == 1


@both_ways
def test_messages_endings_and_omitted_thinking(live, script, stream):
    api = Messages(live)
    assert api.ask(HI, stream=stream, max_tokens=1).ending == "max_tokens"
    stopped = api.ask(HI, stream=stream, stop_sequences=["ne"])
    assert (stopped.text, stopped.ending) == ("Do", "stop_sequence")
    api.ask(HI, stream=stream, thinking={"type": "disabled"})
    assert script.seen[-1].text.endswith("</think>\n\n")

    script.reply = qwen_reply("Unseen", "", READS[:1])
    first = api.ask(HI, TOOLS, stream, thinking={"type": "adaptive", "display": "omitted"})
    api.ask(HI, TOOLS, stream, [*first.echo, *api.results(first.calls, "state")])
    assert first.reasoning == "" and "<think>\nUnseen\n</think>" in script.seen[-1].text


@both_ways
def test_responses_custom_namespace_and_hosted_tools(live, script, stream, caplog):
    api, hosted = Responses(live), f"web_search_{stream}"
    group = {"type": "namespace", "name": "files", "description": "On disk."}
    group["tools"] = api.body(HI, TOOLS)["tools"]
    tools = [{"type": "custom", "name": "patch"}, group, {"type": hosted}]
    more = {"extra_body": {"tools": tools}, "include": ["reasoning.encrypted_content"]}
    calls = [("patch", {"input": "a\nb"}), ("files__read_file", {"path": "file"})]
    script.reply = qwen_reply("Plan", "", calls)
    thought, custom, function = api.ask(HI, stream=stream, **more).echo
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert (function.namespace, function.name) == ("files", "read_file")
    said = script.seen[-1].text + script.reply

    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    output = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "ok"}
    cut = api.ask(HI, (), stream, [opaque, custom, function, output], max_output_tokens=1, **more)
    assert script.seen[-1].text.startswith(said) and cut.ending == "incomplete"
    assert caplog.text.count(hosted) == 1 and hosted not in said
    with pytest.raises(openai.BadRequestError, match="no responses are stored"):
        api.ask(HI, stream=stream, previous_response_id="resp_1")


def test_cache_control_marks_messages_and_tools():
    mark = {"cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": "a", **mark}
    body = {
        "system": [{"type": "text", "text": "Be brief.", **mark}],
        "tools": [{"name": "f", "input_schema": {}, **mark}],
        "messages": [*HI, {"role": "user", "content": [result, {"type": "text", "text": "Go"}]}],
    }
    conversation = validate(Prompt, body).conversation(ServedModel(None, ""))
    assert [message.marked for message in conversation.messages] == [True, False, True, False]
    assert conversation.tools_marked and "cache_control" not in str(conversation.tools)


def test_hints_name_the_session():
    key, parent = {"prompt_cache_key": "key"}, {"x-claude-code-session-id": "main"}
    assert read_caller("t", {}, key) == Caller("t", "key")
    assert read_caller("t", parent, key) == Caller("t", "main")
    assert read_caller("t", parent | {"x-claude-code-agent-id": "a"}, {}) == Caller("t", "a", True)
    long = {read_caller("", {"x-session-id": "x" * 999 + end}, {}).session for end in "ab"}
    assert [len(session) for session in long] == [MAX_SESSION_LENGTH] * 2
