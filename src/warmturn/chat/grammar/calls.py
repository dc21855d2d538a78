"""Writes the grammar of tool calls, in one model's notation."""

from collections.abc import Mapping
from typing import Any

from warmturn.chat.grammar.arguments import write_arguments
from warmturn.chat.grammar.parameters import Parameters, Work
from warmturn.chat.grammar.relaxing import Patterns, relax
from warmturn.chat.grammar.rules import Rules, as_definition
from warmturn.chat.grammar.terminals import frame
from warmturn.chat.pacing import Pacer
from warmturn.chat.tools.alternatives import Schema
from warmturn.chat.tools.calls import ReplyRules
from warmturn.chat.tools.frames import NAME
from warmturn.chat.tools.notation import Literals, Notation
from warmturn.errors import RequestError

# An object with no properties but those that are listed. Alone, it allows only `{}`.
_CLOSED_OBJECT = {"type": "object", "additionalProperties": False}
_ANY_OBJECT = {"type": "object"}


class CallWriter:
    """Writes the calls of one grammar. Its methods return expressions over that grammar's rules.

    A strict function's schema is enforced in full, or refused. Any other is enforced as far as
    llguidance can, with its patterns treated as `patterns` says. If that is None, it is not
    enforced at all.
    """

    def __init__(
        self,
        notation: Notation,
        expected: ReplyRules,
        patterns: Patterns | None,
        rules: Rules,
        pacer: Pacer,
    ) -> None:
        self._notation = notation
        self._expected = expected
        self._rules = rules
        self._work = Work(pacer)
        self._schemas: dict[str, Schema] = {}
        for name, parameters in expected.tools.items():
            pacer.pause()
            treatment = Patterns.KEPT if name in expected.strict else patterns
            schema = _object_schema(name, relax(parameters, treatment)) if treatment else None
            self._schemas[name] = schema or _ANY_OBJECT
        self._arguments: dict[str, str] = {}

    def calls(self, after_trigger: bool = False) -> str:
        """Return one or more calls. With `after_trigger`, their first tag has been written."""
        notation = self._notation
        opening = notation.opening
        first_head = notation.head
        if after_trigger and opening:
            opening = opening.removeprefix(notation.trigger)
        elif after_trigger:
            first_head = first_head.removeprefix(notation.trigger)
        later = ""
        if notation.separator is not None and not self._expected.one_call:
            later = f"({frame(notation.separator)} {self.call(notation.head)})*"
        return f"{frame(opening)} {self.call(first_head)} {later} {frame(notation.closing)}"

    def call(self, head: str) -> str:
        """Return a call to any of the functions, which begins with the frame `head`."""
        options = [
            f"{frame(head.replace(NAME, name))} {self._arguments_of(name)}"
            for name in self._schemas
        ]
        return f"{self._rules.add(' | '.join(options))} {frame(self._notation.tail)}"

    def object_or(self, answer: Schema, name_key: str, arguments_key: str) -> str:
        """Return a call that is a bare object, or an answer in JSON.

        Both begin with "{", so they must be one schema.
        """
        definitions: dict[str, Any] = {}

        def define(schema: Schema) -> Schema:
            """Add the schema to the definitions, and return a reference to it."""
            key = f"s{len(definitions)}"
            definitions[key] = as_definition(schema, key)
            return {"$ref": f"#/$defs/{key}"}

        options = [define(answer)]
        for name, parameters in self._schemas.items():
            fields = {name_key: {"const": name}, arguments_key: define(parameters)}
            options.append({**_CLOSED_OBJECT, "properties": fields, "required": list(fields)})
        return self._rules.add_json({"anyOf": options, "$defs": definitions})

    def _arguments_of(self, name: str) -> str:
        if name not in self._arguments:
            schema = self._schemas[name]
            lenient = name not in self._expected.strict
            style = self._notation.arguments
            if isinstance(style, Literals) and style.is_json:
                written = self._rules.add_json(schema, lenient, (style.comma, style.assignment))
            else:
                parameters = Parameters(name, schema, lenient, self._rules, self._work)
                written = write_arguments(self._notation, parameters, self._rules)
            self._arguments[name] = written
        return self._arguments[name]


def _object_schema(function: str, parameters: object) -> Schema:
    """Return a function's parameters as the schema of an object, or raise RequestError."""
    if not parameters:
        return _CLOSED_OBJECT
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise RequestError(f"the parameters of {function} must be the schema of an object", "tools")
    return {**parameters, "type": "object"}
