"""Learns where on its history a returning session resumes."""

from itertools import accumulate
from math import log2

_BUCKETS = 24  # of the distance back from the prompt's end: 0, under 2, under 4...
_MEMORY = 4000.0  # returns: older ones fade once there are this many


class RewindModel:
    """Owns a histogram of where returns have resumed, over all sessions."""

    def __init__(self) -> None:
        # The counts start from a prior that is worth a few dozen returns.
        self._after_reply = 10.0
        self._at_anchor = 1.0
        self._by_distance = [10.0, *[0.25] * _BUCKETS]
        self._update()

    def observe_after_reply(self) -> None:
        """A return went on from the end of the last reply."""
        self._after_reply += 1
        self._update()

    def observe_at_anchor(self) -> None:
        """A prompt went back to an anchor."""
        self._at_anchor += 1
        self._update()

    def observe_distance(self, distance: int) -> None:
        """A return resumed this many tokens before the end of the last prompt."""
        bucket = min(_BUCKETS, max(0, distance).bit_length())
        self._by_distance[bucket] += 1
        self._update()

    def within(self, distance: int) -> float:
        """Return the fraction of returns that resume at most `distance` before the prompt's end."""
        if distance < 0:
            return self.after_reply
        cumulative = self._cumulative
        if distance == 0:
            return cumulative[0]
        level = min(log2(distance + 1), _BUCKETS - 1)
        low = int(level)
        return cumulative[low] + (level - low) * (cumulative[low + 1] - cumulative[low])

    def _update(self) -> None:
        total = self._after_reply + self._at_anchor + sum(self._by_distance)
        # The fractions of returns that go on after the reply, and that go back to an anchor.
        self.after_reply = self._after_reply / total
        self.at_anchor = self._at_anchor / total
        counts = accumulate(self._by_distance)
        self._cumulative = [self.after_reply + count / total for count in counts]
        if total > _MEMORY:
            scale = _MEMORY / total
            self._after_reply *= scale
            self._at_anchor *= scale
            self._by_distance = [count * scale for count in self._by_distance]
