"""Writes the terminals of a grammar in Lark's syntax: literals and regular expressions."""

import json
import re

_ANYTHING = "(?s:.*)"
ANY_TEXT = f"/{_ANYTHING}/"
# How to write these parts of a schema's pattern in Lark. In JSON Schema, `\d` is only ASCII digits.
_PATTERN_ESCAPES = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]"}


def literal(text: str) -> str:
    """Return a terminal for exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def text_of_length(min_length: int, max_length: int | None) -> str:
    """Return a terminal for any text whose count of characters is within these bounds."""
    upper = "" if max_length is None else max_length
    return f"/(?s:.{{{min_length},{upper}}})/"


def text_without_tag(tag: str) -> str:
    """Return a terminal for any text in which no "<" is followed by `tag`.

    It spells out each way to depart from the tag, because a negation is too costly for llguidance
    when it is combined with a limit on the length.
    """
    after_bracket = f"([^<{tag[-1]}][^<]*)?"
    for letter in reversed(tag[:-1]):
        after_bracket = f"([^<{letter}][^<]*|{letter}{after_bracket})?"
    return "/" + f"[^<]*(<{after_bracket})*".replace("/", r"\/") + "/"


def text_matching(pattern: str) -> str:
    """Return a terminal for any text in which a schema's `pattern` is found.

    A terminal must match a whole text, so an end that has no anchor is padded to allow anything.
    """
    before = after = _ANYTHING
    body = pattern
    if pattern.startswith("^"):
        before = ""
        body = body.removeprefix("^")
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        after = ""
        body = body.removesuffix("$")
    body = re.sub(r"\\.|[/\n]", lambda match: _PATTERN_ESCAPES.get(match[0], match[0]), body)
    return f"/{before}(?:{body}){after}/"
