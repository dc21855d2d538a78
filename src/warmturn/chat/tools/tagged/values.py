"""Gives the text of an argument the type that its schema asks for."""

from typing import Any

from warmturn.chat.tools.json_types import ITEMS, member_schema, type_of, types_of
from warmturn.chat.tools.literals import MAX_DEPTH, add_pair, read_value
from warmturn.chat.tools.tagged.patterns import TagPatterns


class ValueReader:
    """Reads the values of one call. `root` is its function's schema."""

    def __init__(self, patterns: TagPatterns, root: object) -> None:
        self._patterns = patterns
        self._tags = patterns.tags
        self._root = root

    def is_string(self, key: str, label: str | None) -> bool:
        """Return whether an argument is a string, whatever its text."""
        return self._is_string(self._types(self._parameter(key)), label)

    def read(self, key: str, label: str | None, text: str) -> Any:
        """Return an argument's value, or raise ValueError."""
        return self._read(self._parameter(key), label, text, depth=1)

    def _read(self, schema: object, label: str | None, text: str, depth: int) -> Any:
        types = self._types(schema)
        wrapper = self._tags.wrapper
        if wrapper and text.startswith(wrapper[0]) and text.endswith(wrapper[1]):
            return text.removeprefix(wrapper[0]).removesuffix(wrapper[1])
        if self._is_string(types, label):
            return text
        if self._tags.item_key is not None:
            if self._patterns.opener.match(text):
                return self._read_nested(schema, types, text, depth)
            if not text and types and "string" not in types:
                return _empty_value(types)
        return _read_plain(text, types)

    def _is_string(self, types: set[str], label: str | None) -> bool:
        if label is not None and label == self._tags.labels.get("string"):
            return not types or "string" in types
        return types == {"string"}

    def _read_nested(self, schema: object, types: set[str], text: str, depth: int) -> Any:
        """Read an object or an array whose members are in tags of their own."""
        if depth >= MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
        members = nested_members(self._patterns, text)
        if types != {"object"} and all(key == self._tags.item_key for key, _ in members):
            item_schema = member_schema(schema, self._root, ITEMS)
            return [self._read(item_schema, None, item, depth + 1) for _, item in members]
        pairs: dict[str, Any] = {}
        for key, member in members:
            value = self._read(member_schema(schema, self._root, key), None, member, depth + 1)
            add_pair(pairs, key, value)
        return pairs

    def _parameter(self, key: str) -> object:
        return member_schema(self._root, self._root, key)

    def _types(self, schema: object) -> set[str]:
        return types_of(schema, self._root)


def nested_members(patterns: TagPatterns, text: str) -> list[tuple[str, str]]:
    """Return the key and the text of each outermost pair of tags, which must all be closed."""
    members = []
    open_tags = []
    for tag in patterns.any_tag.finditer(text):
        if not tag["closer"]:
            open_tags.append(tag)
            continue
        if not open_tags:
            raise ValueError("a tag closes nothing")
        opener = open_tags.pop()
        if not open_tags:
            members.append((opener["key"], text[opener.end() : tag.start()]))
    if open_tags:
        raise ValueError("a tag is not closed")
    return members


def _empty_value(types: set[str]) -> Any:
    if "array" in types:
        return []
    return {} if "object" in types else None


def _read_plain(text: str, allowed_types: set[str]) -> Any:
    """Return the value that `text` spells, if that has an allowed type, or else `text` itself.

    Strings have no quotes here, so only the schema tells 1 from "1".
    """
    try:
        value = read_value(text)
    except ValueError:
        return text
    if isinstance(value, str) or (allowed_types and type_of(value) not in allowed_types):
        return text
    return value
