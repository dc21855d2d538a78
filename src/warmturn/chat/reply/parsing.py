"""Splits a reply's text into reasoning, visible text and tool calls as it arrives.

Each character is looked at a bounded number of times. What is not a whole call comes out as text.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from warmturn.chat.reply.formats import Format
from warmturn.chat.tools import calls
from warmturn.chat.tools.calls import Call, Notation, Tools


class Reasoning(str):
    """A piece of reasoning, as opposed to visible text."""


Piece = str | Reasoning | Call


@dataclass(frozen=True)
class Expected:
    """What one request allows in its replies."""

    tools: Tools = field(default_factory=dict)  # with none, a call is text
    one_call: bool = False  # the reply ends with its first call
    json: bool = False  # the text is one JSON value, so a marker inside it means nothing


class Parser:
    """Passes everything on as text. Subclasses set `_state`, which returns whether to go on."""

    def __init__(self) -> None:
        self.thinking = False
        self.done = False  # the reply is over, with or without an end token
        self._state: Callable[[], bool] = self._verbatim
        self._input = ""
        self._output: list[Piece] = []
        self._last = False

    def push(self, text: str, last: bool = False) -> list[Piece]:
        """With `last`, nothing is held back."""
        self._input += text
        self._last = last
        while not self.done and self._state():
            pass
        output, self._output = self._output, []
        return [piece for piece in output if piece]

    def _verbatim(self) -> bool:
        self._output.append(self._input)
        self._input = ""
        return False

    def _take(self, *markers: str) -> tuple[str, str]:
        """Consume the input up to and with the first marker, or up to what may become one."""
        text = self._input
        if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            self._input = text[at + len(marker) :]
            return text[:at], marker
        safe = len(text) - (0 if self._last else _overlap(text, markers))
        self._input = text[safe:]
        return text[:safe], ""

    def _begins(self, *markers: str) -> str | None:
        """The marker that the input begins with, "" if none, or None if it is too soon to say."""
        if marker := next((each for each in markers if self._input.startswith(each)), ""):
            return marker
        undecided = not self._last and any(each.startswith(self._input) for each in markers)
        return None if undecided else ""


class MarkerParser(Parser):
    """For replies with reasoning between two markers, then text and calls."""

    def __init__(self, form: Format, expected: Expected, prompt: str) -> None:
        super().__init__()
        self._form, self._expected = form, expected
        self._notation = form.notation if expected.tools else None
        self._text = _Section("", form.after_text if self._notation else "")
        self._thought = _Section(form.before_reasoning, form.after_reasoning)
        self._called = False
        # The call so far: what has been checked for quotes, and the pieces since.
        self._checked: list[str] = []
        self._body: list[str] = []
        self._opening = self._quote = ""
        if form.is_thinking(prompt):
            if prompt[-1].isspace():
                self._thought = _Section("", form.after_reasoning)
            self.thinking, self._state = True, self._reasoning
        elif form.may_think(prompt):
            self._state = self._start
        else:
            self._state = self._answer

    def _start(self) -> bool:
        self._skip_space()
        if (marker := self._begins(self._form.think[0])) is None:
            return False
        self._input = self._input.removeprefix(marker)
        self.thinking = bool(marker)
        self._state = self._reasoning if marker else self._answer
        return True

    def _reasoning(self) -> bool:
        text, marker = self._take(self._form.think[1])
        text = self._thought.push(text)
        if marker:
            text += self._thought.close()
            self._text = _Section(self._form.before_text, self._text.trailing)
            self.thinking, self._state = False, self._answer
        elif self._last:
            text += self._thought.flush()
        self._output.append(Reasoning(text))
        return bool(marker)

    def _answer(self) -> bool:
        """Where reasoning is over. Some calls can begin here and nowhere else."""
        notation = self._notation
        if notation and (notation is calls.BARE_JSON or self._expected.json):
            self._skip_space()
            bare = ["{"] if notation is calls.BARE_JSON else []
            if (marker := self._begins(notation.opening, *bare)) is None:
                return False
            if marker == "{":
                self._state = self._call
                return True
            if not marker:
                self._notation = None
        self._state = self._visible
        return True

    def _visible(self) -> bool:
        text, self._opening = self._take(*[self._notation.opening] if self._notation else [])
        self._output.append(self._text.push(text))
        if self._opening:
            self._state = self._call
        elif self._last:
            self._output.append(self._text.close() if self._called else self._text.flush())
        return bool(self._opening)

    def _call(self) -> bool:
        notation = self._notation
        assert notation
        # Several calls share one pair of markers here, so the first ends at its comma.
        early = "), " if notation is calls.PYTHONIC and self._expected.one_call else ""
        text, marker = self._take(*filter(None, (notation.closing, early)))
        self._body.append(text)
        if not marker and not self._last:
            return False
        self._quote = open_quote(notation, "".join(self._body), self._quote)
        self._checked.extend([*self._body, marker])
        self._body = []
        if marker and self._quote:
            return True
        written = "".join(self._checked)
        body = written.removesuffix(marker) + (")]" if early and marker == early else "")
        whole = marker or not notation.closing
        self._finish_call(notation.read(body, self._expected.tools) if whole else [], written)
        return True

    def _finish_call(self, found: list[Call], written: str) -> None:
        if found and not (self._expected.one_call and len(found) > 1):
            self._output += [self._text.close(), *found]
            self._text = _Section("", self._text.trailing)
            self._called, self.done = True, self._expected.one_call
        else:
            self._output.append(self._text.push(self._opening + written))
        self._checked, self._quote, self._state = [], "", self._visible

    def _skip_space(self) -> None:
        rest = self._input.lstrip()
        self._text.push(self._input[: len(self._input) - len(rest)])
        self._input = rest


class _Section:
    """A stretch of text, less the white space that the template puts around it."""

    def __init__(self, leading: str, trailing: str) -> None:
        self._leading, self.trailing = leading, trailing
        self._blank = True
        self._held: list[str] = []

    def push(self, text: str) -> str:
        while text and self._leading:
            if text[0] != self._leading[0]:
                self._leading = ""
                break
            text, self._leading = text[1:], self._leading[1:]
        self._held.append(text)
        self._blank = self._blank and not text.strip()
        if self._blank:
            return ""
        text = self.flush()
        safe = max(len(text.rstrip()), len(text) - len(self.trailing))
        self._held = [text[safe:]]
        return text[:safe]

    def close(self) -> str:
        """The rest, when a marker follows."""
        text = self.flush()
        return "" if self._blank else text.removesuffix(self.trailing)

    def flush(self) -> str:
        text, self._held = "".join(self._held), []
        return text


def _overlap(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins a marker."""
    longest = min(len(text), max(map(len, markers), default=0))
    sizes = range(longest, 0, -1)
    return next((n for n in sizes if any(each.startswith(text[-n:]) for each in markers)), 0)


def open_quote(notation: Notation, text: str, quote: str) -> str:
    """What must close the value in which `text` ends, given the one in which it begins."""
    signs = [*map(re.escape, {*notation.quotes, *notation.quotes.values()})]
    for sign in re.findall("|".join([r"\\."] * notation.escapes + signs), text, re.DOTALL):
        if not quote:
            quote = notation.quotes.get(sign, "")
        elif sign == quote:
            quote = ""
    return quote
