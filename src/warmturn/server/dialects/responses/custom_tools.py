"""Reads a custom tool's grammar, and decodes its input while the model writes the call."""

import json
import re

from warmturn.api.options import Fields
from warmturn.api.tools import CUSTOM_INPUT, describe_grammar

_INPUT_START = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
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
    def regex(self) -> str | None:
        return self.definition if self.syntax == "regex" and self.definition else None

    def describe(self) -> str | None:
        if not self.definition:
            return None
        return describe_grammar(self.syntax, self.definition)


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
