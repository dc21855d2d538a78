"""Reads values as models write them: in JSON, in Python's syntax, or in Gemma's.

One reader takes all three, which also forgives the usual slips in JSON: single or triple quotes,
bare keys, `True`, a comma before a closing bracket, and raw line breaks or unknown escapes.
"""

import json
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import regex

from warmturn.chat.tools.scanner import AHEAD, SPACE, Pattern, Reader, Scanner, finish

# The most levels of objects and arrays. A deeper value could overflow the stack of whatever code
# handles it next.
MAX_DEPTH = 64

Preview = Callable[[str], object]

_SPACE = regex.compile(SPACE)
_WORD = regex.compile(r"[-+.\w]{1,4096}")  # a number, or a constant such as `true`
_BARE_KEY = regex.compile(r"""[^\n=:,(){}\[\]<>"']{1,256}+""")
_SURROGATE_PAIR = regex.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", regex.IGNORECASE)
_CODE_POINT = regex.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_SHORT_ESCAPE = regex.compile(r"""\\([nrtbf\\/'"])""")
# What the character after a backslash stands for.
_SHORT_ESCAPES = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
# In a string with a backslash that is not escaped, these were probably not meant as escapes either:
# the `\b` of a pattern, the `\f` of a formula, or the `\t` of a path on Windows.
_UNMEANT_ESCAPE = regex.compile(r"[\x08\f]|\A[A-Za-z]:[^\n\r\t]*+[\n\r\t]")
# Text before a raw quote that may be a value of another type, or may run into the next argument.
_NOT_ONE_STRING = regex.compile(r"\A(?:true|false|null|[-\d.]+)\Z|,\s*[\w$-]+\s*[:=]|[:=,\[]\s*\Z")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_CLOSING_BRACKETS = {"{": "}", "(": ")"}


@cache
def _unopened_string(raw_quote: str) -> Pattern:
    quote = regex.escape(raw_quote)
    return regex.compile(rf"(?P<text>[^<{{}}]{{1,1024}}+){quote}(?P<{AHEAD}>[,}}])")


def _no_preview(text: str) -> None:
    pass


