"""Says why a prompt parts from an earlier one of the same history.

Tokens alone cannot tell: a template may render the same messages differently once more follow.
"""

from typing import NamedTuple

import numpy as np

from warmturn.cache.index.nodes import Visit
from warmturn.core.transcript import Culprit, Transcript

_HEADER = 16  # tokens between one message's content and the next one's, at most


class Verdict(NamedTuple):
    goes_on: bool  # the client has sent all of the earlier prompt again, as it was
    # From the parting up to here, the new prompt stands in for tokens that were computed before.
    replaces: int = 0
    culprit: Culprit | None = None  # None if only the place is known
    forgotten: int = 0  # up to here it was computed before, though the tree no longer knows it


def computed_length(visit: Visit) -> int:
    """Of its prompt and reply. A reply's last token is never computed."""
    return min(visit.node.end, visit.length + max(0, visit.reply - 1))


def blame_tokens(earlier: Visit, parted: int, length: int) -> Verdict:
    """For a prompt of `length` tokens whose messages are unknown."""
    # Text that is appended can merge with the token before it.
    appended = parted >= earlier.length - 1 and length > earlier.length
    if appended or parted >= earlier.length:
        return Verdict(goes_on=True)
    if earlier.node.removed:
        return Verdict(goes_on=False)  # the two may agree for longer than the tree remembers
    return Verdict(False, min(earlier.length, earlier.node.end))


def blame_messages(earlier: Visit, parted: int, length: int, new: Transcript) -> Verdict:
    old = earlier.transcript
    if old is None:
        return _blame_by_place(earlier, parted, length, new)
    culprit = _changed_by_client(old, new, parted)
    goes_on = culprit is None and len(new) >= len(old) and not _differing(old, new, parted)
    if culprit is None:
        culprit = _changed_otherwise(earlier, old, new, parted)
    if culprit is None:
        return Verdict(goes_on)

    # Later messages than the earlier prompt's and its reply are new, whatever came before them.
    seen = np.isin(new.messages["digest"], old.messages["digest"])
    seen |= np.isin(new.messages["words"], np.array([r.words for r in old.replies], np.uint64))
    if isinstance(culprit, int):
        seen[culprit] = True
    echoed = len(new) > len(old) and bool(new.messages["from_assistant"][len(old)])
    if echoed:
        seen[len(old)] = True
    first_new = int(np.flatnonzero(seen).max(initial=-1)) + 1
    new_from = new.start(first_new) if first_new < len(new) else length
    before = computed_length(earlier) if echoed else min(earlier.length, earlier.node.end)
    if culprit == "template" and earlier.node.removed:
        # They only seem to part, where the tree has forgotten the earlier one's tokens.
        changed_from = [new.start(index) for index in _differing(old, new, parted)]
        return Verdict(goes_on, forgotten=min(new_from, before, *changed_from))
    if earlier.foreseen and goes_on:
        before = earlier.foreseen  # idle prefill has worked out how the history is rendered now
    return Verdict(goes_on, min(new_from, before), culprit)


def _differing(old: Transcript, new: Transcript, parted: int) -> list[int]:
    """The messages that the client has changed, but for those that were rendered alike anyway."""
    count = min(len(old), len(new))
    theirs, ours = old.messages[:count], new.messages[:count]
    differs = theirs["digest"] != ours["digest"]
    differs |= ours["shows_reasoning"] & (theirs["reasoning"] != ours["reasoning"])
    differs &= ours["end"] + _HEADER >= parted
    indices: list[int] = np.flatnonzero(differs).tolist()
    return indices


def _changed_by_client(old: Transcript, new: Transcript, parted: int) -> Culprit | None:
    """What the client has changed of the earlier prompt, at the place where the two part."""
    differing = _differing(old, new, parted)
    if differing and new.start(differing[0]) <= parted + 1:
        return differing[0]
    if old.tools != new.tools:
        return "tools"
    if differing and new.start(differing[0]) <= parted + _HEADER:
        return differing[0]
    return None


def _changed_otherwise(
    earlier: Visit, old: Transcript, new: Transcript, parted: int
) -> Culprit | None:
    """The messages agree up to the parting. That leaves the template, and the reply's echo."""
    index = len(old)  # where the reply comes back
    if parted < new.end(min(index, len(new)) - 1):
        return "template"
    if index >= len(new) or not new.messages["from_assistant"][index]:
        return None  # a retry or a rewind: only the request for a reply is rendered anew
    echo = new.messages[index]
    replies = [reply for reply in old.replies if reply.words == echo["words"]]
    reasoning_changed = all(reply.reasoning != echo["reasoning"] for reply in replies)
    if replies and reasoning_changed and echo["shows_reasoning"]:
        return index
    if replies:
        return "template"
    if parted < earlier.length and _at_head(new, index, parted):
        return "template"  # it asked for the reply in other words than it now renders before one
    # A client that hung up has a part of the reply, and nobody knows which.
    return index if old.replies else None


def _at_head(new: Transcript, index: int, parted: int) -> bool:
    """Whether the parting lies in an assistant's message before anything that it says."""
    return parted <= min(new.text_start(index), new.start(index) + _HEADER)


def _blame_by_place(earlier: Visit, parted: int, length: int, new: Transcript) -> Verdict:
    """After a restart, the earlier prompt and its reply are known only as tokens."""
    before = computed_length(earlier)
    if parted >= before or earlier.node.removed:
        return Verdict(goes_on=parted >= before)
    if parted > new.end(len(new) - 1):
        return Verdict(goes_on=False)
    answers = new.answers()
    replaces = min(before, length)
    for index in answers:
        if new.start(index) < parted <= new.end(index):
            rewritten = new.rewrites_replies and not new.messages["shows_reasoning"][index]
            if rewritten and _at_head(new, index, parted):
                return Verdict(True, min(replaces, new.end(answers[-1])), "template")
            if index == answers[-1]:
                return Verdict(goes_on=True)  # the client and the tokenizer are equally likely
    return Verdict(False, replaces)
