"""Writes the grammar of a call's arguments, in each style that is not JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmturn.chat.grammar.parameters import UNSATISFIABLE, Parameters, constants
from warmturn.chat.grammar.rules import Rules
from warmturn.chat.grammar.terminals import frame, literal
from warmturn.chat.tools import frames
from warmturn.chat.tools.alternatives import Schema
from warmturn.chat.tools.frames import KEY, LABEL
from warmturn.chat.tools.json_types import type_of
from warmturn.chat.tools.notation import Literals, Notation, Tags
from warmturn.errors import RequestError

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_ANNOTATIONS = {"title", "description", "default", "examples"}
_SINGLE_QUOTED_STRING = r"/'([^'\\\n]|\\['\\nrt])*'/"
_ANY_KEY = r"/[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}/"


class _Punctuation(NamedTuple):
    """What goes before the first member, between two, after the last, and in place of none."""

    before: str
    between: str
    after: str
    for_none: str


def write_arguments(notation: Notation, parameters: Parameters, rules: Rules) -> str:
    """Return an expression for the arguments of one function."""
    style = notation.arguments
    writer: _Writer
    if isinstance(style, Tags):
        writer = _TagWriter(style, parameters, rules, notation.sorts_keys)
    else:
        writer = _LiteralWriter(style, parameters, rules, notation.sorts_keys)
    try:
        return writer.arguments()
    except RecursionError:
        raise RequestError("a tool's schema is nested too deeply", "tools") from None


class _Writer(ABC):
    """What the styles share. It owns the names of the rules for the schemas that it has begun."""

    def __init__(self, parameters: Parameters, rules: Rules, sorts_keys: bool) -> None:
        self._parameters = parameters
        self._rules = rules
        self._sorts_keys = sorts_keys
        # By a key and the id of its schema. A schema is kept here so that its id is not reused.
        self._begun: dict[tuple[str | None, int], tuple[Any, str]] = {}

    @abstractmethod
    def arguments(self) -> str: ...

    @abstractmethod
    def _write_member(self, key: str | None, schema: Any) -> str:
        """Return an expression for a key and its value. None stands for any key."""

    def _member(self, key: str | None, schema: Any) -> str:
        """Return the name of a rule for a member. A schema may contain itself, and so may that."""
        if (key, id(schema)) not in self._begun:
            name = self._rules.reserve()
            self._begun[key, id(schema)] = (schema, name)
            self._rules.define(name, self._write_member(key, schema))
        return self._begun[key, id(schema)][1]

    def _members(self, schema: Schema, punctuation: _Punctuation) -> str:
        """Return an expression for an object's members. Any key will do if it declares none."""
        before, between, after, for_none = map(frame, punctuation)
        members = self._parameters.members(schema)
        others = schema.get("additionalProperties", "properties" not in schema)
        if not members and others is not False:
            member = self._member(None, others)
            return self._rules.add(f"{before} {member} ({between} {member})* {after} | {for_none}")
        if self._sorts_keys:
            members.sort(key=lambda member: member.key.lower())
        # The rules are built from the last member to the first. The rest of an object has two
        # forms, because what it begins with depends on whether a member has been written.
        rest_if_first, rest_if_later = for_none, after
        for key, member_schema, required in reversed(members):
            given = self._rules.add(f"{self._member(key, member_schema)} {rest_if_later}")
            if required:
                rest_if_first = self._rules.add(f"{before} {given}")
                rest_if_later = self._rules.add(f"{between} {given}")
            else:
                rest_if_first = self._rules.add(f"{before} {given} | {rest_if_first}")
                rest_if_later = self._rules.add(f"{between} {given} | {rest_if_later}")
        return rest_if_first

    def _items(self, schema: Schema, item_key: str, punctuation: _Punctuation) -> str:
        """Return an expression for an array's items."""
        before, between, after, for_none = map(frame, punctuation)
        item_schema, least, greatest = self._parameters.items(schema)
        if greatest == 0 or item_schema is False:
            return for_none
        item = self._member(item_key, item_schema)
        more = ""
        if greatest != 1:
            upper = "" if greatest is None else greatest - 1
            more = f"({between} {item}){{{max(0, least - 1)},{upper}}}"
        some = f"{before} {item} {more} {after}"
        return self._rules.add(some if least else f"{some} | {for_none}")

    def _by_type(self, schema: Any, nests: bool) -> Iterator[tuple[str, Schema]]:
        """Yield each type that a schema allows, with a schema for its values of that type.

        If the style `nests`, each constant object or array gets a schema of its own.
        """
        for alternative in self._parameters.alternatives(schema):
            listed = constants(alternative)
            declared = alternative.get("type", _TYPES)
            for name in declared if isinstance(declared, list) else [declared]:
                json_type = "number" if name == "integer" else str(name)
                values = [value for value in listed or () if type_of(value) == json_type]
                if listed is not None and nests and json_type in ("array", "object"):
                    yield from ((json_type, _describe(value)) for value in values)
                elif listed is None or values:
                    yield json_type, {**alternative, "type": name}

    def _any_of(self, options: list[str]) -> str:
        if not options:
            raise RequestError(UNSATISFIABLE, "tools")
        return self._rules.add(" | ".join(options))


