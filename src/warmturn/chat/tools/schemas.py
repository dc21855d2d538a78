"""What parsing and grammars need to know about a client's JSON schema, which may be anything."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.errors import RequestError

MAX_DEPTH = 64  # of objects and arrays
MAX_VALUES = 100_000
MAX_CHARACTERS = 2_000_000
# Of one constant, name or pattern. llguidance goes over all the rest of a constant at each token.
MAX_LITERAL = 20_000
_MAX_INTEGER = 10**308  # llguidance reads numbers as doubles
# References may form a cycle, so only this many alternatives are looked at.
_MAX_BRANCHES = 256
_MAX_KEYWORDS = 16 * _MAX_BRANCHES  # in those alternatives together

# Under these keywords are instances, not schemas.
_DATA = {"const", "enum", "default", "examples"}
# Under these is an object whose keys are names, not keywords, and whose values are schemas.
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# The value of each of these is a literal, and so is each entry of the others.
_LITERAL = {"const", "pattern", "$ref"}
_OF_LITERALS = {"enum", "required", "properties", "patternProperties"}

_ARRAYS = (list, tuple)
_OBJECTS = (dict, Mapping)  # `dict` is first, since the test for it is several times as quick
_CONTAINERS = _ARRAYS + _OBJECTS

_BRANCHING = ("$ref", "anyOf", "oneOf", "allOf")
_CONSTRAINING = {
    *("type", "const", "enum", "pattern", "required", "properties", "additionalProperties"),
    *("minLength", "maxLength", "minimum", "maximum", "minItems", "maxItems", "items"),
    *(*_BRANCHING, "not"),
}
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def check_size(schema: object, param: str, pacer: Pacer = UNPACED) -> None:
    """Raise RequestError if a schema, or a list of them, is too large to compile."""
    if _measure(schema, param, pacer) <= MAX_LITERAL:
        return  # no part is longer than the whole
    for each in _subschemas(schema):
        pacer.pause()
        for what, literal in _literals(each):
            length = len(literal) if isinstance(literal, str) else _measure(literal, param, pacer)
            if length > MAX_LITERAL:
                raise RequestError(f"{what} is longer than {MAX_LITERAL} characters", param)


def _measure(root: object, param: str, pacer: Pacer) -> int:
    """About how many characters a value takes to write. Raise if it is past the limits."""
    values = characters = 0
    level = [root]
    depth = 1
    while level:
        below: list[object] = []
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
                    below += value
                else:
                    characters += _key_characters(value, param)
                    below += value.values()
            else:
                _check_scalar(value, param)
        if characters > MAX_CHARACTERS:
            raise RequestError(f"the schemas hold more than {MAX_CHARACTERS} characters", param)
        level = below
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
        if not abs(value) <= _MAX_INTEGER:
            raise RequestError("a schema has a number that is out of range", param)
    elif value is not None:
        raise RequestError(f"a schema has a {type(value).__name__}, which is not JSON", param)


def _subschemas(root: object) -> Iterator[Mapping[str, Any]]:
    stack = [root]
    while stack:
        schema = stack.pop()
        if isinstance(schema, _ARRAYS):
            stack.extend(schema)
        elif isinstance(schema, _OBJECTS):
            yield schema
            for keyword, value in schema.items():
                if keyword in _BY_NAME and isinstance(value, _OBJECTS):
                    stack.extend(value.values())
                elif keyword not in _DATA and not isinstance(value, str):
                    stack.append(value)


def _literals(schema: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The parts of one schema that become text or patterns in its grammar, and their names."""
    for keyword, value in schema.items():
        if keyword in _LITERAL:
            yield f"a schema's {keyword}", value
        elif keyword in _OF_LITERALS and isinstance(value, _CONTAINERS):
            what = f"an entry of a schema's {keyword}"
            for entry in value:
                yield what, entry


