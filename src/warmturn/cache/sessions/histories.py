"""Finds the history that a prompt belongs to, which is what its miss is explained against.

Sharing a system prompt, tools or a template's own words does not make two prompts one history.
"""

from itertools import count, cycle, islice
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Visit
from warmturn.cache.sessions.divergence import (
    Verdict,
    blame_messages,
    blame_tokens,
    computed_length,
)
from warmturn.cache.sessions.turns import PROBE_TOKENS, PROBES, Kinship, kinship
from warmturn.core.spec import Tokens
from warmturn.core.transcript import Transcript

_TRIES_KEPT = 128
_LATEST_TRIED = 2  # an earlier prompt ended where this one does, or a turn before


class Relation(NamedTuple):
    """How a prompt stands to an earlier request of the same history."""

    earlier: Visit
    parted: int  # how many tokens they share
    verdict: Verdict


class Lineages:
    """Owns the numbers of histories, and an index of them by their first and last messages."""

    def __init__(self, config: CacheConfig) -> None:
        self._config = config
        self._numbers = count(1)
        # The tree cannot find a history whose head has changed or been cut off. An entry lasts as
        # long as the tree or a session's name keeps its visit.
        self._by_message: WeakValueDictionary[tuple[bytes, int], Visit] = WeakValueDictionary()

    def relate(
        self, visit: Visit, tokens: Tokens, previous: Visit | None, matched: int, last: Visit | None
    ) -> list[Relation]:
        """The earlier requests of the visit's history that can be found, the closest first.

        `previous` is the latest that shares `matched` tokens, and `last` had its session id.
        """
        shared: dict[Visit, int] = {}
        path = None
        alike = [self._by_message.get(key) for key in _message_keys(visit, _LATEST_TRIED)]
        # Idle prefill speaks for the request whose next prompt it foresees.
        nearest = previous and (previous.ahead_of or previous)
        for earlier in (last, nearest, *alike):
            if earlier and earlier is nearest:
                shared[earlier] = matched
            elif earlier:
                path = path or set(visit.node.path())
                # Later turns may have grown its node.
                own = computed_length(earlier)
                shared[earlier] = min(matched, own, _shared_length(earlier.node, path))
        relations = []
        for earlier, parted in shared.items():
            if visit.transcript:
                verdict = blame_messages(earlier, parted, visit.length, visit.transcript)
            else:
                verdict = blame_tokens(earlier, parted, visit.length)
            relation = Relation(earlier, parted, verdict)
            if self._is_one_history(relation, visit, tokens):
                relations.append(relation)
        relations.sort(key=_closeness, reverse=True)
        return relations

    def enter(self, visit: Visit, closest: Relation | None, remember: bool) -> None:
        visit.history_id = closest.earlier.history_id if closest else 0
        visit.history_id = visit.history_id or next(self._numbers)
        if remember:
            self._by_message.update(dict.fromkeys(_message_keys(visit, 1), visit))
        if closest and closest.verdict.goes_on:
            old, new = closest.earlier.transcript, visit.transcript
            if old and new and old is not new and len(old) == len(new):
                # This is a retry, and the client may go on from the reply to any of its tries.
                new.replies.extend(old.replies[-_TRIES_KEPT:])

    def _is_one_history(self, relation: Relation, visit: Visit, tokens: Tokens) -> bool:
        earlier, parted, verdict = relation
        if are_named_apart(earlier, visit):
            return verdict.goes_on
        # Sub-agents may share their parent's id, and each has a history of its own.
        same_name = bool(visit.hints.session and earlier.hints.session) and not visit.hints.subagent
        if visit.transcript:
            return self._shares_conversation(relation, visit.transcript, tokens, same_name)
        if same_name and parted >= self._config.near:
            return True
        return kinship(earlier, parted, tokens, self._config) is not Kinship.STRANGER

    def _shares_conversation(
        self, relation: Relation, new: Transcript, tokens: Tokens, same_name: bool
    ) -> bool:
        earlier, parted, verdict = relation
        if verdict.goes_on:
            return True
        # The task is what the client said before the first reply.
        first_answer = next((index for index in new.answers() if index > new.opening), len(new))
        task_start, task_end = new.start(new.opening), new.end(first_answer - 1)
        if same_name and parted >= task_start - 1:
            return True
        if parted > task_end:
            return True
        # After a restart, two sessions' ids are unknown, and their tasks may well begin alike.
        if old := earlier.transcript:
            if parted - task_start >= max(self._config.near, task_end - parted):
                return True
            if _repeats_an_exchange(old, new):
                return True
            same_task = old.messages["digest"][old.opening] == new.messages["digest"][new.opening]
            if same_task and (same_name or 2 * parted >= earlier.length):
                return True
            if same_task and _has_its_system_prompt(relation, old, new, tokens):
                return True
        return _contents_recur(relation, new.messages[new.opening :], tokens)


