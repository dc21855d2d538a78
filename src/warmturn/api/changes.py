"""Finds the place in a request at which its prompt first differs from an earlier prompt.

The cache knows the first token that differs. A client wants the message and the character in it.
A `position` here counts characters of the rendered prompt, and an `offset` characters of a message.
"""

import re
from collections.abc import Callable

from warmturn.api.prompts import RenderedPrompt
from warmturn.api.results import Change
from warmturn.chat.conversation import SYSTEM_ROLES
from warmturn.chat.prompt.image_tags import first_tag
from warmturn.core.edits import EditKind
from warmturn.core.transcript import Culprit

# Takes the index of the first token that differs, and the part of the request that the cache
# holds responsible, or None if the cache does not know.
Locate = Callable[[int, Culprit | None], Change]

# How many characters a template may put before the first tool's name, and before a message's
# content. A change within that distance counts as part of the tools, or of the message.
_TOOLS_HEADER_LENGTH = 48
_MESSAGE_HEADER_LENGTH = 40

_STABLE_PROMPTS = "--stable-prompts (stable_prompts=True in Python)"
_DATE_ADVICE = (
    "The chat template prints today's date, and the date has changed. "
    f"With {_STABLE_PROMPTS}, the prompt does not depend on the date."
)
_TOOL_ORDER_ADVICE = (
    "The same tools came in another order. "
    f"With {_STABLE_PROMPTS}, tools are shown in the order of their names."
)
_TIME_ADVICE = (
    "The text that changed is a time or a date. Leave it out, or put it in the newest message."
)
_IMAGE_ADVICE = (
    "An image is not the same file as before. Send earlier images again exactly as they were."
)
# 12:30:05 with any fraction, 2026-01-31, 1/31/2026, or a Unix time of this century.
_TIME = re.compile(
    r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?|\d{4}-\d\d-\d\d|\d{1,2}[./]\d{1,2}[./]\d{4}"
    r"|\b1\d{9}(\d{3}|\.\d+)?\b"
)
_TIME_LENGTH = 32  # characters on either side of a change that are searched for one


def locate_in_raw_prompt(token: int, culprit: Culprit | None) -> Change:
    """Return the change for a raw prompt, which has no messages to point to."""
    return Change(token, "prompt")


def locate_in_conversation(rendered: RenderedPrompt, token: int, culprit: Culprit | None) -> Change:
    """Return where token number `token` lies in the conversation as it was sent."""
    position = rendered.encoded.start(token)
    if _is_in_date(rendered, token, culprit):
        return Change(token, "template", advice=_DATE_ADVICE)
    if culprit is None:
        culprit = _part_at(rendered, position)
    if culprit == "tool order":
        return Change(token, "tools", advice=_TOOL_ORDER_ADVICE)
    if not isinstance(culprit, int):
        return Change(token, culprit)
    offset = _offset_in_message(rendered, culprit, position)
    role = rendered.original.messages[culprit].role
    advice = _TIME_ADVICE if role in SYSTEM_ROLES and _is_in_time(rendered, token) else None
    if _is_in_image(rendered, token):
        advice = _IMAGE_ADVICE
    return Change(token, "message", culprit, role, offset, advice)


def kind_of_change(change: Change, rendered: RenderedPrompt | None) -> EditKind:
    """Return the kind of a change that was located in this prompt, or in a raw one."""
    if change.part == "tools":
        return "tool_order" if change.advice == _TOOL_ORDER_ADVICE else "tools"
    if change.part != "message":
        return change.part
    assert rendered is not None and change.message is not None
    roles = [message.role for message in rendered.original.messages]
    if all(role in SYSTEM_ROLES for role in roles[: change.message + 1]):
        return "system"
    is_last_reply = change.role == "assistant" and "assistant" not in roles[change.message + 1 :]
    return "reply" if is_last_reply else "history"


