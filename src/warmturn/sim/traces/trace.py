"""Requests as the simulator replays them, whatever file they came from.

A trace counts in units: blocks of tokens, or single tokens if `serve` recorded it. A unit is a
number that implies all the units before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn.core.request import Hints, Mark, Prompt
from warmturn.core.spec import Tokens
from warmturn.errors import ConfigError
from warmturn.telemetry.trace_format import LATEST, Header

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
        return _numbers(*self.runs.T)

    def head(self, length: int) -> Tokens:
        """The runs of its first `length` units. Those past that have a count of 0."""
        firsts, counts = self.runs.T
        before = counts.cumsum() - counts
        return np.array((firsts, np.minimum(counts, np.maximum(length - before, 0))), np.int32).T

    def prompt(self) -> Prompt:
        """A block trace's prompt ends in a filler, so that its last whole block is reusable."""
        units = self.units()[: self.length]
        if self.live is None:
            units = np.append(units, np.int32(FILLER))
        return Prompt(units, self.marks, self.salt, self.hints)


def runs_of(units: Tokens) -> Tokens:
    edges = np.concatenate(([0], np.flatnonzero(units[1:] - units[:-1] != 1) + 1, [len(units)]))
    return np.array((units[edges[:-1]], edges[1:] - edges[:-1]), np.int32).T


def _numbers(firsts: Tokens, counts: Tokens) -> Tokens:
    """The numbers of these runs, one run after another."""
    numbers = np.repeat(firsts - (counts.cumsum(dtype=np.int32) - counts), counts)
    numbers += np.arange(len(numbers), dtype=np.int32)
    return numbers


class Segments:
    """Units, cut wherever one of some runs begins or ends.

    Each of those runs has all of a segment or none of it. So a table with a row for each segment
    serves as one with a row for each unit, and its size follows the trace's text and not the
    numbers in it.
    """

    def __init__(self, runs: Iterable[Tokens]) -> None:
        firsts, counts = np.concatenate(list(runs)).T
        self._edges = np.union1d(firsts, firsts + counts)
        self.sizes: NDArray[np.int64] = np.diff(self._edges).astype(np.int64)

    def of(self, runs: Tokens) -> Tokens:
        """The segments that make up some of those runs, in order."""
        firsts, counts = runs.T
        starts = self._edges.searchsorted(firsts).astype(np.int32)
        ends = self._edges.searchsorted(firsts + counts).astype(np.int32)
        return _numbers(starts, ends - starts)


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
            # A recorded prompt's last token is always computed, for its logits.
            wanted = [turn.head(turn.length - 1) if turn.live else turn.runs for turn in turns]
            computed = [turn.head(turn.live.reached) if turn.live else turn.runs for turn in turns]
            segments = Segments(wanted + computed)
            seen = np.zeros_like(segments.sizes)  # units of each segment: none or all
            for wants, computes in zip(wanted, computed, strict=True):
                reusable += int(seen[segments.of(wants)].sum())
                new = segments.of(computes)
                seen[new] = segments.sizes[new]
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
    if spread > LATEST:
        raise ConfigError(f"--spread must be at most {LATEST:,.0f} seconds")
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
