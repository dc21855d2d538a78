"""Encodes a long text in slices, and gets the tokens of encoding it whole.

One call on megabytes takes seconds and gigabytes, and cannot be stopped. Tokens near a cut are
wrong, so slices overlap, and two are joined only where they agree.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn.core.spec import Tokens

# In characters.
SLICE = 1 << 16
_MARGIN = 512  # beside a cut, where tokens may be wrong
_AGREEMENT = 1024  # over which two slices must have the same tokens


class Run(NamedTuple):
    """Consecutive tokens, with the character at which each ends."""

    tokens: Tokens
    ends: NDArray[np.int64]

    def between(self, start: int, stop: int) -> "Run":
        """The tokens that end after `start`, and not after `stop`."""
        first, last = self.ends.searchsorted([start, stop], side="right")
        return Run(self.tokens[first:last], self.ends[first:last])


def in_slices(text: str, encode: Callable[[str], Run]) -> Iterator[Run]:
    """Yield all the tokens of `text`, in order."""

    def encode_slice(start: int, stop: int) -> Run:
        run = encode(text[start:stop])
        return Run(run.tokens, np.maximum.accumulate(run.ends) + start)

    start, stop = 0, SLICE
    run = encode_slice(start, stop)
    done = -1  # the tokens that end here or earlier have been yielded
    while stop < len(text):
        seam = _trusted_end(text, start, stop)
        boundaries = run.between(done, seam - _AGREEMENT - _MARGIN).ends
        if len(boundaries):
            next_start = int(boundaries[-1])
            next_stop = max(stop, next_start) + SLICE
            following = encode_slice(next_start, next_stop)
            if _agree(run, following, seam):
                yield run.between(done, seam)
                start, stop, run, done = next_start, next_stop, following, seam
                continue
        # Doubling keeps the whole work linear, even where no two slices ever agree.
        stop += stop - start
        run = encode_slice(start, stop)
    yield run.between(done, len(text))


def _trusted_end(text: str, start: int, stop: int) -> int:
    """How a run of white space is split depends on how it ends, so avoid one that is cut."""
    before_space = start + len(text[start:stop].rstrip())
    return (before_space if stop - before_space < SLICE // 2 else stop) - _MARGIN


def _agree(first: Run, second: Run, seam: int) -> bool:
    ours = first.between(seam - _AGREEMENT, seam)
    theirs = second.between(seam - _AGREEMENT, seam)
    same = np.array_equal(ours.tokens, theirs.tokens) and np.array_equal(ours.ends, theirs.ends)
    return same and len(ours.tokens) >= 2
