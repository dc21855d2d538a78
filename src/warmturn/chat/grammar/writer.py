"""Writes the grammar that a reply must follow, in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks. So of two literals that are allowed in the same
place, neither may be the beginning of the other.
"""

from dataclasses import dataclass

from warmturn.chat.conversation import Guide
from warmturn.chat.grammar.calls import CallWriter
from warmturn.chat.grammar.guides import GUIDE, with_guide
from warmturn.chat.grammar.relaxing import Patterns, relax
from warmturn.chat.grammar.rules import Rules
from warmturn.chat.grammar.terminals import (
    ANY_TEXT,
    frame,
    literal,
    text_not_beginning_with,
    text_without,
)
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.reply.formats import Beginning, ReplyFormat
from warmturn.chat.tools.alternatives import Schema
from warmturn.chat.tools.calls import ReplyRules
from warmturn.chat.tools.frames import NAME
from warmturn.errors import RequestError

_UP_TO_TWO_NEWLINES = r"/\n{1,2}/?"
_LITTLE_SPACE = r"/[ \n]{1,2}/?"
_HARMONY_NEXT = '"<|start|>assistant"'
# The format's guide orders a call's header differently from the chat template.
_HARMONY_HEAD = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>"


@dataclass(frozen=True)
class Demands:
    """What a request demands of what follows the reasoning.

    If it demands none of these, the text is free, and only calls to strict functions are enforced.
    """

    call: bool = False  # the reply makes a call, and has no text
    schema: Schema | None = None  # of the text
    guide: Guide | None = None

    @property
    def has_free_text(self) -> bool:
        return not self.call and self.schema is None and self.guide is None


def write_grammar(
    reply_format: ReplyFormat,
    beginning: Beginning,
    expected: ReplyRules,
    demands: Demands,
    patterns: Patterns = Patterns.LOOSENED,
    pacer: Pacer = UNPACED,
) -> str:
    """Return a grammar for free reasoning, and then an answer or calls to the expected tools.

    `patterns` says what to do with the patterns of the tools that are not strict.
    """
    grammar = _Writer(reply_format, beginning, expected, demands, patterns, pacer).write()
    return with_guide(grammar, demands.guide) if demands.guide else grammar


class _Writer:
    """Owns the `Rules` of one grammar. Its private methods return expressions over those rules."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        beginning: Beginning,
        expected: ReplyRules,
        demands: Demands,
        patterns: Patterns,
        pacer: Pacer,
    ) -> None:
        self._format = reply_format
        self._beginning = beginning
        self._demands = demands
        self._rules = Rules(pacer)
        self._calls = None
        if reply_format.notation and expected.tools:
            enforced = None if demands.has_free_text else patterns
            self._calls = CallWriter(reply_format.notation, expected, enforced, self._rules, pacer)

    def write(self) -> str:
        reply = self._harmony_reply() if self._format.is_harmony else self._marker_reply()
        return self._rules.grammar(reply)

    def _marker_reply(self) -> str:
        """Return a reply in a format that has reasoning between two markers."""
        opening, closing = self._format.think_markers
        if self._format.begins_thinking(self._beginning):
            return f"{self._rules.add_text_until(closing)} {_UP_TO_TWO_NEWLINES} ({self._answer()})"
        if not self._format.may_think(self._beginning):
            return self._answer()
        if self._demands.has_free_text:
            # The reasoning must be one terminal, or the free text would swallow it.
            reasoning = self._rules.add_text_until(closing, rf"/\s*/ {literal(opening)} {ANY_TEXT}")
            without_reasoning = self._free_answer(text_not_beginning_with(opening))
            return f"{reasoning} ({self._answer()}) | {without_reasoning}"
        reasoning = f"{self._rules.add_text_until(closing)} {_UP_TO_TWO_NEWLINES}"
        # A model that has nothing to think about may write only the closing marker.
        no_reasoning = f"{literal(closing)} {_UP_TO_TWO_NEWLINES}"
        either = f"{literal(opening)} {reasoning} | {no_reasoning}"
        return f"({_LITTLE_SPACE} ({either}))? ({self._answer()})"

    def _answer(self) -> str:
        """Return what may follow the reasoning."""
        if self._demands.has_free_text:
            return self._free_answer(ANY_TEXT)
        syntax = self._format.syntax
        schema = self._demands.schema
        if self._calls and syntax and syntax.is_bare_object and schema is not None:
            return self._calls.object_or(schema, syntax.name_keys[-1], syntax.argument_keys[-1])
        options = []
        if not self._demands.call:
            is_new = self._beginning.continued_text is None
            opening = self._format.text_openings[:1] if is_new else ()
            space = _LITTLE_SPACE if opening else ""
            options.append(" ".join([space, *map(frame, opening), self._demanded_text()]))
        if self._calls:
            options.append(f"{_LITTLE_SPACE} {self._calls.calls()}")
        return " | ".join(options)

    def _free_answer(self, text: str) -> str:
        """Return the terminal `text`, in which the notation's first tag must lead to calls."""
        syntax = self._format.syntax
        assert self._calls and syntax
        trigger = syntax.notation.trigger
        if not trigger:
            raise RequestError(
                "strict cannot be enforced in this model's notation: turn it off", "tools"
            )
        calls = self._calls.calls(after_trigger=True)
        if syntax.is_bare_object:
            # Such a call can only begin the answer.
            answer = self._rules.add_terminal(f"{text} & {text_not_beginning_with(trigger)}")
            lead = self._rules.add_terminal(rf"/\s*/ {literal(trigger)}")
            return f"{answer} | {lead} {calls}"
        answer = self._rules.add_terminal(text)
        return f"{answer} | {self._rules.add_text_until(trigger, answer)} {calls}"

    def _harmony_reply(self) -> str:
        """Return a reply of gpt-oss: perhaps a message of reasoning, then an answer or a call."""
        is_free = self._demands.has_free_text
        text = text_without("<|end|>") if is_free else self._demanded_text()
        options = [] if self._demands.call else [f'"<|channel|>final<|message|>" {text}']
        if self._calls and self._format.notation:
            options.append(self._calls.call(" " + self._format.notation.head))
            options.append(self._calls.call(_HARMONY_HEAD))
        rest_of_message = f"{self._rules.add_text_until('<|end|>')} {_HARMONY_NEXT}"
        preamble = f'("<|channel|>commentary<|message|>" {rest_of_message})?' if is_free else ""
        answer = f"{preamble} ({' | '.join(options)})"
        if self._beginning.continued_text is not None:
            return text
        if self._beginning.continues_reasoning:
            return f"{rest_of_message} {answer}"
        return f'("<|channel|>analysis<|message|>" {rest_of_message})? {answer}'

    def _demanded_text(self) -> str:
        if self._demands.schema is None:
            return GUIDE
        return self._rules.add_json(relax(self._demands.schema, Patterns.KEPT))
