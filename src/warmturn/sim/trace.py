"""Requests as the simulator replays them, whatever file they came from.

A trace counts in units: blocks of tokens, or single tokens if `serve` recorded it. A unit is a
number that implies all the units before it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from warmturn.errors import ConfigError
from warmturn.recording import Header
from warmturn.request import Hints, Mark, Prompt
from warmturn.spec import Tokens

# Stands for what a block trace leaves out: a prompt's partial last block, and its reply.
FILLER = -1


class Live(NamedTuple):
    """What became of a recorded request."""

    end: float
    cached: int | None  # None if it never ran
    reached: int  # how far its state had come
    kept: bool


@dataclass(slots=True, eq=False)
class Turn:
    time: float
    # Its units, as rows of (first, count) for runs of consecutive numbers.
    runs: Tokens
    length: int  # of the prompt, in units; in a recorded trace the reply follows
    reply: int  # tokens
    stop: str
    salt: str = ""
    marks: tuple[Mark, ...] = ()
    hints: Hints = Hints()  # noqa: RUF009
    live: Live | None = None

    def units(self) -> Tokens:
        firsts, counts = self.runs.T
        units = np.repeat(firsts - (counts.cumsum(dtype=np.int32) - counts), counts)
        units += np.arange(len(units), dtype=np.int32)
        return units

    def prompt(self) -> Prompt:
        """A block trace's prompt ends in a filler, so that its last whole block is reusable."""
        units = self.units()[: self.length]
        if self.live is None:
            units = np.append(units, np.int32(FILLER))
        return Prompt(units, self.marks, self.salt, self.hints)


def runs_of(units: Tokens) -> Tokens:
    edges = np.concatenate(([0], np.flatnonzero(units[1:] - units[:-1] != 1) + 1, [len(units)]))
    return np.array((units[edges[:-1]], edges[1:] - edges[:-1]), np.int32).T


@dataclass(frozen=True)
class Trace:
    name: str
    unit: int  # tokens
    turns: list[Turn]
    server: Header | None = None  # the one that recorded it

    @cached_property
    def total(self) -> int:
        """Units in all prompts."""
        return sum(turn.length for turn in self.turns)

    @cached_property
    def reusable(self) -> int:
        """Units that an earlier request had computed: the hits of a perfect cache."""
        by_salt = defaultdict(list)
        for turn in self.turns:
            by_salt[turn.salt].append(turn)
        reusable = 0
        for turns in by_salt.values():
            seen = np.zeros(max(int(turn.runs.sum(axis=1).max()) for turn in turns), bool)
            for turn in turns:
                units, live = turn.units(), turn.live
                # A prompt's last token is always computed, for its logits.
                reusable += int(np.count_nonzero(seen[units[: turn.length - bool(live)]]))
                seen[units[: live.reached] if live else units] = True
        return reusable


def copied(parts: Sequence[Trace], copies: int) -> list[Trace]:
    """Each part so many times over. The copies share nothing."""
    return [*parts] + [
        replace(part, turns=[replace(turn, salt=f"{turn.salt}/{copy}") for turn in part.turns])
        for copy in range(1, copies)
        for part in parts
    ]


def merge(name: str, parts: Sequence[Trace], spread: float = 0, subagents: bool = True) -> Trace:
    """One trace in order of arrival. The parts start evenly over `spread` seconds, in order."""
    turns = []
    for number, part in enumerate(parts):
        if (part.unit, part.server is None) != (parts[0].unit, parts[0].server is None):
            raise ConfigError(
                f"{parts[0].name} and {part.name} cannot be replayed together: their blocks are "
                f"of {parts[0].unit} and {part.unit} tokens, or only one is a recording"
            )
        start = spread * number / len(parts)
        for turn in part.turns:
            if subagents or not turn.hints.subagent:
                live = turn.live and turn.live._replace(end=start + turn.live.end)
                turns.append(replace(turn, time=start + turn.time, live=live))
    if not turns:
        raise ConfigError(f"{name} has no requests to replay")
    turns.sort(key=lambda turn: turn.time)
    return Trace(name, parts[0].unit, turns, parts[-1].server)
