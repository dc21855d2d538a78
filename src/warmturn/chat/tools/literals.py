"""Reads values as models write them: JSON, Python literals, or Gemma's notation."""

import json
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
GEMMA_QUOTE = '<|"|>'
# The most levels of objects and arrays. A deeper value could overflow the stack of whatever code
# handles it next.
MAX_DEPTH = 64

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r""""((?:[^"\\]++|\\.)*+)"|'((?:[^'\\]++|\\.)*+)\'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
# What the character after a backslash stands for.
_SHORT_ESCAPES = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_WORD = re.compile(r"[-+.\w]+")  # a number, or a constant such as `true`
_NAME = re.compile(r"[^\s=:,(){}\[\]]+")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class Cursor:
    """Reads a text from left to right. It owns the position, and the depth of nesting there.

    Every method raises ValueError if the text is not as expected.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._depth = 0

    def skip(self, expected: str) -> bool:
        """Move past white space, and past `expected` if that comes next. Return whether it did."""
        self._match(_SPACE)
        if not self._text.startswith(expected, self._position):
            return False
        self._position += len(expected)
        return True

    def expect(self, expected: str) -> None:
        if not self.skip(expected):
            raise ValueError(f"expected {expected}")

    def expect_end(self) -> None:
        if self._text[self._position :].strip():
            raise ValueError("expected the end")

    def read_until(self, closing: str) -> str:
        """Return the text before the next `closing`, and move past both."""
        start = self._position
        end = self._text.index(closing, start)
        self._position = end + len(closing)
        return self._text[start:end]

    def read_name(self) -> str:
        """Read a key or a function's name, with or without quotes."""
        string = self._read_string()
        return self._match(_NAME)[0] if string is None else string

    def read_items(self, read_item: Callable[[], T], closing: str) -> list[T]:
        """Read items with commas between them, and then `closing`."""
        if self._depth == MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
        self._depth += 1
        items = []
        while not self.skip(closing):
            items.append(read_item())
            if not self.skip(","):
                self.expect(closing)
                break
        self._depth -= 1
        return items

    def read_pairs(self, separator: str, closing: str) -> dict[str, Any]:
        """Read items that each have a key, `separator` and a value, and then `closing`."""

        def read_pair() -> tuple[str, Any]:
            key = self.read_name()
            self.expect(separator)
            return key, self.read_value()

        return dict(self.read_items(read_pair, closing))

    def read_value(self) -> Any:
        if (string := self._read_string()) is not None:
            return string
        if self.skip("["):
            return self.read_items(self.read_value, "]")
        if self.skip("{"):
            return self.read_pairs(":", "}")
        word = self._match(_WORD)[0]
        return _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else json.loads(word)

    def _read_string(self) -> str | None:
        """Read a quoted string, or return None if something else comes next."""
        if self.skip(GEMMA_QUOTE):
            return self.read_until(GEMMA_QUOTE)
        if not self._text.startswith(("'", '"'), self._position):
            return None
        match = self._match(_STRING)
        text = _ESCAPE.sub(_unescape, match[1] or match[2] or "")
        # The round trip joins each escaped surrogate pair into one character.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self._position)):
            raise ValueError(f"expected {pattern.pattern}")
        self._position = match.end()
        return match


def read_value(text: str) -> Any:
    """Return the one value that the whole of `text` spells, or raise ValueError."""
    cursor = Cursor(text)
    value = cursor.read_value()
    cursor.expect_end()
    return value


def depth_of(value: object) -> int:
    """Return how many levels of objects and arrays a value has."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def _unescape(match: re.Match[str]) -> str:
    escape = match[1]
    if len(escape) == 1:
        return _SHORT_ESCAPES.get(escape, match[0])
    # Just past the last code point, `chr` raises ValueError. Far past it, it raises OverflowError.
    return chr(min(int(escape[1:], 16), sys.maxunicode + 1))
