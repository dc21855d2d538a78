"""Finds where each message lies in rendered text, with one more rendering of any template."""

import json
import re
import secrets
from dataclasses import dataclass, field, replace

from warmturn.chat.conversation import Conversation
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.template import Template
from warmturn.errors import RequestError

# Where tags change the rendering, this much text before a tag finds it again, this far away.
_CONTEXT = 24
_DRIFT = 4096


@dataclass
class Outline:
    """Character positions, by message index. What the template leaves out is absent."""

    # Of the content. Assistant messages have none: they begin in too many ways.
    starts: dict[int, int] = field(default_factory=dict)
    # Of the content, short of its trailing white space.
    ends: dict[int, int] = field(default_factory=dict)
    tools: int | None = None  # the first tool's name


def find_outline(
    template: Template, conversation: Conversation, text: str, pacer: Pacer = UNPACED
) -> Outline:
    """Render the conversation with tags in it, and line the result up with `text`."""
    outline = Outline()
    nonce = "t" + secrets.token_hex(8)
    try:
        tagged = template.render(_tag(conversation, nonce, pacer), pacer)
    except RequestError:
        pacer.pause()  # raises again, if it was the client that left
        return outline
    pieces = re.split(nonce + r"([set])(\d+)x", tagged)
    position = 0
    for piece, kind, number in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        pacer.pause()
        found = _end_of(piece, text, position)
        position = position + len(piece) if found is None else found
        if found is None:
            continue
        index = int(number)
        if kind == "s":
            content = conversation.messages[index].parts[0]
            outline.starts.setdefault(index, found - _indent(content, text, found))
        elif kind == "e":
            outline.ends[index] = found
        elif outline.tools is None:
            outline.tools = found
    return outline


def _tag(conversation: Conversation, nonce: str, pacer: Pacer) -> Conversation:
    """Tags go inside the content's outer white space, which many templates trim."""
    messages = []
    for index, message in enumerate(conversation.messages):
        pacer.pause()
        content = message.parts[0]
        body = content.strip()
        if body or message.role in ("user", "tool"):
            before, after = content.split(body, 1) if body else ("", "")
            start = "" if message.role == "assistant" else f"{nonce}s{index}x"
            message = replace(message, parts=(f"{before}{start}{body}{nonce}e{index}x{after}",))
        messages.append(message)
    tools = list(conversation.tools)
    if tools:
        function = tools[0]["function"]
        tools[0] = {**tools[0], "function": {**function, "name": f"{nonce}t0x{function['name']}"}}
    return replace(conversation, messages=tuple(messages), tools=tuple(tools))


def _end_of(piece: str, text: str, position: int) -> int | None:
    """Where `piece` ends in `text`, given that it should start at `position`."""
    expected = position + len(piece)
    if text.startswith(piece, position):
        return expected
    tail = piece[-_CONTEXT:]
    near = (
        text.rfind(tail, max(position - _CONTEXT, 0), expected),
        text.find(tail, max(expected - len(tail), 0), expected + _DRIFT),
    )
    ends = [start + len(tail) for start in near if start >= 0]
    return min(ends, key=lambda end: abs(end - expected), default=None)


def _indent(content: str, text: str, position: int) -> int:
    """How much of `text` before `position` may be the content's leading white space."""
    space = content[: len(content) - len(content.lstrip())]
    forms = (space, json.dumps(space)[1:-1])
    return next((len(form) for form in forms if text.endswith(form, 0, position)), 0)
