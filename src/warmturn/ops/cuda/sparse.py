"""Sparse attention on a GPU: our Triton kernels, once each has passed a trial beside torch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.cuda import sparse_triton
from warmturn.ops.cuda.attention import signature_of
from warmturn.ops.cuda.attention_call import Call, Kind
from warmturn.ops.cuda.attention_trial import Trial
from warmturn.ops.cuda.choice import Candidate, Chooser
from warmturn.ops.cuda.sparse_triton import call_like
from warmturn.ops.memory import PartKey
from warmturn.ops.reference import sparse
from warmturn.ops.reference.sparse import NO_POSITION, Attended

# A decode's keys are divided among programs, and a prefill's may not be.
_TRIAL_KINDS = (Kind.DECODE, Kind.PREFILL)
_TRIAL_COUNT = 20  # of the positions that a trial's index chooses
_TRIAL_WIDTH = 150  # of the positions that a trial's queries attend to: enough to be split

# One of the two modules that have these operators: `sparse`, in torch, and `sparse_triton`.
_Operators = Any


class GpuSparse(Backend):
    """The sparse attention operators of `GpuBackend`."""

    chooser: Chooser

    def store_rows(
        self, batch: Batch, part: PartKey, rows: Tensor, *, in_window: bool = False
    ) -> None:
        like = call_like(batch, (part,), rows, in_window)
        self._operators("storing rows", like, _try_storing).store_rows(batch, part, rows, in_window)

    def choose_positions(
        self,
        batch: Batch,
        part: PartKey,
        q: Tensor,
        weights: Tensor,
        *,
        count: int,
        stride: int = 1,
    ) -> Tensor:
        like = call_like(batch, (part,), q, in_window=False)
        trial = partial(_try_choosing, stride, weights.dtype)
        operators = self._operators("sparse index", like, trial, stride, weights.dtype)
        chosen: Tensor = operators.choose_positions(batch, part, q, weights, count, stride)
        return chosen

    def sparse_attention(
        self,
        batch: Batch,
        keys: PartKey,
        values: PartKey,
        q: Tensor,
        chosen: Tensor,
        *,
        scale: float,
        in_window: bool = False,
    ) -> Attended:
        like = call_like(batch, (keys, values), q, in_window)
        attend = self._operators("sparse attention", like, _try_attending).sparse_attention
        attended: Attended = attend(batch, keys, values, q, chosen, scale, in_window)
        return attended

    def _operators(
        self, name: str, like: Call, run: Callable[[_Operators, Call], Tensor], *options: Hashable
    ) -> _Operators:
        def trial(operators: _Operators) -> list[Tensor]:
            trials = (Trial(like, kind) for kind in _TRIAL_KINDS)
            return [result for each in trials for result in each.run(partial(run, operators))]

        signature = (signature_of(like), *options)
        triton: Candidate[_Operators] = Candidate("Triton", lambda: sparse_triton)
        return self.chooser.choose(name, signature, [triton], sparse, trial, like.q.dtype)


def _try_storing(operators: _Operators, call: Call) -> Tensor:
    """The trial itself compares what the pools then hold."""
    for name, rows in call.new_kv.items():
        operators.store_rows(call.batch, (call.layer, name), rows, call.window > 0)
    return call.q


def _try_choosing(stride: int, dtype: torch.dtype, operators: _Operators, call: Call) -> Tensor:
    """Return the scores of the chosen positions. Rounding may swap two that are nearly equal."""
    _try_storing(sparse, call)
    batch, q = call.batch, call.q
    ((name, _),) = call.new_kv.items()
    part = (call.layer, name)
    weights = q[:, :, 0].to(dtype)
    chosen = operators.choose_positions(batch, part, q, weights, _TRIAL_COUNT, stride)
    scores = []
    for first, span in batch:
        rows = slice(first, first + len(span.tokens))
        keys = sparse.read_positions(batch, span, part, chosen[rows])[:, :, 0]
        scores.append((weights[rows, None].float() @ (q[rows].float() @ keys.mT).relu())[:, 0])
    return torch.cat(scores).sort().values


def _try_attending(operators: _Operators, call: Call) -> Tensor:
    """Each query attends to every second one of the latest positions."""
    _try_storing(sparse, call)
    batch = call.batch
    starts = [span.window_start if call.window else 0 for _, span in batch for _ in span.tokens]
    chosen = batch.positions[:, None] - 2 * torch.arange(_TRIAL_WIDTH, device=batch.device)
    chosen.masked_fill_(chosen < batch.indices(starts)[:, None], NO_POSITION)
    parts = [(call.layer, name) for name in call.new_kv]
    out, lse = operators.sparse_attention(
        batch, parts[0], parts[-1], call.q, chosen.int(), call.scale, call.window > 0
    )
    # As a share, the logsumexp is no larger than the outputs, whose errors it would else hide.
    return torch.cat([out, (lse / 8).sigmoid()[..., None]], 2)
