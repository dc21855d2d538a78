"""Computes the log probabilities of a prompt's own tokens."""

import torch
from torch import Tensor

from warmturn.core.request import Token
from warmturn.core.spec import Tokens
from warmturn.errors import WarmturnError
from warmturn.runner.sampler import NOT_FINITE

_ROWS_AT_ONCE = 16  # each row needs a few temporaries as long as the vocabulary


def score(logits: Tensor, tokens: Tokens, alternatives: int) -> list[Token]:
    """Return each token with its log probability and rank under its own row of `logits`."""
    ids = torch.tensor(tokens, dtype=torch.long, device=logits.device)
    scored = []
    for rows, row_ids in zip(logits.split(_ROWS_AT_ONCE), ids.split(_ROWS_AT_ONCE), strict=True):
        scored += _score_rows(rows, row_ids, min(alternatives, logits.shape[1]))
    return scored


def _score_rows(logits: Tensor, ids: Tensor, alternatives: int) -> list[Token]:
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, ids[:, None])
    if own.isnan().any():
        raise WarmturnError(NOT_FINITE)
    ranks = (logprobs > own).sum(-1) + 1
    best = logprobs.topk(alternatives)
    tops = [
        tuple(zip(top_ids, top_logprobs, strict=True))
        for top_ids, top_logprobs in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    return list(map(Token, ids.tolist(), own[:, 0].tolist(), tops, ranks.tolist()))
