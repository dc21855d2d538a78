"""The Responses API serves every history, honours or refuses each field, and reports overflow."""

import json
import random

import openai
import pytest
from dialects import Responses
from scripted import qwen_reply
from serving import TOOLS

from warmturn.errors import OverloadedError, RequestError, RunnerError
from warmturn.server.dialects import responses
from warmturn.server.dialects.base import ErrorInfo, ServedModel

BLOB = "iVBORw0KGgo" * 50
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{BLOB}"}
HI = [{"role": "user", "content": "Hi"}]
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}

# Some items, and what the model must be shown of them.
HISTORIES = [
    ([{"role": "user", "content": [IMAGE]}], "[image omitted"),
    ([CALL, {"type": "function_call_output", "call_id": "a", "output": [IMAGE]}], "[image omitted"),
    (
        [
            {
                "role": "user",
                "content": [{"type": "input_file", "file_id": "f", "filename": "a.pdf"}],
            }
        ],
        "[file a.pdf omitted",
    ),
    (
        [
            {
                "type": "web_search_call",
                "action": {"type": "search", "queries": ["tides"]},
                "results": [{"type": "text_result", "snippet": "At noon", "title": "Tides"}],
            }
        ],
        "[web_search_call]\nqueries: tides\ntitle: Tides\nsnippet: At noon",
    ),
    ([{"type": "file_search_call", "queries": ["q"], "results": [{"text": "Found"}]}], "Found"),
    (
        [
            {
                "type": "code_interpreter_call",
                "code": "6 * 7",
                "outputs": [{"type": "logs", "logs": "42"}, {"type": "image", "url": BLOB}],
            }
        ],
        "code: 6 * 7\nlogs: 42",
    ),
    ([{"type": "image_generation_call", "result": BLOB, "revised_prompt": "A cat"}], "A cat"),
    (
        [
            {"type": "computer_call", "call_id": "c", "action": {"type": "click", "x": 0, "y": 2}},
            {"type": "computer_call_output", "call_id": "c", "output": IMAGE},
        ],
        "type: click\nx: 0\ny: 2",
    ),
    ([{"type": "mcp_list_tools", "server_label": "wiki", "tools": [{"name": "find"}]}], "find"),
    ([{"type": "mcp_call", "name": "find", "arguments": "{}", "output": "A page"}], "A page"),
    ([{"type": "mcp_call", "name": "find", "error": {"message": "Down"}}], "Down"),
    ([{"type": "mcp_approval_response", "approve": False}], "approve: False"),
    ([{"type": "compaction", "encrypted_content": BLOB}], "[summary of earlier messages omitted"),
    ([{"type": "current_time_reminder", "current_time": "2026-01-01T00:00Z"}], "2026-01-01"),
    ([{"type": "reasoning", "summary": [], "encrypted_content": BLOB}], ""),
    ([{"type": "hologram_call", "frames": BLOB}], "[item of type hologram_call omitted"),
    ([{"type": "note", "content": [{"type": "input_text", "text": "Soon"}, IMAGE]}], "Soon"),
    ([{"type": "agent_message", "content": [{"type": "input_text", "text": "Go"}, IMAGE]}], "Go"),
]


def create(live, items=HI, **fields):
    return live.client.responses.create(model="", input=items, extra_body=fields)


def shuffled(value, draw):
    """Return the same JSON, with its fields in another order."""
    if isinstance(value, dict):
        return {key: shuffled(value[key], draw) for key in draw.sample(list(value), len(value))}
    return [shuffled(entry, draw) for entry in value] if isinstance(value, list) else value


@pytest.mark.parametrize(("items", "shown"), HISTORIES)
@pytest.mark.slow
def test_an_item_that_is_not_text_is_served_and_the_next_turn_hits(
    live, script, write, items, shown
):
    history = [write.say("user"), *items, write.say("user")]
    script.reply = qwen_reply("Look", "", [("read_file", {"path": "a"})])
    api = Responses(live)
    first = create(live, history, tools=api.body(HI, TOOLS)["tools"])
    said = script.seen[-1].text + script.reply
    assert shown in said and BLOB[:20] not in said
    assert first.usage.adaptations and all(text.endswith(".") for text in first.usage.adaptations)

    history = shuffled(history, random.Random(0))
    result = api.results([[first.output[-1].call_id]], "state")
    second = api.ask(history[:1], TOOLS, True, [*history[1:], *first.output, *result])
    assert script.seen[-1].text.startswith(said) and second.prompt == len(script.check())
    assert second.cached >= first.usage.total_tokens - 1


