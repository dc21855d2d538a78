"""Helpers for arrays of token ids."""

import numpy as np

from warmturn.core.spec import Tokens


class TokenBuffer:
    """A prompt and the reply so far. A `Sequence` owns it, and the cache only reads it."""

    __slots__ = ("_array", "length")

    def __init__(self, prompt: Tokens) -> None:
        self._array = prompt
        self.length = len(prompt)

    @property
    def ids(self) -> Tokens:
        return self._array[: self.length]

    def append(self, token: int) -> None:
        if self.length == len(self._array):
            # The first append lands here too, so the prompt's own array is never written.
            spare = np.empty(self.length // 8 + 256, np.int32)
            self._array = np.concatenate((self._array, spare))
        self._array[self.length] = token
        self.length += 1

    def replace(self, tokens: Tokens) -> None:
        """Set all the tokens at once, for a sequence that another engine has run."""
        self._array = tokens
        self.length = len(tokens)


def common_length(a: Tokens, b: Tokens) -> int:
    """Return the length of the longest prefix that `a` and `b` share."""
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
