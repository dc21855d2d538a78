"""Every history that Chat Completions and Messages allow is served, and says what was adapted."""

import base64
import json
import random

import pytest
from dialects import Chat, Messages
from serving import TOOLS

import warmturn
from warmturn.api import content
from warmturn.api.content import read_part
from warmturn.api.surrogates import parse_json
from warmturn.server.dialects.anthropic.history import COMPACTED

HI = [{"role": "user", "content": "Hi"}]
PNG = base64.b64encode(b"\x89PNG" + random.Random(0).randbytes(3 << 20)).decode()
HALF = "a\ud83db"


def encoded(data):
    return base64.b64encode(data).decode()


def text(words):
    return {"type": "text", "text": words}


def send(live, path, body):
    """Post with `json.dumps`, which escapes a lone surrogate as JavaScript does."""
    response = live.http.post(path, content=json.dumps({"max_tokens": 20} | body))
    assert response.status_code == 200, response.text
    return response.json()


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
NOTE = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Tea"}}
MEDIA = {
    Chat: [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PNG}},
    ],
    Messages: [IMAGE, {"type": "audio"}, {"type": "document", "source": {"type": "url"}}],
}


@pytest.mark.parametrize("dialect", MEDIA)
def test_media_in_a_tool_result_becomes_a_placeholder_and_still_hits(live, script, write, dialect):
    api = dialect(live)
    call, result = write.tool_round()
    messages = [write.say("user"), call, {**result, "content": [text("Saw:"), *MEDIA[dialect]]}]
    first = send(live, api.path, api.body(messages, TOOLS))
    omitted = [content.IMAGE_OMITTED, content.AUDIO_OMITTED, content.FILE_OMITTED]
    assert first["usage"]["adaptations"] == omitted
    prompt = script.check()
    assert "Saw:[image omitted" in script.seen[-1].text and len(prompt) < 1000
    second = api.ask([*messages, *write.tool_round()], TOOLS)
    assert script.check()[: len(prompt)] == prompt and second.cached >= len(prompt) - 2


def test_a_plain_history_reports_no_adaptation(live, script):
    for api in (Chat(live), Messages(live)):
        assert "adaptations" not in send(live, api.path, api.body(HI))["usage"]


def file(data, **more):
    return {"type": "file", "file": {"file_data": data, **more}}


@pytest.mark.parametrize(
    ("part", "shown"),
    [
        (NOTE | {"title": "Note", "context": "Old"}, "[document]\nNote\nOld\nTea"),
        (
            {"type": "document", "source": {"type": "content", "content": [text("Tea"), IMAGE]}},
            "[document]\nTea\n[image omitted: only text can be shown]",
        ),
        (
            {"type": "search_result", "title": "T", "source": "u", "content": [text("Tea")]},
            "[search result]\nT\nu\nTea",
        ),
        (file(f"data:text/plain;base64,{encoded('é'.encode())}"), "[document]\né"),
        (file(encoded(b"\xef\xbb\xbfTea"), filename="a.py"), "[document]\na.py\nTea"),
        ({"type": "input_file", "file_url": "data:,a%20b"}, "[document]\na b"),
        (file(encoded(b"%PDF-1.4"), filename="a"), "[file a omitted: only text can be shown]"),
        (file(encoded("Tea".encode("utf-16"))), "[file omitted: only text can be shown]"),
        (file("file-123 ?!"), "[file omitted: only text can be shown]"),
        ({"type": "container_upload", "file_id": "f"}, "[file omitted: only text can be shown]"),
        ({"type": "verse", "text": "Tea"}, "Tea"),
        ({"type": "scent", "data": "x"}, "[content of type scent omitted: only text can be shown]"),
    ],
)
def test_a_part_becomes_its_text_or_a_placeholder(part, shown):
    reading = read_part(part)
    assert reading.text == shown and reading.adaptations


def hosted(kind, result):
    return {"type": f"{kind}_tool_result", "tool_use_id": "srvtoolu_1", "content": result}


def test_hosted_tools_blocks_become_text(live, script):
    page = {"type": "web_search_result", "title": "Kettles", "url": "u", "encrypted_content": "ZZ"}
    ran = {"type": "code_execution_result", "stdout": "42", "stderr": "", "return_code": 0}
    picture = {"type": "text_editor_code_execution_view_result", "file_type": "image"}
    blocks = [
        {"type": "redacted_thinking", "data": "ZZ"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "é"}},
        hosted("web_search", [page]),
        hosted("web_fetch", {"type": "web_fetch_result", "url": "v", "content": NOTE}),
        hosted("code_execution", ran | {"content": []}),
        hosted("text_editor_code_execution", picture | {"content": "ZZ"}),
        hosted("advisor", {"type": "advisor_tool_result_error", "error_code": "overloaded"}),
        {"type": "mcp_tool_use", "id": "m", "name": "pour", "server_name": "s", "input": {}},
        hosted("mcp", [text("Poured"), IMAGE]) | {"is_error": True},
        {"type": "mcp_tool_listing", "mcp_server_name": "ZZ", "tools": []},
        {"type": "fallback", "from": {"model": "ZZ"}, "to": {"model": "ZZ"}},
        {"type": "compaction", "content": None},
        {"type": "not_yet_invented"},
    ]
    messages = [*HI, {"role": "assistant", "content": blocks}, *HI]
    reply = Messages(live).client.beta.messages.create(model="", max_tokens=1, messages=messages)
    prompt = script.seen[-1].text
    assert content.HOSTED_TOOL_AS_TEXT in reply.usage.adaptations
    for words in ('web_search] {"query": "é"}', "title: Kettles", "Tea", "stdout: 42", "Poured"):
        assert words in prompt
    assert "overloaded" in prompt and "ZZ" not in prompt and len(prompt) < 1000


