"""Finds how a template writes a call's arguments."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from warmturn.chat.reply.probing.samples import ARGUMENTS, KEYS, VALUES, Samples
from warmturn.chat.tools import frames
from warmturn.chat.tools.frames import KEY, LABEL
from warmturn.chat.tools.notation import Literals, Tags
from warmturn.chat.tools.tagged.patterns import TagPatterns

_KEY = "|".join(KEYS)
_VALUE = "|".join(VALUES)
_LITERALS = re.compile(
    rf"(?P<opening>[{{(])\s*(?P<key_quote>[\"']?)(?:{_KEY})(?P=key_quote)(?P<assignment> ?[:=] ?)"
    rf"(?P<quote>[\"']|{frames.TAG.pattern})(?:{_VALUE})(?P=quote)(?P<comma>,\s*)"
    rf"\S*?(?P=assignment)(?P=quote)(?:{_VALUE})(?P=quote)\s*(?P<closing>[}})])"
)
_TAGGED = re.compile(
    rf"(?P<before>.*?)(?P<first_key>{_KEY})(?P<after_key>.*?)(?:{_VALUE})"
    rf"(?P<between>.*)(?P<second_key>{_KEY})(?P=after_key)(?:{_VALUE})(?P<after>.*)",
    re.DOTALL,
)
_VALUE_OF_TYPE: dict[str, Any] = {
    "number": 7,
    "boolean": True,
    "null": None,
    "array": [7],
    "object": {"inner": 7},
}
_SPECIAL_TEXT = "Left<\n&Right"


class FoundArguments(NamedTuple):
    style: Literals | Tags
    written: str  # the whole of `samples.ARGUMENTS`, as the template writes it
    sorts_keys: bool


def find_arguments(samples: Samples) -> FoundArguments | None:
    sample = samples.calls(ARGUMENTS)
    if not all(text in sample for text in (*KEYS, *VALUES)):
        return None
    sorts_keys = sample.index(KEYS[1]) < sample.index(KEYS[0])
    if found := _LITERALS.search(sample):
        return FoundArguments(_literals(samples, found), found[0], sorts_keys)
    if found := _TAGGED.fullmatch(sample):
        return _tags(samples, found, sorts_keys)
    return None


def _literals(samples: Samples, found: re.Match[str]) -> Literals:
    quote = found["quote"]
    with_quote = f"Left{quote}Right"
    return Literals(
        brackets=found["opening"] + found["closing"],
        quoted_keys=bool(found["key_quote"]),
        assignment=found["assignment"],
        comma=", " if found["comma"] != "," else ",",
        quote=quote,
        escapes_quotes=f"{quote}{with_quote}{quote}" not in samples.calls({KEYS[0]: with_quote}),
    )


def _tags(samples: Samples, found: re.Match[str], sorts_keys: bool) -> FoundArguments | None:
    """Return the tags, given the match of a call with two arguments."""
    # The head is what a call without arguments begins with too.
    without_arguments = samples.calls({})
    head = frames.common_start(found["before"], without_arguments)
    head = frames.without_next_start(head, found["between"].lstrip()).rstrip()
    before_first = found["before"].removeprefix(head)
    before_key = before_first.lstrip()
    if not (before_key and found["between"].endswith(before_key)):
        return None
    closer_and_space = found["between"].removesuffix(before_key).replace(found["first_key"], KEY)
    last_closer = closer_and_space.rstrip().replace(KEY, found["second_key"])
    if not (last_closer and found["after"].startswith(last_closer)):
        return None
    space_after = frames.leading_space(found["after"].removeprefix(last_closer))
    tags = Tags(
        before_value=before_key + KEY + found["after_key"],
        after_value=closer_and_space.rstrip(),
        space_before=frames.leading_space(before_first),
        space_between=frames.trailing_space(closer_and_space),
        space_after=space_after,
        space_for_none=frames.leading_space(without_arguments.removeprefix(head)),
    )
    tags = _with_labels(samples, tags)
    tags = replace(tags, wrapper=_wrapper(samples, tags), item_key=_item_key(samples, tags))
    end = found.start("after") + len(last_closer) + len(space_after)
    return FoundArguments(tags, found.string[len(head) : end], sorts_keys)


def _with_labels(samples: Samples, tags: Tags) -> Tags:
    """Return the tags with their labels, if a word after the key depends on the value's type."""
    before_key, _, after_key = tags.before_value.partition(KEY)
    atoms = frames.atoms(after_key)
    labels = {}
    label_index = None
    for type_name, value in _VALUE_OF_TYPE.items():
        written = frames.atoms(samples.calls({KEYS[0]: value}).partition(KEYS[0])[2])
        differing = [
            index for index, atom in enumerate(atoms) if written[index : index + 1] != [atom]
        ]
        if len(differing) == 1 and atoms[differing[0]].isalpha():
            label_index = differing[0]
            labels[type_name] = written[label_index]
    if label_index is None:
        return tags
    labels["string"] = atoms[label_index]
    atoms[label_index] = LABEL
    return replace(tags, before_value=before_key + KEY + "".join(atoms), labels=labels)


def _wrapper(samples: Samples, tags: Tags) -> tuple[str, str] | None:
    before, _, after = samples.calls({KEYS[0]: _SPECIAL_TEXT}).partition(_SPECIAL_TEXT)
    opener = tags.before_value.replace(KEY, KEYS[0]).replace(LABEL, tags.labels.get("string", ""))
    _, has_opener, opening = before.rpartition(opener)
    closing = after.partition(tags.after_value.replace(KEY, KEYS[0]))[0]
    return (opening, closing) if has_opener and opening and closing else None


def _item_key(samples: Samples, tags: Tags) -> str | None:
    sample = samples.calls({KEYS[0]: [VALUES[0]]})
    from_key = sample.partition(VALUES[0])[0].partition(KEYS[0])[2]
    inner_opener = TagPatterns(tags).opener.search(from_key)
    return inner_opener["key"] if inner_opener else None
