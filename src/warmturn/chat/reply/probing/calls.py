"""Finds the frames around the arguments of a template's calls."""

import re
from dataclasses import replace
from typing import NamedTuple

from warmturn.chat.reply.formats import THINKING_WORD
from warmturn.chat.reply.probing.arguments import find_arguments
from warmturn.chat.reply.probing.samples import ARGUMENTS, TEXT, THOUGHT, Samples
from warmturn.chat.tools import frames
from warmturn.chat.tools.frames import NAME
from warmturn.chat.tools.notation import Notation

# What tells a tag that opens something from the one that closes it.
_SIDE = re.compile(r"begin|start|end|open|close|prefix|suffix|[\W_]", re.IGNORECASE)
_TAG_WITH_HOLE = re.compile(r'(<[^<>«=]+?)(?: \w+)?="?«')  # the group leaves out the attribute


class FoundCalls(NamedTuple):
    notation: Notation
    # What the template writes before the notation's opening, after text and after reasoning. Each
    # is None if the template does not put the one before the other.
    after_text: str | None
    after_thought: str | None
    sample: str  # one call with `samples.ARGUMENTS`, from its opening through its closing


def find_calls(samples: Samples) -> FoundCalls | None:
    """Return the notation in which the template renders calls, or None if it shows none."""
    arguments = find_arguments(samples)
    if arguments is None:
        return None
    before, _, after = samples.calls(ARGUMENTS).partition(arguments.written)

    def lead(probe: str, sample: str) -> str | None:
        """Return what lies between a probe's text and the first call's arguments."""
        between, has_call, _ = sample.partition(probe)[2].partition(arguments.written)
        return between if has_call else None

    after_text = lead(TEXT, samples.calls(ARGUMENTS, text=TEXT))
    after_thought = lead(THOUGHT, samples.calls(ARGUMENTS, thought=THOUGHT))
    # Calls begin with what all these have in common. The rest belongs to what comes before them.
    beginning = _without_reasoning(samples.without_prompt(before))
    for other in (after_text, after_thought):
        if other is not None and NAME in other:
            beginning = frames.common_end(beginning, other)
    beginning = beginning.lstrip()
    if NAME not in beginning:
        return None
    # Some templates close their calls properly only when there are several.
    two_calls = samples.calls(ARGUMENTS, ARGUMENTS).split(arguments.written)
    between = two_calls[1] if len(two_calls) == 3 else None
    last = after if between is None else two_calls[2]
    end, ending = _split_end(samples, beginning + (between or ""), last)

    notation = Notation(
        beginning, arguments.style, end, ending=ending, sorts_keys=arguments.sorts_keys
    )
    if between is not None:
        notation = _with_separator(notation, between)
    turn_tags = frames.TAG.findall(samples.answer())
    own_tags = frames.TAG.findall(replace(notation, ending="").text)
    notation = replace(notation, shares_tags_with_turns=not set(own_tags).isdisjoint(turn_tags))
    return FoundCalls(
        notation,
        after_text and after_text.removesuffix(beginning),
        after_thought and after_thought.removesuffix(beginning),
        beginning + arguments.written + end,
    )


def _without_reasoning(text: str) -> str:
    """Return the text after its last tag of reasoning. Templates write empty reasoning too."""
    tags = [tag for tag in frames.TAG.finditer(text) if THINKING_WORD.search(tag[0])]
    return text[tags[-1].end() :] if tags else text


def _split_end(samples: Samples, earlier: str, after: str) -> tuple[str, str]:
    """Return what the model writes after its last arguments, and the tag that comes after that.

    That tag ends the turn, or begins the result. Not every model has it among its end tokens, so
    the calls are taken to end with the last tag that has a partner in their `earlier` text.
    """
    before_end_token = samples.before_end(after)
    if before_end_token is not None:
        after = before_end_token
    tags = [*frames.TAG.findall(earlier), *_TAG_WITH_HOLE.findall(earlier)]
    stems = {_SIDE.sub("", tag) for tag in tags}
    end = ""
    read = ""
    for atom in frames.atoms(after):
        is_tag = frames.TAG.fullmatch(atom)
        if is_tag and _SIDE.sub("", atom) not in stems:
            return (read if read[len(end) :].isspace() else end), atom
        if atom == "[" and not read.endswith(">"):
            break  # this begins the list of results
        read += atom
        if is_tag or atom in ("}", "]", "```"):
            end = read
    is_whole = before_end_token is not None
    return (read if is_whole else end), ""


def _with_separator(notation: Notation, between: str) -> Notation:
    """Divide a notation's head and tail into the parts of each call, and those of all the calls.

    `between` is what the template writes between the arguments of two calls.
    """
    tail = frames.common_start(notation.tail, between)
    tail = frames.without_next_start(tail, tail.lstrip()).rstrip()
    head = frames.common_end(notation.head, between.removeprefix(tail)).lstrip()
    if NAME not in head:
        return notation
    return replace(
        notation,
        head=head,
        tail=tail,
        opening=notation.head.removesuffix(head),
        separator=between.removeprefix(tail).removesuffix(head),
        closing=notation.tail.removeprefix(tail),
    )
