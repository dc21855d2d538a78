"""Flattens `$ref`, `anyOf`, `oneOf` and `allOf` at the top of a JSON schema into alternatives.

A client's schema may be malformed, circular or huge, so the work on it is bounded.
"""

from collections.abc import Callable, Mapping
from typing import Any

from warmturn.chat.tools.references import resolve

Schema = Mapping[str, Any]

# References may form a cycle, so only this many alternatives are looked at.
MAX_ALTERNATIVES = 256
_MAX_KEYWORDS = 16 * MAX_ALTERNATIVES  # in all those alternatives together

_BRANCHING_KEYWORDS = ("$ref", "anyOf", "oneOf", "allOf")
# The keywords that restrict a value, unlike annotations such as `description`.
_CONSTRAINING_KEYWORDS = {
    *("type", "const", "enum", "pattern", "required", "properties", "additionalProperties"),
    *("minLength", "maxLength", "minimum", "maximum", "minItems", "maxItems", "items"),
    *(*_BRANCHING_KEYWORDS, "not"),
}
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


def alternatives_of(
    schema: object, root: object, charge: Callable[[int], object] = lambda work: None
) -> list[Schema]:
    """Return the alternatives that `schema` offers, with references into `root` followed.

    If there are too many, the one result has only the schema's own constraints. Before keywords are
    copied, `charge` is called with their number.
    """
    if not isinstance(schema, Mapping):
        return [] if schema is False else [{}]
    alternatives: list[Schema] = []
    queue = [schema]  # it grows during the loop
    copied_keywords = 0
    for current in queue:
        branching = _branching(current, root)
        if branching is None:
            alternatives.append(current)
            continue
        keyword, listed = branching
        if len(queue) + len(listed) > MAX_ALTERNATIVES:
            return [_without_branching(schema)]
        # No value fits the schema `false`. Any value fits `true`, or a branch that is malformed.
        possible = [branch for branch in listed if branch is not False]
        branches = [branch if isinstance(branch, Mapping) else {} for branch in possible]
        work = sum(len(current) + len(branch) for branch in branches)
        charge(work)
        copied_keywords += work
        if copied_keywords > _MAX_KEYWORDS:
            return [_without_branching(schema)]
        for branch in branches:
            siblings = {name: value for name, value in current.items() if name != keyword}
            merged, has_conflict = _merge(branch, siblings)
            if merged.get("type") == []:
                continue  # no type fits both
            if has_conflict:
                alternatives.append({**merged, "allOf": [branch, siblings]})
            else:
                queue.append(merged)
    return alternatives


def _branching(schema: Schema, root: object) -> tuple[str, list[Any]] | None:
    """Return the schema's first branching keyword and its branches, or None if it is to stay whole.

    A reference has one branch, and so has an `allOf` of one schema. A longer `allOf` stays whole.
    """
    keyword = next((keyword for keyword in _BRANCHING_KEYWORDS if keyword in schema), None)
    if keyword is None:
        return None
    if keyword == "$ref":
        return keyword, [resolve(schema[keyword], root)]
    branches = schema[keyword]
    if not (branches and isinstance(branches, list)):
        return None
    if keyword == "allOf" and len(branches) > 1:
        return None
    return keyword, branches


def _without_branching(schema: Schema) -> Schema:
    kept = sorted(_CONSTRAINING_KEYWORDS.difference(_BRANCHING_KEYWORDS))
    return {keyword: schema[keyword] for keyword in kept if keyword in schema}


def _merge(inner: Schema, outer: Schema) -> tuple[dict[str, Any], bool]:
    """Merge two schemas that must both hold. Also return whether a keyword could not be merged."""
    merged = {**inner, **outer}
    has_conflict = False
    for keyword in _CONSTRAINING_KEYWORDS & inner.keys() & outer.keys():
        first, second = inner[keyword], outer[keyword]
        are_integers = type(first) is int and type(second) is int
        if keyword == "type":
            shared = [name for name in _TYPES if _allows(first, name) and _allows(second, name)]
            merged[keyword] = shared[0] if len(shared) == 1 else shared
        elif keyword.startswith("min") and are_integers:
            merged[keyword] = max(first, second)
        elif keyword.startswith("max") and are_integers:
            merged[keyword] = min(first, second)
        elif keyword == "required" and _are_short(list, first, second):
            merged[keyword] = first + second
        elif keyword == "properties" and _are_short(dict, first, second):
            merged[keyword] = first | second
            has_conflict |= not first.keys().isdisjoint(second)
        elif _are_short(list, first, second) or isinstance(first, str | int):
            has_conflict |= first != second
        else:
            # These values may be large, so they are not compared.
            has_conflict |= first is not second
    return merged, has_conflict


def _are_short(kind: type[list[Any] | dict[str, Any]], *values: object) -> bool:
    """Return whether all the values are of this kind, and short enough to copy or compare."""
    return all(isinstance(value, kind) and len(value) <= MAX_ALTERNATIVES for value in values)


def _allows(declared: object, type_name: str) -> bool:
    """Return whether `declared`, the value of a `type` keyword, allows the named type."""
    names = declared[: len(_TYPES)] if isinstance(declared, list) else [declared]
    return type_name in names or (type_name == "integer" and "number" in names)
