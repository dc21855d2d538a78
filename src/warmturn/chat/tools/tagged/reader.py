"""Finds where a call's arguments end as they arrive, and then reads them.

The tags that end a call may also be in a file that the model is writing. So they surely end it only
if the reply ends there, or the next call begins. If other text follows them, the reader reads on.
Should the end tags come again, the first ones were part of a value. Otherwise it goes back to them.
"""

from typing import Any, NamedTuple

import regex

from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import Tools
from warmturn.chat.tools.json_types import parameter_names
from warmturn.chat.tools.literals import Preview, add_pair
from warmturn.chat.tools.notation import Tags
from warmturn.chat.tools.scanner import AHEAD, SPACE, Reader, Scanner
from warmturn.chat.tools.syntax import Syntax
from warmturn.chat.tools.tagged.patterns import patterns_of
from warmturn.chat.tools.tagged.preview import ArgumentPreview
from warmturn.chat.tools.tagged.split import Argument, split_arguments
from warmturn.chat.tools.tagged.values import ValueReader, nested_members

# Going back means reading the rest of the reply again. After this many times in one reply, the
# first end tags end a call, which keeps the work in proportion to the reply's length.
_MAX_RETURNS = 8


class _Run(NamedTuple):
    """A run of closing tags. Its positions count the pieces of text that have been read."""

    body_end: int  # after the closers of the last value
    call_end: int  # after the tags that end the call
    closes_value: bool
    end_tags: int


