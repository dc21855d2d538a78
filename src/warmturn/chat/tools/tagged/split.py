"""Divides the whole of a call's arguments into keys and texts."""

from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

from warmturn.chat.tools.scanner import Match
from warmturn.chat.tools.tagged.patterns import TagPatterns


class Argument(NamedTuple):
    key: str
    label: str | None
    text: str
    has_stray_tag: bool  # its text has a tag with no partner, where the notation's own would stand


def split_arguments(
    patterns: TagPatterns, body: str, declared: Collection[str], required: Collection[str]
) -> list[Argument]:
    """Return the arguments in `body`, or raise ValueError.

    `declared` and `required` are keys of the function's schema. They help to tell a tag that the
    model has misplaced from one that is part of a value.
    """
    return _Splitter(patterns, body, declared, required).split()


class _Splitter:
    """Owns the tags in one body, and the arguments that have been split off so far."""

    def __init__(
        self, patterns: TagPatterns, body: str, declared: Collection[str], required: Collection[str]
    ) -> None:
        self._patterns = patterns
        self._body = body
        self._declared = declared
        self._required = required
        self._tags = list(patterns.any_tag.finditer(body))
        # For each tag: how many more closers than openers there are from it to the end.
        steps = [1 if tag["closer"] else -1 for tag in reversed(self._tags)]
        self._surplus = list(accumulate(steps))[::-1]
        # For each key: the last opener that stands just where the notation puts one.
        self._last_regular = {
            tag["key"]: index for index, tag in enumerate(self._tags) if self._is_regular(index)
        }

    def split(self) -> list[Argument]:
        tags = self._tags
        if not tags or tags[0]["closer"] or self._body[: tags[0].start()].strip():
            raise ValueError("the arguments do not begin with a key")
        arguments = []
        given = {tags[0]["key"]}
        opener = 0  # the index of the current argument's opener
        depth = 0  # how many openers in its value have yet to be closed
        closes_inner = False  # whether the last closer belonged to one of those
        for index, tag in enumerate(tags[1:], 1):
            if tag["closer"]:
                closes_inner = depth > 0
                depth = max(0, depth - 1)
            elif self._is_doubled(index, opener):
                opener = index
            elif (self._is_regular(index) and not closes_inner) or self._is_missing(index, given):
                arguments.append(self._argument(opener, index))
                given.add(tag["key"])
                opener = index
                depth = 0
            else:
                depth += 1
        arguments.append(self._argument(opener, len(tags)))
        return arguments

    def _is_regular(self, index: int) -> bool:
        """Return whether a tag is an opener that follows a closer, just as the notation has it."""
        if self._tags[index]["closer"] or not self._follows_closer(index):
            return False
        closer_start = self._tags[index - 1].start()
        if self._body.endswith(self._patterns.after_pad, 0, closer_start):
            return True
        # A model that writes a value on the line of its opener closes it on that line too.
        opener_end = self._tags[index - 2].end() if index > 1 else 0
        return "\n" not in self._body[opener_end:closer_start]

    def _is_missing(self, index: int, given: set[str]) -> bool:
        """Return whether an opener in an odd place begins an otherwise missing argument."""
        key = self._tags[index]["key"]
        if key not in self._declared or key in given or self._last_regular.get(key, 0) > index:
            return False
        if self._surplus[index] > 0:
            return False  # the value that it is in is closed further on
        return key in self._required or self._follows_closer(index) or self._stands_apart(index)

    def _is_doubled(self, index: int, opener: int) -> bool:
        same_key = self._tags[index]["key"] == self._tags[opener]["key"]
        is_next = index == opener + 1 and self._is_adjacent(index)
        return same_key and is_next and self._surplus[index] <= 0

    def _argument(self, opener: int, stop: int) -> Argument:
        """Return the argument whose tags are those from index `opener` up to index `stop`."""
        tags = self._tags
        end = tags[stop].start() if stop < len(tags) else len(self._body)
        inner = list(range(opener + 1, stop))
        last = tags[stop - 1]
        if last["closer"] and not self._body[last.end() : end].strip():
            closer = inner.pop()
            if inner and self._is_doubled_closer(closer, inner):
                closer = inner.pop()
            text = self._body[tags[opener].end() : tags[closer].start()]
        elif self._balance(inner) > 0 and any(map(self._stands_apart, inner)):
            raise ValueError("a value may have ended at a closer that other text follows")
        else:
            text = self._body[tags[opener].end() : end]
            space = self._patterns.tags.space_between
            if not self._patterns.after_pad:
                text = text.removesuffix(space)
            elif misspelled := self._misspelled_closer(tags[opener]["key"], text):
                text = text.rpartition(misspelled)[0]
            elif stop < len(tags) and "\n" not in text.strip():
                # The missing closer's line may have been left blank. A path must not gain it.
                text = text.removesuffix(self._patterns.after_pad + space)
        text = text.removeprefix(self._patterns.before_pad).removesuffix(self._patterns.after_pad)
        has_stray = self._balance(inner) != 0 and any(map(self._stands_apart, inner))
        groups = tags[opener].groupdict()
        return Argument(groups["key"], groups.get("label"), text, has_stray)

    def _misspelled_closer(self, key: str, text: str) -> str | None:
        """Return the last line of a value that has no closer, if it was meant as one."""
        last_line = text.rstrip().rpartition("\n")[2]
        closer = self._patterns.tags.after_value.strip()
        names_key = last_line == f"</{key}>" and f"<{key}" not in text
        return last_line if names_key or last_line == closer.removesuffix(">") else None

    def _is_doubled_closer(self, closer: int, inner: list[int]) -> bool:
        """Return whether the closer repeats the one before it, which then is not in the value."""
        previous = inner[-1]
        if not (self._follows_closer(closer) and self._stands_apart(previous)):
            return False
        is_a_word = self._body.endswith(" ", 0, self._tags[previous].start())
        return self._balance(inner) > 0 and not is_a_word

    def _balance(self, indices: list[int]) -> int:
        """Return how many more closers than openers there are among these tags."""
        return sum(1 if self._tags[index]["closer"] else -1 for index in indices)

    def _follows_closer(self, index: int) -> bool:
        return index > 0 and bool(self._tags[index - 1]["closer"]) and self._is_adjacent(index)

    def _is_adjacent(self, index: int) -> bool:
        return not self._body[self._tags[index - 1].end() : self._tags[index].start()].strip()

    def _stands_apart(self, index: int) -> bool:
        """Return whether a tag begins a line, if the notation's own tags of that kind do."""
        tag: Match = self._tags[index]
        patterns = self._patterns
        space = patterns.after_pad if tag["closer"] else patterns.tags.space_between
        return "\n" not in space or self._body.endswith("\n", 0, tag.start())
