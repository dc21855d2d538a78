"""A conversation as the engine takes it, with the way back from a token to its message."""

from dataclasses import dataclass

from warmturn.api.results import Change
from warmturn.chat.conversation import Conversation
from warmturn.chat.marks import find_marks
from warmturn.chat.outline import Outline, find_outline
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.template import Template
from warmturn.chat.tokenizer import Encoded, Tokenizer
from warmturn.request import Mark

# Characters that a template may put before a tool's name, and before a message's content.
_TOOL_HEAD, _HEADER = 48, 40


@dataclass(frozen=True)
class Rendered:
    conversation: Conversation  # as adapted to the template
    merged: int  # how many leading system messages the adapting merged away
    encoded: Encoded
    outline: Outline
    marks: tuple[Mark, ...]

    def locate(self, token: int) -> Change:
        """Name the part of the conversation that a token of the prompt renders."""
        at, outline, messages = self.encoded.start(token), self.outline, self.conversation.messages
        if outline.tools is not None and at >= outline.tools - _TOOL_HEAD:
            # The tools last until the next content, and any content that they follow has ended.
            inside = any(
                start <= at < outline.ends.get(i, 0) for i, start in outline.starts.items()
            )
            if not inside and not any(
                outline.tools < start <= at for start in outline.starts.values()
            ):
                return Change(token, "tools")
        index = next((i for i, end in sorted(outline.ends.items()) if at <= end), None)
        if index is None or (index == 0 and at < outline.starts.get(0, 0) - _HEADER):
            return Change(token, "template")
        # A message without content has no end of its own: it lies before the next one's start.
        before = index - 1
        if (
            before >= 0
            and before not in outline.ends
            and at < outline.starts.get(index, 0) - _HEADER
        ):
            index = before
        content = messages[index].parts[0].rstrip()
        start = outline.starts.get(index, outline.ends.get(index, at + 1) - len(content))
        offset = at - start if at >= start else 0 if index in outline.starts else None
        return Change(
            token, "message", index + self.merged * bool(index), messages[index].role, offset
        )


def render(
    template: Template,
    tokenizer: Tokenizer,
    conversation: Conversation,
    limit: int,
    pacer: Pacer = UNPACED,
) -> Rendered:
    adapted = template.adapt(conversation, pacer)
    encoded = tokenizer.encode(template.render(adapted, pacer, limit), limit, pacer)
    outline = find_outline(template, adapted, encoded.text, pacer)
    marks = find_marks(template, tokenizer, adapted, encoded, outline, pacer)
    merged = len(conversation.messages) - len(adapted.messages)
    return Rendered(adapted, merged, encoded, outline, marks)
