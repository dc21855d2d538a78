"""The patterns by which the calls of one notation are recognised, slips and all."""

import re
from enum import Enum, auto
from typing import NamedTuple

import regex

from warmturn.chat.tools import frames, quotes
from warmturn.chat.tools.frames import NAME
from warmturn.chat.tools.notation import Literals, Notation, Tags
from warmturn.chat.tools.scanner import AHEAD, SPACE, Pattern

NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
OTHER_KEYS = ("type", "id", "tool_call_id")
# Llama 3 may put this before a call. Its template never shows it.
PYTHON_TAG = "<|python_tag|>"

# The end of a head, if the name and the arguments are fields of one JSON object.
_OBJECT_HEAD = re.compile(rf'\{{[^{{}}]*"(\w+)":\s*"{NAME}"[^{{}}]*"(\w+)":\s*$')
# Models put a code fence or a list's bracket before such an object, whatever their notation.
_BEFORE_OBJECT = rf"{SPACE}(?:```(?:json)?{SPACE})?(?:\[{SPACE})?"


class Certainty(Enum):
    """How surely the way in which something begins shows that it is a call."""

    MARKED = auto()  # it has the notation's opening tag
    INNER_TAG = auto()  # it lacks that, but has another of the notation's tags
    UNMARKED = auto()  # it has no tag, and may be an answer that only looks like a call


class Start(NamedTuple):
    """One way for a call to begin."""

    trigger: str  # the text that it begins with, or nothing if it begins with the name
    pattern: Pattern  # up to the arguments, or up to the object if `is_object`
    certainty: Certainty
    is_object: bool = False  # a JSON object follows, which has the name and the arguments


class Syntax:
    """The compiled patterns of one notation. Nothing in it changes after it is built."""

    def __init__(self, notation: Notation, after_text: str = "") -> None:
        """`after_text` is what the template writes between a reply's text and its calls."""
        self.notation = notation
        in_object = _OBJECT_HEAD.search(notation.head)
        self.name_keys = (*NAME_KEYS, in_object[1]) if in_object else NAME_KEYS
        self.argument_keys = (*ARGUMENT_KEYS, in_object[2]) if in_object else ARGUMENT_KEYS
        keys = "|".join([*self.name_keys, *self.argument_keys, *OTHER_KEYS, "function"])
        self._object = rf"""(?P<{AHEAD}>\{{{{1,2}}{SPACE}["']?(?:{keys})["']?{SPACE}:)"""

        # Llama 3's calls have no tag, so only their fields tell them from an answer in JSON.
        self.is_bare_object = bool(in_object) and notation.trigger.startswith("{")
        tail = notation.tail
        if in_object:
            head = notation.head[: in_object.start()]
            tail = tail.partition("}")[2]
            self.starts = self._object_starts(notation.opening + head)
            later_head = f"(?:{frames.pattern(head)})?{SPACE}{self._object}"
        else:
            self.starts = self._named_starts(after_text)
            later_head = frames.pattern(notation.head)
        # A head without the opening tag, which a model may write a second time.
        self.inner_heads = [
            regex.compile(SPACE + start.pattern.pattern)
            for start in self.starts
            if start.certainty is Certainty.INNER_TAG
        ]
        separator = f"(?:{frames.pattern(notation.separator or '') or '[,;]'})?"
        later_call = regex.compile(f"{SPACE}{separator}{SPACE}{later_head}")
        # How a further call begins before the notation's closing.
        self.later_start = Start("", later_call, Certainty.MARKED, is_object=bool(in_object))

        self.tail_pieces = frames.pieces(tail)
        self.end_pieces = [*self.tail_pieces, *frames.pieces(notation.closing)]
        slips = ["```", "]", "}"] if isinstance(notation.arguments, Literals) else []
        any_end = "|".join(map(frames.pattern, [*self.end_pieces, *slips])) or "(?!)"
        # Any one of the pieces that end a call.
        self.end = regex.compile(f"{SPACE}(?:{any_end})")
        ending = regex.escape(notation.ending) or "(?!)"
        self.ending = regex.compile(SPACE + ending)
        self.argument_end = self._argument_end(any_end)

    def _object_starts(self, before_object: str) -> list[Start]:
        """Return the ways to begin a call that is one JSON object."""
        unmarked = regex.compile(rf"(?:\[{SPACE})?{self._object}")
        starts = [Start(sign, unmarked, Certainty.UNMARKED, is_object=True) for sign in "{["]
        marker = before_object.rstrip().removesuffix("[").strip() or PYTHON_TAG
        if NAME in marker:
            # The tags before the name may be the end of the prompt.
            from_name = self._marked_object(marker[marker.index(NAME) :])
            starts.append(from_name._replace(certainty=Certainty.INNER_TAG))
        return [self._marked_object(marker), *starts]

    def _marked_object(self, marker: str) -> Start:
        pattern = regex.compile(_doubled_pattern(marker) + _BEFORE_OBJECT + self._object)
        return Start(frames.trigger(marker), pattern, Certainty.MARKED, is_object=True)

    def _named_starts(self, after_text: str) -> list[Start]:
        """Return the ways to begin a call whose head has the name."""
        notation = self.notation
        whole = (notation.opening + notation.head).strip()
        if not frames.trigger(whole):
            # At the start of an answer, the prompt has supplied what otherwise follows the text.
            starts = [_start(after_text + whole, Certainty.MARKED)] if after_text.strip() else []
            return [*starts, _start(whole, Certainty.UNMARKED)]
        starts = [_start(whole, Certainty.MARKED)]
        first, *rest = frames.atoms(whole)
        if not frames.TAG.fullmatch(first):
            return starts
        starts.append(self._marked_object(first))
        if isinstance(notation.arguments, Literals):
            loose = _loose_pattern(first, rest)
            starts.append(Start(first, regex.compile(loose), Certainty.MARKED))
        # A model may leave out the tags at the beginning.
        for shortened in dict.fromkeys(["".join(rest).lstrip(), notation.head.strip()]):
            trigger = frames.trigger(shortened)
            if shortened != whole and frames.has_tag(trigger):
                starts.append(_start(shortened, Certainty.INNER_TAG))
            elif shortened != whole and trigger == "[":
                starts.append(_start(shortened, Certainty.UNMARKED))
        return starts

    def _argument_end(self, any_end: str) -> "Pattern | None":
        """Return what follows the quote that ends an argument, if quotes are not escaped."""
        arguments = self.notation.arguments
        if isinstance(arguments, Tags) or arguments.escapes_quotes or arguments.raw_quote:
            return None
        return quotes.argument_end(arguments.brackets[1], any_end)


