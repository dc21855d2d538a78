"""A conversation as the engine takes it, with where each message lies in it."""

from dataclasses import dataclass

from warmturn.chat.conversation import Conversation
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.marks import find_marks
from warmturn.chat.prompt.outline import Outline, find_outline
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.core.request import Mark


@dataclass(frozen=True)
class Rendered:
    conversation: Conversation  # as adapted to the template
    merged: int  # how many leading system messages the adapting merged away
    encoded: Encoded
    outline: Outline
    marks: tuple[Mark, ...]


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
