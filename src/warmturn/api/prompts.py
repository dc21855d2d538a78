"""Renders a conversation with the chat template, and tokenises the result."""

from dataclasses import dataclass

from warmturn.api.digests import Digests, digest_conversation
from warmturn.chat.conversation import Conversation
from warmturn.chat.memo import NO_MEMO, Memo
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.marks import find_marks
from warmturn.chat.prompt.outline import Outline, find_outline
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.markers import PromptText
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.core.images import ImageFormat, PlacedImage
from warmturn.core.request import Mark


@dataclass(frozen=True)
class RenderedPrompt:
    """A conversation as a prompt, with the position of each message in it."""

    original: Conversation  # as the client sent it
    conversation: Conversation  # after `Template.adapt`
    encoded: Encoded  # the prompt's text and tokens
    outline: Outline  # where each of the client's messages lies in the text
    marks: tuple[Mark, ...]  # where later prompts are likely to branch off
    digests: Digests
    dates: tuple[str, ...]  # each text that the template may have printed for today's date
    memo: Memo  # of the request's tenant and salt


def render(
    template: Template,
    tokenizer: Tokenizer,
    conversation: Conversation,
    limit: int,
    pacer: Pacer = UNPACED,
    memo: Memo = NO_MEMO,
) -> RenderedPrompt:
    """Return the prompt for a conversation. Past `limit` tokens, raise ContextOverflowError."""
    adapted = template.adapt(conversation, pacer, limit, memo)
    text = template.render(adapted, pacer, limit)
    encoded = tokenizer.encode(text, limit, pacer, memo)
    outline = find_outline(template, adapted, encoded.text, pacer)
    marks = find_marks(template, tokenizer, adapted, encoded, outline, pacer)
    digests = digest_conversation(adapted, pacer)
    adapted.work.keep()
    dates = template.clock.dates()
    return RenderedPrompt(conversation, adapted, encoded, outline, marks, digests, dates, memo)


def place_images(encoded: Encoded, image_format: ImageFormat | None) -> tuple[PlacedImage, ...]:
    """Return where a prompt's images lie in its tokens."""
    if image_format is None or encoded.text.images is None:
        return ()
    placed: list[PlacedImage] = []
    for shown in encoded.text.images.shown:
        start = placed[-1].end if placed else 0
        placed.append(image_format.place(shown.image, encoded.tokens, start))
    return tuple(placed)


def render_text(
    template: Template, conversation: Conversation, limit: int | None, pacer: Pacer, memo: Memo
) -> PromptText:
    """Return only the text of a conversation's prompt, for a request that generates nothing."""
    adapted = template.adapt(conversation, pacer, limit, memo)
    text = template.render(adapted, pacer, limit)
    adapted.work.keep()
    return text
