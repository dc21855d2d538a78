"""Tells from content how a prompt is related to the last one that went the same way."""

from collections import OrderedDict
from enum import Enum, auto

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Visit
from warmturn.core.spec import Tokens

# To tell whether text recurs, this many pieces of it are looked for, each of this many tokens.
PROBES = 6
PROBE_TOKENS = 12
_ENOUGH = 2
_NAMED_SESSIONS = 16384
_MESSAGES_PER_SESSION = 128  # a longer history counts as several sessions


class Kinship(Enum):
    CONTINUES = auto()  # it goes on from that one's end
    EDITS = auto()  # it is that history, changed at some point
    STRANGER = auto()  # at most it shares a head, such as a system prompt


class NamedSessions:
    """The latest visit of each session that a client has named."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[bytes, str], tuple[Visit, int]] = OrderedDict()
        self._room = _NAMED_SESSIONS

    def latest(self, visit: Visit) -> Visit | None:
        """The visit before this one under its session's name."""
        entry = self._latest.get((visit.node.root, visit.hints.session))
        return entry[0] if entry else None

    def succeed(self, visit: Visit) -> Visit | None:
        """Make `visit` its session's latest, and return the one that was."""
        if not visit.hints.session:
            return None
        name = (visit.node.root, visit.hints.session)
        last, freed = self._latest.pop(name, (None, 0))
        cost = 1 + len(visit.transcript or ()) // _MESSAGES_PER_SESSION
        self._latest[name] = visit, cost
        self._room += freed - cost
        while self._room < 0:
            _, (_, freed) = self._latest.popitem(last=False)
            self._room += freed
        return last


def kinship(previous: Visit, matched: int, tokens: Tokens, config: CacheConfig) -> Kinship:
    if previous.length - matched <= min(config.slack, previous.length // 4) and not (
        _at_opening(previous, matched, config)
    ):
        return Kinship.CONTINUES
    if recurs(previous, matched, tokens):
        return Kinship.EDITS
    if 2 * matched < previous.length or _at_opening(previous, matched, config):
        return Kinship.STRANGER
    return Kinship.EDITS


def _at_opening(previous: Visit, matched: int, config: CacheConfig) -> bool:
    """Whether the prompts part at an anchor with more of the earlier prompt to come after it."""
    near = config.near
    return any(0 <= matched - at < near < previous.length - matched for at in previous.anchors)


def recurs(previous: Visit, matched: int, tokens: Tokens) -> bool:
    """Whether pieces of the earlier prompt from after the parting turn up again in this one."""
    rest, found = tokens[matched:].tobytes(), 0
    for number in range(PROBES):
        at = matched + (previous.length - matched) * (2 * number + 1) // (2 * PROBES)
        node = previous.node.holder(at + 1)
        probe = node.tokens[at - node.start :][:PROBE_TOKENS]
        found += len(probe) == PROBE_TOKENS and probe.tobytes() in rest
    return found >= _ENOUGH
