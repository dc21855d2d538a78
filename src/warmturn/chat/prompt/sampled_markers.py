"""Decides which markers in an assistant's message the model sampled as tokens.

A reply may contain markers that were returned to the client as text: think tags, or a call that did
not parse. When the client sends that reply back, it hits the cache only if they are encoded as the
same tokens again. But a model that copies from a file spells the file's markers in ordinary tokens,
as it saw them.

The request does not say which of the two happened, so the messages before the reply decide. The
same history thus always gives the same tokens, on any server and after a restart. A wrong guess
costs one recompute of the rest of that reply.

The markers of turns and of tool results never count as sampled, and nor do any in a call's
arguments.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from warmturn.chat.conversation import Message
from warmturn.chat.pacing import Pacer
from warmturn.chat.searching import any_of
from warmturn.chat.tokens.markers import Markers


@dataclass(frozen=True)
class ReplyMarkers:
    """The tags with a meaning inside a reply. No marker of a turn or of a result belongs here."""

    openings: frozenset[str]  # of reasoning, or of calls
    closings: frozenset[str]  # of calls
    reasoning_closings: frozenset[str]
    others: frozenset[str]  # those inside a call, such as a quote

    @cached_property
    def all(self) -> frozenset[str]:
        return self.openings | self.closings | self.reasoning_closings | self.others


COMMON_REPLY_MARKERS = ReplyMarkers(
    openings=frozenset(
        {"<think>", "<|channel>", "<tool_call>", "<|tool_call_start|>", "<|tool_call>"}
        | {"<|python_tag|>"}
    ),
    closings=frozenset({"</tool_call>", "<|tool_call_end|>", "<tool_call|>"}),
    reasoning_closings=frozenset({"</think>", "<channel|>"}),
    others=frozenset({'<|"|>'}),
)

# A marker was copied if this many characters on one side of it are the same as in an earlier text.
# Fewer will do if the earlier text begins or ends that close to the marker.
_CONTEXT = 12
_MIN_CONTEXT = 4
# Only this many markers in one conversation are examined. Any after those stay text.
_MAX_EXAMINED = 1 << 15
_CONTEXT_BYTES = 128  # about the memory of one marker with its context


class SampledMarkerFinder:
    def __init__(self, markers: Markers, tags: ReplyMarkers = COMMON_REPLY_MARKERS) -> None:
        self.tags = tags
        self._pattern = any_of(tags.all.intersection(markers.spellings.values()))

    def nothing_seen(self, pacer: Pacer) -> "SeenMarkers":
        """Return what is known at the start of a conversation."""
        return SeenMarkers(self._pattern, self.tags, pacer)


class SeenMarkers:
    """Owns the markers that the model has seen as plain text so far, and the text beside each."""

    def __init__(self, pattern: re.Pattern[str], tags: ReplyMarkers, pacer: Pacer) -> None:
        self._tags = tags
        self._pacer = pacer
        self._pattern = pattern
        self._left_to_examine = _MAX_EXAMINED
        self._markers: set[str] = set()
        self._contexts: set[str] = set()

    def copy(self, pacer: Pacer) -> "SeenMarkers":
        other = SeenMarkers(self._pattern, self._tags, pacer)
        other._left_to_examine = self._left_to_examine
        other._markers = self._markers.copy()
        other._contexts = self._contexts.copy()
        return other

    @property
    def nbytes(self) -> int:
        return sys.getsizeof(self._contexts) + _CONTEXT_BYTES * len(self._contexts)

    def annotate(self, messages: Sequence[Message]) -> list[Message]:
        """Return the next messages with their `sampled_in_` fields set. Each must have one part."""
        annotated = []
        for message in messages:
            self._pacer.pause()
            if message.role == "assistant":
                in_reasoning = self._sampled_in(message.reasoning or "", is_reasoning=True)
                in_content: tuple[int, ...] = ()
                if message.has_foreign_text:
                    self._add_from(message.parts[0])
                else:
                    in_content = self._sampled_in(message.parts[0], is_reasoning=False)
                if in_reasoning or in_content:
                    message = replace(
                        message, sampled_in_reasoning=in_reasoning, sampled_in_content=in_content
                    )
            else:
                self._add_from(message.parts[0])
            annotated.append(message)
        return annotated

    def _add_from(self, text: str) -> None:
        """Note the markers in a text that the model was given."""
        for match in self._find(text):
            self._markers.add(match[0])
            self._contexts.update(_contexts(match, _CONTEXT))

    def _sampled_in(self, text: str, is_reasoning: bool) -> tuple[int, ...]:
        """Return where the sampled markers begin in a text that the model wrote."""
        positions = []
        is_open = False  # whether a sampled opening marker has yet to be closed
        for match in self._find(text):
            marker = match[0]
            start = match.start()
            if is_reasoning and marker in self._tags.reasoning_closings:
                continue  # as a token, it would have ended the reasoning
            if marker in self._markers:
                # The model may be quoting this one, so it counts only where a real one belongs.
                begins_line = start == 0 or text[start - 1] == "\n"
                if self._is_copy(match) or not (begins_line or is_open):
                    continue
            positions.append(start)
            if marker in self._tags.openings:
                is_open = True
            elif marker in self._tags.closings or marker in self._tags.reasoning_closings:
                is_open = False
        return tuple(positions)

    def _is_copy(self, match: re.Match[str]) -> bool:
        return any(
            not self._contexts.isdisjoint(_contexts(match, width))
            for width in range(_MIN_CONTEXT, _CONTEXT + 1)
        )

    def _find(self, text: str) -> Iterator[re.Match[str]]:
        for match in islice(self._pattern.finditer(text), self._left_to_examine):
            self._pacer.pause()
            self._left_to_examine -= 1
            yield match


def _contexts(match: re.Match[str], width: int) -> Iterator[str]:
    """Yield a marker with up to `width` characters before it, and then with those after it.

    A side that has no text is left out. A marker that is the whole text is yielded alone.
    """
    text = match.string
    start, end = match.span()
    if start > 0:
        yield text[max(0, start - width) : end]
    if end < len(text):
        yield text[start : end + width]
    if match[0] == text:
        yield text
