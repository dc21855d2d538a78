"""Builds a prompt's `Transcript`: the token span and a digest of each of its messages.

The cache compares the transcripts of two prompts to explain a miss, such as "message 3 changed".
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn.api.digests import digest, reply_digests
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
    pacer.pause()
    roles = np.array([message.role for message in messages], object)
    from_assistant = roles == "assistant"
    last_user = max(np.flatnonzero(roles == "user")[-1:], default=0)
    shows_reasoning = np.where(
        np.arange(len(messages)) > last_user,
        rendering.shows_reasoning_after_last_user,
        rendering.shows_reasoning_before_last_user,
    )
    digests = chain.from_iterable(rendered.digests.messages[: len(messages)])
    columns = np.fromiter(digests, np.uint64).reshape(len(messages), -1).T

    rows = np.empty(len(messages), MESSAGE)
    rows["digest"], rows["words"], rows["reasoning"], text_lengths = columns
    rows["from_assistant"] = from_assistant
    rows["shows_reasoning"] = shows_reasoning & from_assistant
    _set_spans(rows, rendered, text_lengths.astype(np.int64))

    opening = _first_input_message(messages)
    tools = [] if rendered.outline.tools is None else rendered.digests.tools
    return Transcript(
        rows,
        opening,
        rendering.rewrites_replies,
        tools=digest(tools) if tools else 0,
        tool_set=digest(sorted(tools)),
    )


def digest_reply(chunks: Sequence[Chunk]) -> ReplyDigests:
    """Return the digests that `transcribe` will give this reply if it is sent back unchanged."""
    text = "".join(chunk.text for chunk in chunks)
    reasoning = "".join(chunk.reasoning for chunk in chunks)
    calls = [
        (call.name, json.loads(call.arguments)) for chunk in chunks for call in chunk.tool_calls
    ]
    return reply_digests(text, reasoning, calls)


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


def _set_spans(
    rows: NDArray[np.void], rendered: RenderedPrompt, text_lengths: NDArray[np.int64]
) -> None:
    """Set where each message starts and ends, and where an assistant's text starts, in tokens.

    The outline has no start for an assistant message, and no position at all for a message without
    content. Those are taken from the neighbouring messages.
    """
    count = len(rows)
    tokens_before = rendered.encoded.counts
    # In characters, with -1 for none. The last message's end may need the start after it.
    starts = np.fromiter(map(rendered.outline.starts.get, range(count + 1), repeat(-1)), np.int64)
    ends = np.fromiter(map(rendered.outline.ends.get, range(count), repeat(-1)), np.int64)
    has_calls = np.array([bool(each.tool_calls) for each in rendered.conversation.sent[:count]])
    from_assistant = rows["from_assistant"]

    # A message ends with its content, or else where the next starts, or else where it starts.
    next_starts = np.where(from_assistant, starts[1:], -1)
    known_ends = np.where((ends >= 0) & ~has_calls, ends, next_starts)
    known_ends = np.where(known_ends >= 0, known_ends, starts[:-1])
    # One that has none of those is empty, and lies at the end of the latest that has.
    latest = np.maximum.accumulate(np.where(known_ends >= 0, np.arange(count), -1))
    rows["end"] = np.where(latest >= 0, tokens_before(known_ends[latest]), 0)
    previous_ends = np.concatenate([[0], rows["end"][:-1]])
    rows["start"] = np.where(starts[:-1] >= 0, tokens_before(starts[:-1]), previous_ends)
    text_starts = np.where(ends >= 0, tokens_before(ends - text_lengths), rows["end"])
    rows["text_start"] = np.where(from_assistant, text_starts, rows["start"])
