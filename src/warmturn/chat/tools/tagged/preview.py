"""Passes a call's arguments on as JSON while they are written, for as long as they are plain.

At the first tag that may or may not be part of a value, the preview stops. The rest of the call is
sent once the whole of it has been read.
"""

import json
from contextlib import suppress

from warmturn.chat.tools import frames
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
        between = patterns.tags.space_between
        pads = {"", patterns.after_pad, between, patterns.after_pad + between}
        pads.add(patterns.tags.space_after)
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
        keys = set()
        while (opener := (yield from scanner.match(patterns.opener))) and opener["key"] not in keys:
            key = opener["key"]
            keys.add(key)
            label = opener.groupdict().get("label")
            self._send(f"{before_key}{json.dumps(key, ensure_ascii=False)}: ")
            yield from scanner.skip(patterns.value_opener)  # the model may have doubled it
            is_padded = yield from scanner.skip(patterns.before_pad)
            is_string = self._values.is_string(key, label)
            text = yield from self._read_text(is_string)
            closer = yield from scanner.match(patterns.closer)
            if not closer:
                return
            space = frames.leading_space(closer[0])
            # A closer that is not where the notation puts it may be part of the value.
            in_place = space.endswith(patterns.after_pad)
            on_one_line = not is_padded and "\n" not in text
            if not (in_place or on_one_line):
                return
            value_end = space.removesuffix(patterns.after_pad)  # such as a file's last line break
            if is_string:
                before_key = f'{string_contents(value_end)}", '
            else:
                value = self._values.read(key, label, text + value_end)
                before_key = f"{json.dumps(value, ensure_ascii=False)}, "

    def _read_text(self, is_string: bool) -> Reader[str]:
        """Return the text up to the next tag. If it is a string, send it on as it comes."""
        pieces = []

        def receive(text: str) -> None:
            pieces.append(text)
            if is_string:
                self._send(string_contents(text))

        opening, closing = self._patterns.tags.wrapper or ("", "")
        is_wrapped = is_string and opening and (yield from self._scanner.skip(opening))
        if is_string:
            self._send('"')
        yield from self._scanner.until(
            (*self._markers, closing) if is_wrapped else self._markers, receive
        )
        if is_wrapped:
            yield from self._scanner.skip(closing)
        return "".join(pieces)
