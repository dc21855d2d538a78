"""The Responses API's tools: those that the client runs, deferred ones, and streamed calls."""

import json
import random

import httpx
import openai
import pytest
from dialects import Responses
from scripted import qwen_reply
from serving import LOOPBACK

from warmturn.api.results import Chunk, PartialCall, ToolCall, Usage
from warmturn.errors import RequestError
from warmturn.server.dialects import responses
from warmturn.server.dialects.base import ServedModel
from warmturn.server.dialects.responses.custom_tools import InputDecoder

both_ways = pytest.mark.parametrize("stream", [False, True])
BUILT_IN = [{"type": "shell"}, {"type": "local_shell"}, {"type": "apply_patch"}]
SEARCH = {"type": "tool_search", "execution": "client"}
HI = [{"role": "user", "content": "Hi"}]


def function(name, **more):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "name": name, "parameters": schema, **more}


def ask(live, items, tools, stream=False, **fields):
    return Responses(live).ask(HI, (), stream, items, extra_body={"tools": tools, **fields})


def conversation(items=(), **fields):
    body = {"input": [*HI, *items], **fields}
    return responses.Responses(ServedModel(None, ""), body)._conversation


def said(script):
    """The last prompt and its reply."""
    return script.seen[-1].text + script.reply


def assert_continues(script, reply, earlier):
    assert script.seen[-1].text.startswith(earlier) and reply.prompt == len(script.check())
    assert reply.cached >= len(script.model.tokenizer.encode(earlier, add_special_tokens=False))


def output_of(call):
    if call.type == "local_shell_call":
        return {"type": "local_shell_call_output", "id": call.id, "output": "state"}
    output = {"type": f"{call.type}_output", "call_id": call.call_id}
    if call.type == "apply_patch_call":
        return output | {"status": "failed", "output": "state"}
    ran = {"stdout": "state\n", "stderr": "bad", "outcome": {"type": "exit", "exit_code": 3}}
    return output | {"output": [ran, {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}}]}


@both_ways
@pytest.mark.slow
def test_tools_that_the_client_runs_are_called_in_their_own_form(live, script, write, stream):
    calls = [
        ("shell", {"commands": '["ls", "pwd"]', "timeout_ms": 5, "max_output_length": 9}),
        ("shell", {"timeout_ms": 5, "commands": '["ls"]'}),
        ("local_shell", {"command": '["ls"]'}),
        ("local_shell", {"command": '["ls"]', "env": "{}"}),
        ("apply_patch", {"path": "a", "operation": "update_file", "diff": "@@\n-a\n+b"}),
        ("apply_patch", {"operation": "delete_file", "path": "a"}),
    ]
    history = [write.say("user")]
    script.reply = qwen_reply("Plan", "", calls)
    thought, *items = ask(live, history, BUILT_IN, stream).echo
    assert [item.type for item in items] == [f"{name}_call" for name, _ in calls]
    assert items[0].action.to_dict() == {
        "commands": ["ls", "pwd"],
        "timeout_ms": 5,
        "max_output_length": 9,
    }
    assert items[2].action.to_dict() == {"type": "exec", "command": ["ls"], "env": {}}
    assert items[4].operation.to_dict() == {
        "type": "update_file",
        "path": "a",
        "diff": "@@\n-a\n+b",
    }
    earlier = said(script)

    # The SDK sends the fields in an order of its own. A dump of an item also has nulls.
    echo = items if stream else [item.model_dump() for item in items]
    script.reply = qwen_reply("Seen", "Done")
    reply = ask(live, [*history, thought, *echo, *map(output_of, items)], BUILT_IN, stream)
    assert_continues(script, reply, earlier)
    assert "state\n[stderr]\nbad\n[exit code 3]\n\n[timeout]" in script.seen[-1].text
    results = conversation([*(item.to_dict() for item in items), *map(output_of, items)]).messages
    assert [(result.tool_call_id, result.is_error) for result in results[2:]] == [
        (item.call_id, item.type == "apply_patch_call") for item in items
    ]


