"""Holds the text of a reply that has arrived, and lets a reader wait for more.

A reader is a generator. It yields when it cannot decide without more text, and is resumed when some
has come. So it reads like a parser of a whole text, and gives the same result wherever the text is
cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

from warmturn.chat.searching import any_of

T = TypeVar("T")
Reader: TypeAlias = Generator[None, None, T]
# Unlike `re`, this library can tell that a text is the beginning of a match.
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"

# A pattern's text is scanned again whenever more arrives, so its runs have a bounded length.
SPACE = r"\s{0,256}+"
# In a pattern, a group of this name is looked at but not consumed. It must be at the end.
AHEAD = "ahead"

_NON_SPACE = regex.compile(rf"{SPACE}(?s:.)")


class Scanner:
    """Owns the text that has not been consumed, and a record of what has since `start_record`."""

    def __init__(self) -> None:
        self.ended = False  # no more text will come
        self.cut_short = False  # a token limit ended the text, so the model had more to write
        self._text = ""
        self._position = 0
        self._record: list[str] | None = None

    @classmethod
    def of(cls, whole_text: str) -> "Scanner":
        scanner = cls()
        scanner.add(whole_text)
        scanner.ended = True
        return scanner

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def take(self, count: int) -> str:
        """Consume and return up to `count` characters of those that have arrived."""
        taken = self._text[self._position : self._position + count]
        self._position += len(taken)
        if self._record is not None:
            self._record.append(taken)
        return taken

    def give_back(self, text: str) -> None:
        """Undo the consumption of `text`, which is the end of what has been consumed."""
        self._text = text + self._text[self._position :]
        self._position = 0
        if self._record is not None:
            recorded = "".join(self._record)
            self._record = [recorded[: len(recorded) - len(text)]]

    def start_record(self) -> None:
        self._record = []

    def end_record(self) -> str:
        """Return all that has been consumed since `start_record`."""
        recorded = "".join(self._record or ())
        self._record = None
        return recorded

    def peek(self, pattern: Pattern) -> "Reader[Match | None]":
        """Match the pattern against what comes next, and consume nothing."""
        while True:
            found = pattern.match(self._text, self._position, partial=not self.ended)
            # A match that reaches the end of the text might grow with more.
            if found is None or self.ended or found.end() < len(self._text):
                return found
            yield

    def match(self, pattern: Pattern) -> "Reader[Match | None]":
        """Match the pattern against what comes next, and consume what it matches."""
        found = yield from self.peek(pattern)
        if found:
            self.take_match(found)
        return found

    def take_match(self, found: Match) -> str:
        """Consume and return the text of a match that `peek` has just given."""
        end = found.start(AHEAD) if AHEAD in found.re.groupindex else found.end()
        return self.take(end - found.start())

    def skip(self, expected: str) -> Reader[bool]:
        """Consume `expected` if it comes next, and return whether it did."""
        while not self._text.startswith(expected, self._position):
            rest = self._text[self._position : self._position + len(expected)]
            if self.ended or not expected.startswith(rest):
                return False
            yield
        self.take(len(expected))
        return True

    def at_end(self) -> Reader[bool]:
        """Return whether the rest of the reply is blank."""
        return (yield from self.peek(_NON_SPACE)) is None

    def until(
        self, markers: tuple[str, ...], receive: Callable[[str], object]
    ) -> Reader[str | None]:
        """Pass text to `receive` as it comes, up to the first of the markers, and return that one.

        The marker is not consumed. If the reply ends without one, the result is None.
        """
        pattern, beginnings, longest = _search_for(markers)
        while True:
            text = self._text
            end = len(text)
            if not self.ended:
                # Hold back an end that may yet become a marker.
                tail = range(max(self._position, end - longest), end)
                end = next((start for start in tail if text[start:] in beginnings), end)
            found = pattern.search(text, self._position)
            if found and found.start() < end:
                receive(self.take(found.start() - self._position))
                return found[0]
            receive(self.take(end - self._position))
            if self.ended:
                return None
            yield


def finish(reader: Reader[T]) -> T:
    """Return the result of a reader whose scanner has its whole text."""
    try:
        next(reader)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a reader waited for text after the end")


@lru_cache(maxsize=256)
def _search_for(markers: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """Return a pattern for any of the markers, their proper prefixes, and the greatest length."""
    beginnings = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
    return any_of(markers), beginnings, max(map(len, markers), default=0)
