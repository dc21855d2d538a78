"""Where resume points are captured, and which of them stay as a history grows."""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable
from itertools import pairwise

# A point goes once its loss costs a rewind no more than this share of the rewind's length.
_THINNING = 0.25


def thin(positions: list[int], tip: int, protected: Collection[int]) -> list[int]:
    """Choose among ascending `positions`: O(log n) stay, and a rewind of d tokens costs O(d)."""
    kept, last = [], 0
    for position, following in pairwise(positions):
        if position - last > _THINNING * (tip - following) or position in protected:
            kept.append(position)
            last = position
    return kept + positions[-1:]


def snap(position: int, others: Iterable[int], near: int) -> int:
    """One of `others` that lies just before `position`, or else `position` itself."""
    return max((other for other in others if 0 <= position - other < near), default=position)


def place(
    resume: int, length: int, marks: Iterable[int], protected: Collection[int], interval: int
) -> list[int]:
    """The positions to capture while a prompt is computed from `resume`.

    The last is one token short of the end, since a retry must compute a token to get its logits.
    """
    last = length - 1
    if last <= resume:
        return []
    inside = sorted({resume, last, *(p for p in (*marks, *protected) if resume < p < last)})
    distance = interval
    while (position := last - distance) > resume:
        if position - inside[bisect_left(inside, position + 1) - 1] >= max(interval, distance // 2):
            insort(inside, position)
        distance *= 2
    return thin(inside, length, {resume, *protected})[1:]
