"""Splits a reply's text into reasoning, visible text and tool calls as it arrives.

Each character is looked at a bounded number of times. Anything that is not a complete and valid
call comes out as text.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from warmturn.chat.reply.formats import ReplyFormat
from warmturn.chat.reply.sections import Section
from warmturn.chat.tools import calls
from warmturn.chat.tools.calls import Call, Tools

_BETWEEN_PYTHONIC_CALLS = "), "


class Reasoning(str):
    """A piece of reasoning, as opposed to visible text."""


Piece = str | Reasoning | Call


@dataclass(frozen=True)
class ReplyRules:
    """What one request allows in its replies."""

    tools: Tools = field(default_factory=dict)  # if there are none, a call comes out as text
    one_call: bool = False  # the reply ends with its first call
    json: bool = False  # the text is one JSON value, so a marker inside it is only text


class Parser:
    """A state machine over one reply's text. This base class passes everything on as visible text.

    It owns the input that has not been consumed, and the pieces that have not been returned. Each
    state is a method, which consumes `_input`, appends to `_output` and may set `_state`. It
    returns True to have the current state run again at once, or False to wait for more input.
    """

    def __init__(self) -> None:
        self.thinking = False  # the reply is inside reasoning
        self.done = False  # the reply is over, with or without an end token
        self._state: Callable[[], bool] = self._verbatim
        self._input = ""
        self._output: list[Piece] = []
        self._last = False  # no more input will come
        # The body of the call that is being read: the part that has been scanned for quotes, the
        # rest, and the quote that is open at the end of the scanned part.
        self._scanned: list[str] = []
        self._unscanned: list[str] = []
        self._pending_quote: str | None = None

    def push(self, text: str, last: bool = False) -> list[Piece]:
        """Add text, and return the pieces that are now certain. With `last`, return all of them."""
        self._input += text
        self._last = last
        while not self.done and self._state():
            pass
        output = self._output
        self._output = []
        return [piece for piece in output if piece]

    def _verbatim(self) -> bool:
        self._output.append(self._input)
        self._input = ""
        return False

    def _take_until(self, *markers: str) -> tuple[str, str | None]:
        """Consume the input through the first of the markers. Return the text before it, and it.

        If there is none, the marker is None, and an end that may yet become one is not consumed.
        """
        text = self._input
        found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
        if found:
            start, marker = min(found)
            self._input = text[start + len(marker) :]
            return text[:start], marker
        held_length = 0 if self._last else _partial_marker_length(text, markers)
        safe_length = len(text) - held_length
        self._input = text[safe_length:]
        return text[:safe_length], None

    def _take_call_body(
        self, notation: calls.Notation, *closings: str
    ) -> tuple[str, str | None] | None:
        """Consume a call's body, through the first closing marker that is not in a quoted value.

        Return the body and that marker, which is None if the reply ended first. Return None if the
        body needs more input.
        """
        while True:
            text, marker = self._take_until(*closings)
            self._unscanned.append(text)
            if marker is None and not self._last:
                return None
            new_text = "".join(self._unscanned)
            self._unscanned = []
            self._scanned.append(new_text)
            self._pending_quote = notation.pending_quote(new_text, self._pending_quote)
            if not (marker and self._pending_quote):
                break
            self._scanned.append(marker)  # it is inside a string, so it ends nothing
        body = "".join(self._scanned)
        self._scanned = []
        self._pending_quote = None
        return body, marker

    def _leading_marker(self, *markers: str) -> str | None:
        """Return the first of the markers that the input begins with, or None."""
        return next((marker for marker in markers if self._input.startswith(marker)), None)

    def _may_become(self, *markers: str) -> bool:
        """Return whether more input could make the input begin with one of the markers."""
        return not self._last and any(marker.startswith(self._input) for marker in markers)


class MarkerParser(Parser):
    """Parses a reply that has reasoning between two markers, and then text and calls.

    It owns the current sections of reasoning and of text, and the call that is being read. The
    states go `_start`, `_reasoning`, `_answer_start`, and then between `_visible_text` and `_call`.
    """

    def __init__(self, reply_format: ReplyFormat, expected: ReplyRules, prompt: str) -> None:
        super().__init__()
        self._think_opening, self._think_closing = reply_format.think_markers
        self._before_text = reply_format.before_text
        self._expected = expected
        # This is None once no call can come.
        self._notation = reply_format.notation if expected.tools else None
        self._text = Section("", reply_format.after_text if self._notation else "")
        self._thought = Section(reply_format.before_reasoning, reply_format.after_reasoning)
        self._has_called = False
        # The call that is being read.
        self._call_opening = ""  # its opening marker as it was written: a bare call has none
        if reply_format.is_thinking(prompt):
            if prompt[-1].isspace():  # the prompt already has the white space before reasoning
                self._thought = Section("", reply_format.after_reasoning)
            self.thinking = True
            self._state = self._reasoning
        elif reply_format.may_think(prompt):
            self._state = self._start
        else:
            self._state = self._answer_start

    def _start(self) -> bool:
        """Find out whether the reply begins with reasoning."""
        self._skip_space()
        if self._input.startswith(self._think_opening):
            self._input = self._input.removeprefix(self._think_opening)
            self.thinking = True
            self._state = self._reasoning
        elif self._may_become(self._think_opening):
            return False
        else:
            self._state = self._answer_start
        return True

    def _reasoning(self) -> bool:
        """Pass on reasoning, up to the marker that closes it."""
        text, marker = self._take_until(self._think_closing)
        text = self._thought.push(text)
        if marker:
            text += self._thought.close()
            self._text = Section(self._before_text, self._text.trailing)
            self.thinking = False
            self._state = self._answer_start
        elif self._last:
            text += self._thought.flush()
        self._output.append(Reasoning(text))
        return marker is not None

    def _answer_start(self) -> bool:
        """Look for a call that can begin only where the answer does.

        That is so for Llama 3's notation, and for any call in a reply that must otherwise be JSON.
        """
        notation = self._notation
        if notation and (notation is calls.BARE_JSON or self._expected.json):
            self._skip_space()
            call_starts = [notation.opening]
            if notation is calls.BARE_JSON:
                call_starts.append("{")
            marker = self._leading_marker(*call_starts)
            if marker == "{":
                self._state = self._call
                return True
            if marker is None:
                if self._may_become(*call_starts):
                    return False
                self._notation = None
        self._state = self._visible_text
        return True

    def _visible_text(self) -> bool:
        """Pass on visible text, up to a marker that opens a call."""
        openings = [self._notation.opening] if self._notation else []
        text, marker = self._take_until(*openings)
        self._output.append(self._text.push(text))
        if marker:
            self._call_opening = marker
            self._state = self._call
            return True
        if self._last:
            self._output.append(self._text.close() if self._has_called else self._text.flush())
        return False

    def _call(self) -> bool:
        """Collect a call's body, up to a closing marker that is not inside a quoted value."""
        notation = self._notation
        assert notation
        closings = [notation.closing] if notation.closing else []
        if notation is calls.PYTHONIC and self._expected.one_call:
            # Several calls share one pair of markers here, so the first ends at its comma.
            closings.append(_BETWEEN_PYTHONIC_CALLS)
        ended = self._take_call_body(notation, *closings)
        if ended is None:
            return False
        body, marker = ended
        if marker == _BETWEEN_PYTHONIC_CALLS:
            parsed = notation.read(body + ")]", self._expected.tools)
        elif marker or not notation.closing:
            parsed = notation.read(body, self._expected.tools)
        else:
            parsed = []  # the reply ended before the call did
        self._finish_call(parsed, written=self._call_opening + body + (marker or ""))
        return True

    def _finish_call(self, parsed: list[Call], written: str) -> None:
        """Pass on the parsed calls, or the text as it was `written` if they cannot be used."""
        too_many = self._expected.one_call and len(parsed) > 1
        if parsed and not too_many:
            self._output += [self._text.close(), *parsed]
            self._text = Section("", self._text.trailing)
            self._has_called = True
            self.done = self._expected.one_call
        else:
            self._output.append(self._text.push(written))
        self._state = self._visible_text

    def _skip_space(self) -> None:
        """Move the input's leading white space to the text section, which holds it back."""
        rest = self._input.lstrip()
        self._text.push(self._input[: len(self._input) - len(rest)])
        self._input = rest


def _partial_marker_length(text: str, markers: Sequence[str]) -> int:
    """Return the length of the longest end of `text` that is the beginning of a marker."""
    longest = min(len(text), max(map(len, markers), default=0))
    for length in range(longest, 0, -1):
        end = text[-length:]
        if any(marker.startswith(end) for marker in markers):
            return length
    return 0
