"""Takes a tool's schema apart, for the notations whose arguments are not JSON.

llguidance follows a schema only in JSON. So in these notations, each parameter needs its own rule.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmturn.chat.grammar.rules import Rules, as_definition
from warmturn.chat.grammar.terminals import literal, text_matching, text_of_length, text_without
from warmturn.chat.pacing import Pacer
from warmturn.chat.tools.alternatives import Schema, alternatives_of
from warmturn.chat.tools.json_types import allowed_types
from warmturn.errors import RequestError

UNSATISFIABLE = "a tool's schema has a part that no value can fit"

# The most keywords and list entries to look at. Each counts as often as it is referred to.
_MAX_WORK = 500_000
# These cannot be enforced on a string without quotes, or on members that are written one by one.
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef"}
# Nor can these be enforced on such members, because they are about all of them at once.
_WHOLE_OBJECT_KEYWORDS = {
    *("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_WHOLE_ARRAY_KEYWORDS = {"uniqueItems", "contains", "prefixItems"}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABELS = r"[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _LABELS,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABELS}",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\\[\\]_a-z~]*",
}


class Member(NamedTuple):
    """A parameter, or a property of an object inside one."""

    key: str
    schema: Any
    required: bool


class Work:
    """Owns the count of the work that all the schemas of one grammar have taken."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._done = 0

    def charge(self, work: int) -> None:
        self._pacer.pause()
        self._done += work
        if self._done > _MAX_WORK:
            raise RequestError(f"the schemas expand to over {_MAX_WORK} values", "tools")


