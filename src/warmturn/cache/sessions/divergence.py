"""Says why a prompt diverges from an earlier one of the same history.

Tokens alone cannot tell, since a template may render the same messages differently once more
messages follow. So where there are transcripts, their messages are compared.
"""

from typing import NamedTuple

import numpy as np

from warmturn.cache.index.nodes import Visit
from warmturn.core.transcript import Culprit, Transcript

_HEADER = 16  # the most tokens between one message's content and the next one's


class Divergence(NamedTuple):
    resent: bool  # the client has sent all of the earlier prompt again, unchanged
    # From the divergence up to here, the new tokens replace ones that were computed before.
    changed_end: int = 0
    culprit: Culprit | None = None  # None if only the place of the change is known
    # The prompt was computed before up to here, though the tree has forgotten those tokens.
    forgotten_end: int = 0


def computed_length(visit: Visit) -> int:
    """Return how much of its prompt and reply was computed. A reply's last token never is."""
    return min(visit.node.end, visit.prompt_length + max(0, visit.reply_length - 1))


def compare_tokens(earlier: Visit, shared: int, length: int) -> Divergence:
    """Compare a raw prompt of `length` tokens with an earlier one that has `shared` in common."""
    # Text that is appended to a prompt can merge with its last token.
    appended = shared >= earlier.prompt_length - 1 and length > earlier.prompt_length
    if appended or shared >= earlier.prompt_length:
        return Divergence(resent=True)
    if earlier.node.removed:
        return Divergence(resent=False)  # the two may agree for longer than the tree remembers
    return Divergence(resent=False, changed_end=min(earlier.prompt_length, earlier.node.end))


def compare_messages(earlier: Visit, shared: int, length: int, new: Transcript) -> Divergence:
    """Like `compare_tokens`, for a prompt that renders the messages of `new`."""
    old = earlier.transcript
    if old is None:
        return _compare_after_restart(earlier, shared, length, new)
    edited = _edited_messages(old, new, shared)
    culprit = _client_change(old, new, shared, edited)
    resent = culprit is None and len(new) >= len(old) and not edited
    if culprit is None:
        culprit = _template_or_reply_change(earlier, old, new, shared)
    if culprit is None:
        return Divergence(resent)

    # Messages after the earlier prompt's and its reply are new, whatever has changed before them.
    seen = np.isin(new.messages["digest"], old.messages["digest"])
    seen |= np.isin(new.messages["words"], old.reply_digests())
    if isinstance(culprit, int):
        seen[culprit] = True
    includes_reply = len(new) > len(old) and bool(new.messages["from_assistant"][len(old)])
    if includes_reply:
        seen[len(old)] = True
    first_new = int(np.flatnonzero(seen).max(initial=-1)) + 1
    new_from = new.start(first_new) if first_new < len(new) else length

    if includes_reply:
        old_end = computed_length(earlier)
    else:
        old_end = min(earlier.prompt_length, earlier.node.end)
    if culprit == "template" and earlier.node.removed:
        # The prompts only seem to diverge, because the tree has forgotten the earlier one's tokens.
        edit_starts = [new.start(index) for index in edited]
        return Divergence(resent, forgotten_end=min(new_from, old_end, *edit_starts))
    if resent and earlier.idle_prefill_length is not None:
        old_end = earlier.idle_prefill_length  # the history's length as the template renders it now
    return Divergence(resent, min(new_from, old_end), culprit)


def _edited_messages(old: Transcript, new: Transcript, shared: int) -> list[int]:
    """Return the messages that the client has changed, except those that render the same."""
    count = min(len(old), len(new))
    before = old.messages[:count]
    after = new.messages[:count]
    differs = before["digest"] != after["digest"]
    differs |= after["shows_reasoning"] & (before["reasoning"] != after["reasoning"])
    differs &= after["end"] + _HEADER >= shared
    indices: list[int] = np.flatnonzero(differs).tolist()
    return indices


def _client_change(
    old: Transcript, new: Transcript, shared: int, edited: list[int]
) -> Culprit | None:
    """Return what the client has changed at the place where the prompts diverge, if anything."""
    if edited and new.start(edited[0]) <= shared + 1:
        return edited[0]
    if old.tools != new.tools:
        return "tool order" if old.tool_set == new.tool_set else "tools"
    if edited and new.start(edited[0]) <= shared + _HEADER:
        return edited[0]
    return None


def _template_or_reply_change(
    earlier: Visit, old: Transcript, new: Transcript, shared: int
) -> Culprit | None:
    """Find the culprit when the messages agree up to the divergence.

    It is then the template, or the earlier reply as the client has sent it back.
    """
    reply_index = len(old)
    if shared < new.end(min(reply_index, len(new)) - 1):
        return "template"
    if reply_index >= len(new) or not new.messages["from_assistant"][reply_index]:
        return None  # a retry or a rewind, in which only the generation prompt is rendered anew
    sent_back = new.messages[reply_index]
    same_words = [reply for reply in old.replies if reply.words == sent_back["words"]]
    if same_words:
        reasoning_changed = all(reply.reasoning != sent_back["reasoning"] for reply in same_words)
        if reasoning_changed and sent_back["shows_reasoning"]:
            return reply_index
        return "template"
    if shared < earlier.prompt_length and _is_in_header(new, reply_index, shared):
        return "template"  # the generation prompt differs from the header of a past reply
    if not old.replies:
        return None  # the client hung up, so nobody knows how much of the reply it has
    return reply_index


def _is_in_header(new: Transcript, index: int, position: int) -> bool:
    """Whether a position in an assistant's message lies before anything that it says."""
    return position <= min(new.text_start(index), new.start(index) + _HEADER)


def _compare_after_restart(earlier: Visit, shared: int, length: int, new: Transcript) -> Divergence:
    """Judge by the place of the divergence, as the earlier request is known only by its tokens."""
    old_end = computed_length(earlier)
    if shared >= old_end:
        return Divergence(resent=True)
    if earlier.node.removed or shared > new.end(len(new) - 1):
        return Divergence(resent=False)
    answers = new.answers()
    changed_end = min(old_end, length)
    for index in answers:
        if new.start(index) < shared <= new.end(index):
            rewritten = new.rewrites_replies and not new.messages["shows_reasoning"][index]
            if rewritten and _is_in_header(new, index, shared):
                return Divergence(True, min(changed_end, new.end(answers[-1])), "template")
            if index == answers[-1]:
                # The client may have edited the reply, or it may only be tokenised differently.
                return Divergence(resent=True)
    return Divergence(resent=False, changed_end=changed_end)
