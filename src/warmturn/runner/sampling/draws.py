"""Draws a token for each row of a batch, with a fixed number of launches.

The weights are rounded to integers before they are summed. A sum of floats depends on its order,
which on a GPU depends on the batch's shape, and so a seed's tokens would depend on the batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.core.request import Sampling
from warmturn.ops.uploads import upload
from warmturn.runner.sampling.scores import Row, as_words

# The likeliest token's weight. Finer steps would make the sums of a large batch overflow.
_ONE = 2**36
# Up to this top_k, selecting the candidates is cheaper than sorting the whole vocabulary.
_LONGEST_SHORTLIST = 1024


class _Order(Enum):
    """How a row's candidates are lined up. Equal weights always rank by their tokens' ids."""

    BY_TOKEN = auto()
    SHORTLIST = auto()  # the heaviest few, in descending order
    SORTED = auto()


def draw(scores: Tensor, best: Tensor, rows: Sequence[Row], ids: Tensor) -> None:
    """Draw a token for each of these rows, and put it in `ids`. `best` has the rows' top scores."""
    groups: defaultdict[_Order, list[Row]] = defaultdict(list)
    for row in rows:
        groups[_order_for(row.history.sampling, scores.shape[1])].append(row)
    for order, group in groups.items():
        _draw_group(scores, best, group, order, ids)


def _top_k(sampling: Sampling, vocab: int) -> int:
    return min(sampling.top_k or vocab, vocab)


def _order_for(sampling: Sampling, vocab: int) -> _Order:
    top_k = _top_k(sampling, vocab)
    if top_k == vocab and sampling.top_p == 1:
        return _Order.BY_TOKEN
    return _Order.SHORTLIST if top_k <= _LONGEST_SHORTLIST else _Order.SORTED


def _draw_group(scores: Tensor, best: Tensor, rows: list[Row], order: _Order, ids: Tensor) -> None:
    settings = [row.history.sampling for row in rows]
    last_ranks = [[_top_k(sampling, scores.shape[1]) - 1] for sampling in settings]
    floats = [
        [sampling.temperature for sampling in settings],
        [sampling.top_p for sampling in settings],
        [row.history.fraction(ahead=len(row.unread)) for row in rows],
    ]
    lightest = [[int(sampling.min_p * _ONE)] for sampling in settings]
    arrays: list[ArrayLike] = [[row.number for row in rows], last_ranks, lightest, as_words(floats)]
    numbers, last_rank, least_weight, words = upload(arrays, scores.device)
    temperature, top_p, fraction = words.view(torch.float64)[:, :, None]

    exponents = scores.index_select(0, numbers).sub_(best.index_select(0, numbers)[:, None])
    # A row that is not finite is failed later. Until then, it must only stay within bounds.
    by_token = exponents.div_(temperature.float()).exp_().nan_to_num_(0.0)
    weights, tokens = _line_up(by_token, order, longest=max(last_ranks)[0] + 1)
    if tokens is None:
        sums = _running_sums(weights.masked_fill_(weights < least_weight, 0))
        total = sums[:, -1:]
    else:
        # Each of the three cuts keeps some first candidates, so it only lowers the total.
        sums = _running_sums(weights)
        within_top_p = sums.gather(1, _first_to_reach(sums, top_p, sums.gather(1, last_rank)))
        within_min_p = weights.masked_fill_(weights < least_weight, 0).sum(1, keepdim=True)
        total = torch.minimum(within_top_p, within_min_p)
    drawn = _first_to_reach(sums, fraction, total)
    if tokens is not None:
        drawn = tokens.gather(1, drawn)
    ids.index_copy_(0, numbers, drawn[:, 0])


def _line_up(by_token: Tensor, order: _Order, longest: int) -> tuple[Tensor, Tensor | None]:
    """Return the candidates' integer weights, and their tokens unless they are in that order."""
    if order is _Order.SORTED:
        ranked, tokens = by_token.sort(dim=1, descending=True, stable=True)
        return ranked.mul_(_ONE).long(), tokens
    weights = by_token.mul_(_ONE).long()
    if order is _Order.BY_TOKEN:
        return weights, None
    # `topk` breaks ties in no fixed way, so make every key different.
    vocab = weights.shape[1]
    keys = (weights * vocab).sub_(torch.arange(vocab, device=weights.device))
    tokens = keys.topk(longest, dim=1).indices
    return weights.gather(1, tokens), tokens


def _running_sums(weights: Tensor) -> Tensor:
    # On CUDA, torch scans each row of a matrix in one thread block, but spreads one long vector
    # over the whole GPU.
    sums = weights.flatten().cumsum(0).view(weights.shape)
    return sums.sub_(sums[:, :1] - weights[:, :1])


def _first_to_reach(sums: Tensor, fraction: Tensor, total: Tensor) -> Tensor:
    """Return the index in each row of the first sum that reaches this fraction of `total`."""
    wanted = (fraction * total).ceil_().long().clamp_(min=1)
    return torch.searchsorted(sums, torch.minimum(wanted, total))
