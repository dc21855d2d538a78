"""Describes a *notation*: the way in which one model writes tool calls.

Its strings are frames (see `frames.py`), with the template's own white space. Two calls read:

    opening  head ARGUMENTS tail  separator  head ARGUMENTS tail  closing

`reply/probing/` works a notation out from a chat template. `reader.py` reads calls by it, and
`grammar/calls.py` writes a grammar by it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warmturn.chat.tools import frames


@dataclass(frozen=True, eq=False)
class Literals:
    """Arguments in brackets, with quotes around strings. The defaults describe JSON."""

    brackets: str = "{}"
    quoted_keys: bool = True
    assignment: str = ": "  # between a key and its value
    comma: str = ", "
    quote: str = '"'
    escapes_quotes: bool = True

    @property
    def is_json(self) -> bool:
        return self.brackets == "{}" and self.quoted_keys and self.quote == '"'

    @property
    def raw_quote(self) -> str:
        """The quote if it is a tag, inside which nothing is escaped, or else an empty string."""
        return "" if self.quote in "\"'" else self.quote


@dataclass(frozen=True, eq=False)
class Tags:
    """Arguments without quotes, each between two tags."""

    before_value: str  # it has the key, and may have a label
    after_value: str
    # The white space before the first argument, between two, after the last, and in place of none.
    space_before: str = ""
    space_between: str = ""
    space_after: str = ""
    space_for_none: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)  # by JSON type
    # What goes around a string that has special characters, such as XML's CDATA brackets.
    wrapper: tuple[str, str] | None = None
    # If objects and arrays are written in such tags too, and not in JSON: the key of a list's item.
    item_key: str | None = None


@dataclass(frozen=True, eq=False)
class Notation:
    head: str
    arguments: Literals | Tags
    tail: str
    opening: str = ""
    separator: str | None = None  # None if the template shows only one call in a reply
    closing: str = ""
    # The tag that the template writes after the calls. A model that gets this far has finished.
    ending: str = ""
    sorts_keys: bool = False
    shares_tags_with_turns: bool = False

    @property
    def trigger(self) -> str:
        """The text with which calls begin. For a bare object, that runs up to the name."""
        whole = self.opening + self.head
        beginning = frames.trigger(whole)
        return whole.partition(frames.NAME)[0] if beginning.startswith("{") else beginning

    @property
    def text(self) -> str:
        """All the notation's fixed text, in which to look for its special tokens."""
        arguments = self.arguments
        if isinstance(arguments, Tags):
            inner = [arguments.before_value, arguments.after_value]
        else:
            inner = [arguments.quote]
        outer = [self.opening, self.head, self.tail, self.separator or "", self.closing]
        return "\n".join([*outer, *inner, self.ending])
