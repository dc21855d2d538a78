"""Takes out of a schema what llguidance cannot follow, and would refuse the whole schema for.

Every value that fits the schema also fits the result.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from warmturn.chat.tools.schemas import DATA_KEYWORDS, NAMED_SCHEMA_KEYWORDS

# The formats that llguidance knows. To JSON Schema, any other is only a remark.
_FORMATS = {
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
}
# An escape, a class in brackets, the opening of a look-around, or any other character.
_PATTERN_ATOM = re.compile(r"\\.|\[(?:[^\]\\]|\\.)*+\]|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_WORD_BOUNDARIES = (r"\b", r"\B")
_BACK_REFERENCE = re.compile(r"\\[1-9k]")


class Patterns(Enum):
    """What becomes of a schema's regular expressions."""

    KEPT = auto()
    LOOSENED = auto()  # they lose the assertions that llguidance lacks
    DROPPED = auto()


def relax(schema: Any, patterns: Patterns) -> Any:
    """Return a copy of the schema without unknown formats, and with its patterns so treated."""
    if isinstance(schema, list | tuple):
        return [relax(item, patterns) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    relaxed: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "format" and isinstance(value, str) and value not in _FORMATS:
            continue
        if keyword == "pattern" and isinstance(value, str):
            if (pattern := _relaxed_pattern(value, patterns)) is not None:
                relaxed[keyword] = pattern
        elif keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
            relaxed[keyword] = {name: relax(inner, patterns) for name, inner in value.items()}
        else:
            relaxed[keyword] = value if keyword in DATA_KEYWORDS else relax(value, patterns)
    if patterns is Patterns.DROPPED and relaxed.pop("patternProperties", None):
        relaxed.pop("additionalProperties", None)  # it would now forbid the keys that matched
    return relaxed


def _relaxed_pattern(pattern: str, patterns: Patterns) -> str | None:
    if patterns is Patterns.KEPT:
        return pattern
    if patterns is Patterns.DROPPED:
        return None
    kept = []
    depth = 0  # of parentheses, inside a look-around
    for atom in _PATTERN_ATOM.findall(pattern):
        if _BACK_REFERENCE.fullmatch(atom):
            return None
        if atom in _LOOK_AROUND or (depth and atom == "("):
            depth += 1
        elif depth and atom == ")":
            depth -= 1
        elif not depth and atom not in _WORD_BOUNDARIES:
            kept.append(atom)
    return "".join(kept)
