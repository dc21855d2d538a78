"""Parses a reply that has reasoning between two markers, and then text and calls."""

from dataclasses import replace

import regex

from warmturn.chat.reply.answer import AnswerReader
from warmturn.chat.reply.formats import Beginning, ReplyFormat
from warmturn.chat.reply.parsing import Gap, Parser, Piece, Reasoning
from warmturn.chat.reply.sections import Section
from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import Call, CallPreview, ReplyRules
from warmturn.chat.tools.scanner import SPACE, Reader, Scanner, finish
from warmturn.chat.tools.syntax import Certainty

# Of the calls that begin in the reasoning, this many at the end may turn out to be the answer.
_MAX_CALLS_IN_REASONING = 16


class MarkerParser(Parser):
    """Owns the section of reasoning. An `AnswerReader` reads the rest."""

    def __init__(self, reply_format: ReplyFormat, rules: ReplyRules, beginning: Beginning) -> None:
        super().__init__()
        self._format = reply_format
        self._rules = rules
        self._beginning = beginning
        self._answer = AnswerReader(reply_format, rules, self._scanner, self._output.append)
        syntax = reply_format.syntax if rules.tools and not rules.fixed_form else None
        starts = syntax.starts if syntax else []
        self._call_starts = [
            start
            for start in starts
            if start.certainty is not Certainty.UNMARKED and frames.has_tag(start.trigger)
        ]
        self.thinking = reply_format.begins_thinking(beginning)

    @property
    def in_call(self) -> bool:
        return self._answer.in_call

    def _read(self) -> Reader[None]:
        reply_format = self._format
        beginning = self._beginning
        if beginning.continued_text is not None:
            yield from self._answer.read(continued=beginning.continued_text)
            return
        leading_space = reply_format.before_reasoning
        if self.thinking:
            if beginning.continues_reasoning or beginning.prompt[-1].isspace():
                leading_space = ""  # the prompt has it already
        elif reply_format.may_think(beginning):
            self.thinking = yield from self._skip_marker(reply_format.think_markers[0])
        has_closed = self.thinking
        if self.thinking:
            yield from self._read_reasoning(Section(leading_space, reply_format.after_reasoning))
            self.thinking = False
        elif reply_format.can_think:
            # A model that has nothing to think about may write only the closing marker.
            has_closed = yield from self._skip_marker(reply_format.think_markers[1])
        yield from self._answer.read(reply_format.before_text if has_closed else "")

    def _skip_marker(self, marker: str) -> Reader[bool]:
        return bool((yield from self._scanner.match(regex.compile(SPACE + regex.escape(marker)))))

    def _read_reasoning(self, section: Section) -> Reader[None]:
        """Pass on reasoning, through the marker that closes it.

        From the first call in it, the reasoning is held back. If the reply turns out to have
        nothing else, the calls at the end of the reasoning are its answer.
        """
        scanner = self._scanner
        _, closing = self._format.think_markers
        markers = (closing, *(start.trigger for start in self._call_starts))
        held: list[str] = []
        call_indices: list[int] = []  # those of the held pieces that begin a call

        def receive(text: str) -> None:
            if call_indices:
                held.append(text)
            else:
                self._output.append(Reasoning(section.push(text)))

        while (marker := (yield from scanner.until(markers, receive))) not in (closing, None):
            if (yield from self._call_begins()):
                call_indices.append(len(held))
            receive(scanner.take(1))
        if marker:
            scanner.take(len(closing))
            self.thinking = False

        calls: list[Call] = []
        if call_indices and (yield from scanner.at_end()) and not scanner.cut_short:
            for index in call_indices[-_MAX_CALLS_IN_REASONING:]:
                if calls := self._only_calls("".join(held[index:])):
                    del held[index:]
                    break
        rest = section.push("".join(held))
        rest += section.close() if marker or calls else section.flush()
        self._output += [Reasoning(rest), *calls]
        if calls:
            yield from scanner.until((), lambda blank: None)

    def _call_begins(self) -> Reader[bool]:
        for start in self._call_starts:
            if (yield from self._scanner.peek(start.pattern)):
                return True
        return False

    def _only_calls(self, text: str) -> list[Call]:
        """Return the calls in `text` if it has nothing else, and no grammar had to enforce them."""
        pieces: list[Piece] = []
        rules = replace(self._rules, one_call=False, listed_only=True)
        finish(AnswerReader(self._format, rules, Scanner.of(text), pieces.append).read())
        calls = []
        for piece in pieces:
            if isinstance(piece, Call) and piece.name not in rules.strict:
                calls.append(piece)
            elif piece and not isinstance(piece, CallPreview | Gap):
                return []
        return calls[:1] if self._rules.one_call else calls
