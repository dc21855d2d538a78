"""Reads one tool call as it arrives.

It forgives a slip only where the meaning is plain, since a wrong call is worse than none.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import regex

from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import Call, CallPreview, ReplyRules, checked_call
from warmturn.chat.tools.json_types import parameter_names
from warmturn.chat.tools.literals import LiteralReader, Preview, add_pair, read_value
from warmturn.chat.tools.notation import Literals
from warmturn.chat.tools.quotes import closes_argument
from warmturn.chat.tools.scanner import SPACE, Match, Reader, Scanner
from warmturn.chat.tools.syntax import OTHER_KEYS, Certainty, Start, Syntax
from warmturn.chat.tools.tagged.reader import TaggedReader

_BRACKET = regex.compile(rf"{SPACE}[{{(]")
_NULL = regex.compile(rf"{SPACE}(?:null|None)")
_QUOTE = regex.compile(rf"""{SPACE}["']""")
# If this follows the arguments, the model closed them too early.
_MORE_ARGUMENTS = regex.compile(rf"""{SPACE}[,"']""")


class CallReader:
    """Reads the calls of one reply. It owns the record of whether a tag has closed them."""

    def __init__(
        self,
        syntax: Syntax,
        rules: ReplyRules,
        scanner: Scanner,
        preview: Callable[[CallPreview], object],
    ) -> None:
        self._syntax = syntax
        self._rules = rules
        self._scanner = scanner
        self._send_preview = preview
        self._may_preview = False
        self._literals = Literals()
        self._tagged = None
        if isinstance(syntax.notation.arguments, Literals):
            self._literals = syntax.notation.arguments
        else:
            self._tagged = TaggedReader(syntax, scanner)
        self.closed_by_tag = False  # whether a tag of the notation followed the last call

    def read(self, start: Start, head: Match, may_preview: bool) -> Reader[Call]:
        """Read a call whose head has been consumed, through whatever closes it.

        If it is malformed, raise ValueError, with the scanner at the place where that showed.
        """
        self._may_preview = may_preview
        self.closed_by_tag = False
        if start.is_object:
            name, arguments = yield from self._read_object(start.certainty)
            yield from self._read_end()
            return checked_call(name, arguments)
        name = self._named(head)
        if self._tagged and not (yield from self._scanner.peek(_BRACKET)):
            yield from self._skip_doubled_head(name)
            name = yield from self._tagged.separate_name(name, self._rules.tools)
            schema = self._rules.tools.get(name)
            arguments = yield from self._tagged.read(schema, self._preview_for(name))
            self.closed_by_tag = True
        else:
            arguments = yield from self._read_arguments(name)
            yield from self._read_end()
        return checked_call(name, arguments)

    def _named(self, head: Match) -> str:
        """Return the name in a head. Some notations have it twice, and the two must agree."""
        name, *others = {self._rules.listed_name(name) for name in head.captures("name")}
        if others:
            raise ValueError("a call has two names")
        return name

    def _skip_doubled_head(self, name: str) -> Reader[None]:
        for head in self._syntax.inner_heads:
            doubled = yield from self._scanner.peek(head)
            if doubled and self._named(doubled) == name:
                self._scanner.take_match(doubled)

    def _read_arguments(self, name: str) -> Reader[Any]:
        if (yield from self._scanner.peek(_QUOTE)):
            # OpenAI's API has the arguments as JSON in a string, and models copy that.
            text = yield from LiteralReader(self._scanner).read_value()
            return read_value(text or "{}")
        if (yield from self._scanner.match(_NULL)):
            return {}
        if (yield from self._scanner.peek(self._syntax.end)):
            return {}
        raw_quote = self._literals.raw_quote
        closes = None
        if end := self._syntax.argument_end:
            closes = partial(closes_argument, self._scanner, end, self._rules.tools, name)
        reader = LiteralReader(self._scanner, raw_quote, closes, self._preview_for(name))
        return (yield from reader.read_arguments())

    def _read_object(self, certainty: Certainty) -> Reader[tuple[Any, Any]]:
        """Read `{"name": "f", "arguments": {...}}`, and return the name and the arguments."""
        syntax = self._syntax
        reader = LiteralReader(self._scanner)
        fields: dict[str, Any] = {}
        yield from reader.skip("{")
        yield from reader.skip("{")  # one of Qwen's templates shows the braces doubled
        while True:
            key = yield from reader.read_key()
            if key == "function" and (yield from reader.skip("{")):
                continue  # this is OpenAI's form, whose further brace `_read_end` skips
            if key in syntax.argument_keys:
                arguments = yield from self._read_arguments(fields.get("name", ""))
                add_pair(fields, "arguments", arguments)
            elif key in syntax.name_keys:
                name = yield from reader.read_value()
                if not isinstance(name, str):
                    raise ValueError("a name is not a string")
                add_pair(fields, "name", self._rules.listed_name(name))
            elif key in OTHER_KEYS:
                yield from reader.read_value()
            else:
                raise ValueError("an object has a field that no call has")
            has_comma = yield from reader.skip(",")
            if (yield from reader.skip("}")):
                break
            if not has_comma:
                self._check_unclosed(fields)
                break  # models lose count of the braces, but nothing else can follow here
        if certainty is Certainty.UNMARKED and "arguments" not in fields:
            raise ValueError("an answer in JSON may have a name too")
        return fields.get("name"), fields.get("arguments", {})

    def _check_unclosed(self, fields: dict[str, Any]) -> None:
        """Raise ValueError unless the brace that an object lacks is plainly its last."""
        arguments = fields.get("arguments")
        if not isinstance(arguments, dict):
            raise ValueError("an object is not closed")
        declared, _ = parameter_names(self._rules.tools.get(fields.get("name", "")))
        if (arguments.keys() - declared).intersection(OTHER_KEYS):
            raise ValueError("the arguments have run into the call's other fields")

    def _read_end(self) -> Reader[None]:
        """Consume what closes a call. Raise ValueError unless it is clear that the call is over."""
        syntax = self._syntax
        scanner = self._scanner
        is_closed = False
        while end := (yield from scanner.match(syntax.end)):
            is_closed |= end[0].strip() != "}"
            self.closed_by_tag |= frames.has_tag(end[0])
        if is_closed or (yield from scanner.peek(syntax.later_start.pattern)):
            return
        if (yield from scanner.at_end()):
            if scanner.cut_short and syntax.tail_pieces:
                raise ValueError("the reply was cut before the call's end")
            return
        if (yield from scanner.peek(syntax.ending)):
            return
        if syntax.end_pieces or (yield from scanner.peek(_MORE_ARGUMENTS)):
            raise ValueError("a call is not closed")

    def _preview_for(self, name: str) -> Preview:
        """Return where the pieces of a call's arguments go. A call in doubt has no preview."""
        if self._may_preview and name in self._rules.tools:
            return lambda text: self._send_preview(CallPreview(name, text))
        return lambda text: None
