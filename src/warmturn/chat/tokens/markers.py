"""Tells the markers that a template wrote from the same characters in a client's text.

A marker is an added token that gives a conversation its structure, such as `<|im_start|>`. In the
template's own strings each one is *stamped*: a lone surrogate, which no valid text holds, stands in
for its first character. Only a stamped marker becomes its token. So it does not matter how a client
comes to spell one (in two fields, through a filter or the normaliser), and its text is not touched.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

_FIRST_STAMP = 0xD800
# Punctuation at both ends, as in `<think>` or `[INST]`.
_TAG = re.compile(r"[^\w\s].+[^\w\s]", re.DOTALL)
# A model may have been trained on these, even where its template has no use for them.
_WELL_KNOWN = re.compile(r"<\|.+\|>|</?(think|tool_call|tool_response)>")

# Never matches. The anchor lets a search give up at once, without trying every position.
_NOTHING = r"\A(?!)"


class Markers:
    def __init__(self, spellings: Mapping[int, str]) -> None:
        """`spellings` has each marker's text, by its token id."""
        self.spellings = spellings
        initials = sorted({spelling[0] for spelling in spellings.values()})
        self._stamps = {initial: chr(_FIRST_STAMP + i) for i, initial in enumerate(initials)}
        self._pattern = any_of(spellings.values())

    def stamp(self, text: str) -> str:
        """Stamp every marker in text that is the template's own."""
        return self.stamp_at(text, [found.start() for found in self._pattern.finditer(text)])

    def stamp_at(self, text: str, positions: Sequence[int]) -> str:
        """Stamp the markers that begin at `positions`, which ascend."""
        if not positions:
            return text
        pieces = []
        done = 0
        for position in positions:
            pieces += [text[done:position], self._stamps[text[position]]]
            done = position + 1
        return "".join([*pieces, text[done:]])

    def unstamp(self, stamped: str) -> str:
        for initial, stamp in self._stamps.items():
            stamped = stamped.replace(stamp, initial)
        return stamped

    def unstamped_in(self, stamped: str) -> set[str]:
        """The markers that the text spells without a stamp."""
        return set(self._pattern.findall(stamped))


class PromptText(str):
    """Rendered text that knows which of its markers are real. A slice of it no longer does."""

    stamped: str  # the same text, of the same length, with its stamps
    markers: Markers

    def __new__(cls, stamped: str, markers: Markers) -> Self:
        text = super().__new__(cls, markers.unstamp(stamped))
        text.stamped = stamped
        text.markers = markers
        return text


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches any of `texts`, and the longest where several begin, as a tokenizer does."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _NOTHING)


NO_MARKERS = Markers({})


def find_markers(tokenizer: Any, written: str) -> Markers:
    """The markers among the added tokens of transformers' `tokenizer`.

    `written` is all that the template is known to write. An added token that is not special counts
    only if it is a tag from there, or a well-known one. Others, such as white space or HTML tags,
    are ordinary text.
    """
    declared = set(tokenizer.chat_control_tokens or ())
    spellings = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        text = token.content
        flagged = token.special or text in declared
        is_written_tag = _TAG.fullmatch(text) and len(set(text)) > 1 and text in written
        if text.strip() and (flagged or is_written_tag or _WELL_KNOWN.fullmatch(text)):
            spellings[token_id] = text
    return Markers(spellings)