def moved(schema: Any, place: str) -> Any:
    """A copy of `schema`, whose local references are right once its root lies at `place`."""
    if isinstance(schema, list | tuple):
        return [moved(each, place) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            copy[keyword] = place + value.removeprefix("#")
        elif keyword in _BY_NAME and isinstance(value, Mapping):
            copy[keyword] = {name: moved(each, place) for name, each in value.items()}
        else:
            copy[keyword] = value if keyword in _DATA else moved(value, place)
    return copy


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def branches(
    schema: object, root: object, spend: Callable[[int], object] = lambda work: None
) -> list[Mapping[str, Any]]:
    """The alternatives that a schema offers, with local references followed.

    If there are too many, only the schema's own keywords are returned. `spend` is told how much
    work each piece is, before it is done.
    """
    if not isinstance(schema, Mapping):
        return [] if schema is False else [{}]
    found: list[Mapping[str, Any]] = []
    queue = [schema]
    copied = 0
    for each in queue:
        key = next((key for key in _BRANCHING if key in each), "")
        inner = [_target(each[key], root)] if key == "$ref" else each.get(key)
        if not (key and inner and isinstance(inner, list)) or (key == "allOf" and len(inner) > 1):
            found.append(each)
            continue
        if len(queue) + len(inner) > _MAX_BRANCHES:
            return [_without_alternatives(schema)]
        parts = [one if isinstance(one, Mapping) else {} for one in inner if one is not False]
        keywords = sum(len(each) + len(part) for part in parts)
        spend(keywords)
        if (copied := copied + keywords) > _MAX_KEYWORDS:
            return [_without_alternatives(schema)]
        for part in parts:
            rest = {name: value for name, value in each.items() if name != key}
            both, clashes = _both(part, rest)
            if both.get("type") == []:
                continue
            if clashes:
                found.append({**both, "allOf": [part, rest]})
            else:
                queue.append(both)
    return found


def _without_alternatives(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    return {key: schema[key] for key in sorted(_CONSTRAINING - {*_BRANCHING}) if key in schema}


def _both(inner: Mapping[str, Any], outer: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The keywords of two schemas that must both hold, and whether some could not be joined."""
    both = {**inner, **outer}
    clashes = False
    for keyword in _CONSTRAINING & inner.keys() & outer.keys():
        first, second = inner[keyword], outer[keyword]
        if keyword == "type":
            shared = [name for name in _TYPES if _admits(first, name) and _admits(second, name)]
            both[keyword] = shared[0] if len(shared) == 1 else shared
        elif keyword[:3] in ("min", "max") and type(first) is type(second) is int:
            both[keyword] = max(first, second) if keyword[:3] == "min" else min(first, second)
        elif keyword == "required" and _are_short(list, first, second):
            both[keyword] = first + second
        elif keyword == "properties" and _are_short(dict, first, second):
            both[keyword] = first | second
            clashes |= not first.keys().isdisjoint(second)
        elif _are_short(list, first, second) or isinstance(first, str | int):
            clashes |= first != second
        else:
            clashes |= first is not second
    return both, clashes


def _are_short(kind: type[list[Any] | dict[str, Any]], *values: object) -> bool:
    return all(isinstance(value, kind) and len(value) <= _MAX_BRANCHES for value in values)


def _admits(declared: object, name: str) -> bool:
    names = declared[: len(_TYPES)] if isinstance(declared, list) else [declared]
    return name in names or (name == "integer" and "number" in names)


def types(schema: Mapping[str, Any], most: int = MAX_VALUES) -> set[str]:
    """The JSON types that one alternative takes, integers as numbers. Empty if it does not say.

    Of a long list, only `most` entries at each end are looked at.
    """
    options = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(options, list):
        return {_TYPE_NAMES.get(kind, "object") for kind in set(map(type, _ends(options, most)))}
    declared = schema.get("type")
    names = _ends(declared, most) if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def _ends(entries: list[Any], most: int) -> list[Any]:
    return entries if len(entries) <= 2 * most else entries[:most] + entries[-most:]


def parameter_types(parameters: object, name: str) -> set[str]:
    """The types of one of a function's parameters. Empty if any will do.

    This runs between steps, on tools of any size, so it looks at a bounded part of them.
    """
    schemas = {}  # by identity: alternatives often share their properties
    for shape in branches(parameters, parameters):
        properties = shape.get("properties")
        if isinstance(properties, Mapping) and name in properties:
            schemas[id(properties[name])] = properties[name]
    found: set[str] = set()
    for shape in branches({"anyOf": [*schemas.values()]}, parameters):
        found |= types(shape, most=_MAX_BRANCHES)
    return found


def _target(reference: object, root: object) -> object:
    if not isinstance(reference, str) or len(reference) > MAX_LITERAL:
        return None
    start, *steps = reference.split("/", MAX_DEPTH)
    if start != "#":
        return None
    for step in steps:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and step.isdecimal() and len(step) < 7 and int(step) < len(root):
            root = root[int(step)]
        else:
            root = root.get(step) if isinstance(root, Mapping) else None
    return root
