"""The patterns of the tags around one notation's arguments."""

import re
from functools import cache

import regex

from warmturn.chat.tools import frames
from warmturn.chat.tools.frames import KEY, LABEL
from warmturn.chat.tools.notation import Tags
from warmturn.chat.tools.scanner import SPACE

_BARE_KEY = r"(?P<key>[\w.-]{1,256}+)"


class TagPatterns:
    """An *opener* is all that comes before a value, and a *closer* all that comes after it."""

    def __init__(self, tags: Tags) -> None:
        self.tags = tags
        # The white space inside the tags, which is not part of the value.
        self.before_pad = frames.trailing_space(tags.before_value)
        self.after_pad = frames.leading_space(tags.after_value)
        self.opener_trigger = frames.trigger(tags.before_value)
        self.triggers = (self.opener_trigger, frames.trigger(tags.after_value))
        opener = frames.pattern(tags.before_value)
        closer = frames.pattern(tags.after_value).replace("?P<key>", "?:")
        self.opener = regex.compile(SPACE + opener)
        self.closer = regex.compile(SPACE + closer)
        openers = [_with_doubled_tags(tags), *_with_a_part_dropped(tags)]
        self.any_tag = regex.compile("|".join([f"(?P<closer>{closer})", *openers]))
        # What follows a key, where that is a tag of its own, as in GLM's notation.
        key_tags = _tags_after_key(tags)
        after_key = frames.pattern("".join(key_tags)) if key_tags else "(?!)"
        self.after_key = regex.compile(after_key)
        self.value_opener = key_tags[-1] if key_tags else ""
        beginning = regex.escape(self.opener_trigger)
        self.first_opener = regex.compile(f"{SPACE}(?:{beginning}|{_BARE_KEY}{after_key})")


@cache
def patterns_of(tags: Tags) -> TagPatterns:
    return TagPatterns(tags)


def _with_doubled_tags(tags: Tags) -> str:
    """Return the opener's pattern. If it has several whole tags, each of them may come twice."""
    opener = frames.pattern(tags.before_value)
    if not _tags_after_key(tags):
        return opener
    for tag in map(regex.escape, frames.TAG.findall(tags.before_value)):
        opener = opener.replace(tag, f"{tag}(?:{tag})?")
    return opener


def _with_a_part_dropped(tags: Tags) -> list[str]:
    """Return a pattern for each way to leave out a part of the opener."""
    before_key, _, after_key = tags.before_value.partition(KEY)
    if LABEL in after_key:
        return [frames.pattern(before_key + KEY + re.sub(rf'\s*\w+="{LABEL}"', "", after_key))]
    key_tags = _tags_after_key(tags)
    if not key_tags:
        return []
    without_first = rf"(?<![\w.-]){_BARE_KEY}{frames.pattern(after_key)}"
    key_closer, value_opener = key_tags
    # The white space that stands between those two is not part of the value.
    space = regex.escape(frames.leading_space(after_key.partition(key_closer)[2]))
    without_second = frames.pattern(before_key + KEY + value_opener)
    without_third = f"{frames.pattern(before_key + KEY + key_closer)}(?:{space})?"
    return [without_third, without_second, without_first]


def _tags_after_key(tags: Tags) -> list[str]:
    """Return the tag that closes a key and the tag that opens a value, if there are such."""
    found = frames.pieces(tags.before_value.partition(KEY)[2])
    return found if len(found) == 2 else []
