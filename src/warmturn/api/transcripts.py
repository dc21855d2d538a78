"""Describes a rendered conversation, and its replies, for the cache to explain misses with."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from warmturn.api.prompts import Rendered
from warmturn.api.results import Chunk
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.template import Template
from warmturn.core.transcript import MESSAGE, Reply, Transcript
from warmturn.errors import RequestError

_PROBE = "WarmturnThought"
_CALL_ID = "call12345"  # some templates insist on nine letters or digits
_USER = Message("user", ("Hello",))
_ANSWER = Message("assistant", ("Hello",), _PROBE)
_CALL = Message("assistant", ("",), _PROBE, (ToolCall("probe", {}, _CALL_ID),))
_RESULT = Message("tool", ("Hello",), tool_call_id=_CALL_ID)
_NO_WHITE_SPACE = str.maketrans("", "", " \t\r\n")


def transcribe(template: Template, rendered: Rendered, pacer: Pacer) -> Transcript | None:
    """None if the messages could not be found in the text."""
    conversation = rendered.conversation
    messages = conversation.messages
    if not rendered.outline.ends:
        return None
    # Many templates show reasoning only in the replies since the user last spoke.
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    shown_before = shown_after = rewrites = False
    if any(message.role == "assistant" for message in messages):
        follow_up = _render(template, conversation, _ANSWER, _USER)
        shown_before = _PROBE in follow_up
        shown_after = _PROBE in _render(template, conversation, _CALL, _RESULT)
        rewrites = not follow_up.startswith(_render(template, conversation))
        rewrites |= shown_after and not shown_before
    rows = []
    for index, (start, end) in enumerate(_spans(rendered)):
        pacer.pause()
        message = messages[index]
        calls = [(call.name, call.arguments) for call in message.tool_calls]
        ids = [message.tool_call_id, *(call.id for call in message.tool_calls)]
        digest = _digest([message.role, message.name, ids, message.parts[0], calls])
        if message.role == "assistant":
            reply = _reply(message.parts[0], message.reasoning or "", calls)
            shown = shown_after if index > last_user else shown_before
            text = _text_start(rendered, index, end)
            rows.append((start, end, text, True, digest, reply.words, reply.reasoning, shown))
        else:
            rows.append((start, end, start, False, digest, 0, 0, False))
    spoken = (index for index, message in enumerate(messages) if message.role in ("user", "tool"))
    opening = next(spoken, len(messages) - 1)
    tools = 0 if rendered.outline.tools is None else _digest(conversation.tools)
    return Transcript(np.array(rows, MESSAGE), opening, rewrites, tools)


def reply_of(chunks: Sequence[Chunk]) -> Reply:
    """As `transcribe` will see it, if the client sends it back as it is."""
    text = "".join(chunk.text for chunk in chunks)
    reasoning = "".join(chunk.reasoning for chunk in chunks)
    calls = [call for chunk in chunks for call in chunk.tool_calls]
    return _reply(text, reasoning, [(call.name, json.loads(call.arguments)) for call in calls])


def _spans(rendered: Rendered) -> Iterable[tuple[int, int]]:
    """Each message's first token and end. The outline lacks them for what has no content."""
    outline, count = rendered.outline, rendered.encoded.count
    end = 0
    for index, message in enumerate(rendered.conversation.messages):
        start = count(outline.starts[index]) if index in outline.starts else end
        if index in outline.ends and not message.tool_calls:
            end = count(outline.ends[index])
        elif message.role == "assistant" and index + 1 in outline.starts:
            end = count(outline.starts[index + 1])
        else:
            end = start
        yield start, end


def _text_start(rendered: Rendered, index: int, end: int) -> int:
    if index not in rendered.outline.ends:
        return end
    text = rendered.conversation.messages[index].parts[0].strip()
    return rendered.encoded.count(rendered.outline.ends[index] - len(text))


def _render(template: Template, conversation: Conversation, *exchange: Message) -> str:
    probe = replace(conversation, messages=(_USER, *exchange), tools=())
    try:
        return template.render(probe)
    except RequestError:
        return ""


def _reply(text: str, reasoning: str, calls: list[tuple[str, Any]]) -> Reply:
    # Text on both sides of a call comes back as several blocks, which the template joins.
    text = text.translate(_NO_WHITE_SPACE) if calls else text.strip()
    words = _digest([text, calls])
    return Reply(words, _digest(reasoning.translate(_NO_WHITE_SPACE)))


def _digest(value: Any) -> int:
    return xxh3_64_intdigest(json.dumps(value, default=str).encode())
