"""Cuts a text into its JSON objects as it is read, and knows the line of each.

Objects may be one to a line, spread over lines, or in an array.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from warmturn.errors import ConfigError
from warmturn.settings import format_size
from warmturn.sim.traces import limits

T = TypeVar("T")

# Files that have been joined have a byte order mark in the middle.
_SPACE = re.compile(rb"[\s\xef\xbb\xbf]*")
_NEW_OBJECT = re.compile(rb"[^\n]*+\n++\{")
_BYTE = re.compile(r" \(byte (\d+)\)")
# A fault this near the end of what has been read may only be a number or a word cut in two.
_NEAR_END = 16
_SKIPPER = msgspec.json.Decoder(msgspec.Raw)


class Item(NamedTuple):
    """A JSON object, and where it begins."""

    file: str
    line: int
    text: bytes

    def error(self, reason: object) -> ConfigError:
        return _error(self.file, self.line, reason)

    def decode(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise self.error(error) from error
        except RecursionError:
            raise self.error("the JSON is nested too deeply") from None


def items(name: str, chunks: Iterator[bytes]) -> Iterator[Item]:
    reader = _Reader(name, chunks)
    while reader.peek():
        if not reader.skip(b"["):
            yield reader.item()
        elif not reader.skip(b"]"):
            yield reader.item()
            while reader.skip(b","):
                yield reader.item()
            if not reader.skip(b"]"):
                raise reader.error("JSON is malformed: expected ',' or ']'")


class _Reader:
    """Holds the text from the next object on, and reads more only when that is not whole."""

    def __init__(self, name: str, chunks: Iterator[bytes]) -> None:
        self._name, self._chunks = name, chunks
        self._text = b""
        self._at = 0
        self._line = 1  # of `_at`

    def peek(self) -> bytes:
        """Pass over white space, and return the next byte if there is one."""
        line, passed = self._line, 0
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            passed += space.end() - self._at
            self._advance(space.end())
            if passed > limits.SPACE_BYTES:
                most = format_size(limits.SPACE_BYTES)
                raise _error(self._name, line, f"more than {most} of white space")
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, sign: bytes) -> bool:
        found = self.peek() == sign
        if found:
            self._at += 1
        return found

    def item(self) -> Item:
        if self.peek() != b"{":
            raise self.error("expected a JSON object, as a WEKA, Mooncake or recorded trace has")
        end = self._find_end()
        item = Item(self._name, self._line, self._text[self._at : end])
        self._advance(end)
        return item

    def error(self, reason: object) -> ConfigError:
        return _error(self._name, self._line, reason)

    def _find_end(self) -> int:
        """msgspec decodes no stream, but says at which byte the text after a value begins."""
        while True:
            rest = memoryview(self._text)[self._at : self._at + limits.OBJECT_BYTES]
            try:
                return self._at + len(_SKIPPER.decode(rest))
            except RecursionError:
                raise self.error("the JSON is nested too deeply") from None
            except msgspec.DecodeError as error:
                fault = str(error)
            byte = _BYTE.search(fault)
            place = int(byte[1]) if byte else len(rest)
            if "trailing characters" in fault:
                return self._at + place - 1
            if place < len(rest) - _NEAR_END:
                raise self._malformed(fault, self._at + place)
            if len(rest) == limits.OBJECT_BYTES:
                most = format_size(limits.OBJECT_BYTES)
                raise self.error(f"a JSON object is longer than {most}")
            if not self._read_more():
                raise self._malformed(fault, self._at + place)

    def _malformed(self, fault: str, place: int) -> ConfigError:
        # Where objects are one to a line, a line that is cut short shows only in a later one.
        if not _NEW_OBJECT.match(self._text, self._at):
            self._advance(min(place, len(self._text.rstrip())))
        return self.error(_BYTE.sub("", fault))

    def _advance(self, to: int) -> None:
        self._line += self._text.count(b"\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Make what is held four times as long, so that a long object is not scanned often."""
        held = bytearray(memoryview(self._text)[self._at :])
        before = len(held)
        for chunk in self._chunks:
            held += chunk
            if len(held) >= min(4 * before, limits.OBJECT_BYTES):
                break
        self._text, self._at = bytes(held), 0
        return len(held) > before


def _error(file: str, line: int, reason: object) -> ConfigError:
    # msgspec may quote a value, which can be of any length.
    return ConfigError(f"{file}, line {line}: {str(reason)[:300]}")
