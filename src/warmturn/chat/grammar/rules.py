"""Collects the rules of one grammar, and limits its size."""

import json
from collections.abc import Mapping
from typing import Any

from warmturn.chat.grammar.terminals import ANY_TEXT, literal
from warmturn.chat.pacing import Pacer
from warmturn.chat.tools.alternatives import Schema
from warmturn.chat.tools.references import relocate
from warmturn.errors import RequestError

# A small schema can make a long grammar: a definition is repeated for each parameter that uses it.
_MAX_CHARACTERS = 16_000_000


class Rules:
    """Owns one grammar's rules. Each `add` method returns a name, which equal rules share."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._names: dict[tuple[str, str], str] = {}  # by each rule's attributes and body
        self._characters = 0
        self._reserved = 0  # how many names have been reserved
        self._definitions: list[str] = []  # the lines that define those

    def add(self, body: str) -> str:
        return self._add("rule", body)

    def add_terminal(self, body: str) -> str:
        """Add a rule that the lexer matches as one unit. Lark knows it by its name in capitals."""
        return self._add("TEXT", body)

    def add_text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Add a rule for the terminal `text`, up to and including the first `marker`."""
        return self._add("rule", f"{text} {literal(marker)}", attributes="[lazy]")

    def reserve(self) -> str:
        """Return a name for a rule that may refer to itself. `define` must give it its body."""
        self._reserved += 1
        return f"recursive_{self._reserved}"

    def define(self, name: str, body: str) -> None:
        self._definitions.append(f"{name}: {self.add(body)}")

    def add_json(
        self, schema: Any, lenient: bool = False, separators: tuple[str, str] = (", ", ": ")
    ) -> str:
        """Add a rule for JSON that fits `schema`.

        With `lenient`, llguidance ignores the keywords that it cannot enforce.
        """
        # The spacing is that of chat templates. With free white space, a model can go on for ever.
        options = {
            "item_separator": separators[0],
            "key_separator": separators[1],
            "whitespace_flexible": False,
            "lenient": lenient,
            "coerce_one_of": lenient,
        }
        # The options need an object to go in, and a schema may also be `true` or `false`.
        as_object = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
        return self.add(f"%json {json.dumps({**as_object, 'x-guidance': options})}")

    def grammar(self, start: str) -> str:
        """Return the whole grammar, with `start` as the body of its first rule."""
        lines = [f"{name}{attributes}: {body}" for (attributes, body), name in self._names.items()]
        return "\n".join([f"start: {start}", *lines, *self._definitions])

    def _add(self, name_prefix: str, body: str, attributes: str = "") -> str:
        self._pacer.pause()
        name = self._names.setdefault((attributes, body), f"{name_prefix}_{len(self._names)}")
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise RequestError(f"the schemas expand to over {_MAX_CHARACTERS} characters", "tools")
        return name


def as_definition(schema: Schema, key: str) -> Schema:
    """Return a copy of `schema` whose references are right once it is another's `$defs[key]`."""
    without_id = {keyword: value for keyword, value in schema.items() if keyword != "$id"}
    return dict(relocate(without_id, f"#/$defs/{key}"))
