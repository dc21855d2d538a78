"""Names the place in a request where its prompt parts from an earlier one."""

from collections.abc import Callable

from warmturn.api.prompts import Rendered
from warmturn.api.results import Change
from warmturn.chat.conversation import Conversation
from warmturn.core.transcript import Culprit

# Takes the first token that differs, and what the cache blames for it, if it knows.
Locate = Callable[[int, Culprit | None], Change]

# Characters that a template may put before a tool's name, and before a message's content.
_TOOL_HEAD = 48
_HEADER = 40


def locate_in_raw_prompt(token: int, culprit: Culprit | None) -> Change:
    return Change(token, "prompt")


def locate_in_conversation(
    given: Conversation, rendered: Rendered, token: int, culprit: Culprit | None
) -> Change:
    """`given` is the conversation as the client sent it."""
    at = rendered.encoded.start(token)
    if culprit is None:
        culprit = _part_at(rendered, at)
    if not isinstance(culprit, int):
        return Change(token, culprit)
    offset = _offset(rendered, culprit, at)
    if culprit > 0:
        index = culprit + rendered.merged
    else:
        index, offset = _unmerge(given, rendered, offset)
    return Change(token, "message", index, given.messages[index].role, offset)


def _part_at(rendered: Rendered, at: int) -> Culprit:
    """What is rendered at a character of the prompt."""
    outline, messages = rendered.outline, rendered.conversation.messages
    if outline.tools is not None and at >= outline.tools - _TOOL_HEAD:
        # The tools last until the next content, and any content that they follow has ended.
        inside = any(start <= at < outline.ends.get(i, 0) for i, start in outline.starts.items())
        passed = any(outline.tools < start <= at for start in outline.starts.values())
        if not (inside or passed):
            return "tools"
    index = min((i for i, end in outline.ends.items() if at <= end), default=None)
    if index is None or (index == 0 and at < outline.starts.get(0, 0) - _HEADER):
        return "template"
    # Calls, and a message without content, lie before the next message's header.
    before = index - 1
    open_ended = before >= 0 and (before not in outline.ends or messages[before].tool_calls)
    if open_ended and at < outline.starts.get(index, 0) - _HEADER:
        return before
    return index


def _offset(rendered: Rendered, index: int, at: int) -> int | None:
    """In a message's content. None for its reasoning and its calls."""
    outline, message = rendered.outline, rendered.conversation.messages[index]
    if index in outline.starts:
        return min(max(0, at - outline.starts[index]), len(message.parts[0]))
    if index not in outline.ends:
        return None
    offset = len(message.parts[0].rstrip()) - (outline.ends[index] - at)
    in_calls = message.tool_calls and at > outline.ends[index]
    return None if offset < 0 or in_calls else min(offset, len(message.parts[0]))


def _unmerge(given: Conversation, rendered: Rendered, offset: int | None) -> tuple[int, int | None]:
    """Which of the client's leading messages holds an offset in the one that they became."""
    content = rendered.conversation.messages[0].parts[0]
    end = len(content)
    for index in range(rendered.merged, 0, -1):
        parts = given.messages[index].parts
        start = content.rfind(parts[0], 0, end) if parts else -1
        if start < 0:
            continue
        if offset is not None and offset >= start:
            return index, offset - start
        end = start
    return 0, offset
