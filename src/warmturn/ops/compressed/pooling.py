"""Pools each group of tokens into one entry: a softmax over the group, for each channel apart.

The softmax is taken a token at a time, as in flash attention. So a group that is not complete needs
three sums as its state, and not its tokens' inputs. The order of the additions is also the same
wherever a span ends, which makes a hit equal a cold run.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmturn.core.step import Capture
from warmturn.ops.batch import Batch

# A group's sums are [3, channels]: the greatest score, the sum of the weights exp(score -
# greatest), and the sum of the weighted values.
SUMS = 3


class PoolingState(NamedTuple):
    """A compressor's recurrent state, in float32. The first dimension is the slot."""

    sums: Tensor  # [slots, SUMS, channels]: of the latest token's group, as far as that token
    latest: Tensor  # [slots, dim]: the latest entry, or zeros before the first
    # If groups overlap, they have `2 * dim` channels. An entry then pools the second half of its
    # own group's together with the first half of the previous group's, whose sums these are.
    carried: Tensor | None = None  # [slots, SUMS, dim]


# Takes pooled values [entries, dim] and the position of each group's first token. Returns entries.
Finish = Callable[[Tensor, Tensor], Tensor]


class _Plan(NamedTuple):
    """A batch's spans, cut where a group ends. A *piece* is the tokens of one span in one group.

    Some fields point into the list of *closed* groups. That has each span's latest complete group
    from before this step, and then the groups that this step completes.
    """

    span_slots: Tensor
    # For each piece
    piece_slots: Tensor
    begins_group: Tensor  # bool
    longest: int  # the most tokens in any piece
    # For each token: its piece, its place in that, and the latest closed group up to itself.
    piece: Tensor
    step: Tensor
    latest: Tensor
    # For each group that this step completes
    closing_rows: Tensor  # the row of its last token
    group_starts: Tensor  # the position of its first token
    previous: Tensor  # the closed group before it
    # The state after each of these rows goes to the matching slot.
    stop_rows: Tensor
    stop_slots: Tensor


def _plan(batch: Batch, rate: int) -> _Plan:
    spans = batch.spans
    lengths = [len(span.tokens) for span in spans]
    slots = np.array([span.slot for span in spans])
    span_of = np.repeat(np.arange(len(spans)), lengths)
    positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
    starts = np.repeat([span.start for span in spans], lengths)
    step = np.minimum(positions % rate, positions - starts)
    is_first = step == 0
    is_closing = positions % rate == rate - 1

    closed_here = (positions + 1) // rate - starts // rate  # in the token's own span, so far
    latest = np.where(closed_here > 0, len(spans) + is_closing.cumsum() - 1, span_of)
    previous = np.where(closed_here > 1, latest - 1, span_of)
    stops = [
        (row + position - span.start - 1, slot)
        for row, span in batch
        for position, slot in (*span.captures, Capture(span.end, span.slot))
    ]
    stop_rows, stop_slots = zip(*stops, strict=True)
    return _Plan(
        span_slots=batch.indices(slots),
        piece_slots=batch.indices(slots[span_of[is_first]]),
        begins_group=batch.indices(positions[is_first] % rate) == 0,
        longest=int(step.max()) + 1,
        piece=batch.indices(is_first.cumsum() - 1),
        step=batch.indices(step),
        latest=batch.indices(latest),
        closing_rows=batch.indices(np.flatnonzero(is_closing)),
        group_starts=batch.indices(positions[is_closing] - rate + 1),
        previous=batch.indices(previous[is_closing]),
        stop_rows=batch.indices(stop_rows),
        stop_slots=batch.indices(stop_slots),
    )


def pool(
    batch: Batch, state: PoolingState, values: Tensor, scores: Tensor, rate: int, finish: Finish
) -> Tensor:
    """Return the latest entry that is complete at each token, as float32 [tokens, dim].

    `values` and `scores` are [tokens, channels]. Each span's slot is updated, and so are the slots
    of its captures.
    """
    plan = batch.shared(_plan, rate)
    sums = _running_sums(plan, state.sums[plan.piece_slots], values.float(), scores.float())
    state.sums[plan.stop_slots] = sums[plan.stop_rows]
    entries = state.latest[plan.span_slots]
    complete = sums[plan.closing_rows]
    if state.carried is not None:
        for_next, own = complete.chunk(2, -1)
        carried = torch.cat([state.carried[plan.span_slots], for_next])
        state.carried[plan.stop_slots] = carried[plan.latest[plan.stop_rows]]
        complete = _merged(carried[plan.previous], own, plan.group_starts == 0)
    if len(complete):
        _, weights, weighted = complete.unbind(1)
        entries = torch.cat([entries, finish(weighted / weights, plan.group_starts).float()])
    latest = entries[plan.latest]
    state.latest[plan.stop_slots] = latest[plan.stop_rows]
    return latest


def _running_sums(plan: _Plan, before: Tensor, values: Tensor, scores: Tensor) -> Tensor:
    """Return the sums of each token's group as far as that token, [tokens, SUMS, channels].

    `before` has the sums in each piece's slot, which count only if its group has already begun.
    """
    is_new = plan.begins_group[:, None]
    first_greatest = before[:, 0].masked_fill(is_new, -torch.inf)
    totals = before[:, 1:].masked_fill(is_new[..., None], 0)

    # The pieces advance side by side, in grids of [step, piece, ...]. Their padding is not used.
    cells = (plan.step, plan.piece)
    score_grid = scores.new_zeros(plan.longest, len(before), scores.shape[1])
    value_grid = torch.zeros_like(score_grid)
    score_grid[cells] = scores
    value_grid[cells] = values
    greatest = torch.cat([first_greatest[None], score_grid]).cummax(0).values
    rescales = (greatest[:-1] - greatest[1:]).exp_()[:, :, None]
    weights = (score_grid - greatest[1:]).exp_()
    terms = torch.stack([weights, weights * value_grid], 2)
    for rescale, term in zip(rescales, terms, strict=True):
        totals = term.add_(totals * rescale)
    return torch.cat([greatest[1:][cells][:, None], terms[cells]], 1)


def _merged(previous: Tensor, own: Tensor, is_first: Tensor) -> Tensor:
    """Return the sums over two groups together. The first group of all has no previous one."""
    previous_greatest = previous[:, :1].masked_fill(is_first[:, None, None], -torch.inf)
    greatest = torch.maximum(previous_greatest, own[:, :1])
    totals = previous[:, 1:] * (previous_greatest - greatest).exp_()
    totals += own[:, 1:] * (own[:, :1] - greatest).exp_()
    return torch.cat([greatest, totals], 1)
