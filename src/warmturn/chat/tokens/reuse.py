"""Takes the tokens of a text's slices from an earlier text that began in the same way.

A text is cut into the same slices whether or not anything is remembered. A slice whose text has not
changed keeps its tokens. The one in which the two texts part is encoded only from a little before
that place, and is joined to its earlier tokens if the two agree there. If not, it is encoded whole.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

from warmturn.chat.memo import NO_MEMO, Memo, common_length
from warmturn.chat.tokens.markers import PromptText
from warmturn.chat.tokens.slices import TokenRun, continue_slice

_MIN_CHARACTERS = 4096  # little of a shorter text would lie before a seam
_HASHED_CHARACTERS = 1024  # in each of the pieces by which a like text is found
_SLICE_BYTES = 1024  # for a slice's objects, beside its tokens


class EncodedSlice(NamedTuple):
    run: TokenRun
    # Where the first marker ends that a client spelled, or None. If there is one, all of the slice
    # was encoded by the `PlainEncoder`.
    first_forgery: int | None


# Encodes a stamped text. If its second argument is true, it does so with the `PlainEncoder`.
EncodeSlice = Callable[[str, bool], EncodedSlice]


class SliceMemo:
    """Encodes the slices of one text, and owns them until they are kept for the next text."""

    def __init__(self, text: PromptText, memo: Memo, encode: EncodeSlice) -> None:
        self._text = text.stamped
        self._markers = text.markers
        self._encode = encode
        if len(text) < _MIN_CHARACTERS:
            memo = NO_MEMO
        starts = range(0, len(text), _HASHED_CHARACTERS) if memo.store else ()
        hashes = [hash(text[start : start + _HASHED_CHARACTERS]) for start in starts]
        self._work = memo.open("stamped text" if text.markers.spellings else "text", hashes)
        self._slices: dict[tuple[int, int], EncodedSlice] = {}  # by their starts and stops
        self._earlier: dict[tuple[int, int], EncodedSlice] = {}
        self.known = 0  # how many leading characters the earlier text had too
        if part := self._work.get("slices"):
            earlier_text, markers, slices = part
            if markers is self._markers:
                self.known = common_length(earlier_text, self._text)
                self._earlier = slices

    def encode(self, start: int, stop: int) -> TokenRun:
        """Return the tokens of the text from `start` to `stop`, as if that were all of it."""
        stop = min(stop, len(self._text))
        encoded = self._earlier.get((start, stop)) if stop <= self.known else None
        if encoded is None:
            text = self._text[start:stop]
            encoded = self._continue(start, text) or self._encode(text, False)
        self._slices[start, stop] = encoded
        return encoded.run

    def keep(self) -> None:
        """Offer the slices to later texts."""
        if self._work.remembers:
            runs = [encoded.run for encoded in self._slices.values()]
            nbytes = sum(run.tokens.nbytes + run.ends.nbytes + _SLICE_BYTES for run in runs)
            part = (self._text, self._markers, self._slices)
            self._work.put("slices", part, sys.getsizeof(self._text) + nbytes)
            self._work.keep()

    def _continue(self, start: int, text: str) -> EncodedSlice | None:
        """Encode a slice from the earlier one that had the same start, or return None."""
        stops = [stop for earlier_start, stop in self._earlier if earlier_start == start]
        if not stops or self.known <= start:
            return None
        earlier = self._earlier[start, max(stops)]
        shared = min(self.known, max(stops), start + len(text)) - start
        is_plain = earlier.first_forgery is not None

        def encode_rest(rest: str) -> TokenRun | None:
            encoded = self._encode(rest, is_plain)
            # If the rest has the slice's first forgery, all of the slice needs the other encoder.
            return encoded.run if is_plain or encoded.first_forgery is None else None

        # For the same reason, a forgery must be among the tokens that are kept.
        run = continue_slice(earlier.run, text, shared, earlier.first_forgery or 0, encode_rest)
        return run and EncodedSlice(run, earlier.first_forgery)