def test_items_in_any_order_are_served(live, script):
    draw = random.Random(0)
    pool = [item for items, _ in HISTORIES for item in items]
    pool += [{"role": role, "content": "Hi"} for role in ("user", "assistant", "developer")]
    pool += [{"type": "additional_tools", "tools": [{"type": "shell"}]}]
    pool += [{"type": "tool_search_output", "call_id": "s", "tools": [{"type": "apply_patch"}]}]
    pool += [{"type": "shell_call", "call_id": "b-order9", "action": {}}]
    for _ in range(40):
        items = [*HI, *draw.choices(pool, k=draw.randint(1, 5))]
        assert create(live, items, max_output_tokens=1).status == "incomplete", items


def test_a_hosted_call_is_part_of_the_reply_around_it(live, script):
    before, after = ({"role": "assistant", "content": text} for text in ("Searching.", "Found."))
    create(live, [*HI, before, {"type": "web_search_call"}, after, *HI])
    assert script.seen[-1].text.count("<|im_start|>assistant") == 2
    assert not hasattr(create(live).usage, "adaptations")


def test_a_streamed_overflow_is_a_failed_response(live):
    body = {"input": " file" * 4096}
    events = list(live.client.responses.create(model="", stream=True, **body))
    assert [events[0].type, events[-1].type] == ["response.created", "response.failed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    failed = events[-1].response
    assert (failed.status, failed.error.code) == ("failed", "context_length_exceeded")
    assert "prompt is too long" in failed.error.message
    plain = live.http.post("/v1/responses", json=body)
    assert (plain.status_code, plain.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (OverloadedError("busy"), "rate_limit_exceeded"),
        (RequestError("bad"), "invalid_prompt"),
        (RunnerError("broken"), "server_error"),
    ],
)
def test_an_error_in_a_stream_has_a_code_that_codex_knows(error, code):
    translator = responses.Responses(ServedModel(None, ""), {"input": "Hi"})
    event = translator.error_event(ErrorInfo.from_exception(error, healthy=False))
    failure = json.loads(event.partition("data: ")[2])["response"]["error"]
    assert failure == {"code": code, "message": str(error)}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"n": 2}, "n"),
        ({"moderation": {"model": "any"}}, "moderation"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"context_management": [{"compact_threshold": 5}]}, "context_management"),
        ({"input": [*HI, {"type": "compaction_trigger"}]}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input.0"),
        (
            {"input": [{"type": "shell_call_output", "output": 1}]},
            "input.0.shell_call_output.output",
        ),
        ({"guided_choice": ["a"], "text": {"format": {"type": "json_object"}}}, "text.format"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused(live, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(live, **fields)
    assert refusal.value.param == param


def test_fields_that_cannot_change_the_reply_are_tolerated(live, script):
    create(live)
    reply = create(
        live,
        store=True,
        truncation="disabled",
        max_tool_calls=0,
        service_tier="flex",
        include=["web_search_call.results"],
        text={"verbosity": "low"},
        reasoning={"summary": "auto", "context": "auto"},
        context_management=[{"type": "compaction", "compact_threshold": 1000}],
        client_metadata={"turn": "1"},
    )
    assert reply.output_text == "Done" and script.seen[0].ids == script.seen[1].ids


def test_the_extensions_of_vllm_are_honoured(live, script):
    assert create(live, stop=["ne"]).output_text == "Do"
    assert create(live, ignore_eos=True, max_output_tokens=30).usage.output_tokens == 30
    assert create(live, structured_outputs={"choice": ["yes", "no"]}).output_text in ("yes", "no")
    assert create(live, guided_json={"const": 7}).output_text == "7"
    assert [item.type for item in create(live, include_reasoning=False).output] == ["message"]
    script.reply = qwen_reply("file " * 30, "Done")
    brief = create(live, thinking_token_budget=5, max_output_tokens=20)
    assert brief.output[0].content[0].text.count("file") <= 5
    script.reply = " more"
    begun = [*HI, {"role": "assistant", "content": "Some"}]
    assert create(live, begun, continue_final_message=True).output_text == " more"
    assert script.seen[-1].text.endswith("Some")


def test_prewarming_generates_nothing_and_the_request_then_hits(live, script, write):
    history = [write.say("user", 100)]
    warmed = create(live, history, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    usage = create(live, history).usage
    assert usage.input_tokens_details.cached_tokens >= len(script.check()) - 2


def test_reasoning_context_says_whose_reasoning_the_template_gets():
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    def conversation(context):
        body = {
            "input": [*HI, thought("Old"), *HI, thought("New")],
            "reasoning": {"context": context},
        }
        return responses.Responses(ServedModel(None, ""), body)._conversation

    assert [m.reasoning for m in conversation("current_turn").messages] == [None, None, None, "New"]
    kept = conversation("all_turns")
    assert kept.messages[1].reasoning == "Old" and kept.variables["preserve_thinking"]
