"""Follows and rewrites the local `$ref`s in a client's JSON schema, which may be malformed."""

from collections.abc import Mapping
from typing import Any

from warmturn.chat.tools.schemas import (
    DATA_KEYWORDS,
    MAX_DEPTH,
    MAX_LITERAL,
    NAMED_SCHEMA_KEYWORDS,
)

_MAX_INDEX_DIGITS = 6


def resolve(reference: object, root: object) -> object:
    """Return the part of `root` that a reference such as "#/$defs/a" points to, or None."""
    if not isinstance(reference, str) or len(reference) > MAX_LITERAL:
        return None
    start, *steps = reference.split("/", MAX_DEPTH)
    if start != "#":
        return None
    target = root
    for step in steps:
        step = step.replace("~1", "/").replace("~0", "~")  # the escapes of a JSON pointer
        if isinstance(target, list) and _is_index(step, len(target)):
            target = target[int(step)]
        elif isinstance(target, Mapping):
            target = target.get(step)
        else:
            return None
    return target


def relocate(schema: Any, new_root: str) -> Any:
    """Return a copy of `schema` for use inside another schema, at the reference `new_root`.

    The copy's local references begin with `new_root` in place of "#".
    """
    if isinstance(schema, list | tuple):
        return [relocate(item, new_root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            copy[keyword] = new_root + value.removeprefix("#")
        elif keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
            copy[keyword] = {name: relocate(inner, new_root) for name, inner in value.items()}
        elif keyword in DATA_KEYWORDS:
            copy[keyword] = value
        else:
            copy[keyword] = relocate(value, new_root)
    return copy


def _is_index(step: str, length: int) -> bool:
    return step.isdecimal() and len(step) <= _MAX_INDEX_DIGITS and int(step) < length
