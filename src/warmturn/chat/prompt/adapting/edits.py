"""Joins and extends messages that have one part, and keeps their positions right.

A message's positions are those of its markers, and its `spans`, which say where the client's text
lies in it.
"""

import re
import sys
from dataclasses import replace

from warmturn.chat.conversation import Message, Span
from warmturn.chat.tokens.markers import Markers

PARAGRAPH = "\n\n"
_MESSAGE_BYTES = 384
_STAMP = re.compile("[\ud800-\udfff]")


def prepend(text: str, message: Message) -> Message:
    """Return the message with plain `text` before its content."""
    shift = len(text)
    return replace(
        message,
        parts=(text + message.parts[0],),
        sampled_in_content=tuple(position + shift for position in message.sampled_in_content),
        spans=tuple(
            Span(span.source, span.start + shift, span.end + shift) for span in message.spans
        ),
    )


def append(message: Message, separator: str, stamped: str, markers: Markers) -> Message:
    """Return the message with a stamped text after its content, and `separator` between the two."""
    head = message.parts[0] + separator if message.parts[0] else ""
    positions = [len(head) + stamp.start() for stamp in _STAMP.finditer(stamped)]
    return replace(
        message,
        parts=(head + markers.unstamp(stamped),),
        sampled_in_content=(*message.sampled_in_content, *positions),
    )


def with_stamps(message: Message, markers: Markers) -> Message:
    """Return the message with its content stamped, so that tags can be put anywhere in that."""
    if not message.sampled_in_content:
        return message
    stamped = markers.stamp_at(message.parts[0], message.sampled_in_content)
    return replace(message, parts=(stamped,), sampled_in_content=())


def edited_bytes(message: Message) -> int:
    """Return an estimate of the memory that a copy of a message with new content takes."""
    return _MESSAGE_BYTES + sys.getsizeof(message.parts[0])


def join(messages: list[Message]) -> Message:
    """Return one message with all that `messages` have, in the role of the last."""
    if len(messages) == 1:
        return messages[0]
    content = _Paragraphs()
    reasoning = _Paragraphs()
    spans = []
    for message in messages:
        shift = content.add(message.parts[0], message.sampled_in_content)
        spans += [Span(span.source, span.start + shift, span.end + shift) for span in message.spans]
        reasoning.add(message.reasoning or "", message.sampled_in_reasoning)
    return replace(
        messages[-1],
        parts=(PARAGRAPH.join(content.texts),),
        reasoning=PARAGRAPH.join(reasoning.texts) or None,
        loaded_tools=tuple(tool for message in messages for tool in message.loaded_tools),
        sampled_in_content=tuple(content.positions),
        sampled_in_reasoning=tuple(reasoning.positions),
        spans=tuple(spans),
    )


class _Paragraphs:
    """Owns texts that will be joined, and the positions that their markers will then have."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.positions: list[int] = []
        self._length = 0

    def add(self, text: str, positions: tuple[int, ...]) -> int:
        """Add a text unless it is empty, and return where it will start."""
        if not text:
            return self._length
        start = self._length + len(PARAGRAPH) if self.texts else 0
        self.texts.append(text)
        self.positions += [start + position for position in positions]
        self._length = start + len(text)
        return start
