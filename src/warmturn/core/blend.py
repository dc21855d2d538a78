"""What a prompt's marked chunks mean (CacheBlend, arXiv 2405.16444). See docs/blending.md.

A chunk's KV is computed once, with the chunk as a prompt of its own. Where it occurs in a prompt,
its first tokens, the *head*, are computed in place like any others. The rest is cut into *pieces*.
Each piece takes its KV from the chunk's, and then has a share of its tokens recomputed.

The result is not the model's exact state, so the cache must keep it apart. It sees each head's
tokens with a digest of the chunk and the share in their high bits, the *tags*. A blended prompt
thus shares state with an exact one up to its first chunk, and with another blended one for as long
as their tokens, chunks and shares agree. Every tier keeps that apart without knowing of it.
"""

import hashlib
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warmturn.core.layout import ceil_div
from warmturn.core.spec import Tokens

# Stored keys depend on this. Change it with anything that changes the KV of a blended prompt.
_VERSION = b"warmturn blend 1"
# A prompt's first tokens draw attention from all the later ones, so their KV suits no other place.
HEAD_TOKENS = 16
# Tokens are chosen within each piece, so that a step never needs more than one piece at once.
_PIECE_TOKENS = 256
# A tagged token has its id in the low bits, then ten bits of the digest, then a bit that is set.
MAX_VOCABULARY = 1 << 20
_DIGEST_VALUES = 1 << 10
_TAGGED = 1 << 30


class Piece(NamedTuple):
    """Consecutive positions of a prompt whose KV comes from one chunk."""

    chunk: int  # its index in `Blend.chunks`
    start: int
    end: int
    recomputed: int  # how many of its tokens


@dataclass(frozen=True)
class Blend:
    """A prompt's chunks, and the share of their tokens to recompute."""

    # The positions of each. They ascend, do not overlap, and leave out the prompt's last token.
    # Each is longer than a head.
    chunks: tuple[range, ...]
    share: float

    @cached_property
    def pieces(self) -> list[Piece]:
        pieces = []
        for index, chunk in enumerate(self.chunks):
            first = chunk.start + HEAD_TOKENS
            length = chunk.stop - first
            count = ceil_div(length, _PIECE_TOKENS)
            cuts = [first + length * number // count for number in range(count + 1)]
            for start, end in pairwise(cuts):
                # With any share every piece has a token, so all get true KV in the first layers.
                least = 1 if self.share else 0
                recomputed = max(least, round(self.share * (end - start)))
                pieces.append(Piece(index, start, end, recomputed))
        return pieces

    def pieces_after(self, position: int) -> list[Piece]:
        """Return the pieces that end after `position`."""
        return self.pieces[bisect_right(self.pieces, position, key=lambda piece: piece.end) :]

    def resume_position(self, position: int) -> int:
        """Move a position out of a piece, to that piece's start. A piece is blended whole."""
        later = self.pieces_after(position)
        return min(position, later[0].start) if later else position

    def tag(self, tokens: Tokens) -> Tokens:
        """Return the prompt's tokens as the cache is to see them.

        Two prompts may agree on a part of a head by chance. That is harmless, since the tokens'
        ids then agree too, and a head's KV does not depend on its tags.
        """
        tagged = tokens.copy()
        for chunk in self.chunks:
            digest = hashlib.shake_256(_VERSION + np.array(self.share, "<f8").tobytes())
            digest.update(tokens[chunk.start : chunk.stop].astype("<i4").tobytes())
            values = np.frombuffer(digest.digest(2 * HEAD_TOKENS), "<u2").astype(np.int32)
            tags = _TAGGED + values % _DIGEST_VALUES * MAX_VOCABULARY
            tagged[chunk.start : chunk.start + HEAD_TOKENS] += tags
        return tagged


def without_tags(tokens: Tokens) -> Tokens:
    return tokens & (MAX_VOCABULARY - 1)


def differ_only_in_tags(first: int, second: int) -> bool:
    is_tagged = max(first, second) >= _TAGGED
    return is_tagged and first != second and first % MAX_VOCABULARY == second % MAX_VOCABULARY
