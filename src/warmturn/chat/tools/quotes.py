"""Tells which quote closes an argument, in a notation that does not escape the quotes in one.

LFM2.5's template writes `run(code='print('a', end='')')`. What follows a quote decides, with the
help of the fact that the quotes inside a value mostly come in pairs.
"""

import regex

from warmturn.chat.tools.calls import Tools
from warmturn.chat.tools.json_types import parameter_names
from warmturn.chat.tools.scanner import SPACE, Pattern, Reader, Scanner

_WORD = r"[\w.-]{1,256}+"
_END_OF_CALLS = regex.compile(r"[\s,)\]]{1,256}+(?:<|\Z)")
# The next argument or call, with a comma or a bracket missing or doubled before it.
_DAMAGED_END = regex.compile(rf"[\s,)]{{1,256}}+{_WORD}[(=]")


def argument_end(closing_bracket: str, any_end: str) -> Pattern:
    """Return a pattern for what follows an argument. `any_end` is one for what ends a call."""
    next_key = f",{SPACE}(?P<key>{_WORD}){SPACE}=(?!=)"
    after_call = rf"(?:{any_end})|,?{SPACE}(?P<function>{_WORD})\("
    closing = regex.escape(closing_bracket)
    return regex.compile(f"{SPACE}(?:{next_key}|,?{SPACE}{closing}{SPACE}(?:{after_call}))")


def closes_argument(
    scanner: Scanner, end: Pattern, tools: Tools, function: str, inner_quotes: int
) -> Reader[bool]:
    """Return whether the quote just read closes an argument. Raise ValueError if that is in doubt.

    `end` is from `argument_end`. `inner_quotes` counts the unescaped quotes in the value so far.
    """
    follows = yield from scanner.peek(end)
    if inner_quotes % 2 == 0:
        if not follows and (yield from scanner.peek(_DAMAGED_END)):
            raise ValueError("a value may run into what follows it")
        return bool(follows)
    # This quote has a partner inside the value, unless that one was an apostrophe.
    if not follows:
        return False
    if follows["key"]:
        declared, _ = parameter_names(tools.get(function))
        return not declared or follows["key"] in declared
    if follows["function"]:
        return follows["function"] in tools
    return bool((yield from scanner.peek(_END_OF_CALLS)))
