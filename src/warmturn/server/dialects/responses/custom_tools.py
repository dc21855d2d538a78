"""A custom tool takes one string. The model sees it as a function with that one parameter."""

import json
import re

from warmturn.api.options import Fields
from warmturn.server.dialects.base import Json

CUSTOM_INPUT = "input"

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# A run of whole characters in a JSON string. The first half of a surrogate pair is not whole.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]++
          | \\[^u]
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u[0-9a-fA-F]{4}\\u[0-9a-fA-F]{4}
        )*+""",
    re.VERBOSE,
)


class Grammar(Fields):
    """The grammar of a custom tool's input. The model is shown it, and a regex is enforced."""

    syntax: str = ""
    definition: str = ""

    @property
    def is_regex(self) -> bool:
        return self.syntax == "regex" and bool(self.definition)

    def describe(self) -> str | None:
        if not self.definition:
            return None
        return f"The input's {self.syntax} grammar:\n{self.definition}"


def custom_parameters(grammar: Grammar) -> Json:
    """Return the schema of the function that stands for a custom tool."""
    text = {"type": "string"}
    schema: Json = {
        "type": "object",
        "properties": {CUSTOM_INPUT: text},
        "required": [CUSTOM_INPUT],
    }
    if grammar.is_regex:
        # The API matches the whole input, but a schema's pattern may match anywhere.
        body = re.sub(r"\A\^|(?<!\\)\$\Z", "", grammar.definition)
        text["pattern"] = f"^(?:{body})$"
        schema["additionalProperties"] = False
    return schema


def custom_input(arguments: str) -> str:
    """Return the tool's input, from the whole arguments of a call."""
    text = json.loads(arguments).get(CUSTOM_INPUT)
    # If the model ignored the parameter, pass on all that it wrote.
    return text if isinstance(text, str) else arguments


class InputDecoder:
    """Decodes the tool's input from pieces of a call's arguments. It owns the undecoded rest."""

    def __init__(self) -> None:
        self._pending = ""
        self._in_input = False

    def push(self, piece: str) -> str:
        """Return the input's next characters. There are none unless it is the first argument."""
        self._pending += piece
        if not self._in_input:
            start = _INPUT_START.match(self._pending)
            if not start:
                return ""
            self._in_input = True
            self._pending = self._pending[start.end() :]
        whole = _CHARACTERS.match(self._pending)
        assert whole is not None  # it may be empty
        self._pending = self._pending[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