class LiteralReader:
    """Reads values from a scanner. It owns the depth of nesting at the scanner's position.

    Every method raises ValueError if the text is not as expected. While it reads, it passes the
    value to `preview` in pieces, spelled as `json.dumps` will spell it.
    """

    def __init__(
        self,
        scanner: Scanner,
        raw_quote: str = "",
        closes_argument: Callable[[int], Reader[bool]] | None = None,
        preview: Preview = _no_preview,
    ) -> None:
        """`raw_quote` is a further quote, such as Gemma's, inside which nothing is escaped.

        `closes_argument` is for notations that do not escape quotes. It is asked about each quote
        in an argument, and is told how many came before that one.
        """
        self._scanner = scanner
        self._raw_quote = raw_quote
        self._closes_argument = closes_argument
        self._preview = preview
        self._depth = 0

    def skip(self, expected: str) -> Reader[bool]:
        """Move past white space, and past `expected` if that comes next. Return whether it did."""
        yield from self._scanner.match(_SPACE)
        return (yield from self._scanner.skip(expected))

    def read_arguments(self) -> Reader[dict[str, Any]]:
        """Read keys and their values, in braces or in parentheses."""
        for opening, closing in _CLOSING_BRACKETS.items():
            if (yield from self.skip(opening)):
                return (yield from self._read_pairs(closing))
        raise ValueError("expected arguments")

    def read_value(self) -> Reader[Any]:
        if (string := (yield from self._read_string(is_value=True))) is not None:
            return string
        if (yield from self._scanner.skip("[")):
            return (yield from self._read_list())
        if (yield from self._scanner.skip("{")):
            return (yield from self._read_pairs("}"))
        if (string := (yield from self._read_unopened_string())) is not None:
            return string
        word = yield from self._expect(_WORD)
        value = _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else json.loads(word)
        self._preview(json.dumps(value, allow_nan=False))
        return value

    def read_key(self) -> Reader[str]:
        """Read a key, with or without quotes, and the sign that follows it."""
        key = yield from self._read_string(is_value=False)
        if key is None:
            key = (yield from self._expect(_BARE_KEY)).rstrip()
        if not ((yield from self.skip(":")) or (yield from self.skip("="))):
            raise ValueError("expected a colon")
        return key

    def _read_list(self) -> Reader[list[Any]]:
        items: list[Any] = []
        self._enter("[")
        while (yield from self._has_next_item("]", is_first=not items)):
            items.append((yield from self.read_value()))
        self._leave("]")
        return items

    def _read_pairs(self, closing: str) -> Reader[dict[str, Any]]:
        pairs: dict[str, Any] = {}
        self._enter("{")
        while (yield from self._has_next_item(closing, is_first=not pairs)):
            key = yield from self.read_key()
            self._preview(f"{json.dumps(key, ensure_ascii=False)}: ")
            add_pair(pairs, key, (yield from self.read_value()))
        self._leave("}")
        return pairs

    def _has_next_item(self, closing: str, is_first: bool) -> Reader[bool]:
        """Move past the comma before the next item, or else past the closing bracket."""
        may_go_on = is_first or (yield from self.skip(","))
        if (yield from self.skip(closing)):
            return False
        if not may_go_on:
            raise ValueError(f"expected {closing}")
        if not is_first:
            self._preview(", ")
        return True

    def _enter(self, bracket: str) -> None:
        if self._depth == MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
        self._depth += 1
        self._preview(bracket)

    def _leave(self, bracket: str) -> None:
        self._depth -= 1
        # The last bracket is withheld, so that a client cannot take a preview for a whole call.
        if self._depth:
            self._preview(bracket)

    def _read_string(self, is_value: bool) -> Reader[str | None]:
        """Read a quoted string, or return None if something else comes next."""
        quote = yield from self._read_opening_quote()
        if quote is None:
            return None
        preview = self._preview if is_value else _no_preview
        pieces = []

        def add(text: str) -> None:
            pieces.append(text)
            preview(string_contents(text))

        markers = (quote,) if quote == self._raw_quote else (quote, "\\")
        may_be_unescaped = is_value and self._depth == 1 and len(quote) == 1
        closes = self._closes_argument if may_be_unescaped else None
        inner_quotes = 0
        has_bare_backslash = False
        preview('"')
        while marker := (yield from self._scanner.until(markers, add)):
            if marker != quote:
                escaped = yield from self._read_escape()
                has_bare_backslash |= escaped is None
                add(escaped or self._scanner.take(1))
                continue
            self._scanner.take(len(quote))
            if closes is None or (yield from closes(inner_quotes)):
                break
            add(quote)
            inner_quotes += 1
        else:
            raise ValueError("a string is not closed")
        text = "".join(pieces)
        if has_bare_backslash and _UNMEANT_ESCAPE.search(text):
            raise ValueError("a string's backslashes are not escaped")
        preview('"')
        return text

    def _read_opening_quote(self) -> Reader[str | None]:
        for quote in ('"', "'", self._raw_quote):
            if not (quote and (yield from self.skip(quote))):
                continue
            # Four in a row begin a string whose own quotes are not escaped.
            if (yield from self._scanner.skip(quote * 3)):
                self._scanner.give_back(quote * 3)
            elif quote != self._raw_quote and (yield from self._scanner.skip(quote * 2)):
                return quote * 3
            return quote
        return None

    def _read_unopened_string(self) -> Reader[str | None]:
        """Read an argument that has only the closing one of its raw quotes, as Gemma writes it."""
        if not self._raw_quote or self._depth != 1:
            return None
        found = yield from self._scanner.peek(_unopened_string(self._raw_quote))
        if not found or _NOT_ONE_STRING.search(found["text"]):
            return None
        self._scanner.take_match(found)
        self._preview(json.dumps(found["text"], ensure_ascii=False))
        return found["text"]

    def _read_escape(self) -> Reader[str | None]:
        """Read an escape, or return None if the backslash that comes next begins none."""
        if found := (yield from self._scanner.match(_SHORT_ESCAPE)):
            return _SHORT_ESCAPES[found[1]]
        if found := (yield from self._scanner.match(_SURROGATE_PAIR)):
            return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
        if found := (yield from self._scanner.match(_CODE_POINT)):
            code = int(found[1] or found[2] or found[3], 16)
            if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
                raise ValueError("an escape names no character")
            return chr(code)
        return None

    def _expect(self, pattern: Pattern) -> Reader[str]:
        found = yield from self._scanner.match(pattern)
        if not found:
            raise ValueError(f"expected {pattern.pattern}")
        return found[0]


def read_value(text: str) -> Any:
    """Return the one value that the whole of `text` spells, or raise ValueError."""
    scanner = Scanner.of(text.strip())
    value = finish(LiteralReader(scanner).read_value())
    if not finish(scanner.at_end()):
        raise ValueError("expected the end")
    return value


def add_pair(pairs: dict[str, Any], key: str, value: Any) -> None:
    """Add a value. Raise ValueError if the key has another, as nobody can tell which is meant."""
    if pairs.setdefault(key, value) != value:
        raise ValueError("a key has two values")


def string_contents(text: str) -> str:
    """Return the text as it is spelled between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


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