@pytest.mark.parametrize(
    "call",
    [
        ("shell", {"commands": '["rm *"]', "cwd": "build"}),
        ("shell", {"timeout_ms": 5}),
        ("apply_patch", {"operation": "create_file", "path": "a"}),
    ],
)
def test_a_call_that_its_own_item_cannot_hold_is_a_function_call(live, script, call):
    script.reply = qwen_reply("Plan", "", [call])
    item = ask(live, [], BUILT_IN).echo[-1]
    assert (item.type, item.name) == ("function_call", call[0])
    assert list(json.loads(item.arguments)) == list(call[1])


def test_max_tool_calls_limits_the_built_in_tools(live, script):
    shell = ("shell", {"commands": '["ls"]'})
    script.reply = qwen_reply("Plan", "", [shell, shell, ("read", {"path": "a"})])
    items = ask(live, [], [*BUILT_IN, function("read")], max_tool_calls=1).echo
    assert [item.type for item in items] == ["reasoning", "shell_call", "function_call"]


def test_a_shell_shows_its_skills_and_a_hosted_one_is_skipped():
    skill = {"name": "csv", "description": "Sums columns.", "path": "skills/csv"}
    local = {"type": "shell", "environment": {"type": "local", "skills": [skill]}}
    assert "- csv (skills/csv): Sums columns." in str(conversation(tools=[local]).tools)
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    for_programs = function("read", allowed_callers=["programmatic"])
    assert conversation(tools=[hosted, for_programs]).tools == ()


def test_a_built_in_tool_can_be_required(live, script):
    script.reply = qwen_reply("Plan", "", [("shell", {"commands": '["ls"]'})])
    assert ask(live, [], BUILT_IN, tool_choice={"type": "shell"}).echo[-1].action.commands == ["ls"]
    for tool in [*BUILT_IN, SEARCH]:
        forced = conversation(tools=[*BUILT_IN, SEARCH], tool_choice={"type": tool["type"]})
        assert (forced.tool_choice, forced.required_tool) == ("required", tool["type"])


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"type": "shell"}, "not in tools"),
        ({"type": "web_search"}, "hosted"),
        ({"type": "function", "name": "later"}, "deferred"),
        ({"type": "allowed_tools", "mode": "auto", "tools": [function("x")]}, "not in tools"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "mcp"}]}, "no tool"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(live, choice, cause):
    tools = [function("read"), function("later", defer_loading=True), {"type": "web_search"}]
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(live, [], tools, tool_choice=choice)


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(live, script, write):
    group = {"type": "namespace", "name": "files", "tools": [function("a"), function("b")]}
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [function("read"), function("end", parameters=closed), group, *BUILT_IN]
    history = [write.say("user")]
    ask(live, history, tools)
    prompt = script.seen[-1].ids

    script.reply = qwen_reply("Plan", "", [("read", {"path": "a"})])
    choice = {"type": "allowed_tools", "mode": "required", "tools": [function("end")]}
    reply = ask(live, history, tools, tool_choice=choice, parallel_tool_calls=False)
    assert [name for _, name, _ in reply.calls] == ["end"]
    assert script.check() == prompt and reply.cached >= len(prompt) - 2
    optional = ask(live, history, tools, tool_choice=choice | {"mode": "auto"})
    assert "read" not in [name for _, name, _ in optional.calls]
    choice["tools"] = [{"type": "namespace", "name": "files"}, {"type": "shell"}, {"type": "mcp"}]
    allowed = conversation(tools=tools, tool_choice=choice).allowed_tools
    assert allowed == {"files__a", "files__b", "shell"}


def test_strict_tools_and_a_custom_tools_regex_are_enforced(live, script):
    schema = {"type": "object", "properties": {"path": {"enum": ["a"]}}, "required": ["path"]}
    strict = function("read", strict=True, parameters=schema | {"additionalProperties": False})
    script.reply = qwen_reply("Plan", "", [("read", {"path": "b"})])
    assert ask(live, [], [strict], parallel_tool_calls=False).calls[0][2] == {"path": "a"}
    grammar = {"type": "grammar", "syntax": "regex", "definition": "^yes|no$"}
    custom = {"type": "custom", "name": "vote", "format": grammar}
    for written, wanted in [("no", {"no"}), ("nor", {"no"}), ("maybe", {"yes", "no"})]:
        script.reply = qwen_reply("Plan", "", [("vote", {"input": written})])
        assert ask(live, [], [custom], parallel_tool_calls=False).echo[-1].input in wanted