class TaggedReader:
    """Reads the arguments of one reply's calls. It owns the text of the call that it is reading."""

    def __init__(self, syntax: Syntax, scanner: Scanner) -> None:
        tags = syntax.notation.arguments
        assert isinstance(tags, Tags)
        self._syntax = syntax
        self._scanner = scanner
        self._patterns = patterns_of(tags)
        named = [start for start in syntax.starts if not start.is_object]
        end_triggers = [frames.trigger(piece) for piece in syntax.end_pieces]
        self._end_triggers = (*self._patterns.triggers, *end_triggers)
        self._triggers = (*self._end_triggers, *(start.trigger for start in named if start.trigger))
        heads = [start.pattern.pattern for start in (*named, syntax.later_start)]
        after_head = f"{self._patterns.first_opener.pattern}|{syntax.end.pattern}"
        self._head = regex.compile(f"{SPACE}(?:{'|'.join(heads)})(?P<{AHEAD}>{after_head})")
        beginnings = [regex.escape(start.trigger) for start in named if start.trigger]
        beginnings.append(rf"[\w.-]{{0,256}}+{SPACE}{regex.escape(self._patterns.opener_trigger)}")
        # What a call still begins with if a part of its head is missing.
        self._damaged_head = regex.compile(f"{SPACE}(?:{'|'.join(beginnings)})")
        self._pieces: list[str] = []
        self._before_damaged_head: _Run | None = None  # the first whole end that one follows
        self._returns = 0

    def separate_name(self, written: str, tools: Tools) -> Reader[str]:
        """Return a function's name without its first key, if the tag between the two is missing."""
        if written in tools or not (yield from self._scanner.peek(self._patterns.after_key)):
            return written
        names = [
            written[:end]
            for end in range(1, len(written))
            if written[:end] in tools and written[end:] in parameter_names(tools[written[:end]])[0]
        ]
        if len(names) != 1:
            return written
        self._scanner.give_back(written.removeprefix(names[0]))
        return names[0]

    def read(self, schema: object, send_preview: Preview) -> Reader[dict[str, Any]]:
        """Read from the end of a call's head through its end tags, or raise ValueError."""
        scanner = self._scanner
        if not (yield from scanner.peek(self._syntax.end)):
            yield from scanner.match(self._patterns.closer)  # GLM may write one after a bare name
        if (yield from scanner.peek(self._syntax.end)):
            while (yield from scanner.match(self._syntax.end)):
                pass
            return {}
        if not (yield from scanner.peek(self._patterns.first_opener)):
            raise ValueError("a head is followed by neither an argument nor an end")
        values = ValueReader(self._patterns, schema)
        self._preview = ArgumentPreview(self._patterns, values, self._end_triggers, send_preview)
        self._pieces = []
        self._before_damaged_head = None
        run = yield from self._find_end()
        if self._before_damaged_head not in (None, run):
            raise ValueError("a value may have swallowed the next call, which is malformed")
        if rest := "".join(self._pieces[run.call_end :]):
            self._returns += 1
            scanner.give_back(rest)
        declared, required = parameter_names(schema)
        arguments = self._split("".join(self._pieces[: run.body_end]), declared, required)
        pairs: dict[str, Any] = {}
        for key, label, text, _ in arguments:
            add_pair(pairs, key, values.read(key, label, text))
        has_slipped = not run.end_tags or any(argument.has_stray_tag for argument in arguments)
        if has_slipped and not required <= pairs.keys():
            raise ValueError("an argument is missing, and may have run into another")
        return pairs

    def _split(self, body: str, declared: set[str], required: set[str]) -> list[Argument]:
        if self._patterns.tags.item_key is None:
            return split_arguments(self._patterns, body, declared, required)
        members = nested_members(self._patterns, body)
        return [Argument(key, None, text, has_stray_tag=False) for key, text in members]

    def _find_end(self) -> Reader[_Run]:
        scanner = self._scanner
        is_patient = self._returns < _MAX_RETURNS
        quoted_calls = 0  # how many calls have begun inside a value, and have not ended
        likeliest: _Run | None = None
        # An end that counts only if there is no better one. It is a single tag, or it was taken for
        # that of a quoted call, which then turned out to be only a head.
        spare: _Run | None = None
        while (yield from scanner.until(self._triggers, self._add)):
            if head := (yield from scanner.peek(self._head)):
                self._add(scanner.take_match(head))
                if is_patient:
                    quoted_calls += 1
                continue
            run = yield from self._read_run()
            if not (run.closes_value or run.end_tags):
                self._add(scanner.take(1))
                continue
            ends_here = yield from self._ends_here(run)
            if quoted_calls:
                if run.end_tags:
                    quoted_calls -= 1
                if ends_here and self._is_whole(run):
                    spare = spare or run
            elif ends_here and (self._is_firm(run) or not is_patient):
                return run
            elif ends_here:
                spare = spare or run
            elif self._is_whole(run) or (self._is_firm(run) and not likeliest):
                if not is_patient:
                    return run
                likeliest = run
                if self._is_whole(run) and (yield from scanner.peek(self._damaged_head)):
                    self._before_damaged_head = self._before_damaged_head or run
        if likeliest and (self._is_whole(likeliest) or not scanner.cut_short):
            return likeliest
        if spare and not scanner.cut_short:
            return spare
        raise ValueError("a call is not closed")

    def _read_run(self) -> Reader[_Run]:
        """Read a value's closers and then a call's end tags. Either may be absent."""
        closes_value = False
        while not (yield from self._scanner.peek(self._syntax.end)):
            closer = yield from self._scanner.match(self._patterns.closer)
            if not closer:
                break
            self._add(closer[0])
            closes_value = True
        body_end = len(self._pieces)
        while end := (yield from self._scanner.match(self._syntax.end)):
            self._add(end[0])
        return _Run(body_end, len(self._pieces), closes_value, len(self._pieces) - body_end)

    def _ends_here(self, run: _Run) -> Reader[bool]:
        """Return whether the reply ends after the run, or another call begins there."""
        if (yield from self._scanner.at_end()):
            return not self._scanner.cut_short or self._is_whole(run)
        if (yield from self._scanner.peek(self._syntax.ending)):
            return bool(run.end_tags)
        return bool((yield from self._scanner.peek(self._head)))

    def _is_whole(self, run: _Run) -> bool:
        return run.closes_value and run.end_tags >= len(self._syntax.tail_pieces)

    def _is_firm(self, run: _Run) -> bool:
        """Return whether the run has at least two of the tags that end a call."""
        return run.closes_value + run.end_tags >= 2

    def _add(self, text: str) -> None:
        self._pieces.append(text)
        self._preview.push(text)
