"""Finds which JSON types a client's schema allows. An integer counts as a "number" here."""

from collections.abc import Mapping
from typing import Any

from warmturn.chat.tools.alternatives import MAX_ALTERNATIVES, Schema, alternatives_of
from warmturn.chat.tools.schemas import MAX_VALUES

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: object) -> str:
    """Return the name of a value's JSON type."""
    return _TYPE_NAMES[type(value)]


def allowed_types(alternative: Schema, max_entries: int = MAX_VALUES) -> set[str]:
    """Return the types that one alternative allows, or an empty set if it does not say.

    Of a long list, only `max_entries` at each end are looked at.
    """
    constants = [alternative["const"]] if "const" in alternative else alternative.get("enum")
    if isinstance(constants, list):
        python_types = set(map(type, _both_ends(constants, max_entries)))
        return {_TYPE_NAMES.get(python_type, "object") for python_type in python_types}
    declared = alternative.get("type")
    names = _both_ends(declared, max_entries) if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def parameter_types(parameters: object, name: str) -> set[str]:
    """Return the types that a function allows for one parameter, or an empty set if any will do.

    `parameters` is the function's schema. This runs between the engine's steps, on tools of any
    size, so it looks at only a bounded part of the schema.
    """
    schemas_by_id = {}  # alternatives often share their properties, which then count once
    for alternative in alternatives_of(parameters, parameters):
        properties = alternative.get("properties")
        if isinstance(properties, Mapping) and name in properties:
            schemas_by_id[id(properties[name])] = properties[name]
    types: set[str] = set()
    for alternative in alternatives_of({"anyOf": list(schemas_by_id.values())}, parameters):
        types |= allowed_types(alternative, max_entries=MAX_ALTERNATIVES)
    return types


def _both_ends(entries: list[Any], count: int) -> list[Any]:
    return entries if len(entries) <= 2 * count else entries[:count] + entries[-count:]
