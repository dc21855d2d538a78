"""Decides which markers in an assistant's message the model sampled as tokens.

A reply may hold markers that we returned as text: think tags, or a call that did not parse. Sent
back, they hit only as the same tokens. But a model that copies a file spells its markers in
ordinary tokens, as it saw them. The request does not say which it was, so the history before the
message decides: the same history always gives the same tokens, on any server and after a restart.
A wrong guess costs the rest of that one reply, once.

Markers of turns and of tool results are never taken for sampled, and nor is a call's argument.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from warmturn.chat.conversation import Message
from warmturn.chat.pacing import Pacer
from warmturn.chat.tokens.markers import Markers, any_of
from warmturn.chat.tools import calls

# Harmony's are absent: its calls and its reasoning are turns.
_NOTATIONS = (calls.JSON, calls.XML, calls.PYTHONIC, calls.GEMMA, calls.BARE_JSON)
_THOUGHT_ENDS = {"</think>", "<channel|>"}
_OPENINGS = {"<think>", "<|channel>", *(notation.opening for notation in _NOTATIONS)}
_CLOSINGS = {*_THOUGHT_ENDS, *(notation.closing for notation in _NOTATIONS)}
_SAMPLED = {*_OPENINGS, *_CLOSINGS, *calls.GEMMA.quotes}

# So many characters on one side of a marker show it to be a copy, or fewer where a file ends.
_NEIGHBOURS = 12
_FEWEST_NEIGHBOURS = 4
_MOST_LOOKED_AT = 1 << 15  # markers in one history. Any after those are text


class Echoes:
    def __init__(self, markers: Markers) -> None:
        self._pattern = any_of(_SAMPLED.intersection(markers.spellings.values()))

    def note_sampled(self, messages: Sequence[Message], pacer: Pacer) -> list[Message]:
        """Return messages of one part each, with the places of their sampled markers."""
        history = _History(self._pattern, pacer)
        noted = []
        for message in messages:
            pacer.pause()
            if message.role == "assistant":
                in_reasoning = history.sampled(message.reasoning or "", reasoning=True)
                in_content = history.sampled(message.parts[0], reasoning=False)
                if in_reasoning or in_content:
                    message = replace(
                        message, sampled_in_reasoning=in_reasoning, sampled_in_content=in_content
                    )
            else:
                history.read(message.parts[0])
            noted.append(message)
        return noted


class _History:
    """The markers that the model has seen as plain text so far."""

    def __init__(self, pattern: re.Pattern[str], pacer: Pacer) -> None:
        self._pacer = pacer
        self._pattern = pattern
        self._left = _MOST_LOOKED_AT
        self._spelled: set[str] = set()
        self._surroundings: set[str] = set()

    def read(self, text: str) -> None:
        for found in self._find(text):
            self._spelled.add(found[0])
            self._surroundings.update(_surroundings(found, _NEIGHBOURS))

    def sampled(self, text: str, reasoning: bool) -> tuple[int, ...]:
        positions = []
        opened = False
        for found in self._find(text):
            marker, start = found[0], found.start()
            if reasoning and marker in _THOUGHT_ENDS:
                continue  # as a token, it would have ended the reasoning
            if marker in self._spelled:
                begins_line = start == 0 or text[start - 1] == "\n"
                if self._is_copy(found) or not (begins_line or opened):
                    continue
            positions.append(start)
            opened = marker in _OPENINGS or (opened and marker not in _CLOSINGS)
        return tuple(positions)

    def _is_copy(self, found: re.Match[str]) -> bool:
        return any(
            not self._surroundings.isdisjoint(_surroundings(found, width))
            for width in range(_FEWEST_NEIGHBOURS, _NEIGHBOURS + 1)
        )

    def _find(self, text: str) -> Iterator[re.Match[str]]:
        for found in islice(self._pattern.finditer(text), self._left):
            self._pacer.pause()
            self._left -= 1
            yield found


def _surroundings(found: re.Match[str], width: int) -> Iterator[str]:
    """A marker with the text before it, and with the text after it, where there is any."""
    text = found.string
    start, end = found.span()
    if start > 0:
        yield text[max(0, start - width) : end]
    if end < len(text):
        yield text[start : end + width]
    if found[0] == text:
        yield text
