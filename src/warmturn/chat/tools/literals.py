"""Reads values as models write them: JSON, Python literals, or Gemma's notation."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
GEMMA_QUOTE = '<|"|>'
# Of objects and arrays. A deeper value could overflow the stack of whatever handles it next.
MAX_DEPTH = 64

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r""""((?:[^"\\]++|\\.)*+)"|'((?:[^'\\]++|\\.)*+)\'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_WORD = re.compile(r"[-+.\w]+")
_NAME = re.compile(r"[^\s=:,(){}\[\]]+")
_PYTHON = {"True": True, "False": False, "None": None}


class Cursor:
    """A place in a text. Every method raises ValueError where the text is not as expected."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._depth = 0

    def skip(self, expected: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def expect(self, expected: str) -> None:
        if not self.skip(expected):
            raise ValueError(f"expected {expected}")

    def end(self) -> None:
        if self._text[self._at :].strip():
            raise ValueError("expected the end")

    def until(self, closing: str) -> str:
        start, end = self._at, self._text.index(closing, self._at)
        self._at = end + len(closing)
        return self._text[start:end]

    def name(self) -> str:
        string = self._string()
        return self._match(_NAME)[0] if string is None else string

    def items(self, read: Callable[[], T], closing: str) -> list[T]:
        if self._depth == MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
        self._depth += 1
        found = []
        while not self.skip(closing):
            found.append(read())
            if not self.skip(","):
                self.expect(closing)
                break
        self._depth -= 1
        return found

    def pairs(self, sign: str, closing: str) -> dict[str, Any]:
        def pair() -> tuple[str, Any]:
            key = self.name()
            self.expect(sign)
            return key, self.value()

        return dict(self.items(pair, closing))

    def value(self) -> Any:
        if (string := self._string()) is not None:
            return string
        if self.skip("["):
            return self.items(self.value, "]")
        if self.skip("{"):
            return self.pairs(":", "}")
        word = self._match(_WORD)[0]
        return _PYTHON[word] if word in _PYTHON else json.loads(word)

    def _string(self) -> str | None:
        if self.skip(GEMMA_QUOTE):
            return self.until(GEMMA_QUOTE)
        if not self._text.startswith(("'", '"'), self._at):
            return None
        match = self._match(_STRING)
        text = _ESCAPE.sub(_unescape, match[1] or match[2] or "")
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins escaped pairs

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self._at)):
            raise ValueError(f"expected {pattern.pattern}")
        self._at = match.end()
        return match


def read_value(text: str) -> Any:
    cursor = Cursor(text)
    value = cursor.value()
    cursor.end()
    return value


def depth_of(value: object) -> int:
    """How many levels of objects and arrays a value has."""
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) == 1:
        return _ESCAPED.get(code, match[0])
    return chr(min(int(code[1:], 16), 0x110000))  # one past the last is a ValueError
