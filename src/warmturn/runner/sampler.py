"""Chooses each token of one reply from the model's logits, a row at a time.

This is the definition of sampling, and what a CPU runs. `sampling/batched.py` is a GPU's form.
"""

import math

import numpy as np
import torch
from torch import Tensor

from warmturn.core.request import Sampling, Token
from warmturn.core.spec import Tokens
from warmturn.errors import WarmturnError
from warmturn.runner.history import History

# top_p looks at this many tokens first, which usually saves sorting the whole vocabulary.
_SHORTLIST = 256

NOT_FINITE = "the model's logits are not finite: try --dtype float32"
NO_NEXT_TOKEN = "the reply's grammar allows no next token"


class Sampler:
    """Owns one reply's history and penalties. Its draws depend only on seed and logits.

    The repetition penalty covers the prompt and the reply, as in transformers. The presence and
    frequency penalties cover the reply alone.
    """

    def __init__(self, sampling: Sampling, prompt: Tokens, device: torch.device) -> None:
        self.history = History(sampling, prompt)
        self._sampling = sampling
        self._prompt = prompt
        self._device = device
        # These two are as long as the vocabulary, so they are made only if a setting needs them.
        self._offsets: Tensor | None = None  # biases, less presence and frequency penalties
        self._seen: Tensor | None = None  # the tokens of the prompt and the reply

    def choose(self, logits: Tensor, mask: bytes | None = None) -> Token:
        """Choose the next token from float32 logits of shape `[vocab]`, which stay unchanged.

        `mask` has a bit for each token that a grammar allows, as `Constraint.mask` returns it.
        """
        sampling = self._sampling
        scores = self._penalise(logits)
        if mask is not None:
            scores = self._constrain(scores, mask)
        scores = self._put_off_ending(scores, has_grammar=mask is not None)
        best, index = _best(scores)
        if not math.isfinite(best):
            raise WarmturnError(NOT_FINITE)
        token = index if self.history.is_greedy else self._draw(scores - best)
        self._update_penalties(token)
        self.history.append(token)
        if sampling.logprobs is None:
            return Token(token)
        logprobs = logits.log_softmax(-1)
        values, ids = logprobs.topk(min(sampling.logprobs, len(logprobs)))
        top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
        return Token(token, logprobs[token].item(), top)

    def _penalise(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            if self._seen is None:
                self._seen = torch.zeros(len(logits), dtype=torch.bool, device=self._device)
                self._seen[torch.tensor(self._prompt, dtype=torch.long, device=self._device)] = True
            lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(self._seen, lowered, logits)
        if sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty:
            if self._offsets is None:
                self._offsets = torch.zeros(len(logits), device=self._device)
                biases = self._offsets.new_tensor(list(sampling.logit_bias.values()))
                self._offsets[list(sampling.logit_bias)] = biases
            logits = _add(logits, self._offsets)
        return logits

    def _constrain(self, scores: Tensor, mask: bytes) -> Tensor:
        bits = np.frombuffer(mask, np.uint8)
        banned = np.unpackbits(bits, count=len(scores), bitorder="little") == 0
        if banned.all():
            raise WarmturnError(NO_NEXT_TOKEN)
        return scores.masked_fill(torch.from_numpy(banned).to(self._device), -math.inf)

    def _put_off_ending(self, scores: Tensor, has_grammar: bool) -> Tensor:
        """Ban the tokens that would end the reply too soon, unless that would leave no token."""
        ends = self.history.early_ends(has_grammar)
        banned = [token for token in ends if 0 <= token < len(scores)]
        if not banned:
            return scores
        others = scores.index_fill(0, torch.tensor(banned, device=self._device), -math.inf)
        best, _ = _best(others)
        return scores if best == -math.inf else others

    def _update_penalties(self, token: int) -> None:
        if self._seen is not None:
            self._seen[token] = True
        presence = 0.0 if self.history.has(token) else self._sampling.presence_penalty
        if penalty := self._sampling.frequency_penalty + presence:
            assert self._offsets is not None
            self._offsets[token] -= penalty

    def _draw(self, scores: Tensor) -> int:
        """Sample from scores whose largest is 0, after top_k, top_p and min_p in that order."""
        sampling = self._sampling
        by_token = (scores / sampling.temperature).exp()
        # The candidates' weights. Once they are sorted, `ids` may have their tokens.
        weights = by_token
        ids = None
        if 0 < sampling.top_k < len(weights):
            weights, ids = _largest(by_token, sampling.top_k)
        mass = sampling.top_p * weights.sum()
        if sampling.top_p < 1 and weights is by_token:
            weights, ids = _largest(by_token, min(_SHORTLIST, len(by_token)))
            if weights.sum() < mass:
                weights, ids = _largest(by_token, len(by_token))
        ranked = weights
        if sampling.top_p < 1:
            # The largest weight is 1, so the clamp makes sure that it is always kept.
            weights = weights * (weights.cumsum(0) - weights < mass.clamp(min=0.5))
        if sampling.min_p:
            weights = weights * (weights >= sampling.min_p)
        # Summed on the host in float64: not every device has it, and float32 loses the tail.
        sums = weights.cpu().double().cumsum(0)
        index = int(torch.searchsorted(sums, sums[-1] * self.history.fraction()))
        if ids is not None:
            return int(ids[index])
        return index if ranked is by_token else _token_at(index, ranked, by_token)


def _add(logits: Tensor, offsets: Tensor) -> Tensor:
    if logits.is_cpu:
        # torch would share so many values among its threads, which takes longer than the sum.
        return torch.from_numpy(logits.numpy() + offsets.numpy())
    return logits + offsets


def _best(scores: Tensor) -> tuple[float, int]:
    """The greatest score and the first token that has it. A NaN counts as the greatest."""
    if scores.is_cpu:
        values = scores.numpy()
        index = int(values.argmax())  # numpy's uses SIMD, and torch's does not
        return float(values[index]), index
    best, place = scores.max(dim=0)
    return best.item(), int(place)


def _largest(weights: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    """The largest weights in descending order, and their tokens if those are cheap to have.

    On a CPU, a sort that keeps track of the tokens is many times slower. A request that asked for
    one at every token would slow the step for all the others.
    """
    if count > _SHORTLIST and weights.device.type == "cpu":
        return torch.from_numpy(np.sort(weights.numpy())[::-1][:count].copy()), None
    values, ids = weights.topk(count)
    return values, ids


def _token_at(rank: int, ranked: Tensor, by_token: Tensor) -> int:
    """The token whose weight is `ranked[rank]`. Equal weights rank by their tokens' ids."""
    weight = float(ranked[rank])
    heavier = np.count_nonzero(ranked.numpy() > weight)
    return int(np.flatnonzero(by_token.numpy() == weight)[rank - heavier])