class Parameters:
    """Answers questions about the parts of one function's schema, `root`."""

    def __init__(
        self, function: str, root: Schema, lenient: bool, rules: Rules, work: Work
    ) -> None:
        """With `lenient`, a keyword that cannot be enforced is ignored instead of refused."""
        self.root = root
        self._function = function
        self._lenient = lenient
        self._rules = rules
        self._work = work
        self._root_definition: Schema | None = None

    def top(self) -> Schema:
        """Return the schema of the object that holds all the parameters."""
        top, *others = self.alternatives(self.root)
        if not others:
            return top
        self._refuse(self.root.keys() & {*_COMBINING_KEYWORDS, "$ref"}, "the top")
        # Calls that fit any one of the alternatives must stay possible.
        declared: dict[str, list[Any]] = {}
        required = []
        for alternative in (top, *others):
            members = self.members(alternative)
            required.append({member.key for member in members if member.required})
            for member in members:
                declared.setdefault(member.key, []).append(member.schema)
        properties = {key: {"anyOf": schemas} for key, schemas in declared.items()}
        return {"properties": properties, "required": sorted(set.intersection(*required))}

    def members(self, schema: Schema) -> list[Member]:
        """Return the properties that an object declares, in the schema's order."""
        self._refuse(schema.keys() & (_COMBINING_KEYWORDS | _WHOLE_OBJECT_KEYWORDS), "an object")
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        is_key_list = isinstance(required, list) and all(isinstance(key, str) for key in required)
        if not (is_key_list and isinstance(properties, Mapping)):
            message = f"the properties or required of {self._function} are malformed"
            raise RequestError(message, "tools")
        schemas = dict(properties)
        for key in required:
            schemas.setdefault(key, schema.get("additionalProperties", True))
        required_keys = set(required)
        return [
            Member(key, member, key in required_keys)
            for key, member in schemas.items()
            if member is not False or key in required_keys  # the schema `false` forbids it
        ]

    def items(self, schema: Schema) -> tuple[Any, int, int | None]:
        """Return the schema of an array's items, and the least and the greatest number of them."""
        self._refuse(schema.keys() & (_COMBINING_KEYWORDS | _WHOLE_ARRAY_KEYWORDS), "an array")
        item = True if "prefixItems" in schema else schema.get("items", True)
        return item, *_bounds(schema, "minItems", "maxItems")

    def alternatives(self, schema: Any) -> list[Schema]:
        """Return a schema's alternatives, and count the work on them. Raise if there is none."""
        alternatives = alternatives_of(schema, self.root, self._work.charge)
        if not alternatives:
            raise RequestError(UNSATISFIABLE, "tools")
        for alternative in alternatives:
            values = [alternative.get(keyword) for keyword in ("enum", "type", "required")]
            self._work.charge(1 + sum(len(value) for value in values if isinstance(value, list)))
        return alternatives

    def raw_string(self, alternative: Schema, forbidden: str, closer: str) -> str:
        """Return a terminal for a string without escapes, and the `closer` that follows it.

        The string may not contain `forbidden`, by which a reader would take it to have ended.
        """
        self._refuse(alternative.keys() & _COMBINING_KEYWORDS, "a string")
        conditions = []
        if (choices := constants(alternative)) is not None:
            strings = [choice for choice in choices if isinstance(choice, str)]
            conditions.append(f"({' | '.join(map(literal, strings))})")
        else:
            conditions.append(text_without(forbidden))
        if alternative.keys() & {"minLength", "maxLength"}:
            conditions.append(text_of_length(*_bounds(alternative, "minLength", "maxLength")))
        if "pattern" in alternative:
            conditions.append(text_matching(str(alternative["pattern"])))
        if pattern := _FORMAT_PATTERNS.get(str(alternative.get("format"))):
            conditions.append(text_matching(pattern, whole=True))
        elif "format" in alternative:
            self._refuse({"format"}, "a string")
        return self._rules.add_terminal(f"({' & '.join(conditions)}) {literal(closer)}")

    def json_value(self, schema: Any) -> str:
        """Return an expression for a value in JSON.

        It also allows True, False and None, because templates spell those as Python does.
        """
        python_constants = []
        for alternative in self.alternatives(schema):
            if alternative.keys() & {"const", "enum", *_COMBINING_KEYWORDS}:
                continue
            types = allowed_types(alternative)
            if "boolean" in types:
                python_constants += ['"True"', '"False"']
            if "null" in types:
                python_constants.append('"None"')
        json_rule = self._rules.add_json(self._self_contained(schema), self._lenient)
        return f"({' | '.join([json_rule, *python_constants])})"

    def _self_contained(self, schema: Any) -> Any:
        """Return a part of the schema, with a copy of the whole inside it if it has references."""
        if not (isinstance(schema, Mapping) and '"$ref"' in json.dumps(schema)):
            return schema
        if self._root_definition is None:
            self._root_definition = as_definition(self.root, "root")
        return {**as_definition(schema, "root"), "$defs": {"root": self._root_definition}}

    def _refuse(self, keywords: set[str], where: str) -> None:
        """Raise RequestError if there are any such keywords, unless this function is lenient."""
        if keywords and not self._lenient:
            raise RequestError(
                f"{min(keywords)} at {where} of {self._function} cannot be enforced in this "
                "model's notation: take it out, or turn strict off",
                "tools",
            )


def constants(alternative: Schema) -> list[Any] | None:
    """Return the values that a schema's `const` and `enum` allow, or None if it has neither."""
    listed = alternative.get("enum")
    if "const" not in alternative:
        return listed if isinstance(listed, list) else None
    constant = alternative["const"]
    return [constant] if not isinstance(listed, list) or constant in listed else []


def _bounds(schema: Schema, least: str, greatest: str) -> tuple[int, int | None]:
    lower = schema.get(least, 0)
    upper = schema.get(greatest)
    bounds = [lower] if upper is None else [lower, upper]
    if not all(type(bound) is int and bound >= 0 for bound in bounds):
        raise RequestError(f"{least} and {greatest} must be whole numbers", "tools")
    if upper is not None and upper < lower:
        raise RequestError(UNSATISFIABLE, "tools")
    return lower, upper