@both_ways
def test_a_tool_that_a_search_finds_is_shown_there_and_the_history_hits(
    live, script, write, stream
):
    history, tools = [write.say("user")], [function("read"), SEARCH]
    script.reply = qwen_reply("Look", "", [("tool_search", {"query": "calendar"})])
    thought, search = ask(live, history, tools, stream).echo
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"query": "calendar"}
    earlier = said(script)

    members = [function("book", defer_loading=True, description="Books a room.")]
    found = {"type": "namespace", "name": "calendar", "description": "Dates.", "tools": members}
    output = {"type": "tool_search_output", "call_id": search.call_id, "tools": [found]}
    history += [thought, search, output | {"execution": "client"}]
    script.reply = qwen_reply("Book", "", [("calendar__book", {"path": "a"})])
    reply = ask(live, history, [*tools, found], stream)
    assert_continues(script, reply, earlier)
    assert script.seen[-1].text.removeprefix(earlier).count("Books a room.") == 1
    assert (reply.echo[-1].namespace, reply.echo[-1].name) == ("calendar", "book")


def test_additional_tools_are_shown_where_they_come(live, script, write):
    history, tools = [write.say("user")], [function("read")]
    script.reply = qwen_reply("Read", "", [("read", {"path": "a"})])
    first = ask(live, history, tools)
    earlier = said(script)
    added = {"type": "additional_tools", "role": "developer", "tools": [*tools, *BUILT_IN[:1]]}
    history += [*first.echo, *Responses(live).results(first.calls, "state"), added]
    script.reply = qwen_reply("List", "", [("shell", {"commands": '["ls"]'})])
    reply = ask(live, history, tools)
    assert_continues(script, reply, earlier)
    assert script.seen[-1].text.count('"read"') == 1 and "max_output_length" in script.seen[-1].text
    assert reply.echo[-1].type == "shell_call"

    ask(live, [], added["tools"])
    live.client.responses.create(model="", input=[added, *HI])
    assert script.seen[-1].ids == script.seen[-2].ids


def test_deferred_tools_are_shown_at_once_if_the_search_is_hosted():
    tools = [function("later", defer_loading=True)]
    assert conversation(tools=[*tools, SEARCH]).all_tools[-1]["function"]["name"] == "tool_search"
    search = {"type": "tool_search_call", "execution": "server", "arguments": {"paths": ["later"]}}
    output = {"type": "tool_search_output", "execution": "server", "tools": tools}
    hosted = conversation([search, output], tools=[*tools, {"type": "tool_search"}])
    assert [tool["function"]["name"] for tool in hosted.all_tools] == ["later"] and hosted.tools


def test_a_configuration_update_is_followed():
    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    def callable_after(*items):
        changed = conversation(items, tools=[function("a"), function("b")])
        assert len(changed.tools) == 2
        names = {tool["function"]["name"] for tool in changed.all_tools}
        return set() if changed.tool_choice == "none" else changed.allowed_tools or names

    removal = update(remove=[function("a")], add=[{"definition": function("c")}])
    assert callable_after(removal) == {"b", "c"}
    assert callable_after(removal, update(add=[{"reference": function("a")}])) == {"a", "b", "c"}
    assert callable_after(update(replace=[{"reference": function("b")}])) == {"b"}
    assert callable_after(update(replace=[])) == set()
    settings = update() | {"reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}}
    request = {"reasoning": {"effort": "high"}, "text": {"format": {"type": "json_object"}}}
    changed = conversation([settings], **request)
    assert (changed.variables["reasoning_effort"], changed.response_schema) == ("low", None)


def test_deferred_tools_and_updates_are_limited():
    members = [function(f"f{number}", defer_loading=True) for number in range(1500)]
    groups = [{"type": "namespace", "name": name, "tools": members} for name in "ab"]
    with pytest.raises(RequestError, match="at most 2048 tools"):
        conversation(tools=groups)
    with pytest.raises(RequestError, match="at most 1024 items"):
        conversation([{"type": "configuration_update", "tools": {"add": []}}] * 1025)


WRITE_TOOLS = [function("write"), {"type": "custom", "name": "patch"}, *BUILT_IN]


def through_the_sdk(chunks, finish_reason="stop"):
    """Return the events that the SDK's stream helper makes of some chunks."""
    body = {"input": "Hi", "tools": WRITE_TOOLS, "stream": True}
    translator = responses.Responses(ServedModel(None, ""), body)
    texts = list(translator.opening_events())
    for chunk in [*chunks, Chunk(0, "", finish_reason=finish_reason, usage=Usage(1, 0, 1))]:
        texts += [translator.keep_alive_event(), *translator.chunk_events(chunk)]
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text="".join(texts)))
    http = httpx.Client(transport=transport, **LOOPBACK)
    client = openai.OpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)
    with client.responses.stream(model="", input="Hi", tools=WRITE_TOOLS) as stream:
        return list(stream)


