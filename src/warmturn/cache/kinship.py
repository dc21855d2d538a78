"""Tells from content how a prompt is related to the last one that went the same way."""

from collections import OrderedDict
from enum import Enum, auto

from warmturn.cache.config import CacheConfig
from warmturn.cache.nodes import Visit
from warmturn.spec import Tokens

_PROBES, _PROBE_TOKENS, _ENOUGH = 6, 12, 2
_NAMED_SESSIONS = 16384


class Kinship(Enum):
    CONTINUES = auto()  # it goes on from that one's end
    EDITS = auto()  # it is that history, changed at some point
    STRANGER = auto()  # at most it shares a head, such as a system prompt


class NamedSessions:
    """The latest visit of each session that a client has named."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[bytes, str], Visit] = OrderedDict()

    def succeed(self, visit: Visit) -> Visit | None:
        """Make `visit` its session's latest, and return the one that was."""
        if not visit.hints.session:
            return None
        name = (visit.node.root, visit.hints.session)
        last, self._latest[name] = self._latest.pop(name, None), visit
        if len(self._latest) > _NAMED_SESSIONS:
            self._latest.popitem(last=False)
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
    for number in range(_PROBES):
        at = matched + (previous.length - matched) * (2 * number + 1) // (2 * _PROBES)
        node = previous.node.holder(at + 1)
        probe = node.tokens[at - node.start :][:_PROBE_TOKENS]
        found += len(probe) == _PROBE_TOKENS and probe.tobytes() in rest
    return found >= _ENOUGH
