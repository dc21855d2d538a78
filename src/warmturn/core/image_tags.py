"""How the cache tells images apart, although two of one size have the same tokens.

It sees five tokens from an image's first feature on, the *head*, replaced by 144 bits of a digest
of the image, the *tags*. Keys chain over the tokens, so every later key depends on the image too.

One tag alone could agree with another image's by chance, and the state at its position is already
the image's. So a head is never cut: no node of the tree, resume point or stored range ends inside
one, and two heads match either whole or not at all. Every tag but a head's last is marked as
*open*, so the tokens alone show where a cut may be.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from warmturn.core.images import HEAD_TOKENS, PlacedImage
from warmturn.core.spec import Tokens

# Stored keys depend on all of this file.
_VERSION = b"warmturn images 1"
# A tag is one of these bits, and digest in the bits below it. Tags thus lie above every token id,
# and below blending's tags.
_OPEN = 1 << 29
_CLOSING = 1 << 28


def tag(tokens: Tokens, images: Sequence[PlacedImage]) -> Tokens:
    """Return a prompt's tokens as the cache is to see them.

    The head of a very small image reaches into the text after it, or joins the next image's head.
    So the digest also covers the tokens and tags that it replaces.
    """
    tagged = tokens.copy()
    for placed in images:
        head = tagged[placed.start : placed.start + HEAD_TOKENS]
        bounds = [(run.start - placed.start, len(run)) for run in placed.runs]
        digest = hashlib.shake_256(_VERSION + placed.key + head.astype("<i4").tobytes())
        digest.update(np.array(bounds, "<i4").tobytes())
        values = np.frombuffer(digest.digest(4 * HEAD_TOKENS), "<u4")
        head[:-1] = _OPEN + values[:-1] % _OPEN
        head[-1] = _CLOSING + values[-1] % _CLOSING
    return tagged


def cut_before(tokens: Tokens, position: int) -> int:
    """Return `position`, or if it lies inside a head, the start of that head."""
    while position and _is_open(tokens[position - 1]):
        position -= 1
    return position


def cut_after(tokens: Tokens, position: int) -> int:
    """Return `position`, or if it lies inside a head, the end of that head or of `tokens`."""
    while 0 < position < len(tokens) and _is_open(tokens[position - 1]):
        position += 1
    return position


def _is_open(token: int) -> bool:
    return _OPEN <= token < 2 * _OPEN