def are_named_apart(one: Visit, other: Visit) -> bool:
    names = one.hints.session, other.hints.session
    return all(names) and names[0] != names[1]


def served_elsewhere(visit: Visit, closest: Relation | None) -> int:
    """How much of a prompt another server may have computed, as far as can be told from here."""
    answers = visit.transcript.answers() if visit.transcript else []
    if not (visit.transcript and answers):
        return 0 if closest else visit.length - 1
    if closest and visit.transcript.start(answers[-1]) < computed_length(closest.earlier):
        return 0  # its last turn was here
    return visit.transcript.end(answers[-1])


def _closeness(relation: Relation) -> tuple[int, bool, float]:
    verdict = relation.verdict
    unchanged = verdict.goes_on and not isinstance(verdict.culprit, int)
    return relation.parted, unchanged, relation.earlier.time


def _message_keys(visit: Visit, latest: int) -> list[tuple[bytes, int]]:
    """Of the prompt's first message, and of the last one before each of its latest replies."""
    transcript = visit.transcript
    if not transcript:
        return []
    asked = [*(index - 1 for index in transcript.answers() if index), len(transcript) - 1]
    digests = transcript.messages["digest"][[transcript.opening, *asked[-latest:]]]
    return [(visit.node.root, digest) for digest in digests.tolist()]


def _shared_length(node: Node, path: set[Node]) -> int:
    while node.parent is not None and node not in path:
        node = node.parent
    return node.end


def _repeats_an_exchange(old: Transcript, new: Transcript) -> bool:
    """Whether both have the same reply to the same message. A reply alone may be a mere "Done"."""
    seen = np.isin(new.messages["digest"], old.messages["digest"])
    answered = np.isin(new.messages["words"], np.array([r.words for r in old.replies], np.uint64))
    repeated = (seen | answered) & new.messages["from_assistant"]
    return bool((seen[new.opening : -1] & repeated[new.opening + 1 :]).any())


def _has_its_system_prompt(
    relation: Relation, old: Transcript, new: Transcript, tokens: Tokens
) -> bool:
    """The same one, or much of it."""
    theirs, ours = old.messages[: old.opening], new.messages[: new.opening]
    same = np.array_equal(theirs["digest"], ours["digest"])
    return same or _contents_recur(relation, ours, tokens)


def _contents_recur(relation: Relation, rows: NDArray[np.void], tokens: Tokens) -> bool:
    """Whether what the client says in these messages, after the parting, was said before."""
    earlier, parted, _ = relation
    rows = rows[~rows["from_assistant"]]
    rows = rows[rows["end"] - np.maximum(rows["start"], parted) >= PROBE_TOKENS]
    # Messages that lie past the earlier prompt's end are probably new.
    count = max(1, int(np.count_nonzero(rows["start"] < earlier.length)))
    spans = [(max(int(row["start"]), parted), int(row["end"])) for row in rows[:count][:PROBES]]
    after = [
        node.tokens[max(0, parted - node.start) :].tobytes()
        for node in earlier.node.path()
        if node.end > parted and not node.removed
    ]
    rest, found = b"".join(after), 0
    for number, (start, end) in enumerate(islice(cycle(spans), PROBES)):
        at = start + (end - PROBE_TOKENS - start) * (2 * number + 1) // (2 * PROBES)
        found += tokens[at : at + PROBE_TOKENS].tobytes() in rest
    return 2 * found >= PROBES
