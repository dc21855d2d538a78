"""Learns where on its history a returning session resumes."""

from itertools import accumulate
from math import log2

_BUCKETS = 24  # of distance back from the prompt's end: 0, up to 2, up to 4...
_MEMORY = 4000.0  # returns


class RewindModel:
    def __init__(self) -> None:
        # The priors are worth a few dozen returns.
        self._reply = 10.0  # went on from the end of the reply
        self._anchor = 1.0  # went back to an anchor
        self._counts = [10.0, *[0.25] * _BUCKETS]
        self._seen = 0
        self._update()

    def observe_reply(self) -> None:
        self._reply += 1
        self._count()

    def observe_anchor(self) -> None:
        self._anchor += 1
        self._count()

    def observe(self, distance: int) -> None:
        self._counts[min(_BUCKETS, max(0, distance).bit_length())] += 1
        self._count()

    def within(self, distance: int) -> float:
        """The share of returns that resume at most `distance` tokens before the prompt's end."""
        if distance <= 0:
            return self._shares[0] if distance == 0 else self.reply_share
        level = min(log2(distance + 1), _BUCKETS - 1)
        low = int(level)
        return self._shares[low] + (level - low) * (self._shares[low + 1] - self._shares[low])

    def _count(self) -> None:
        self._seen += 1
        if self._seen % 16 == 0:
            self._update()

    def _update(self) -> None:
        total = self._reply + self._anchor + sum(self._counts)
        self.reply_share, self.anchor_share = self._reply / total, self._anchor / total
        self._shares = [self.reply_share + count / total for count in accumulate(self._counts)]
        if total > _MEMORY:
            keep = _MEMORY / total
            self._reply, self._anchor = self._reply * keep, self._anchor * keep
            self._counts = [count * keep for count in self._counts]
