"""Writes the grammar of a call in the notations that spell out each parameter: XML and Python.

llguidance follows a schema only in JSON. So for these notations a tool's schema is taken apart
here, and each parameter gets a rule of its own.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmturn.chat.grammar.rules import Rules, as_definition
from warmturn.chat.grammar.terminals import (
    literal,
    text_matching,
    text_of_length,
    text_without_tag,
)
from warmturn.chat.pacing import Pacer
from warmturn.chat.tools.alternatives import Schema, alternatives_of
from warmturn.chat.tools.json_types import allowed_types
from warmturn.errors import RequestError

# The most keywords and list entries to look at. Each counts as often as it is referred to.
_MAX_WORK = 500_000
_UNSATISFIABLE = "a tool's schema has a part that no value can fit"
# These cannot be enforced on a string without quotes, or on parameters that are written one by one.
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef"}
# Nor can these be enforced on such parameters, because they are about all of them at once.
_WHOLE_OBJECT_KEYWORDS = {
    *("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ANNOTATIONS = {"title", "description", "default", "examples"}
_XML_VALUE_END = literal("\n</parameter>\n")
_SINGLE_QUOTED_STRING = r"/'([^'\\\n]|\\['\\nrt])*'/"


class _Parameter(NamedTuple):
    name: str
    schema: Any
    required: bool


class ParameterWriter:
    """Writes such calls for one grammar. It owns the count of the work that their schemas took.

    Wherever a method takes a `root`, that is the tool's whole schema, which references point into.
    """

    def __init__(self, rules: Rules, lenient: bool, pacer: Pacer) -> None:
        """With `lenient`, a keyword that cannot be enforced is ignored instead of refused."""
        self._rules = rules
        self._lenient = lenient
        self._pacer = pacer
        self._work = 0
        self._root_definitions: dict[int, Schema] = {}  # `as_definition` of each root, by its id

    def xml_call(self, function: str, root: Schema) -> str:
        """Return an expression for `<function=f><parameter=key>value</parameter></function>`."""
        parts = [literal(f"<function={function}>\n")]
        for parameter in self._parameters(function, root):
            opening = literal(f"<parameter={parameter.name}>\n")
            part = f"({opening} {self._xml_value(parameter.schema, root)})"
            parts.append(part if parameter.required else f"{part}?")
        parts.append(literal("</function>"))
        return " ".join(parts)

    def pythonic_call(self, function: str, root: Schema) -> str:
        """Return an expression for `f(key="value", other=1)`."""
        # The rules are built from the last parameter to the first. The rest of a call has two
        # forms, because it begins with a comma only if an argument has been written before it.
        rest_if_first = rest_if_later = '")"'
        for parameter in reversed(self._parameters(function, root)):
            value = self._json_value(parameter.schema, root)
            if _is_any_string(parameter.schema):
                value = f"({value} | {_SINGLE_QUOTED_STRING})"
            given = self._rules.add(f"{literal(parameter.name + '=')} {value} {rest_if_later}")
            if parameter.required:
                rest_if_first = self._rules.add(given)
                rest_if_later = self._rules.add(f'", " {given}')
            else:
                rest_if_first = self._rules.add(f"{given} | {rest_if_first}")
                rest_if_later = self._rules.add(f'", " {given} | {rest_if_later}')
        return f"{literal(function + '(')} {rest_if_first}"

    def _parameters(self, function: str, root: Schema) -> list[_Parameter]:
        """Return a function's parameters, in the order in which a call must write them."""
        top, *other_alternatives = self._alternatives(root, root)
        keywords = root.keys() if other_alternatives else top.keys()
        unenforceable = keywords & (_COMBINING_KEYWORDS | _WHOLE_OBJECT_KEYWORDS | {"$ref"})
        self._refuse(unenforceable, f"the top of {function}")
        properties = top.get("properties", {})
        required = top.get("required", [])
        is_name_list = isinstance(required, list) and all(isinstance(key, str) for key in required)
        if not (is_name_list and isinstance(properties, Mapping)):
            raise RequestError(f"the properties or required of {function} are malformed", "tools")
        schemas = dict(properties)
        for name in required:
            schemas.setdefault(name, top.get("additionalProperties", True))
        required_names = set(required)
        return [
            _Parameter(name, schema, name in required_names)
            for name, schema in schemas.items()
            if schema is not False or name in required_names  # the schema `false` forbids it
        ]

    def _xml_value(self, schema: Any, root: Schema) -> str:
        """Return an expression for a value and its closing tag. Only a string is not in JSON."""
        alternatives = self._alternatives(schema, root)
        if all(_declares_no_string(alternative) for alternative in alternatives):
            return f"{self._json_value(schema, root)} {_XML_VALUE_END}"
        options = []
        for alternative in alternatives:
            if _may_be_string(alternative):
                options.append(self._xml_string(alternative))
            if other_types := _types_but_string(alternative):
                value = self._json_value({**alternative, "type": other_types}, root)
                options.append(f"{value} {_XML_VALUE_END}")
        if not options:
            raise RequestError(_UNSATISFIABLE, "tools")
        return self._rules.add(" | ".join(options))

    def _xml_string(self, alternative: Schema) -> str:
        """Return a terminal for a string without quotes, and its closing tag."""
        self._refuse(alternative.keys() & _COMBINING_KEYWORDS, "a string parameter")
        conditions = []
        for choices in _string_choices(alternative):
            conditions.append(f"({' | '.join(map(literal, choices))})")
        if not conditions:
            conditions.append(text_without_tag("/parameter>"))
        if alternative.keys() & {"minLength", "maxLength"}:
            min_length = alternative.get("minLength", 0)
            max_length = alternative.get("maxLength")
            if not all(type(n) is int and n >= 0 for n in (min_length, max_length or 0)):
                raise RequestError("minLength and maxLength must be whole numbers", "tools")
            conditions.append(text_of_length(min_length, max_length))
        if "pattern" in alternative:
            conditions.append(text_matching(str(alternative["pattern"])))
        return self._rules.add_terminal(f"({' & '.join(conditions)}) {_XML_VALUE_END}")

    def _json_value(self, schema: Any, root: Schema) -> str:
        """Return an expression for a value in JSON.

        It also allows True, False and None, because templates spell those as Python does.
        """
        python_constants = []
        for alternative in self._alternatives(schema, root):
            if alternative.keys() & {"const", "enum", *_COMBINING_KEYWORDS}:
                continue
            types = allowed_types(alternative)
            if "boolean" in types:
                python_constants += ['"True"', '"False"']
            if "null" in types:
                python_constants.append('"None"')
        json_rule = self._rules.add_json(self._self_contained(schema, root), self._lenient)
        return f"({' | '.join([json_rule, *python_constants])})"

    def _self_contained(self, schema: Any, root: Schema) -> Any:
        """Return a parameter's schema, with a copy of `root` inside it if it has references."""
        if not (isinstance(schema, Mapping) and '"$ref"' in json.dumps(schema)):
            return schema
        if id(root) not in self._root_definitions:
            self._root_definitions[id(root)] = as_definition(root, "root")
        definitions = {"root": self._root_definitions[id(root)]}
        return {**as_definition(schema, "root"), "$defs": definitions}

    def _alternatives(self, schema: Any, root: Schema) -> list[Schema]:
        """Return a schema's alternatives, and count the work on them. Raise if there is none."""
        alternatives = alternatives_of(schema, root, self._charge)
        if not alternatives:
            raise RequestError(_UNSATISFIABLE, "tools")
        for alternative in alternatives:
            values = [alternative.get(keyword) for keyword in ("enum", "type", "required")]
            self._charge(1 + sum(len(value) for value in values if isinstance(value, list)))
        return alternatives

    def _charge(self, work: int) -> None:
        self._pacer.pause()
        self._work += work
        if self._work > _MAX_WORK:
            raise RequestError(f"the schemas expand to over {_MAX_WORK} values", "tools")

    def _refuse(self, keywords: set[str], where: str) -> None:
        """Raise RequestError if there are any such keywords, unless this writer is lenient."""
        if keywords and not self._lenient:
            raise RequestError(
                f"{min(keywords)} at {where} cannot be enforced in this model's notation", "tools"
            )


