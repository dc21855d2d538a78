"""Refuses a client's JSON schema if it is not JSON, or is too large to compile into a grammar."""

from collections.abc import Iterator, Mapping
from typing import Any

from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.errors import RequestError

MAX_DEPTH = 64  # levels of objects and arrays
MAX_VALUES = 100_000
MAX_CHARACTERS = 2_000_000
# The most characters in one constant, name or pattern. At each token, llguidance goes over all the
# rest of a constant, so its time grows with the square of the length.
MAX_LITERAL = 20_000
_MAX_NUMBER = 10**308  # llguidance reads numbers as doubles

# The values of these keywords are data, and not schemas.
DATA_KEYWORDS = {"const", "enum", "default", "examples"}
# The value of each of these is an object whose values are schemas. Its keys are not keywords.
NAMED_SCHEMA_KEYWORDS = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
}
# The value of each of these is one literal.
_LITERAL_KEYWORDS = {"const", "pattern", "$ref"}
# The value of each of these is a list of literals, or an object whose keys are literals.
_LITERAL_LIST_KEYWORDS = {"enum", "required", "properties", "patternProperties"}

_ARRAYS = (list, tuple)
_OBJECTS = (dict, Mapping)  # `dict` is first, because the test for it is several times as quick
_CONTAINERS = _ARRAYS + _OBJECTS


def check_size(schema: object, param: str, pacer: Pacer = UNPACED) -> None:
    """Raise RequestError if a schema, or a list of them, is too large to compile.

    `param` is the field of the request that the error names.
    """
    if _measure(schema, param, pacer) <= MAX_LITERAL:
        return  # no literal can be longer than the whole
    for subschema in _subschemas(schema):
        pacer.pause()
        for description, literal in _literals(subschema):
            length = len(literal) if isinstance(literal, str) else _measure(literal, param, pacer)
            if length > MAX_LITERAL:
                raise RequestError(f"{description} is longer than {MAX_LITERAL} characters", param)


def _measure(root: object, param: str, pacer: Pacer) -> int:
    """Return about how many characters a value takes to write. Raise if it is past the limits."""
    values = 0
    characters = 0
    level = [root]
    depth = 1
    while level:
        next_level: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, _CONTAINERS):
                pacer.pause()
                if depth > MAX_DEPTH:
                    raise RequestError(f"a schema is nested deeper than {MAX_DEPTH} levels", param)
                values += len(value)
                if values > MAX_VALUES:
                    raise RequestError(f"the schemas hold more than {MAX_VALUES} values", param)
                if isinstance(value, _ARRAYS):
                    next_level += value
                else:
                    characters += _key_characters(value, param)
                    next_level += value.values()
            else:
                _check_scalar(value, param)
        if characters > MAX_CHARACTERS:
            raise RequestError(f"the schemas hold more than {MAX_CHARACTERS} characters", param)
        level = next_level
        depth += 1
    return characters + values


def _key_characters(value: Mapping[Any, Any], param: str) -> int:
    characters = 0
    for key in value:
        if not isinstance(key, str):
            raise RequestError("a schema has a key that is not a string", param)
        characters += len(key)
    return characters


def _check_scalar(value: object, param: str) -> None:
    if isinstance(value, int | float):
        if not abs(value) <= _MAX_NUMBER:  # written this way round, it refuses NaN too
            raise RequestError("a schema has a number that is out of range", param)
    elif value is not None:
        raise RequestError(f"a schema has a {type(value).__name__}, which is not JSON", param)


def _subschemas(root: object) -> Iterator[Mapping[str, Any]]:
    """Yield every schema in `root`, at any depth."""
    stack = [root]
    while stack:
        schema = stack.pop()
        if isinstance(schema, _ARRAYS):
            stack.extend(schema)
        elif isinstance(schema, _OBJECTS):
            yield schema
            for keyword, value in schema.items():
                if keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, _OBJECTS):
                    stack.extend(value.values())
                elif keyword not in DATA_KEYWORDS and not isinstance(value, str):
                    stack.append(value)


def _literals(schema: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield each part of one schema that its grammar spells out, after a description of it."""
    for keyword, value in schema.items():
        if keyword in _LITERAL_KEYWORDS:
            yield f"a schema's {keyword}", value
        elif keyword in _LITERAL_LIST_KEYWORDS and isinstance(value, _CONTAINERS):
            description = f"an entry of a schema's {keyword}"
            for entry in value:
                yield description, entry
