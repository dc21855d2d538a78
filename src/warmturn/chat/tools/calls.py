"""A tool call that has been read, and the rules that a request sets for its replies' calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmturn.chat.tools.literals import MAX_DEPTH, depth_of

Tools = Mapping[str, Any]  # each function's parameter schema, by the function's name

_NAMESPACE = "functions."  # several models put this before a name, whether or not they should


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallPreview(NamedTuple):
    """The next piece of the arguments of a call that is still being read, and may yet fail."""

    name: str
    arguments: str


@dataclass(frozen=True)
class ReplyRules:
    """What one request allows in its replies."""

    tools: Tools = field(default_factory=dict)  # if there are none, a call comes out as text
    one_call: bool = False  # the reply ends with its first call
    # A grammar decides the whole of the text, so a marker inside it is only text.
    fixed_form: bool = False
    listed_only: bool = False  # a call to a function that is not in `tools` comes out as text
    # The functions whose calls a grammar enforces. A call that evaded it comes out as text.
    strict: frozenset[str] = frozenset()

    def listed_name(self, written: str) -> str:
        """Return the name in `tools` that a model means by `written`, or else `written` itself."""
        plain = written.removeprefix(_NAMESPACE)
        return plain if plain in self.tools and written not in self.tools else written


def checked_call(name: object, arguments: object) -> Call:
    """Return a call that can be sent to a client, or raise ValueError."""
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    if depth_of(arguments) > MAX_DEPTH:
        raise ValueError(f"the arguments are nested deeper than {MAX_DEPTH} levels")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # this raises for a lone surrogate, which cannot be sent
    return call
