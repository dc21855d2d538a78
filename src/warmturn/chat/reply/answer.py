"""Reads what follows a reply's reasoning, and tells its calls from its text."""

import json
from collections.abc import Callable

import regex

from warmturn.chat.reply.code_spans import CodeTracker
from warmturn.chat.reply.formats import ReplyFormat
from warmturn.chat.reply.parsing import Gap, Piece
from warmturn.chat.reply.sections import Section
from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import Call, ReplyRules
from warmturn.chat.tools.json_types import parameter_names
from warmturn.chat.tools.reader import CallReader
from warmturn.chat.tools.scanner import SPACE, Match, Reader, Scanner
from warmturn.chat.tools.syntax import Certainty, Start

_SPACE = regex.compile(SPACE)
_SENTENCE_ENDS = ".:!\N{IDEOGRAPHIC FULL STOP}"

Head = tuple[Start, Match]  # the beginning of a call, and the way of beginning that it matches


class AnswerReader:
    """Owns the current section of text, and what it knows of that text's Markdown."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        rules: ReplyRules,
        scanner: Scanner,
        send: Callable[[Piece], object],
    ) -> None:
        self._format = reply_format
        self._rules = rules
        self._scanner = scanner
        self._send = send
        self._syntax = reply_format.syntax if rules.tools else None
        self._calls = self._syntax and CallReader(self._syntax, rules, scanner, send)
        self._starts = self._syntax.starts if self._syntax else []
        self._gap = frames.leading_space(reply_format.after_text) if self._syntax else ""
        self._text = Section("", self._gap)
        self._code = CodeTracker()
        self._has_text = False
        self._has_called = False
        self._is_enforced = False  # a call has begun in the way that sets off a strict grammar
        self._ends_sentence = False  # the last character of the text does
        self._is_over = False
        self.in_call = False

    def read(self, leading_space: str = "", continued: str | None = None) -> Reader[None]:
        """Read to the end of the reply, or to where the rules end it.

        `leading_space` is what the template puts before the text. `continued` is text that the
        prompt has supplied, from which this reply goes on.
        """
        self._text = Section(leading_space, self._gap)
        if continued:
            self._code.push(continued)
            self._has_text = True
        else:
            yield from self._read_beginning()
        closings = self._format.text_closings
        triggers = [start.trigger for start in self._starts if start.trigger]
        if self._rules.fixed_form and not self._has_called:
            # A grammar decides all of the text. A call could only have come in its place.
            triggers = []
            closings = ()
        markers = (*triggers, *closings)
        while not self._is_over:
            marker = yield from self._scanner.until(markers, self._add_text)
            if marker is None:
                self._send(self._text.close() if self._has_called else self._text.flush())
                return
            head = (yield from self._find_head()) if triggers else None
            if head:
                yield from self._read_calls(head)
            elif marker in closings:
                self._scanner.take(len(marker))
                yield from self._read_beginning()
            else:
                self._add_text(self._scanner.take(1))

    def _read_beginning(self) -> Reader[None]:
        """Skip any tag that opens the text, and read a call if one comes before any text."""
        openings = self._format.text_openings
        if not (openings or self._starts):
            return
        space = yield from self._scanner.match(_SPACE)
        if space and not self._has_text:
            self._add_text(space[0])
        for opening in openings:
            if (yield from self._scanner.skip(opening.strip())):
                if not self._has_text:
                    self._text = Section(frames.trailing_space(opening), self._gap)
                return
        if head := (yield from self._find_head()):
            yield from self._read_calls(head)

    def _find_head(self) -> Reader[Head | None]:
        """Return the head of a call if one comes next, in a place where it can be a real one."""
        if self._code.in_code:
            return None
        for start in self._starts:
            if not self._may_begin_here(start.certainty):
                continue
            if found := (yield from self._scanner.peek(start.pattern)):
                return start, found
        return None

    def _may_begin_here(self, certainty: Certainty) -> bool:
        """Return whether a call can begin here. One with no opening tag must not be in prose."""
        if certainty is Certainty.MARKED or self._code.at_line_start:
            return True
        return certainty is Certainty.INNER_TAG and self._ends_sentence

    def _read_calls(self, first_head: Head) -> Reader[None]:
        """Read calls for as long as one follows another. Pass on a malformed one as text."""
        assert self._syntax
        scanner = self._scanner
        first_start, _ = first_head
        held = self._text.flush()
        kept = held.removesuffix(self._gap) if self._has_text else ""
        gap = held.removeprefix(kept)
        self._send(kept)
        if self._has_text:
            self._send(Gap(gap))

        start, found = first_head
        while True:
            scanner.start_record()
            scanner.take_match(found)
            call = yield from self._read_call(start, found, first_start.certainty)
            written = scanner.end_record()
            self._is_enforced |= self._sets_off_grammar(written)
            if not (call and (yield from self._is_meant(call, first_start.certainty))):
                self._add_text(written, after=gap)
                return
            self._send(call)
            self._has_called = True
            self._text = Section("", self._gap)
            self._code = CodeTracker()
            gap = ""
            if self._rules.one_call or (yield from scanner.peek(self._syntax.ending)):
                self._is_over = True
                return
            start = self._syntax.later_start
            later = yield from scanner.peek(start.pattern)
            if not later:
                return
            found = later

    def _read_call(self, start: Start, head: Match, certainty: Certainty) -> Reader[Call | None]:
        """Return the call that begins with `head`, or None if it is malformed."""
        assert self._calls
        may_preview = certainty is not Certainty.UNMARKED or not self._has_text
        self.in_call = True
        try:
            return (yield from self._calls.read(start, head, may_preview))
        except ValueError:
            return None
        finally:
            self.in_call = False

    def _sets_off_grammar(self, written: str) -> bool:
        assert self._syntax
        return written.lstrip().startswith(self._syntax.notation.trigger)

    def _is_meant(self, call: Call, certainty: Certainty) -> Reader[bool]:
        """Return whether something that reads as a call is one, and is allowed."""
        assert self._calls and self._syntax
        rules = self._rules
        if call.name not in rules.tools:
            # The client can tell the model of its mistake. But prose that names a tag and its
            # partner can read as a call without arguments.
            is_prose = call.arguments == "{}" and not self._code.at_line_start
            return certainty is Certainty.MARKED and not (rules.listed_only or is_prose)
        if call.name in rules.strict and not self._is_enforced:
            return False
        if certainty is Certainty.INNER_TAG:
            _, required = parameter_names(rules.tools[call.name])
            return required <= set(json.loads(call.arguments))
        if certainty is Certainty.UNMARKED and not self._calls.closed_by_tag:
            # Without any tag, it is a call only if the answer has nothing else.
            if self._has_text:
                return False
            if not (yield from self._scanner.at_end()):
                return bool((yield from self._scanner.peek(self._syntax.later_start.pattern)))
        return True

    def _add_text(self, text: str, after: str = "") -> None:
        """Pass on text. `after` is white space that was taken out before it, and goes back in."""
        self._has_text = self._has_text or bool(text.strip())
        if text:
            self._ends_sentence = text[-1] in _SENTENCE_ENDS
        self._code.push(text)
        self._send(self._text.push(after + text))
