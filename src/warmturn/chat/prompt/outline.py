"""Finds where each message lies in a rendered text, for any template.

The conversation is rendered once more, with a unique tag at the start and the end of each message's
content. The text between the tags is then lined up with the real text.
"""

import json
import re
from dataclasses import dataclass, field, replace

from warmturn.chat.conversation import Conversation, Message
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.adapting.edits import edited_bytes, with_stamps
from warmturn.chat.prompt.image_tags import first_tag
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.markers import Markers
from warmturn.errors import RequestError

# A tag is a nonce, one of these letters, a message's index, and "x".
_START, _END, _TOOLS = "s", "e", "t"
# Tags can change what a template writes. A tag's place is then found by this many characters before
# it, up to this many characters past where it was expected.
_CONTEXT = 24
_MAX_DRIFT = 4096


@dataclass
class Outline:
    """Character positions in a rendered text. A message that the template leaves out has none.

    The indices are those of the client's messages, however these have been joined or split.
    """

    # Where the content starts, by the message's index. Assistant messages have no entry, because
    # they can begin in too many ways.
    starts: dict[int, int] = field(default_factory=dict)
    # Where the content ends, not counting its trailing white space.
    ends: dict[int, int] = field(default_factory=dict)
    tools: int | None = None  # where the first tool's name starts


def find_outline(
    template: Template, conversation: Conversation, text: str, pacer: Pacer = UNPACED
) -> Outline:
    """Return the outline of `text`, the rendering of an adapted conversation.

    The outline is empty if the template refuses the conversation with tags in it.
    """
    outline = Outline()
    nonce = "t" + conversation.work.nonce()
    try:
        with_tags = _with_tags(conversation, nonce, template.markers, pacer)
        tagged = template.markers.unstamp(template.render_stamped(with_tags, "outline", pacer))
    except RequestError:
        pacer.pause()  # this raises again if the cause was that the client has left
        return outline
    # For each tag, the split gives the text before it, its letter and its index.
    parts = re.split(rf"{nonce}([{_START}{_END}{_TOOLS}])(\d+)x", tagged)
    position = 0
    for piece, letter, digits in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        pacer.pause()
        index = int(digits)
        if letter == _START and conversation.images and not text.startswith(piece, position):
            piece = _as_before_an_image(piece, conversation.sent[index])
        piece_end = _find_end(piece, text, position)
        if piece_end is None:
            position += len(piece)
            continue
        position = piece_end
        if letter == _START:
            content = conversation.sent[index].parts[0]
            outline.starts.setdefault(index, position - _leading_space(content, text, position))
        elif letter == _END:
            outline.ends[index] = position
        elif outline.tools is None:
            outline.tools = position
    return outline


def _with_tags(
    conversation: Conversation, nonce: str, markers: Markers, pacer: Pacer
) -> Conversation:
    """Return the conversation with tags around each content, and before the first tool's name."""

    def tag(_: int, message: Message) -> Message:
        # An adapted message is the same object only after the same history, so `sent` is too.
        pacer.pause()
        message = with_stamps(message, markers)
        content = message.parts[0]
        pieces = []
        copied_until = 0
        for index, start, end in message.spans:
            role = conversation.sent[index].role
            body = content[start:end].strip()
            if not body and role not in ("user", "tool"):
                continue
            # The tags go inside the content's outer white space, which many templates trim.
            start = content.index(body, start)
            start_tag = "" if role == "assistant" else f"{nonce}{_START}{index}x"
            pieces += [content[copied_until:start], start_tag, body, f"{nonce}{_END}{index}x"]
            copied_until = start + len(body)
        if pieces:
            message = replace(message, parts=("".join([*pieces, content[copied_until:]]),))
        return message

    messages = conversation.work.map(f"tagged {nonce}", tag, conversation.messages, edited_bytes)
    tools = list(conversation.shown_tools)
    if tools:
        function = tools[0]["function"]
        tagged_name = f"{nonce}{_TOOLS}0x{function['name']}"
        tools[0] = {**tools[0], "function": {**function, "name": tagged_name}}
    return replace(conversation, messages=tuple(messages), shown_tools=tuple(tools))


def _as_before_an_image(header: str, message: Message) -> str:
    """Return a header without the space that SmolVLM's template writes only if text comes first."""
    return header.removesuffix(" ") if first_tag(message.parts[0]) == 0 else header


def _find_end(piece: str, text: str, position: int) -> int | None:
    """Return where `piece`, which should start at `position`, ends in `text`, or None."""
    expected = position + len(piece)
    if text.startswith(piece, position):
        return expected
    tail = piece[-_CONTEXT:]
    earlier = text.rfind(tail, max(position - _CONTEXT, 0), expected)
    later = text.find(tail, max(expected - len(tail), 0), expected + _MAX_DRIFT)
    ends = [start + len(tail) for start in (earlier, later) if start >= 0]
    return min(ends, key=lambda end: abs(end - expected), default=None)


def _leading_space(content: str, text: str, position: int) -> int:
    """Return how many characters before `position` may be the content's leading white space."""
    if not content[:1].isspace():
        return 0
    space = content[: len(content) - len(content.lstrip())]
    escaped = json.dumps(space)[1:-1]  # some templates write content as a JSON string
    for spelling in (space, escaped):
        if text.endswith(spelling, 0, position):
            return len(spelling)
    return 0