def test_a_compaction_block_takes_the_place_of_what_came_before(live, script):
    summary = {"type": "compaction", "content": "We made tea."}
    messages = [{"role": "user", "content": "Boil"}, {"role": "assistant", "content": [summary]}]
    reply = send(live, Messages.path, {"system": "Be brief.", "messages": messages})
    prompt = script.seen[-1].text
    assert "Be brief." in prompt and "We made tea." in prompt and "Boil" not in prompt
    assert prompt.endswith("<think>\n") and COMPACTED in reply["usage"]["adaptations"]
    messages[-1]["content"].append(text("Poured"))
    send(live, Messages.path, {"messages": [*messages, *HI]})
    assert "assistant\nPoured" in script.seen[-1].text


def test_chats_older_and_rarer_messages_are_served(live, script):
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "+tea"}}
    messages = [
        *HI,
        {"role": "assistant", "function_call": {"name": "boil", "arguments": '{"cups": 2}'}},
        {"role": "function", "name": "boil", "content": "Boiled"},
        {"role": "assistant", "content": None, "tool_calls": [custom]},
        {"role": "tool", "tool_call_id": "c", "content": []},
        {"role": "assistant", "content": None, "refusal": "I will not."},
        {"role": "user", "content": ""},
        {"role": "assistant", "audio": {"id": "audio_1"}},
        *HI,
        {"role": "assistant", "tool_calls": [{"id": "e", "function": {"name": ""}}]},
        {"role": "tool", "tool_call_id": "e", "content": "No such tool"},
    ]
    reply = live.client.chat.completions.create(model="", messages=messages, max_tokens=1)
    for words in ("<function=boil>", "Boiled", "<parameter=input>\n+tea", "I will not.", "[audio"):
        assert words in script.seen[-1].text
    assert content.AUDIO_OMITTED in reply.usage.adaptations


def with_half_an_emoji(write, ensure_ascii):
    call, result = write.tool_round()
    arguments = json.dumps({"path": HALF}, ensure_ascii=ensure_ascii)
    call["tool_calls"][0]["function"]["arguments"] = arguments
    call["reasoning_content"] = HALF
    tools = [{**TOOLS[0], "function": {**TOOLS[0]["function"], "description": HALF}}]
    opening = [{"role": role, "content": f"{HALF} 🙂"} for role in ("system", "user")]
    return [*opening, call, {**result, "content": HALF}], tools


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_lone_surrogate_becomes_a_replacement_character(api, live, script, write, ensure_ascii):
    others = {"prompt_cache_key": HALF * 99, "cache_salt": HALF, "stop": HALF, HALF: HALF}
    reply = send(live, api.path, api.body(*with_half_an_emoji(write, ensure_ascii)) | others)
    prompt = script.seen[-1].text
    assert prompt.count("a\ufffdb") == 6 and prompt.count("🙂") == 2
    assert len(reply["usage"]["adaptations"]) == 1


def test_the_python_api_takes_surrogates_and_images(model, script, write):
    messages, tools = with_half_an_emoji(write, ensure_ascii=False)
    messages.append({"role": "user", "content": MEDIA[Chat][:1]})
    with warmturn.LLM(model.folder, device="cpu", device_cache="32MiB", disk_cache=0) as llm:
        usage = llm.chat(messages, tools=tools, max_tokens=1).usage
    assert "<parameter=path>\na\ufffdb" in script.seen[-1].text
    assert content.IMAGE_OMITTED in usage.adaptations and len(usage.adaptations) == 2


def test_json_with_surrogates_parses_as_python_parses_it():
    draw = random.Random(0)
    pieces = ["\\ud83d", "\\ude42", "\\uD83D\\uDE42", "\\\\", "ud83d", "é", '\\"']
    for _ in range(300):
        source = '["' + "".join(draw.choices(pieces, k=5)) + '"]'
        (wanted,) = json.loads(source)
        mended = wanted.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_json(bytearray(source.encode())) == ([wanted], [mended])


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize(
    ("path", "message", "named"),
    [
        (Chat.path, user({"type": "text", "text": 1}), "text"),
        (Chat.path, user({"text": "Hi"}), "type"),
        (Chat.path, {"role": HALF}, "role"),
        (Chat.path, {"role": "assistant", "tool_calls": [{"type": "custom"}]}, "custom"),
        (Messages.path, {"role": "user"}, "content"),
        (Messages.path, user(7), "content.0"),
        (Messages.path, user({"type": "document"}), "source"),
        (Messages.path, user({"type": "tool_result"}), "tool_use_id"),
        (Messages.path, user({"type": "tool_use", "id": "a", "name": "f"}), "assistant"),
        (Messages.path, user({"type": "tool_addition", "tool": {}}), "name"),
    ],
)
def test_a_malformed_message_is_named(live, path, message, named):
    response = live.http.post(path, content=json.dumps({"messages": [*HI, message]}))
    said = response.json()["error"]["message"]
    assert response.status_code == 400 and said.startswith("messages.1") and named in said
