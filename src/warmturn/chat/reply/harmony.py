"""Parses gpt-oss replies: a row of messages, each with a header that says what it is."""

import re

from warmturn.chat.reply.parsing import Expected, Parser, Reasoning, open_quote
from warmturn.chat.tools.calls import HARMONY

_HEADER = re.compile(
    r"(?:<\|start\|>assistant)?(?: to=(?P<early>[^\s<]+))? ?<\|channel\|>(?P<channel>\w+)"
    r"(?: to=(?P<late>[^\s<]+))? ?(?:<\|constrain\|>)?\w*"
)
_LONGEST_HEADER = 512
_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class HarmonyParser(Parser):
    def __init__(self, expected: Expected) -> None:
        super().__init__()
        self._expected = expected
        self._state = self._header
        self._name = ""
        self._written: list[str] = []  # a call's header, then its body up to the last marker
        self._unchecked: list[str] = []
        self._quote = ""
        self._kinds: set[bool] = set()  # whether there has been reasoning, and text
        self._gap = ""  # goes between two messages of a kind

    def _header(self) -> bool:
        begins = self._begins("<|start|>", "<|channel|>", " to=")
        end = self._input.find("<|message|>", 0, _LONGEST_HEADER)
        waiting = begins and end < 0 and len(self._input) < _LONGEST_HEADER and not self._last
        if begins is None or waiting:
            return False
        self._state, self._gap = self._message, ""
        if end < 0 or not (header := _HEADER.fullmatch(self._input, 0, end)):
            return True
        written, _ = self._take("<|message|>")
        if recipient := header["early"] or header["late"]:
            self._name = recipient.removeprefix("functions.")
            self._written, self._state = [written + "<|message|>"], self._call
            return True
        self.thinking = header["channel"] == "analysis"
        self._gap = "\n\n" if self.thinking in self._kinds else ""
        if self._expected.json and not self.thinking:
            self._state = self._verbatim
        return True

    def _message(self) -> bool:
        text, marker = self._take(*_ENDS)
        if text:
            text, self._gap = self._gap + text, ""
            self._output.append(Reasoning(text) if self.thinking else text)
            self._kinds.add(self.thinking)
        if marker:
            self.thinking, self._state = False, self._header
            self.done = marker != "<|end|>"
        return bool(marker)

    def _call(self) -> bool:
        text, marker = self._take(*_ENDS)
        self._unchecked.append(text)
        if not marker and not self._last:
            return False
        self._written.append("".join(self._unchecked))
        self._unchecked, self._quote = [], open_quote(HARMONY, self._written[-1], self._quote)
        if marker and self._quote:
            self._written.append(marker)
            return True
        header, body = self._written[0], "".join(self._written[1:])
        tools = self._expected.tools
        found = HARMONY.read(f"{self._name} {body}", tools) if tools else []
        self._output += found or [header + body]
        self._state = self._header
        self.done = marker != "<|end|>" or bool(found and self._expected.one_call)
        return True
