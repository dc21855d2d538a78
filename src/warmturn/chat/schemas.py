"""What parsing and grammars need to know about a client's JSON schema, which may be anything."""

from collections.abc import Mapping
from typing import Any

from warmturn.errors import RequestError

MAX_DEPTH = 64  # of objects and arrays
MAX_VALUES = 100_000
MAX_CHARACTERS = 2_000_000
# References may form a cycle, so only this many alternatives are looked at.
_MAX_BRANCHES = 256

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def check_size(schema: object, param: str) -> None:
    """Raise RequestError if a schema, or a list of them, is too large to compile."""
    values = characters = 0
    stack = [(schema, 1)]
    while stack:
        value, depth = stack.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, Mapping | list | tuple):
            if depth > MAX_DEPTH:
                raise RequestError(f"a schema is nested deeper than {MAX_DEPTH} levels", param)
            if (values := values + len(value)) > MAX_VALUES:
                raise RequestError(f"the schemas hold more than {MAX_VALUES} values", param)
            if isinstance(value, Mapping):
                characters += sum(len(str(key)) for key in value)
                value = value.values()
            stack.extend((child, depth + 1) for child in value)
        if characters > MAX_CHARACTERS:
            raise RequestError(f"the schemas hold more than {MAX_CHARACTERS} characters", param)


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def branches(schema: object, root: object) -> list[Mapping[str, Any]]:
    """The alternatives that a schema offers, with local references followed."""
    found: list[Mapping[str, Any]] = []
    queue = [schema]
    for each in queue:
        if len(queue) > _MAX_BRANCHES:
            return [{}]
        if not isinstance(each, Mapping):
            found.append({})
            continue
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in each), "")
        inner = [_target(each[key], root)] if key == "$ref" else each.get(key)
        if not (key and inner and isinstance(inner, list)) or (key == "allOf" and len(inner) > 1):
            found.append(each)
            continue
        rest = {name: value for name, value in each.items() if name != key}
        queue.extend({**one, **rest} if isinstance(one, Mapping) else rest for one in inner)
    return found


def types(schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that one alternative takes, integers as numbers. Empty if it does not say."""
    options = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(options, list):
        return {_TYPE_NAMES.get(type(option), "object") for option in options}
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def parameter_types(parameters: object, name: str) -> set[str]:
    """The types of one of a function's parameters. Empty if any will do."""
    found: set[str] = set()
    for shape in branches(parameters, parameters):
        properties = shape.get("properties")
        if isinstance(properties, Mapping) and name in properties:
            found = found.union(*map(types, branches(properties[name], parameters)))
    return found


def _target(reference: object, root: object) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        root = root.get(step) if isinstance(root, Mapping) else None
    return root
