"""Applies every row's penalties, biases, mask and bans, with a fixed number of launches.

The device keeps nothing between steps: each step sends what its rows need. A stage runs if any row
needs it, and leaves the bits of every other row as they are.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from warmturn.core.layout import ceil_div
from warmturn.ops.batch import fill_in
from warmturn.ops.uploads import upload
from warmturn.runner.history import History


class Row(NamedTuple):
    """One row of logits from which a token is to be chosen."""

    number: int
    history: History
    # The reply's tokens before this one that `history` lacks: drafts, or one placeholder.
    unread: Sequence[int]
    mask: bytes | None


def as_words(floats: ArrayLike) -> NDArray[np.int64]:
    """Return the bits of these numbers, for `upload`. View the result as float64 again."""
    return np.ascontiguousarray(floats, np.float64).view(np.int64)


def scores_of(logits: Tensor, rows: Sequence[Row], fed: Tensor | None) -> Tensor:
    """Return the logits as the rows' settings change them. `fed` resolves placeholders."""
    scores = logits
    offsets = _biases(logits, [row for row in rows if row.history.sampling.logit_bias])
    if penalised := [row for row in rows if row.history.has_penalties]:
        counts = _counts(logits, penalised, fed)
        scores = _lower_repeats(logits, penalised, counts)
        offsets = _subtract_penalties(offsets, penalised, counts)
    if offsets is not None:
        scores = scores + offsets
    if masks := {row.number: row.mask for row in rows if row.mask is not None}:
        scores = scores.masked_fill(~_unpack(masks, logits, default=True), -math.inf)
    return _put_off_endings(scores, rows)


def _biases(logits: Tensor, rows: Sequence[Row]) -> Tensor | None:
    if not rows:
        return None
    vocab = logits.shape[1]
    places = np.concatenate([row.number * vocab + row.history.biases[0] for row in rows])
    values = np.concatenate([row.history.biases[1] for row in rows])
    on_device, words = upload([places, as_words(values)], logits.device)
    biases = logits.new_zeros(logits.numel())
    return biases.scatter_(0, on_device, words.view(torch.float64).float()).view(logits.shape)


def _counts(logits: Tensor, rows: Sequence[Row], fed: Tensor | None) -> Tensor:
    """Return how often each row's reply has had each token."""
    tokens: list[ArrayLike] = []
    times: list[ArrayLike] = []
    for row in rows:
        tokens += [np.array(row.history.tokens), np.array(row.unread, np.int64)]
        times += [np.array(row.history.counts), np.ones(len(row.unread), np.int64)]
    starts = np.repeat(
        [row.number * logits.shape[1] for row in rows],
        [len(row.history.tokens) + len(row.unread) for row in rows],
    )
    arrays = [starts, np.concatenate(tokens), np.concatenate(times)]
    row_starts, ids, added = upload(arrays, logits.device)
    if fed is not None:
        ids = fill_in(ids, fed)
    # These are small whole numbers, so their sum is exact in any order.
    counts = logits.new_zeros(logits.numel()).index_add_(0, row_starts + ids, added.float())
    return counts.view(logits.shape)


def _lower_repeats(logits: Tensor, rows: Sequence[Row], counts: Tensor) -> Tensor:
    """Apply the repetition penalty, which covers the prompt's tokens too."""
    rows = [row for row in rows if row.history.sampling.repetition_penalty != 1]
    if not rows:
        return logits
    penalties = {row.number: row.history.sampling.repetition_penalty for row in rows}
    penalty = _column(penalties, logits, default=1.0)
    prompts = {row.number: row.history.prompt_bits for row in rows}
    is_seen = _unpack(prompts, logits, default=False) | (counts > 0)
    lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(is_seen, lowered, logits)


def _subtract_penalties(offsets: Tensor | None, rows: Sequence[Row], counts: Tensor) -> Tensor:
    """Return the offsets less the presence and frequency penalties."""
    frequencies = {row.number: row.history.sampling.frequency_penalty for row in rows}
    presences = {row.number: row.history.sampling.presence_penalty for row in rows}
    penalties = counts * _column(frequencies, counts, default=0.0)
    penalties += (counts > 0) * _column(presences, counts, default=0.0)
    return penalties.neg_() if offsets is None else offsets - penalties


def _put_off_endings(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """Ban the tokens that would end a reply too soon, unless that would leave it no token."""
    vocab = scores.shape[1]
    places = [
        row.number * vocab + token
        for row in rows
        for token in row.history.early_ends(row.mask is not None, ahead=len(row.unread))
        if 0 <= token < vocab
    ]
    if not places:
        return scores
    [banned] = upload([places], scores.device)
    others = scores.flatten().index_fill(0, banned, -math.inf).view(scores.shape)
    return torch.where(others.amax(1, keepdim=True) == -math.inf, scores, others)


def _column(values: Mapping[int, float], like: Tensor, default: float) -> Tensor:
    """Return a float32 column with a value for each row of `like`."""
    column = [values.get(number, default) for number in range(len(like))]
    [words] = upload([as_words(column)], like.device)
    return words.view(torch.float64).float()[:, None]


def _unpack(masks: Mapping[int, bytes], like: Tensor, default: bool) -> Tensor:
    """Return booleans in the shape of `like`, from some rows' masks. A short mask ends in False."""
    count, vocab = like.shape
    width = 8 * ceil_div(vocab, 64)  # in bytes, to fill whole words
    packed = np.full((count, width), 0xFF if default else 0, np.uint8)
    for number, mask in masks.items():
        packed[number] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
    [words] = upload([packed.view(np.int64)], like.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=like.device)
    bits = (words.view(torch.uint8)[:, :, None] >> shifts) & 1
    return bits.flatten(1)[:, :vocab].bool()
