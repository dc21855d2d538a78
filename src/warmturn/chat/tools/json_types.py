"""Finds which JSON types a client's schema allows. An integer counts as a "number" here."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from warmturn.chat.tools.alternatives import MAX_ALTERNATIVES, Schema, alternatives_of
from warmturn.chat.tools.schemas import MAX_VALUES

ITEMS = None  # in place of a key, this stands for the items of an array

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


def member_schema(schema: object, root: object, key: str | None) -> Schema:
    """Return the schema of an object's property, or with `ITEMS` that of an array's items.

    `root` is the function's whole schema. The functions from here on run between the engine's
    steps, on tools of any size, so they look at only a bounded part of a schema.
    """
    schemas_by_id = {}  # alternatives often share their members, which then count once
    for alternative in alternatives_of(schema, root):
        members = alternative if key is ITEMS else alternative.get("properties")
        name = "items" if key is ITEMS else key
        if isinstance(members, Mapping) and name in members:
            schemas_by_id[id(members[name])] = members[name]
    return {"anyOf": list(schemas_by_id.values())}


def types_of(schema: object, root: object) -> set[str]:
    """Return the types that a part of `root` allows, or an empty set if any will do."""
    types: set[str] = set()
    for alternative in alternatives_of(schema, root):
        types |= allowed_types(alternative, max_entries=MAX_ALTERNATIVES)
    return types


def parameter_names(parameters: object) -> tuple[set[str], set[str]]:
    """Return the parameters that a function's schema declares, and those that it always needs."""
    declared: set[str] = set()
    required_by_each = []
    for alternative in alternatives_of(parameters, parameters):
        properties = alternative.get("properties")
        if isinstance(properties, Mapping):
            declared.update(islice(properties, MAX_ALTERNATIVES))
        listed = alternative.get("required")
        names = listed[:MAX_ALTERNATIVES] if isinstance(listed, list) else []
        required_by_each.append({name for name in names if isinstance(name, str)})
    required = set.intersection(*required_by_each) if required_by_each else set()
    return declared | required, required


def _both_ends(entries: list[Any], count: int) -> list[Any]:
    return entries if len(entries) <= 2 * count else entries[:count] + entries[-count:]
