"""How far the adaptation of a history has got, and the places from which a later one can go on.

A history is adapted in stretches, each of which begins with a message of the user's or the
assistant's. No step looks past the end of its stretch, so the cuts do not change the result.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.chat.conversation import Message
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.tool_rounds import RoundAdapter
from warmturn.chat.prompt.adapting.turns import TurnOrder
from warmturn.chat.prompt.sampled_markers import SeenMarkers

_OBJECT_BYTES = 2048
_CUT_ROLES = ("user", "assistant")  # any other message may belong to the round before it


@dataclass
class Progress:
    """Owns the state of every step of the adaptation, after the first `len(sent)` messages."""

    abilities: Abilities
    sent: list[Message]
    noted: set[str]
    has_introduced_tools: bool
    markers: SeenMarkers
    rounds: RoundAdapter
    turns: TurnOrder

    def copy(self, pacer: Pacer) -> "Progress":
        noted = self.noted.copy()
        return Progress(
            self.abilities,
            self.sent.copy(),
            noted,
            self.has_introduced_tools,
            self.markers.copy(pacer),
            self.rounds.copy(noted, pacer),
            self.turns.copy(noted),
        )

    @property
    def nbytes(self) -> int:
        """The size of its own containers, without the messages."""
        steps = self.markers.nbytes + self.rounds.nbytes + self.turns.nbytes
        return _OBJECT_BYTES + sys.getsizeof(self.sent) + steps


def usable(saved: Sequence[Progress], messages: Sequence[Message], same: int) -> list[Progress]:
    """Return the saved states that hold for a history whose first `same` messages are as before."""
    limit = min(same, len(messages) - 1)
    valid = [progress for progress in saved if len(progress.sent) <= limit]
    return [progress for progress in valid if messages[len(progress.sent)].role in _CUT_ROLES]


def cuts(messages: Sequence[Message], start: int) -> list[int]:
    """Return the places after `start` at which to save the state, sparser further from the end."""
    # How a history's start is adapted depends on whether it has a user's message at all.
    users = (index for index, message in enumerate(messages) if message.role == "user")
    start = max(start, next(users, len(messages)))
    places: list[int] = []
    distance = 1
    for index in range(len(messages) - 1, start, -1):
        if len(messages) - index >= distance and messages[index].role in _CUT_ROLES:
            places.append(index)
            distance = 2 * (len(messages) - index)
    return places[::-1]


def thinned(saved: Sequence[Progress], length: int) -> list[Progress]:
    """Keep the earliest state in each doubling of the distance from the end of the history."""
    by_distance: dict[int, Progress] = {}
    for progress in saved:
        by_distance.setdefault((length - len(progress.sent)).bit_length(), progress)
    return list(by_distance.values())
