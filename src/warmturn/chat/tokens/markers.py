"""Tells the markers that a template wrote from the same characters in a client's text.

A *marker* is an added token that gives a conversation its structure, such as `<|im_start|>`. Every
marker in the template's own strings is *stamped*: its first character is replaced by a lone
surrogate, which no valid text contains. Only a stamped marker is encoded as its token.

So a client cannot forge a marker, however it comes to spell one (across two fields, through a
filter of the template, or through the normaliser), and the client's text needs no escaping.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

from warmturn.chat.conversation import ShownImage
from warmturn.chat.searching import any_of

_FIRST_SURROGATE = 0xD800
# A tag has punctuation at both ends, as in `<think>` or `[INST]`.
_TAG = re.compile(r"[^\w\s].+[^\w\s]", re.DOTALL)
# A model may have been trained on these, even if its template does not use them.
_WELL_KNOWN = re.compile(r"<\|.+\|>|</?(think|tool_call|tool_response)>")


class Markers:
    """One tokenizer's markers, and the stamp for each character that begins one."""

    def __init__(self, spellings: Mapping[int, str]) -> None:
        """`spellings` has each marker's text, by its token id."""
        self.spellings = spellings
        initials = sorted({spelling[0] for spelling in spellings.values()})
        self._stamps = {initial: chr(_FIRST_SURROGATE + i) for i, initial in enumerate(initials)}
        self._pattern = any_of(spellings.values())

    def stamp(self, text: str) -> str:
        """Stamp every marker in `text`, which must come from the template and not a client."""
        return self.stamp_at(text, [match.start() for match in self._pattern.finditer(text)])

    def stamp_at(self, text: str, positions: Sequence[int]) -> str:
        """Stamp the markers that begin at `positions`, which are in ascending order."""
        if not positions:
            return text
        pieces = []
        copied_until = 0
        for position in positions:
            pieces += [text[copied_until:position], self._stamps[text[position]]]
            copied_until = position + 1
        return "".join([*pieces, text[copied_until:]])

    def unstamp(self, stamped: str) -> str:
        """Return the text with each stamp replaced by the character that it stands for."""
        for initial, stamp in self._stamps.items():
            stamped = stamped.replace(stamp, initial)
        return stamped

    def unstamped_in(self, stamped: str) -> set[str]:
        """Return the markers that the text spells without a stamp."""
        return set(self._pattern.findall(stamped))


class PromptImages(NamedTuple):
    """The images in a rendered text.

    An image has thousands of tokens, nearly all the same. The text spells each run of that token
    once, and the tokenizer repeats it.
    """

    shown: tuple[ShownImage, ...]  # in order
    token: int
    runs: tuple[int, ...]  # how many tokens each spelling stands for


class PromptText(str):
    """Rendered text that remembers which of its markers are stamped.

    As a string it has no stamps. A slice of it is a plain `str`, which does not remember them.
    """

    stamped: str  # the same text, of the same length, with its stamps
    markers: Markers
    images: PromptImages | None

    def __new__(cls, stamped: str, markers: Markers, images: PromptImages | None = None) -> Self:
        text = super().__new__(cls, markers.unstamp(stamped))
        text.stamped = stamped
        text.markers = markers
        text.images = images
        return text


NO_MARKERS = Markers({})


def only_markers(hf_tokenizer: Any, spellings: Collection[str]) -> Markers:
    """Return the added tokens that have these spellings, as markers."""
    added = hf_tokenizer.added_tokens_decoder.items()
    return Markers({number: token.content for number, token in added if token.content in spellings})


def find_markers(hf_tokenizer: Any, template_text: str, known: Collection[str] = ()) -> Markers:
    """Return the markers among the added tokens of a transformers tokenizer.

    `template_text` is all the text that the template is known to write. An added token that is not
    special is a marker only if it is a tag in that text, or a well-known tag. Other added tokens,
    such as runs of white space or HTML tags, are ordinary text, unless they are in `known`.
    """
    declared = {*(hf_tokenizer.chat_control_tokens or ()), *known}
    spellings = {}
    for token_id, token in hf_tokenizer.added_tokens_decoder.items():
        text = token.content
        is_special = token.special or text in declared
        is_template_tag = _TAG.fullmatch(text) and len(set(text)) > 1 and text in template_text
        if text.strip() and (is_special or is_template_tag or _WELL_KNOWN.fullmatch(text)):
            spellings[token_id] = text
    return Markers(spellings)
