"""Encodes a long text in slices, with the same result as encoding it whole.

One call of the tokenizer on megabytes takes seconds and gigabytes, and cannot be stopped. But the
tokens near a cut may be wrong. So slices overlap, and two are joined only at a *seam*: a place
before which both have the same tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn.core.spec import Tokens

# These are all counts of characters.
SLICE = 1 << 16
_MARGIN = 512  # tokens this near to a cut may be wrong
_AGREEMENT = 1024  # two slices must have the same tokens for this long before their seam


class TokenRun(NamedTuple):
    """Consecutive tokens, with the character position at which each ends."""

    tokens: Tokens
    ends: NDArray[np.int64]

    def between(self, start: int, stop: int) -> "TokenRun":
        """Return the tokens that end after character `start`, and not after `stop`."""
        first, last = self.ends.searchsorted([start, stop], side="right")
        return TokenRun(self.tokens[first:last], self.ends[first:last])


def encode_in_slices(text: str, encode: Callable[[int, int], TokenRun]) -> Iterator[TokenRun]:
    """Yield all the tokens of `text` in order. `encode` is given each slice's start and stop."""

    def encode_slice(start: int, stop: int) -> TokenRun:
        run = encode(start, stop)
        return TokenRun(run.tokens, run.ends + start)

    start, stop = 0, SLICE
    run = encode_slice(start, stop)
    yielded_until = -1  # the tokens that end here or earlier have been yielded
    while stop < len(text):
        seam = _trusted_end(text, start, stop)
        # The next slice starts between two tokens, early enough to be right before the seam.
        possible_starts = run.between(yielded_until, seam - _AGREEMENT - _MARGIN).ends
        if len(possible_starts):
            next_start = int(possible_starts[-1])
            next_stop = max(stop, next_start) + SLICE
            next_run = encode_slice(next_start, next_stop)
            if _agree(run, next_run, seam):
                yield run.between(yielded_until, seam)
                yielded_until = seam
                start, stop = next_start, next_stop
                run = next_run
                continue
        # There is no seam here, so extend this slice. Doubling it keeps the whole work linear, even
        # if no two slices ever agree.
        stop += stop - start
        run = encode_slice(start, stop)
    yield run.between(yielded_until, len(text))


def continue_slice(
    earlier: TokenRun,
    text: str,
    shared: int,
    min_seam: int,
    encode: Callable[[str], TokenRun | None],
) -> TokenRun | None:
    """Return the tokens of `text`, given those of one with the same first `shared` characters.

    Only the end is encoded. The result is None if there is no seam from `min_seam` on.
    """
    # How a run of letters, digits or white space is split may depend on both of its ends. So there
    # must be a whole word between the seam and the change, and another just before the seam.
    words = text[:shared].rsplit(maxsplit=2)
    seam = len(words[0]) - _MARGIN if len(words) == 3 else 0
    possible_starts = earlier.between(-1, seam - _AGREEMENT - _MARGIN).ends
    if seam < min_seam or not len(possible_starts):
        return None
    if len(text[seam - _AGREEMENT : seam].split(maxsplit=2)) < 3:
        return None
    start = int(possible_starts[-1])
    rest = encode(text[start:])
    if rest is None:
        return None
    rest = TokenRun(rest.tokens, rest.ends + start)
    if not _agree(earlier, rest, seam):
        return None
    return join_runs([earlier.between(-1, seam), rest.between(seam, len(text))])


def join_runs(runs: Sequence[TokenRun]) -> TokenRun:
    tokens = np.concatenate([run.tokens for run in runs])
    return TokenRun(tokens, np.concatenate([run.ends for run in runs]))


def _trusted_end(text: str, start: int, stop: int) -> int:
    """Return the position up to which the cut at `stop` should not have changed the tokens.

    How a run of white space is split depends on how it ends. So a run that is cut is left out,
    unless it is as long as half a slice.
    """
    before_space = start + len(text[start:stop].rstrip())
    if stop - before_space < SLICE // 2:
        return before_space - _MARGIN
    return stop - _MARGIN


def _agree(first: TokenRun, second: TokenRun, seam: int) -> bool:
    """Return whether two slices have the same tokens, and at least two, just before `seam`."""
    first = first.between(seam - _AGREEMENT, seam)
    second = second.between(seam - _AGREEMENT, seam)
    same = np.array_equal(first.tokens, second.tokens) and np.array_equal(first.ends, second.ends)
    return same and len(first.tokens) >= 2
