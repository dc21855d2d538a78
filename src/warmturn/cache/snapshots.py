"""Where snapshots are placed, and which of them stay as a history grows.

Window KV and recurrent state cannot be cut back to an earlier position, as full KV can. So a later
prompt can resume only where a snapshot was taken. A sequence takes one:

- during its prefill, at the positions that `place` chooses (called from `admission.py`);
- where a waiting request's prompt diverges from its own, so that the two compute their shared
  prefix once (`CacheManager.request_snapshot`);
- where it stands when it ends or is preempted (`Admission.suspend`).

When a request ends, `thin` chooses which of the resume points on its path are kept.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable
from itertools import pairwise

# A point is thinned out if the point before it is no further away than this fraction of the
# distance from the next point to the end of the history.
_THINNING = 0.25


def place(
    resume: int, length: int, marks: Iterable[int], protected: Collection[int], interval: int
) -> list[int]:
    """Return the positions for snapshots in a prompt that is computed from `resume`, ascending.

    The `protected` positions (anchors, and a fork) always get one. The last snapshot is one token
    before the end, because a retry must compute at least one token to get logits. The marks, and
    positions inside long messages, get one unless they are thinned out.
    """
    last = length - 1
    if last <= resume:
        return []
    inside = (position for position in (*marks, *protected) if resume < position < last)
    candidates = sorted({resume, last, *inside})
    # A long message has no marks, so add positions at doubling distances from the end.
    distance = interval
    while last - distance > resume:
        position = last - distance
        previous = candidates[bisect_left(candidates, position + 1) - 1]
        if position - previous >= max(interval, distance // 2):
            insort(candidates, position)
        distance *= 2
    kept = thin(candidates, length, {resume, *protected})
    return kept[1:]  # the first is `resume`, which needs no new snapshot


def thin(positions: list[int], end: int, protected: Collection[int]) -> list[int]:
    """Return which of the ascending `positions` to keep, in a history of `end` tokens.

    They are dense near the end and sparse far from it. O(log n) are kept, and a prompt that goes
    back d tokens recomputes O(d). The last position and the `protected` ones are always kept.
    """
    kept = []
    last_kept = 0
    for position, following in pairwise(positions):
        if position - last_kept > _THINNING * (end - following) or position in protected:
            kept.append(position)
            last_kept = position
    return kept + positions[-1:]


def round_down_to(position: int, others: Iterable[int], near: int) -> int:
    """Return the closest of `others` under `near` tokens before `position`, or else `position`."""
    close = (other for other in others if 0 <= position - other < near)
    return max(close, default=position)
