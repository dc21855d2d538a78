"""Tools that are not plain functions: Anthropic's own, deferred ones, and Chat's custom ones."""

import anthropic
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from dialects import Chat, Messages
from pydantic import TypeAdapter
from scripted import qwen_reply

from warmturn.api.options import validate
from warmturn.api.tools import MAX_TOOLS
from warmturn.errors import RequestError
from warmturn.server.dialects.anthropic import Prompt
from warmturn.server.dialects.base import ServedModel

HI = [{"role": "user", "content": "Hi"}]
EDITOR = "str_replace_based_edit_tool"


def tool(name, **more):
    schema = {"type": "object", "properties": {"cups": {"type": "integer"}}}
    return {"name": name, "description": f"About {name}.", "input_schema": schema, **more}


SEARCH, BOIL, POUR = (
    tool("search"),
    tool("boil", defer_loading=True),
    tool("pour", defer_loading=True),
)


def ask(live, messages, tools, **more):
    client = Messages(live).client
    return client.beta.messages.create(
        model="", max_tokens=500, messages=messages, tools=tools, **more
    )


def echo(reply, result):
    """The reply, and a result for its call."""
    block = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": result}
    return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [block]}]


def read(messages, tools, **more):
    body = {"messages": messages, "tools": tools, **more}
    return validate(Prompt, body).conversation(ServedModel(None, ""))


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def change(kind, name):
    block = {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}
    return {"role": "system", "content": [block]}


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "123"}),
        ("bash_20241022", "bash", {"restart": True}),
        ("text_editor_20250728", EDITOR, {"command": "view", "path": "a", "view_range": [1, -1]}),
        ("memory_20250818", "memory", {"command": "insert", "insert_line": 0, "insert_text": "7"}),
        ("computer_20250124", "computer", {"action": "left_click", "coordinate": [1, 2]}),
        ("wait_20261101", "wait", {"timeout_seconds": 5}),
    ],
)
def test_anthropics_tools_are_shown_and_called(live, script, kind, name, arguments):
    script.reply = qwen_reply("Hmm", "", [(name, arguments)])
    reply = ask(live, HI, [{"type": kind, "name": name}])
    assert all(f'"{parameter}"' in script.seen[-1].text for parameter in arguments)
    call = reply.content[-1]
    assert (reply.stop_reason, call.name, call.input) == ("tool_use", name, arguments)


def properties(kind):
    (definition,) = read(HI, [{"type": kind, "name": "any"}]).tools
    return definition["function"]["parameters"]["properties"]


@pytest.mark.parametrize(
    ("version", "undoes", "has_insert_text"),
    [("20241022", 1, 0), ("20250124", 1, 0), ("20250429", 0, 0), ("20250728", 0, 1)],
)
def test_each_text_editor_has_its_own_commands(version, undoes, has_insert_text):
    shown = properties(f"text_editor_{version}")
    assert ("undo_edit" in shown["command"]["enum"]) == undoes
    assert ("insert_text" in shown) == has_insert_text


def test_the_memory_has_the_commands_that_the_sdk_runs():
    commands = TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    shown = properties("memory_20250818")
    assert set(shown) == {name for command in commands for name in command["properties"]}
    assert set(shown["command"]["enum"]) == {c["properties"]["command"]["const"] for c in commands}


def test_tools_that_only_anthropics_servers_run_or_call_are_left_out():
    hosted = {"type": "code_execution_20250825", "name": "code_execution"}
    indirect = tool("boil", allowed_callers=["code_execution_20250825"])
    assert names(read(HI, [hosted, indirect, SEARCH]).all_tools) == ["search"]


@pytest.mark.parametrize("declared_at_first", [[], [BOIL, POUR]])
def test_a_tool_is_shown_where_it_is_loaded_and_history_hits(
    live, script, write, declared_at_first
):
    messages = [write.say("user")]
    script.reply = qwen_reply("Hmm", "", [("search", {})])
    first = ask(live, messages, [SEARCH, *declared_at_first])
    before = script.check()
    assert "About boil" not in script.seen[-1].text

    messages += echo(first, [{"type": "tool_reference", "tool_name": "boil"}])
    script.reply = qwen_reply("Hmm", "", [("boil", {"cups": 2})])
    second = ask(live, messages, [BOIL, POUR, SEARCH])
    assert script.check()[: len(before)] == before
    assert second.usage.cache_read_input_tokens >= len(before)
    assert "About boil" in script.seen[-1].text and "About pour" not in script.seen[-1].text
    assert (second.content[-1].name, second.content[-1].input) == ("boil", {"cups": 2})


