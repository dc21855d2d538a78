"""What sampling remembers of one reply. All of it is on the host."""

from array import array
from collections import deque
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from warmturn.core.request import Sampling
from warmturn.core.spec import Tokens

# Below this temperature the choice is greedy.
_COLDEST = 1e-5


class History:
    """Owns one reply's random numbers, and the count of each token in it.

    Only `append` moves it on. So a token that is drawn and then thrown away, as after a rejected
    draft or in a step that fails, has no effect on the reply.
    """

    def __init__(self, sampling: Sampling, prompt: Tokens) -> None:
        self.sampling = sampling
        self.length = 0
        self.is_greedy = (
            sampling.temperature < _COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        )
        self.has_penalties = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        # With penalties: the reply's distinct tokens, and how often it has each.
        self.tokens = array("q")
        self.counts = array("q")
        self._places: dict[int, int] = {}  # by token: its index in those two
        self._prompt = prompt
        self._fractions: deque[float] = deque()  # drawn for the tokens from `length` on

    @cached_property
    def prompt_bits(self) -> bytes:
        """The prompt's tokens, in the form of a grammar's mask."""
        is_in_prompt = np.zeros(self._prompt.max() + 1, bool)
        is_in_prompt[self._prompt] = True
        return np.packbits(is_in_prompt, bitorder="little").tobytes()

    @cached_property
    def biases(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The tokens that have a bias, and their biases."""
        biases = self.sampling.logit_bias
        return np.array(list(biases), np.int64), np.array(list(biases.values()), np.float64)

    def fraction(self, ahead: int = 0) -> float:
        """Return the random number, above 0 and up to 1, for the next token or a later one."""
        while len(self._fractions) <= ahead:
            self._fractions.append(1 - self._random.random())
        return self._fractions[ahead]

    def early_ends(self, has_grammar: bool, ahead: int = 0) -> frozenset[int]:
        """Return the tokens that would end the reply too soon, as its next token or a later one."""
        ends = self.sampling.ignored_end_tokens if has_grammar else frozenset()
        if self.length + ahead < self.sampling.min_tokens:
            ends |= self.sampling.stop_tokens
        return ends

    def has(self, token: int) -> bool:
        """Whether a reply with penalties has had this token."""
        return token in self._places

    def append(self, token: int) -> None:
        self.length += 1
        if self._fractions:
            self._fractions.popleft()
        if not self.has_penalties:
            return
        if token not in self._places:
            self._places[token] = len(self.tokens)
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[self._places[token]] += 1

    @cached_property
    def _random(self) -> np.random.Generator:
        seed = self.sampling.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)
