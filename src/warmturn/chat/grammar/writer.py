"""Writes the grammar that a reply must follow, in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks. So of two literals that are allowed in the same
place, neither may be the beginning of the other.
"""

from collections.abc import Mapping
from typing import Any

from warmturn.chat.grammar.parameters import ParameterWriter
from warmturn.chat.grammar.rules import Rules, as_definition
from warmturn.chat.grammar.terminals import literal
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.reply.formats import ReplyFormat
from warmturn.chat.reply.parsing import ReplyRules
from warmturn.chat.tools import calls
from warmturn.chat.tools.alternatives import Schema
from warmturn.errors import RequestError

_UP_TO_TWO_NEWLINES = r"/\n{1,2}/?"
# An object with no properties but those that are listed. Alone, it allows only `{}`.
_CLOSED_OBJECT = {"type": "object", "additionalProperties": False}


def write_grammar(
    reply_format: ReplyFormat,
    prompt: str,
    expected: ReplyRules,
    schema: Schema | None,
    pacer: Pacer = UNPACED,
) -> str:
    """Return a grammar for free reasoning, and then calls to the expected tools or a JSON answer.

    The answer must fit `schema`. If that is None, the reply must make a call.
    """
    return _Writer(reply_format, expected, schema, pacer).write(prompt)


class _Writer:
    """Owns the `Rules` of one grammar. Its private methods return expressions over those rules."""

    def __init__(
        self, reply_format: ReplyFormat, expected: ReplyRules, schema: Schema | None, pacer: Pacer
    ) -> None:
        self._format = reply_format
        self._one_call = expected.one_call
        self._answer_schema = schema
        self._tools = {
            name: _object_schema(name, parameters) for name, parameters in expected.tools.items()
        }
        # A client that gives a schema for the answer has not asked for its calls to be enforced.
        # So a tool's keyword that cannot be enforced is then no reason to refuse the request.
        self._lenient_calls = schema is not None
        self._rules = Rules(pacer)
        self._parameter_writer = ParameterWriter(self._rules, self._lenient_calls, pacer)

    def write(self, prompt: str) -> str:
        if self._format.notation is calls.HARMONY:
            return self._rules.grammar(self._harmony_reply())
        return self._rules.grammar(self._marker_reply(prompt))

    def _marker_reply(self, prompt: str) -> str:
        """Return a reply in a format that has reasoning between two markers."""
        answer = f"({self._answer()})"
        opening, closing = self._format.think_markers
        reasoning = f"{self._rules.add_text_until(closing)} {_UP_TO_TWO_NEWLINES}"
        if self._format.is_thinking(prompt):
            return f"{reasoning} {answer}"
        if self._format.may_think(prompt):
            return f"({literal(opening)} {reasoning})? {answer}"
        return answer

    def _harmony_reply(self) -> str:
        """Return a reply of gpt-oss: perhaps a message of reasoning, then an answer or a call."""
        options = []
        if self._answer_schema is not None:
            answer = self._rules.add_json(self._answer_schema)
            options.append(f'"<|channel|>final<|message|>" {answer}')
        for name, parameters in self._tools.items():
            # The chat template and the format's guide order a call's header differently.
            as_in_template = literal(f" to=functions.{name}<|channel|>commentary json<|message|>")
            as_in_guide = literal(
                f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            )
            arguments = self._rules.add_json(parameters, self._lenient_calls)
            options.append(f"({as_in_template} | {as_in_guide}) {arguments}")
        analysis = self._rules.add_text_until("<|end|>")
        reasoning = f'"<|channel|>analysis<|message|>" {analysis} "<|start|>assistant"'
        return f"({reasoning})? ({' | '.join(options)})"

    def _answer(self) -> str:
        """Return what may follow the reasoning: a JSON answer, or calls."""
        if self._tools and self._format.notation is calls.BARE_JSON:
            return self._bare_json_answer()
        options = []
        if self._answer_schema is not None:
            options.append(self._rules.add_json(self._answer_schema))
        if self._tools:
            options.append(self._calls())
        return " | ".join(options)

    def _bare_json_answer(self) -> str:
        """Return Llama 3's answer or call. Both begin with "{", so they must be one schema."""
        definitions: dict[str, Any] = {}

        def define(schema: Schema) -> Schema:
            """Add the schema to the definitions, and return a reference to it."""
            key = f"s{len(definitions)}"
            definitions[key] = as_definition(schema, key)
            return {"$ref": f"#/$defs/{key}"}

        options = [] if self._answer_schema is None else [define(self._answer_schema)]
        for name, parameters in self._tools.items():
            fields = {"name": {"const": name}, "parameters": define(parameters)}
            options.append({**_CLOSED_OBJECT, "properties": fields, "required": list(fields)})
        return self._rules.add_json({"anyOf": options, "$defs": definitions})

    def _calls(self) -> str:
        """Return one or more calls, with the markers around them."""
        notation = self._format.notation
        call_writers = {
            calls.JSON: self._json_call,
            calls.XML: self._parameter_writer.xml_call,
            calls.PYTHONIC: self._parameter_writer.pythonic_call,
        }
        if notation is None or notation not in call_writers:
            raise RequestError("calls cannot be enforced in this model's notation", "tool_choice")
        write_call = call_writers[notation]
        options = [write_call(name, parameters) for name, parameters in self._tools.items()]
        call = self._rules.add(" | ".join(options))
        opening = literal(notation.opening)
        closing = literal(notation.closing)
        if notation is calls.PYTHONIC:
            more_calls = "" if self._one_call else f'(", " {call})*'
            return f'{opening} "[" {call} {more_calls} "]" {closing}'
        block = self._rules.add(rf'{opening} "\n" {call} "\n" {closing}')
        if self._one_call:
            return block
        # Nemotron ends its last call with a line break.
        return rf'{block} ("\n" {block})* "\n"?'

    def _json_call(self, function: str, parameters: Schema) -> str:
        head = literal(f'{{"name": {literal(function)}, "arguments": ')
        return f'{head} {self._rules.add_json(parameters, self._lenient_calls)} "}}"'


def _object_schema(function: str, parameters: object) -> Schema:
    """Return a function's parameters as the schema of an object, or raise RequestError."""
    if not parameters:
        return _CLOSED_OBJECT
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise RequestError(f"the parameters of {function} must be the schema of an object", "tools")
    return {**parameters, "type": "object"}