def pieces_of(call, ends):
    pieces = [call.arguments[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return [Chunk(0, "", partial_call=PartialCall(call.id, call.name, piece)) for piece in pieces]


def deltas_of(events, index):
    return [e.delta for e in events if e.type.endswith(".delta") and e.output_index == index]


def test_arguments_are_streamed_as_they_are_written():
    text = 'a "line"\né 😀 \\ ' * 3
    write = ToolCall("1", "write", json.dumps({"path": text}))
    patch = ToolCall("2", "patch", json.dumps({"input": text}))
    shell = ToolCall("3", "shell", json.dumps({"commands": [text]}))
    chunks = [Chunk(0, "Go")]
    for call in (write, patch, shell):
        chunks += [*pieces_of(call, [20, 33, 50]), Chunk(0, "", tool_calls=(call,))]
    events = through_the_sdk(chunks)
    output = events[-1].response.output
    assert (output[1].arguments, output[2].input) == (write.arguments, text)
    assert output[3].action.commands == [text] and not deltas_of(events, 3)
    for index, whole in ((1, write.arguments), (2, text)):
        assert len(deltas_of(events, index)) == 4 and "".join(deltas_of(events, index)) == whole
    done = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
    assert [item["id"] for item in done] == [item.id for item in output]
    assert done[1]["arguments"] == write.arguments and done[2]["input"] == text


@pytest.mark.parametrize(("name", "key"), [("write", "path"), ("patch", "input")])
def test_a_call_that_the_model_abandons_is_never_done(name, key):
    abandoned = pieces_of(ToolCall("1", name, json.dumps({key: "abcdefgh"})), [5, 15])
    whole = ToolCall("2", "write", '{"path": "a"}')
    for after, reason, types in [
        ([], "length", []),
        ([], "stop", []),
        ([Chunk(0, "Oops")], "stop", ["message"]),
        ([*pieces_of(whole, [4]), Chunk(0, "", tool_calls=(whole,))], "stop", ["function_call"]),
    ]:
        events = through_the_sdk([*abandoned, *after], reason)
        first, *rest = events[-1].response.output
        assert first.status == "incomplete" and getattr(first, "input", "") == ""
        done = [event for event in events if event.type.endswith(".done")]
        assert {event.output_index for event in done} <= {1}
        assert [event.item.type for event in done if "output_item" in event.type] == types
        # Sent back, it is left out.
        echoed = conversation([item.to_dict() for item in (first, *rest)])
        calls = [call.id for message in echoed.messages for call in message.tool_calls]
        assert "1" not in calls and "did not finish" in echoed.adaptations[0]


def test_a_custom_tools_input_is_decoded_wherever_it_is_cut():
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices('au"\\\n\0é😀d8 ', k=draw.randrange(30)))
        arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=draw.random() < 0.5)
        cuts = sorted(draw.sample(range(len(arguments)), 8))
        decoder = InputDecoder()
        pieces = [
            decoder.push(arguments[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
        ]
        assert "".join(pieces) == text


@pytest.mark.parametrize(("name", "key"), [("write", "path"), ("patch", "input")])
@pytest.mark.slow
def test_a_long_call_is_streamed_and_then_hits(live, script, write, name, key):
    history, text = [write.say("user")], write.text(300)
    script.reply = qwen_reply("Plan", "", [(name, {key: text})])
    with live.client.responses.stream(model="", input=[*HI, *history], tools=WRITE_TOOLS) as stream:
        events = list(stream)
    thought, call = events[-1].response.output
    deltas = deltas_of(events, 1)
    whole = call.input if name == "patch" else call.arguments
    assert len(deltas) > 10 and "".join(deltas) == whole and text in whole
    earlier = said(script)
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "state"}
    assert_continues(script, ask(live, [*history, thought, call, result], WRITE_TOOLS), earlier)