def _start(frame: str, certainty: Certainty) -> Start:
    return Start(frames.trigger(frame), regex.compile(_doubled_pattern(frame)), certainty)


def _doubled_pattern(frame: str) -> str:
    """Return a frame's pattern, in which its first tag may come twice."""
    first = frames.atoms(frame.strip())[0]
    again = f"(?:{regex.escape(first)}{SPACE})?" if frames.TAG.fullmatch(first) else ""
    return again + frames.pattern(frame)


def _loose_pattern(first_tag: str, rest: list[str]) -> str:
    """Return a head's pattern, in which only the first tag and the name are needed.

    A word or a hole stays with the sign that parts it from the name. Otherwise the end of a name
    such as `top10` could pass for the call's number.
    """
    solid = [atom for atom in rest if not atom.isspace()]
    name_index = solid.index(NAME)
    before = [part[::-1] for part in _optional_parts(solid[:name_index][::-1])][::-1]
    after = _optional_parts(solid[name_index + 1 :])

    def optional(parts: list[list[str]]) -> str:
        return "".join(f"(?:{frames.pattern(' '.join(part))}{SPACE})?" for part in parts)

    name = frames.pattern(NAME + "{").removesuffix(r"\{")
    first = regex.escape(first_tag)
    return rf"{first}{SPACE}{optional(before)}{name}{optional(after)}(?P<{AHEAD}>[{{(])"


def _optional_parts(outward_atoms: list[str]) -> list[list[str]]:
    """Group the atoms on one side of the name, which are listed from the name outward."""
    parts: list[list[str]] = []
    for atom in outward_atoms:
        if parts and re.match(r"\w|«", atom):
            parts[-1].append(atom)
        else:
            parts.append([atom])
    return parts
