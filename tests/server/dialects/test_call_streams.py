"""A call's arguments are streamed as they are written, and an unfinished one is never runnable."""

import json
from dataclasses import replace

import anthropic
import pytest
from dialects import Chat, Messages
from scripted import qwen_reply
from serving import TOOLS

from warmturn.api.results import Chunk, PartialCall, ToolCall

HI = [{"role": "user", "content": "Hi"}]
PIECES = ['{"path": "a", ', '"content": "te', "a"]
BEGUN = "".join(PIECES)
GOOD = ToolCall("good", "read_file", '{"path": "b"}')


def begin(call_id):
    return [Chunk(0, "", partial_call=PartialCall(call_id, "read_file", text)) for text in PIECES]


def finish(call_id, **more):
    return Chunk(0, "", tool_calls=(ToolCall(call_id, "read_file", BEGUN + '"}'),), **more)


@pytest.fixture
def reply_with(live, script, monkeypatch):
    """Make every reply these chunks, whatever the model writes."""
    chat = live.service.chat

    def use(chunks, reason, **last):
        def start(conversation, options, deliver, caller):
            def deliver_instead(event):
                if event.usage:
                    for chunk in chunks:
                        deliver(chunk)
                    deliver(Chunk(0, "", finish_reason=reason, usage=event.usage, **last))

            return chat(conversation, options, deliver_instead, caller)

        monkeypatch.setattr(live.service, "chat", start)

    return use


def stream_chat(live):
    """Return the pieces of arguments, the calls as the SDK joins them, and the finish reason."""
    with live.client.chat.completions.stream(model="", messages=HI) as stream:
        pieces = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
        choice = stream.current_completion_snapshot.choices[0]
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    return pieces, calls, choice.finish_reason


def stream_messages(live, **more):
    api = Messages(live)
    with api.client.messages.stream(**api.body(HI, TOOLS) | more) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        return pieces, stream.get_final_message()


def test_pieces_add_up_to_whole_calls(live, reply_with):
    first, *rest = begin("b")
    chunks = [Chunk(0, "Writing"), *begin("a"), Chunk(0, "")]
    chunks += [finish("a", partial_call=first.partial_call), *rest, finish("b")]
    reply_with([*chunks, Chunk(0, "", tool_calls=(GOOD,))], "tool_calls")
    wanted = [*PIECES, '"}', *PIECES, '"}', GOOD.arguments]
    whole = [("a", BEGUN + '"}'), ("b", BEGUN + '"}'), ("good", GOOD.arguments)]
    assert stream_chat(live) == (wanted, [(id, "read_file", a) for id, a in whole], "tool_calls")
    pieces, message = stream_messages(live)
    assert (pieces, message.stop_reason) == (wanted, "tool_use")
    assert [(b.id, b.input) for b in message.content[1:]] == [
        (id, json.loads(a)) for id, a in whole
    ]


def test_text_that_comes_with_a_calls_end_does_not_split_its_block(live, reply_with):
    reply_with([*begin("a"), replace(finish("a"), text="Done")], "tool_calls")
    call, text = stream_messages(live)[1].content
    assert (call.input["content"], text.text) == ("tea", "Done")


def test_a_tool_can_turn_the_streaming_of_its_input_off(live, reply_with):
    reply_with([*begin("a"), finish("a")], "tool_calls")
    tools = [{"name": "read_file", "input_schema": {}, "eager_input_streaming": False}]
    assert stream_messages(live, tools=tools)[0] == [BEGUN + '"}']


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ([], "length"),
        ([], "stop"),
        ([Chunk(0, "<tool_call> as text")], "stop"),
        ([Chunk(0, "", tool_calls=(GOOD,))], "tool_calls"),
        ([*begin("b"), finish("b")], "tool_calls"),
    ],
)
def test_an_abandoned_call_is_not_runnable(live, reply_with, after, reason):
    reply_with([*begin("a"), *after], reason)
    _, (abandoned, *later), ending = stream_chat(live)
    assert (abandoned[2], ending) == (BEGUN, reason)
    assert len([json.loads(call[2]) for call in later]) == (reason == "tool_calls")

    pieces, message = stream_messages(live)
    assert (pieces, len(message.content), message.stop_reason) == (PIECES, 1, "max_tokens")
    ran = []

    @anthropic.beta_tool
    def read_file(path: str, content: str = "") -> str:
        """Read one file."""
        ran.append(path)
        return ""

    fields = {"model": "", "max_tokens": 99, "messages": HI, "max_iterations": 2, "stream": True}
    Messages(live).client.beta.messages.tool_runner(tools=[read_file], **fields).until_done()
    assert not ran


def test_a_call_that_begins_in_the_last_chunk_is_not_runnable(live, reply_with):
    reply_with([], "tool_calls", tool_calls=(GOOD,), partial_call=begin("a")[0].partial_call)
    message = stream_messages(live)[1]
    assert ([block.id for block in message.content], message.stop_reason) == (
        ["good", "a"],
        "max_tokens",
    )


@pytest.mark.slow
def test_the_models_long_call_comes_in_many_pieces(live, script, write):
    arguments = {"path": write.text(300)}
    script.reply = qwen_reply("Hmm", "", [("read_file", arguments)])
    pieces, message = stream_messages(live)
    assert len(pieces) > 10 and message.content[-1].input == arguments
    with live.http.stream(
        "POST", Chat.path, json={"messages": HI, "tools": TOOLS, "stream": True}
    ) as r:
        assert sum('"arguments"' in line for line in r.iter_lines()) > 10
    assert Chat(live).ask(HI, TOOLS, stream=True).calls[0][2] == arguments
