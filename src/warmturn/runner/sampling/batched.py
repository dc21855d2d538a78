"""Samples and scores a whole batch on its device, and reads the results back in one transfer.

It chooses what `Sampler` and `score` would, to within rounding. The rows after a draft are sampled
too, as if every draft stood, and `read` drops those that follow a rejected one.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmturn.core.request import Token
from warmturn.core.step import StepOutput
from warmturn.errors import WarmturnError, describe
from warmturn.ops.batch import fill_in
from warmturn.ops.uploads import upload
from warmturn.runner.readback import Readback
from warmturn.runner.sampler import NO_NEXT_TOKEN, NOT_FINITE
from warmturn.runner.sampling.draws import draw
from warmturn.runner.sampling.scores import Row, scores_of
from warmturn.runner.sampling.work import Choice, Scoring, Work


class BatchSamples:
    """`Samples` that the device computes while the host goes on. Only `read` waits."""

    @torch.no_grad()
    def __init__(self, work: Work) -> None:
        self._choices = work.choices
        self._scorings = work.scorings
        self._vocab_size = work.logits.shape[1]
        rows = [row for choice in work.choices for row in _rows_of(choice)]
        scores = scores_of(work.logits, rows, work.fed)
        best, self.ids = scores.max(dim=1)  # a NaN counts as the greatest
        draw(scores, best, [row for row in rows if not row.history.is_greedy], self.ids)
        self._reported = _rows_to_report(rows, work.scorings)
        logprobs = _logprobs(work.logits, self._reported, self.ids) if self._reported else []
        self._readback = Readback([self.ids, best, *logprobs])
        self.ended = self._readback.arrived

    def read(self, output: StepOutput) -> None:
        ids, best, *logprobs = self._readback.wait()
        reports = dict(zip(self._reported, zip(*logprobs, strict=True), strict=True))
        for choice in self._choices:
            history = choice.sampler.history
            for row, draft in enumerate([*choice.drafts, None], choice.row):
                if not math.isfinite(best[row]):
                    output.sampling_errors[choice.sequence_id] = self._why_no_token(choice)
                    break
                token = Token(ids[row])
                if history.sampling.logprobs is not None:
                    token = _token(token.id, reports[row], history.sampling.logprobs)
                history.append(token.id)
                output.tokens.setdefault(choice.sequence_id, []).append(token._replace(rank=None))
                if token.id != draft:
                    break
        for sequence_id, first_row, tokens, alternatives in self._scorings:
            rows = enumerate(tokens.tolist(), first_row)
            scored = [_token(token, reports[row], alternatives) for row, token in rows]
            if any(math.isnan(token.logprob or 0.0) for token in scored):
                output.sampling_errors[sequence_id] = describe(WarmturnError(NOT_FINITE))
            else:
                output.tokens[sequence_id] = scored

    def _why_no_token(self, choice: Choice) -> str:
        cause = NOT_FINITE
        if choice.mask is not None:
            bits = np.frombuffer(choice.mask, np.uint8)
            if not np.unpackbits(bits, count=self._vocab_size, bitorder="little").any():
                cause = NO_NEXT_TOKEN
        return describe(WarmturnError(cause))


def _rows_of(choice: Choice) -> list[Row]:
    unread = [] if choice.placeholder is None else [choice.placeholder]
    history = choice.sampler.history
    return [
        Row(choice.row + count, history, [*unread, *choice.drafts[:count]], choice.mask)
        for count in range(len(choice.drafts) + 1)
    ]


def _rows_to_report(rows: list[Row], scorings: list[Scoring]) -> dict[int, tuple[int, int]]:
    """Return, by row, the token whose log probability is wanted and how many alternatives.

    A token that is only now being chosen is given as the placeholder for its own row.
    """
    reported = {}
    for row in rows:
        if (alternatives := row.history.sampling.logprobs) is not None:
            reported[row.number] = (-1 - row.number, alternatives)
    for _, first_row, tokens, alternatives in scorings:
        for number, token in enumerate(tokens.tolist(), first_row):
            reported[number] = (token, alternatives)
    return reported


def _logprobs(logits: Tensor, reported: dict[int, tuple[int, int]], ids: Tensor) -> list[Tensor]:
    """Return each reported token's log probability and rank, and its row's likeliest tokens."""
    tokens, alternatives = zip(*reported.values(), strict=True)
    numbers, wanted = upload([list(reported), tokens], logits.device)
    logprobs = logits.index_select(0, numbers).log_softmax(1)
    own = logprobs.gather(1, fill_in(wanted, ids)[:, None])
    ranks = (logprobs > own).sum(1, dtype=torch.int32) + 1
    top = logprobs.topk(min(max(1, *alternatives), logits.shape[1]), dim=1)
    return [own.flatten(), ranks, top.indices, top.values]


def _token(token: int, report: tuple[Any, ...], alternatives: int) -> Token:
    """Make a token from its row of each result of `_logprobs`."""
    logprob, rank, top_ids, top_logprobs = report
    top = tuple(zip(top_ids[:alternatives], top_logprobs[:alternatives], strict=True))
    return Token(token, logprob, top, rank)
