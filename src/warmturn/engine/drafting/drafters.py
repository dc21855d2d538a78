"""Sources of drafts. Each also says how likely its drafts are, so that few are wasted."""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol

import numpy as np

from warmturn.core.spec import Tokens
from warmturn.core.step import DraftRoom
from warmturn.engine.runner_client import RunnerClient
from warmturn.scheduler import Sequence

# An n-gram match is from this many tokens long to this many.
_SHORTEST_MATCH = 2
_LONGEST_MATCH = 16
_CANDIDATES = 256  # only the latest occurrences of the last two tokens are compared further back


class Drafter(Protocol):
    least_room: int  # the positions that it needs after a decode, however few its drafts

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """For each of up to `most` drafts, the chance that it and those before it are accepted."""

    def propose(self, rooms: Mapping[Sequence, DraftRoom]) -> list[list[int]]:
        """Return at least one draft for each sequence, and no more than it has room for."""

    def learn(self, sequence: Sequence, drafted: int, produced: Tokens) -> None:
        """The step after `chances` has verified `drafted` drafts, and has produced these tokens."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


class AcceptanceRate:
    """The chance that a draft is accepted, as a running mean of recent trials."""

    def __init__(self, prior: float, decay: float) -> None:
        # The prior counts as two trials.
        self._accepted = 2 * prior
        self._trials = 2.0
        self._decay = decay
        self.chance = prior

    def observe(self, accepted: float, weight: float = 1.0) -> None:
        self._accepted = self._accepted * self._decay + accepted * weight
        self._trials = self._trials * self._decay + weight
        self.chance = self._accepted / self._trials


class Guess(NamedTuple):
    match_length: int
    tokens: list[int]  # what followed the match


class NgramDrafter:
    """Drafts what followed the sequence's last tokens when they last occurred in it.

    It owns the acceptance rates, and each sequence's latest guess. A guess is checked against the
    real tokens even if it was not drafted, so learning costs nothing.
    """

    least_room = 0

    def __init__(self) -> None:
        # By the length of a match: the chance that it goes on for one more token.
        self._rates = [
            AcceptanceRate(length / (length + 4), decay=0.98)
            for length in range(_LONGEST_MATCH + 1)
        ]
        self._guesses: dict[Sequence, Guess] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        guess = look_up(sequence.model_tokens(0, sequence.length), max(1, most))
        self._guesses[sequence] = guess
        count = min(most, len(guess.tokens))
        each = (self._rate(guess, ahead).chance for ahead in range(count))
        return list(accumulate(each, mul))

    def propose(self, rooms: Mapping[Sequence, DraftRoom]) -> list[list[int]]:
        return [self._guesses[sequence].tokens[: room.drafts] for sequence, room in rooms.items()]

    def learn(self, sequence: Sequence, drafted: int, produced: Tokens) -> None:
        guess = self._guesses.pop(sequence)
        for ahead, (guessed, real) in enumerate(zip(guess.tokens, produced.tolist(), strict=False)):
            self._rate(guess, ahead).observe(1.0 if guessed == real else 0.0)

    def forget(self, sequence: Sequence) -> None:
        self._guesses.pop(sequence, None)

    def _rate(self, guess: Guess, ahead: int) -> AcceptanceRate:
        return self._rates[min(guess.match_length + ahead, _LONGEST_MATCH)]


def look_up(tokens: Tokens, count: int) -> Guess:
    """Find the longest earlier match of the end of `tokens`, and the `count` tokens after it."""
    if len(tokens) <= _SHORTEST_MATCH:
        return Guess(0, [])
    ends = np.flatnonzero(tokens[1:-1] == tokens[-1]) + 1
    ends = ends[tokens[ends - 1] == tokens[-2]][-_CANDIDATES:]
    if not len(ends):
        return Guess(0, [])
    back = np.arange(min(_LONGEST_MATCH, len(tokens) - 1))
    positions = ends[:, None] - back
    same = (tokens[positions] == tokens[-1 - back]) & (positions >= 0)
    lengths = same.cumprod(1).sum(1)
    best = len(ends) - 1 - int(lengths[::-1].argmax())  # of equally long matches, the latest
    following = tokens[ends[best] + 1 :][:count]
    # If too few tokens follow the match, the text is in a loop, so `resize` repeats them.
    return Guess(int(lengths[best]), np.resize(following, count).tolist())


class NetworkDrafter:
    """Asks the runner's draft model or prediction head. It owns each sequence's acceptance rate."""

    least_room = 0
    _PRIOR = 0.7
    # A step without drafts moves the rate back towards the prior by this weight. Otherwise a
    # sequence that had stopped drafting would never try again.
    _RECOVERY = 0.02

    def __init__(self, runner: RunnerClient) -> None:
        self._runner = runner
        self._rates: dict[Sequence, AcceptanceRate] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        rate = self._rates.setdefault(sequence, AcceptanceRate(self._PRIOR, decay=0.95))
        return [rate.chance**count for count in range(1, most + 1)]

    def propose(self, rooms: Mapping[Sequence, DraftRoom]) -> list[list[int]]:
        return self._runner.execute(draft_requests=list(rooms.values())).drafts

    def learn(self, sequence: Sequence, drafted: int, produced: Tokens) -> None:
        rate = self._rates[sequence]
        accepted = len(produced) - 1
        for index in range(min(drafted, len(produced))):
            rate.observe(1.0 if index < accepted else 0.0)
        if not drafted:
            rate.observe(self._PRIOR, self._RECOVERY)

    def forget(self, sequence: Sequence) -> None:
        self._rates.pop(sequence, None)


class ConfidentDrafter(NetworkDrafter):
    """Asks a trained drafter, which knows how sure it is of each draft, and so when to stop."""

    def __init__(self, runner: RunnerClient, most_drafts: int, least_room: int) -> None:
        super().__init__(runner)
        self._most_drafts = most_drafts
        self.least_room = least_room

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        first = super().chances(sequence, 1)
        # After a hit, a prompt's last token looks like a decode. In a cold run it gets no drafts.
        if sequence.length == len(sequence.prompt.tokens):
            return []
        # Any later draft may turn out to be as likely as the first, so there must be room for it.
        return first * min(most, self._most_drafts)