def test_a_deferred_tool_that_is_forced_keeps_its_place(live, script, write):
    messages, tools = [write.say("user")], [SEARCH, BOIL]
    script.reply = qwen_reply("Hmm", "", [("boil", {"cups": 2})])
    first = ask(live, messages, tools, tool_choice={"type": "tool", "name": "boil"})
    before = script.check()
    assert first.content[-1].name == "boil" and "About boil" in script.seen[-1].text
    second = ask(live, [*messages, *echo(first, "Boiled")], tools)
    assert script.check()[: len(before)] == before
    assert second.usage.cache_read_input_tokens >= len(before)


def test_deferred_tools_that_nothing_can_load_are_shown_from_the_start():
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert names(read(HI, [BOIL]).tools) == ["boil"]
    assert names(read(HI, [hosted, SEARCH, BOIL]).tools) == ["search", "boil"]
    found = {"tool_references": [{"type": "tool_reference", "tool_name": "pour"}]}
    block = {"type": "tool_search_tool_result", "tool_use_id": "s", "content": found}
    later = read([*HI, {"role": "assistant", "content": [block]}, *HI], [hosted, BOIL, POUR])
    assert (names(later.tools), names(later.messages[1].loaded_tools)) == (["boil"], ["pour"])


def test_tools_are_added_and_removed_without_changing_the_top_of_the_prompt():
    inline = {"type": "tool_definition", "definition": tool("stir", strict=True)}
    messages = [*HI, change("addition", "boil"), change("addition", "boil")]
    messages += [{"role": "system", "content": [{"type": "tool_addition", "tool": inline}]}]
    messages += [change("removal", "search"), change("addition", "gone")]
    history = read(messages, [SEARCH, BOIL, POUR])
    assert names(history.tools) == ["search"]
    loaded = [names(message.loaded_tools) for message in history.messages]
    assert loaded == [[], ["boil"], [], ["stir"], [], []]
    assert (history.allowed_tools, history.strict_tools) == ({"boil", "stir"}, {"stir"})
    assert read([*messages, change("addition", "search")], [SEARCH, BOIL]).allowed_tools is None
    with pytest.raises(RequestError, match="removed"):
        read(messages, [SEARCH], tool_choice={"type": "tool", "name": "search"})


def test_a_removed_tool_is_not_called(live, script):
    script.reply = qwen_reply("Hmm", "", [("search", {})])
    reply = ask(live, [*HI, change("removal", "search")], [SEARCH, tool("other")])
    assert "search" not in [block.name for block in reply.content if block.type == "tool_use"]


def test_loaded_tools_count_towards_the_limits(live):
    def defining(definitions):
        tools = [{"type": "tool_definition", "definition": entry} for entry in definitions]
        blocks = [{"type": "tool_addition", "tool": entry} for entry in tools]
        return [*HI, {"role": "system", "content": blocks}]

    with pytest.raises(anthropic.BadRequestError, match=f"{MAX_TOOLS} tools"):
        ask(live, defining(tool(f"t{n}") for n in range(MAX_TOOLS)), [SEARCH])
    with pytest.raises(anthropic.BadRequestError, match="tools: larger"):
        ask(live, defining([tool("large", description="x" * (4 << 20))]), [SEARCH])


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_is_called_in_its_own_form(live, script, write, stream):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /.+/s"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": grammar}}]
    patch = f'"{write.text(80)}"\nend'
    script.reply = qwen_reply("Hmm", "", [("patch", {"input": patch})])
    choice = {"type": "custom", "custom": {"name": "patch"}}
    body = {"model": "", "messages": HI, "tools": tools, "tool_choice": choice}
    reply = live.client.chat.completions.create(**body, stream=stream)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    (call,) = [call.to_dict() for message in messages for call in message.tool_calls or ()]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": patch})
    said = script.seen[-1].text + script.reply
    assert "start: /.+/s" in said

    sent_back = {"role": "assistant", "reasoning": "Hmm", "tool_calls": [call]}
    body["messages"] = [*HI, sent_back, *Chat(live).results([[call["id"]]], "ok")]
    live.client.chat.completions.create(**body, max_tokens=1)
    assert script.seen[-1].text.startswith(said)


def test_a_custom_tools_regex_is_enforced(live, script):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "^tea$"}}
    tools = [{"type": "custom", "custom": {"name": "pour", "format": grammar}}]
    script.reply = qwen_reply("Hmm", "", [("pour", {"input": "file"})])
    reply = live.client.chat.completions.create(model="", messages=HI, tools=tools, max_tokens=200)
    assert reply.choices[0].message.tool_calls[0].custom.input == "tea"
