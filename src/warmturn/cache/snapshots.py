"""Where snapshots are placed, and which of them stay as a history grows.

Window KV and recurrent state cannot be cut back to an earlier position, as full KV can. So a later
prompt needs a snapshot of them at the position where it resumes. A sequence takes one:

- during its prefill, at the positions that `place` chooses. An image's two ends count as marks;
- where a waiting request's prompt diverges from its own, so that the two compute their shared
  prefix once (`CacheManager.request_snapshot`);
- in its reply, where a tool call may begin, since a call often comes back with other white space or
  argument order. Only the last of these is kept, and only if a call follows
  (`CacheManager.save_call_boundary`);
- where it stands when it ends or is preempted (`Admission.suspend`).

`Admission._plan_snapshots` calls `place`, and makes two changes to the result. A hit that rebuilds
its window KV by replay also takes a snapshot where the replay ends, and idle prefill takes none at
the end of its prompt. Any snapshot is skipped if eviction cannot free pages for it in time.

When a request ends, `thin` chooses which of the resume points on its path are kept.
"""

from bisect import bisect_right, insort
from collections.abc import Collection, Iterable
from itertools import pairwise

# Dropping a point makes a prompt that would have resumed there recompute the tokens since the last
# point that is kept. That prompt has gone back at least to the next point. So a point is dropped if
# those extra tokens are at most this fraction of the distance from the next point to the end.
_THINNING = 0.25


def place(
    resume: int, length: int, marks: Iterable[int], protected: Collection[int], interval: int
) -> list[int]:
    """Return the positions for snapshots in a prompt that is computed from `resume`, ascending.

    The `protected` positions are always chosen: the anchors, and the fork, which is where this
    prompt diverges from an earlier one, far from that one's end. So is the position one token
    before the end, since a client that sends the same prompt again must compute one token to get
    logits.

    The marks (`chat/prompt/marks.py`) are chosen unless they are thinned out. So are positions
    inside long messages, at `interval` tokens from the prompt's end, then twice as far, and so on.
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
        previous = candidates[bisect_right(candidates, position) - 1]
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
    """Move `position` back to the nearest of `others`, if that is fewer than `near` tokens."""
    close = (other for other in others if 0 <= position - other < near)
    return max(close, default=position)