def _is_in_date(rendered: RenderedPrompt, token: int, culprit: Culprit | None) -> bool:
    """Return whether a token is part of a date that the template has printed."""
    start = rendered.encoded.start(token)
    end = rendered.encoded.start(token + 1)
    text = rendered.encoded.text
    has_date = any(
        text.find(date, max(0, start - len(date) + 1), end + len(date) - 1) >= 0
        for date in rendered.dates
    )
    # A client may write today's date too, in a message or in a tool.
    if not has_date or _is_in_messages(rendered, end):
        return False
    return culprit == "template" or not _is_in_tools(rendered, start)


def _is_in_time(rendered: RenderedPrompt, token: int) -> bool:
    """Return whether a token is part of something that is written like a time or a date."""
    start = rendered.encoded.start(token)
    end = rendered.encoded.start(token + 1)
    times = _TIME.finditer(rendered.encoded.text, max(0, start - _TIME_LENGTH), end + _TIME_LENGTH)
    return any(time.start() < end and start < time.end() for time in times)


def _is_in_image(rendered: RenderedPrompt, token: int) -> bool:
    images = rendered.encoded.text.images
    tokens = rendered.encoded.tokens
    return images is not None and token < len(tokens) and int(tokens[token]) == images.token


def _is_in_messages(rendered: RenderedPrompt, position: int) -> bool:
    """Return whether a position lies in a message's content, or past the system prompt."""
    outline = rendered.outline
    for index, start in outline.starts.items():
        is_system = rendered.conversation.sent[index].role in SYSTEM_ROLES
        if start < position and not (is_system and position > outline.ends.get(index, 0) + 1):
            return True
    return False


def _part_at(rendered: RenderedPrompt, position: int) -> Culprit:
    """Return what is rendered at a position: the tools, the template's own text, or a message."""
    if _is_in_tools(rendered, position):
        return "tools"
    outline = rendered.outline
    not_yet_ended = [index for index, end in outline.ends.items() if position <= end]
    if not not_yet_ended:
        return "template"
    index = min(not_yet_ended)
    header_start = outline.starts.get(index, 0) - _MESSAGE_HEADER_LENGTH
    if position >= header_start:
        return index
    if index == 0:
        return "template"
    # The position is before this message's header. That text belongs to the previous message if
    # the previous message has tool calls, which follow its content, or has no content at all.
    previous = index - 1
    if previous not in outline.ends or rendered.conversation.sent[previous].tool_calls:
        return previous
    return index


def _is_in_tools(rendered: RenderedPrompt, position: int) -> bool:
    """Return whether a position lies in the tool definitions.

    The outline has only their start. They begin after any message content that comes before them
    has ended, and last until the next message's content.
    """
    outline = rendered.outline
    if outline.tools is None or position < outline.tools - _TOOLS_HEADER_LENGTH:
        return False
    for index, start in outline.starts.items():
        if start <= position < outline.ends.get(index, 0):
            return False  # it is inside a message's content
        if outline.tools < start <= position:
            return False  # a message has begun since the tools
    return True


def _offset_in_message(rendered: RenderedPrompt, index: int, position: int) -> int | None:
    """Return a position's offset in a message's content, or None in its reasoning or tool calls.

    It is None past the message's first image too, since an image has no length in characters.
    """
    outline = rendered.outline
    message = rendered.conversation.sent[index]
    content = message.parts[0]
    image_start = first_tag(content)
    if index in outline.starts:
        offset = max(0, position - outline.starts[index])
        return None if 0 <= image_start < offset else min(offset, len(content))
    if index not in outline.ends or image_start >= 0:
        return None
    # The outline has only the end of an assistant message's content, so count back from there.
    end = outline.ends[index]
    offset = len(content.rstrip()) - (end - position)
    if offset < 0:
        return None  # it is in the header or the reasoning
    if message.tool_calls and position > end:
        return None
    return min(offset, len(content))
