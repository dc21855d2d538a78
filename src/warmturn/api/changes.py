"""Finds the place in a request at which its prompt first differs from an earlier prompt.

The cache knows the first token that differs. A client wants the message and the character in it.
A `position` here counts characters of the rendered prompt, and an `offset` characters of a message.
"""

from collections.abc import Callable

from warmturn.api.prompts import RenderedPrompt
from warmturn.api.results import Change
from warmturn.chat.conversation import Conversation
from warmturn.core.transcript import Culprit

# Takes the index of the first token that differs, and the part of the request that the cache
# holds responsible, or None if the cache does not know.
Locate = Callable[[int, Culprit | None], Change]

# How many characters a template may put before the first tool's name, and before a message's
# content. A change within that distance counts as part of the tools, or of the message.
_TOOLS_HEADER_LENGTH = 48
_MESSAGE_HEADER_LENGTH = 40


def locate_in_raw_prompt(token: int, culprit: Culprit | None) -> Change:
    """Return the change for a raw prompt, which has no messages to point to."""
    return Change(token, "prompt")


def locate_in_conversation(
    original: Conversation, rendered: RenderedPrompt, token: int, culprit: Culprit | None
) -> Change:
    """Return where token number `token` lies in `original`, the conversation as it was sent."""
    position = rendered.encoded.start(token)
    if culprit is None:
        culprit = _part_at(rendered, position)
    if not isinstance(culprit, int):
        return Change(token, culprit)
    # The culprit is an index into the rendered messages, of which the first may be a merger of
    # several that the client sent.
    offset = _offset_in_message(rendered, culprit, position)
    if culprit > 0:
        index = culprit + rendered.merged
    else:
        index, offset = _locate_in_merged(original, rendered, offset)
    return Change(token, "message", index, original.messages[index].role, offset)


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
    if previous not in outline.ends or rendered.conversation.messages[previous].tool_calls:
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
    """Return a position's offset in a message's content, or None in its reasoning or tool calls."""
    outline = rendered.outline
    message = rendered.conversation.messages[index]
    content = message.parts[0]
    if index in outline.starts:
        offset = max(0, position - outline.starts[index])
        return min(offset, len(content))
    if index not in outline.ends:
        return None
    # The outline has only the end of an assistant message's content, so count back from there.
    end = outline.ends[index]
    offset = len(content.rstrip()) - (end - position)
    if offset < 0:
        return None  # it is in the header or the reasoning
    if message.tool_calls and position > end:
        return None
    return min(offset, len(content))


def _locate_in_merged(
    original: Conversation, rendered: RenderedPrompt, offset: int | None
) -> tuple[int, int | None]:
    """Map an offset in the first rendered message to one of the messages that were merged into it.

    Return that message's index in `original`, and the offset within it.
    """
    content = rendered.conversation.messages[0].parts[0]
    end = len(content)
    for index in range(rendered.merged, 0, -1):
        parts = original.messages[index].parts
        if not parts:
            continue
        start = content.rfind(parts[0], 0, end)
        if start < 0:
            continue
        if offset is not None and offset >= start:
            return index, offset - start
        end = start
    return 0, offset