class _LiteralWriter(_Writer):
    """Writes Python's `(key="value")`, and Gemma's `{key:<|"|>value<|"|>}`."""

    _NO_KEY = ""  # an array's items have none

    def __init__(
        self, style: Literals, parameters: Parameters, rules: Rules, sorts_keys: bool
    ) -> None:
        super().__init__(parameters, rules, sorts_keys)
        self._style = style

    def arguments(self) -> str:
        return self._members(self._parameters.top(), self._punctuation(self._style.brackets))

    def _write_member(self, key: str | None, schema: Any) -> str:
        style = self._style
        value = self._raw_value(schema) if style.raw_quote else self._python_value(schema)
        if key == self._NO_KEY:
            return value
        quote = '"' if style.quoted_keys else ""
        if key is None:
            return f"{frame(quote)} {_ANY_KEY} {literal(quote + style.assignment)} {value}"
        return f"{literal(quote + key + quote + style.assignment)} {value}"

    def _python_value(self, schema: Any) -> str:
        value = self._parameters.json_value(schema)
        is_string = isinstance(schema, Mapping) and schema.get("type") == "string"
        if schema is True or (is_string and schema.keys() <= {"type", *_ANNOTATIONS}):
            return f"({value} | {_SINGLE_QUOTED_STRING})"
        return value

    def _raw_value(self, schema: Any) -> str:
        quote = self._style.raw_quote
        options = []
        for json_type, part in self._by_type(schema, nests=True):
            if json_type == "string":
                options.append(
                    f"{literal(quote)} {self._parameters.raw_string(part, quote, quote)}"
                )
            elif json_type == "object":
                options.append(self._members(part, self._punctuation("{}")))
            elif json_type == "array":
                options.append(self._items(part, self._NO_KEY, self._punctuation("[]")))
            else:
                options.append(self._parameters.json_value(part))
        return self._any_of(options)

    def _punctuation(self, brackets: str) -> _Punctuation:
        return _Punctuation(brackets[0], self._style.comma, brackets[1], brackets)


class _TagWriter(_Writer):
    """Writes `<parameter=key>value</parameter>` and its like. Only a string is not in JSON."""

    def __init__(self, tags: Tags, parameters: Parameters, rules: Rules, sorts_keys: bool) -> None:
        super().__init__(parameters, rules, sorts_keys)
        self._tags = tags
        self._spaces = _Punctuation(
            tags.space_before, tags.space_between, tags.space_after, tags.space_for_none
        )
        # A string ends at its closer's first tag. If that begins a line, it may come in mid-line.
        first_tag = "<" + frames.trigger(tags.after_value).partition("<")[2]
        begins_line = tags.after_value.startswith("\n" + first_tag)
        self._forbidden = "\n" + first_tag if begins_line else first_tag

    def arguments(self) -> str:
        return self._members(self._parameters.top(), self._spaces)

    def _write_member(self, key: str | None, schema: Any) -> str:
        item_key = self._tags.item_key
        closer, _, closer_end = self._tags.after_value.partition(KEY)
        after_closer = self._with_key(KEY + closer_end, key) if closer_end else ""
        options = []
        for json_type, part in self._by_type(schema, nests=item_key is not None):
            if json_type == "string":
                value = self._parameters.raw_string(part, self._forbidden, closer)
            elif item_key and json_type == "object":
                value = f"{self._members(part, self._spaces)} {literal(closer)}"
            elif item_key and json_type == "array":
                value = f"{self._items(part, item_key, self._spaces)} {literal(closer)}"
            else:
                value = f"{self._parameters.json_value(part)} {literal(closer)}"
            opener = self._tags.before_value.replace(LABEL, self._tags.labels.get(json_type, ""))
            options.append(f"{self._with_key(opener, key)} {value} {after_closer}")
        return self._any_of(options)

    def _with_key(self, text: str, key: str | None) -> str:
        if key is not None:
            return literal(text.replace(KEY, key))
        before, _, after = text.partition(KEY)
        return f"{frame(before)} {_ANY_KEY} {literal(after)}"


def _describe(constant: list[Any] | dict[str, Any]) -> Schema:
    """Return a schema that spells out a constant's members. An array's may come in any order."""
    if isinstance(constant, list):
        return {"items": {"enum": constant}, "minItems": len(constant), "maxItems": len(constant)}
    properties = {key: {"const": value} for key, value in constant.items()}
    return {"properties": properties, "required": list(constant)}
