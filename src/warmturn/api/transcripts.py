"""Builds a prompt's `Transcript`: the token span and a digest of each of its messages.

The cache compares the transcripts of two prompts to explain a miss, such as "message 3 changed".
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from warmturn.api.prompts import RenderedPrompt
from warmturn.api.results import Chunk
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.template import Template
from warmturn.core.transcript import MESSAGE, ReplyDigests, Transcript
from warmturn.errors import RequestError

# Rendering these messages shows what a template does with the reasoning of earlier replies.
_PROBE_REASONING = "WarmturnThought"
_PROBE_CALL_ID = "call12345"  # some templates insist on nine letters or digits
_PROBE_USER = Message("user", ("Hello",))
_PROBE_ANSWER = Message("assistant", ("Hello",), _PROBE_REASONING)
_PROBE_CALL = Message(
    "assistant", ("",), _PROBE_REASONING, (ToolCall("probe", {}, _PROBE_CALL_ID),)
)
_PROBE_RESULT = Message("tool", ("Hello",), tool_call_id=_PROBE_CALL_ID)

_DELETE_WHITE_SPACE = str.maketrans("", "", " \t\r\n")


class _ReplyRendering(NamedTuple):
    """How a template renders earlier replies.

    Many templates show reasoning only in the replies that come after the last user message.
    """

    shows_reasoning_before_last_user: bool = False
    shows_reasoning_after_last_user: bool = False
    # An earlier reply is rendered differently from how it was prompted for and generated.
    rewrites_replies: bool = False


def transcribe(template: Template, rendered: RenderedPrompt, pacer: Pacer) -> Transcript | None:
    """Return the prompt's transcript, or None if its messages could not be found in its text."""
    conversation = rendered.conversation
    messages = conversation.sent
    if conversation.continue_final_message and len(messages) > 1:
        messages = messages[:-1]  # the last is the start of the reply
    if not rendered.outline.ends:
        return None
    rendering = _ReplyRendering()
    if any(message.role == "assistant" for message in messages):
        rendering = _probe_template(template, conversation)
    user_indices = (index for index, message in enumerate(messages) if message.role == "user")
    last_user = max(user_indices, default=0)

    rows = []  # with the fields of MESSAGE, in its order
    for index, (start, end) in enumerate(_token_spans(rendered, messages)):
        pacer.pause()
        message = messages[index]
        calls = [(call.name, call.arguments) for call in message.tool_calls]
        call_ids = [message.tool_call_id, *(call.id for call in message.tool_calls)]
        shown = [message.parts[0], calls, message.is_error, message.loaded_tools]
        digest = _digest([message.role, message.name, call_ids, shown])
        if message.role != "assistant":
            rows.append((start, end, start, False, digest, 0, 0, False))
            continue
        reply = _reply_digests(message.parts[0], message.reasoning or "", calls)
        text_start = _text_start(rendered, index, end)
        if index > last_user:
            shows_reasoning = rendering.shows_reasoning_after_last_user
        else:
            shows_reasoning = rendering.shows_reasoning_before_last_user
        rows.append(
            (start, end, text_start, True, digest, reply.words, reply.reasoning, shows_reasoning)
        )

    opening = _first_input_message(messages)
    tools = [] if rendered.outline.tools is None else list(map(_digest, conversation.shown_tools))
    return Transcript(
        np.array(rows, MESSAGE),
        opening,
        rendering.rewrites_replies,
        tools=_digest(tools) if tools else 0,
        tool_set=_digest(sorted(tools)),
    )


def digest_reply(chunks: Sequence[Chunk]) -> ReplyDigests:
    """Return the digests that `transcribe` will give this reply if it is sent back unchanged."""
    text = "".join(chunk.text for chunk in chunks)
    reasoning = "".join(chunk.reasoning for chunk in chunks)
    calls = [
        (call.name, json.loads(call.arguments)) for chunk in chunks for call in chunk.tool_calls
    ]
    return _reply_digests(text, reasoning, calls)


def _probe_template(template: Template, conversation: Conversation) -> _ReplyRendering:
    """Find how the template renders earlier replies, given this conversation's variables."""
    second_turn = _render_probe(template, conversation, _PROBE_ANSWER, _PROBE_USER)
    tool_round = _render_probe(template, conversation, _PROBE_CALL, _PROBE_RESULT)
    first_turn = _render_probe(template, conversation)
    shown_before = _PROBE_REASONING in second_turn
    shown_after = _PROBE_REASONING in tool_round
    drops_reasoning_later = shown_after and not shown_before
    rewrites = drops_reasoning_later or not second_turn.startswith(first_turn)
    return _ReplyRendering(shown_before, shown_after, rewrites)


def _render_probe(template: Template, conversation: Conversation, *following: Message) -> str:
    """Render a user message and then `following`. The text is empty if the template refuses."""
    probe = template.adapt_probe(replace(conversation, tools=()), (_PROBE_USER, *following))
    try:
        return template.render(probe)
    except RequestError:
        return ""


def _first_input_message(messages: Sequence[Message]) -> int:
    """Return the index of the first user or tool message, or else that of the last message."""
    for index, message in enumerate(messages):
        if message.role in ("user", "tool"):
            return index
    return len(messages) - 1


def _token_spans(
    rendered: RenderedPrompt, messages: Sequence[Message]
) -> Iterable[tuple[int, int]]:
    """Yield the start and the end of each message, in tokens.

    The outline has no start for an assistant message, and no position at all for a message without
    content. Those are taken from the neighbouring messages.
    """
    outline = rendered.outline
    tokens_before = rendered.encoded.count
    end = 0
    for index, message in enumerate(messages):
        start = tokens_before(outline.starts[index]) if index in outline.starts else end
        if index in outline.ends and not message.tool_calls:
            end = tokens_before(outline.ends[index])
        elif message.role == "assistant" and index + 1 in outline.starts:
            end = tokens_before(outline.starts[index + 1])
        else:
            end = start
        yield start, end


def _text_start(rendered: RenderedPrompt, index: int, end: int) -> int:
    """Return the token at which an assistant message's text begins, or `end` if it has none."""
    if index not in rendered.outline.ends:
        return end
    text = rendered.conversation.sent[index].parts[0].strip()
    return rendered.encoded.count(rendered.outline.ends[index] - len(text))


def _reply_digests(text: str, reasoning: str, calls: list[tuple[str, Any]]) -> ReplyDigests:
    """Digest a reply without the white space that may change on its way back from the client."""
    # Text on both sides of a tool call comes back as several blocks, which the template joins in
    # its own way. So with calls, white space inside the text is ignored too.
    text = text.translate(_DELETE_WHITE_SPACE) if calls else text.strip()
    reasoning = reasoning.translate(_DELETE_WHITE_SPACE)
    return ReplyDigests(_digest([text, calls]), _digest(reasoning))


def _digest(value: Any) -> int:
    return xxh3_64_intdigest(json.dumps(value, default=str).encode())