def _string_choices(alternative: Schema) -> list[list[str]]:
    """Return a list of the allowed strings for each of `const` and `enum` that the schema has."""
    value_lists = []
    if "const" in alternative:
        value_lists.append([alternative["const"]])
    if isinstance(alternative.get("enum"), list):
        value_lists.append(alternative["enum"])
    return [[value for value in values if isinstance(value, str)] for values in value_lists]


def _declares_no_string(alternative: Schema) -> bool:
    """Return whether the schema says which types it allows, and a string is not among them."""
    types = allowed_types(alternative)
    return bool(types) and "string" not in types


def _may_be_string(alternative: Schema) -> bool:
    declared = _as_list(alternative.get("type", "string"))
    return "string" in declared and all(_string_choices(alternative))


def _types_but_string(alternative: Schema) -> list[Any]:
    """Return the types other than "string" that the schema declares, or that its constants have."""
    declared = alternative.get("type", sorted(allowed_types(alternative)))
    return [name for name in _as_list(declared) if name != "string"]


def _is_any_string(schema: object) -> bool:
    """Return whether the schema allows every string, and nothing else."""
    return (
        isinstance(schema, Mapping)
        and schema.get("type") == "string"
        and schema.keys() <= {"type", *_ANNOTATIONS}
    )


def _as_list(declared: Any) -> list[Any]:
    return declared if isinstance(declared, list) else [declared]
