"""Writes the terminals of a grammar in Lark's syntax: literals and regular expressions."""

import json
import re

from warmturn.chat.tools import frames

_ANYTHING = "(?s:.*)"
ANY_TEXT = f"/{_ANYTHING}/"
# How to write these parts of a schema's pattern in Lark. In JSON Schema, `\d` is only ASCII digits.
_PATTERN_ESCAPES = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]"}
_HOLE_TERMINALS = {frames.ID: "/[A-Za-z0-9_]{1,32}/", frames.INDEX: "/[0-9]{1,4}/"}


def literal(text: str) -> str:
    """Return a terminal for exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def text_of_length(min_length: int, max_length: int | None) -> str:
    """Return a terminal for any text whose count of characters is within these bounds."""
    upper = "" if max_length is None else max_length
    return f"/(?s:.{{{min_length},{upper}}})/"


def text_without(marker: str) -> str:
    """Return a terminal for any text that lacks `marker`, whose first character must not recur.

    It spells out each way to depart from the marker, because a negation is too costly for
    llguidance when it is combined with a limit on the length.
    """
    first, *rest = map(_character, marker)
    after_first = ""
    for character in reversed(rest):
        goes_on = f"|{character}{after_first}" if after_first else ""
        after_first = f"([^{first}{character}][^{first}]*{goes_on})?"
    return f"/[^{first}]*({first}{after_first})*/"


def text_not_beginning_with(marker: str) -> str:
    """Return a terminal for any text but one that has `marker` after its leading white space."""
    spelled = "".join(map(_character, marker))
    return rf"({ANY_TEXT} & ~/\s*{spelled}{_ANYTHING}/)"


def frame(text: str) -> str:
    """Return an expression for a frame whose only holes are those of a call's id and number.

    Leading white space is a terminal of its own. If it were not, one frame could begin with the
    whole of another, which llguidance's lexer cannot tell apart.
    """
    space = frames.leading_space(text)
    parts = [space, *re.split(f"({frames.ID}|{frames.INDEX})", text.removeprefix(space))]
    return " ".join(_HOLE_TERMINALS.get(part) or literal(part) for part in parts if part) or '""'


def text_matching(pattern: str, whole: bool = False) -> str:
    """Return a terminal for any text in which a schema's `pattern` is found.

    A terminal must match a whole text, so an end that has no anchor is padded to allow anything.
    With `whole`, neither end is.
    """
    before = after = "" if whole else _ANYTHING
    body = pattern
    if pattern.startswith("^"):
        before = ""
        body = body.removeprefix("^")
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        after = ""
        body = body.removesuffix("$")
    body = re.sub(r"\\.|[/\n]", lambda match: _PATTERN_ESCAPES.get(match[0], match[0]), body)
    return f"/{before}(?:{body}){after}/"


def _character(character: str) -> str:
    """Return one character as a regular expression, which is also right inside brackets."""
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
