"""Passes a call's arguments on as JSON while they are written, for as long as they are plain.

At the first tag that may or may not be part of a value, the preview stops. The rest of the call is
sent once the whole of it has been read.
"""

import json
from contextlib import suppress

from warmturn.chat.tools.literals import Preview, string_contents
from warmturn.chat.tools.scanner import Reader, Scanner
from warmturn.chat.tools.tagged.patterns import TagPatterns
from warmturn.chat.tools.tagged.values import ValueReader


class ArgumentPreview:
    """Owns a copy of the arguments' text that it has yet to pass on."""

    def __init__(
        self, patterns: TagPatterns, values: ValueReader, triggers: tuple[str, ...], send: Preview
    ) -> None:
        """`triggers` begin all the tags that might end a value."""
        self._patterns = patterns
        self._values = values
        self._send = send
        pads = {patterns.after_pad, patterns.tags.space_between, patterns.tags.space_after, ""}
        self._markers = tuple(pad + trigger for pad in sorted(pads) for trigger in triggers)
        self._scanner = Scanner()
        self._reader = self._read()

    def push(self, text: str) -> None:
        self._scanner.add(text)
        with suppress(ValueError):
            if next(self._reader, "stopped"):
                self._scanner = Scanner()  # nothing will read the text, so do not keep it

    def _read(self) -> Reader[None]:
        scanner = self._scanner
        patterns = self._patterns
        before_key = "{"
        while opener := (yield from scanner.match(patterns.opener)):
            key = opener["key"]
            label = opener.groupdict().get("label")
            self._send(f"{before_key}{json.dumps(key, ensure_ascii=False)}: ")
            yield from scanner.skip(patterns.before_pad)
            if self._values.is_string(key, label):
                value_end = yield from self._read_string()
            else:
                pieces: list[str] = []
                yield from scanner.until(self._markers, pieces.append)
                if not (yield from scanner.peek(patterns.closer)):
                    return
                value = self._values.read(key, label, "".join(pieces))
                value_end = json.dumps(value, ensure_ascii=False)
            if not (yield from scanner.match(patterns.closer)):
                return
            before_key = f"{value_end}, "

    def _read_string(self) -> Reader[str]:
        """Send a string up to the next tag. Return the rest of its JSON, should that end it."""
        markers = self._markers
        wrapper = self._patterns.tags.wrapper
        is_wrapped = wrapper and (yield from self._scanner.skip(wrapper[0]))
        if wrapper and is_wrapped:
            markers = (*markers, wrapper[1])
        self._send('"')
        yield from self._scanner.until(markers, lambda text: self._send(string_contents(text)))
        if wrapper and is_wrapped:
            yield from self._scanner.skip(wrapper[1])
        return '"'
