"""Sources of drafts. Each also says how likely its drafts are, so that few are wasted."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol

import numpy as np

from warmturn.cache import Lease
from warmturn.core.spec import Tokens
from warmturn.core.step import Span
from warmturn.ops.memory import Memory
from warmturn.runner.speculation.paired import Paired

_SHORTEST, _LONGEST = 2, 16  # tokens of a matching n-gram
_CANDIDATES = 256  # of the latest places where the last two tokens stood


class Drafter(Protocol):
    # Whether `propose` advances recurrent state, which must then be put back.
    disturbs_state: bool

    def chances(self, lease: Lease, most: int) -> list[float]:
        """For each of up to `most` drafts, the chance that it and those before it are accepted."""

    def propose(self, asked: Sequence[tuple[Lease, Span, int]], memory: Memory) -> list[list[int]]:
        """That many tokens to follow each one-token span, whose tables have room for them."""

    def learn(self, lease: Lease, drafted: int, produced: Tokens) -> None:
        """A step that `chances` was asked about has verified this many, and produced these."""

    def forget(self, lease: Lease) -> None: ...


class Odds:
    """A chance, from recent trials."""

    def __init__(self, prior: float, memory: float) -> None:
        self._hits, self._trials, self._memory = 2 * prior, 2.0, memory
        self.chance = prior

    def observe(self, hit: float, weight: float = 1.0) -> None:
        self._hits = self._hits * self._memory + hit * weight
        self._trials = self._trials * self._memory + weight
        self.chance = self._hits / self._trials


class NgramDrafter:
    """Proposes what followed the sequence's last tokens the last time that they stood together.

    A guess is scored against the real tokens even if it was not verified, so learning is free.
    """

    disturbs_state = False

    def __init__(self) -> None:
        # By the length of the match: the chance that it goes on for one more token.
        self._odds = [Odds(length / (length + 4), 0.98) for length in range(_LONGEST + 1)]
        self._guesses: dict[Lease, tuple[int, list[int]]] = {}

    def chances(self, lease: Lease, most: int) -> list[float]:
        length, guess = self._guesses[lease] = look_up(lease.tokens, max(1, most))
        odds = (self._odds[min(length + ahead, _LONGEST)] for ahead in range(len(guess[:most])))
        return list(accumulate((each.chance for each in odds), mul))

    def propose(self, asked: Sequence[tuple[Lease, Span, int]], memory: Memory) -> list[list[int]]:
        return [self._guesses[lease][1][:count] for lease, _, count in asked]

    def learn(self, lease: Lease, drafted: int, produced: Tokens) -> None:
        length, guess = self._guesses.pop(lease)
        for ahead, (guessed, real) in enumerate(zip(guess, produced.tolist(), strict=False)):
            self._odds[min(length + ahead, _LONGEST)].observe(guessed == real)

    def forget(self, lease: Lease) -> None:
        self._guesses.pop(lease, None)


def look_up(tokens: Tokens, count: int) -> tuple[int, list[int]]:
    """The length of the longest earlier match of the sequence's end, and what followed it."""
    if len(tokens) <= _SHORTEST:
        return 0, []
    ends = np.flatnonzero(tokens[1:-1] == tokens[-1]) + 1
    ends = ends[tokens[ends - 1] == tokens[-2]][-_CANDIDATES:]
    if not len(ends):
        return 0, []
    back = np.arange(min(_LONGEST, len(tokens) - 1))
    places = ends[:, None] - back
    same = (tokens[places] == tokens[-1 - back]) & (places >= 0)
    lengths = same.cumprod(1).sum(1)
    best = len(ends) - 1 - int(lengths[::-1].argmax())
    # A match near the end is a loop: go round it again.
    return int(lengths[best]), np.resize(tokens[ends[best] + 1 :][:count], count).tolist()


class ModelDrafter:
    """A draft model or a prediction head. Acceptance is learned for each request."""

    _PRIOR = 0.7
    _DOUBT = 0.02  # the weight of the prior in each step without drafts, so that it tries again

    def __init__(self, model: Paired) -> None:
        self._model, self.disturbs_state = model, model.helper.disturbs_state
        self._odds: dict[Lease, Odds] = {}

    def chances(self, lease: Lease, most: int) -> list[float]:
        chance = self._odds.setdefault(lease, Odds(self._PRIOR, 0.95)).chance
        return [chance**count for count in range(1, most + 1)]

    def propose(self, asked: Sequence[tuple[Lease, Span, int]], memory: Memory) -> list[list[int]]:
        return self._model.draft([(span, count) for _, span, count in asked], memory)

    def learn(self, lease: Lease, drafted: int, produced: Tokens) -> None:
        odds = self._odds[lease]
        for index in range(min(drafted, len(produced))):
            odds.observe(index < len(produced) - 1)
        if not drafted:
            odds.observe(self._PRIOR, self._DOUBT)

    def forget(self, lease: Lease) -> None:
        self._odds.pop(lease, None)
