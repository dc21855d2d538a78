"""The causal convolution and the linear scan. Both compute, and keep their state, in float32."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.step import Capture
from warmturn.ops.batch import Batch

CHUNK = 32
# A decay below exp(-30) becomes zero, so that no product is denormal, which CPUs do slowly.
_LEAST_LOG_DECAY = -30.0
# On a CPU, a state this big costs more to gather and scatter than to step where it lies.
_IN_PLACE_BYTES = 128 * 1024


class Gates(NamedTuple):
    """For each token and head. Without `beta`, the scan is Mamba-2's; with it, the delta rule."""

    log_decay: Tensor
    beta: Tensor | None = None

    @property
    def by_channel(self) -> bool:
        """Whether each channel of a key has a decay of its own."""
        return self.log_decay.ndim == 3

    def of(self, rows: slice | Tensor) -> "Gates":
        return Gates(self.log_decay[rows], None if self.beta is None else self.beta[rows])


class _Steps(NamedTuple):
    """Spans of one token that advance together. Slices select in place."""

    rows: slice | Tensor
    slots: slice | Tensor


def _plan_steps(batch: Batch, in_place: bool) -> list[_Steps]:
    steps = [(row, span.slot) for row, span in batch if len(span.tokens) == 1]
    if in_place or len(steps) < 2:
        return [_Steps(slice(row, row + 1), slice(slot, slot + 1)) for row, slot in steps]
    rows, slots = zip(*steps, strict=True)
    return [_Steps(batch.indices(rows), batch.indices(slots))]


def _steps(batch: Batch, states: Tensor) -> list[_Steps]:
    big = states.shape[1:].numel() * states.itemsize >= _IN_PLACE_BYTES
    return batch.shared(_plan_steps, big and states.is_cpu)


def causal_conv(
    batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
) -> Tensor:
    history = len(taps) - 1
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    for rows, slots in _steps(batch, states):
        inputs = torch.cat([states[slots], x[rows].unsqueeze(1)], 1)
        states[slots] = inputs[:, 1:]
        out[rows] = (inputs * taps).sum(1)
    for row, span in batch:
        if (count := len(span.tokens)) == 1:
            continue
        inputs = out.new_empty(history + count, x.shape[1])
        inputs[:history] = states[span.slot]
        inputs[history:] = x[row : row + count]
        result = torch.mul(inputs[:count], taps[0], out=out[row : row + count])
        for tap in range(1, len(taps)):
            result.addcmul_(inputs[tap : tap + count], taps[tap])
        for position, slot in (*span.captures, Capture(span.end, span.slot)):
            states[slot] = inputs[position - span.start :][:history]
    return out if bias is None else out.add_(bias)


def linear_scan(
    batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
) -> Tensor:
    out = v.new_empty(v.shape)
    group = v.shape[1] // k.shape[1]
    advance = _channel_chunk if gates.by_channel else _chunk

    def inputs(rows: slice | Tensor) -> tuple[Tensor, Tensor, Tensor, Gates]:
        queries, keys = q[rows], k[rows]
        if group > 1:
            queries, keys = queries.repeat_interleave(group, 1), keys.repeat_interleave(group, 1)
        return queries, keys, v[rows], gates.of(rows)

    for rows, slots in _steps(batch, states):
        state = states[slots]
        out[rows] = _step(state, *inputs(rows))
        if isinstance(slots, Tensor):
            states[slots] = state
    for row, span in batch:
        if len(span.tokens) == 1:
            continue
        state, first = states[span.slot], row
        # A chunk ends at every capture, where the state is then simply copied.
        for position, slot in (*span.captures, Capture(span.end, span.slot)):
            last = row + position - span.start
            for start in range(first, last, CHUNK):
                chunk = slice(start, min(start + CHUNK, last))
                out[chunk] = advance(state, *inputs(chunk))
            if slot != span.slot:
                states[slot] = state
            first = last
    return out


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """One token of several sequences. `state` is [sequences, heads, key dim, value dim]."""
    state.mul_(gates.log_decay.exp().reshape(*state.shape[:2], -1, 1))
    k, update = k.unsqueeze(2), v.unsqueeze(2)
    if gates.beta is not None:
        update = (update - k @ state).mul_(gates.beta[..., None, None])
    state.addcmul_(k.mT, update)
    return (q.unsqueeze(2) @ state).squeeze(2)


def _decay(log_decay: Tensor) -> Tensor:
    return torch.threshold_(log_decay, _LEAST_LOG_DECAY, -torch.inf).exp_()


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """Several tokens of one sequence, as matrix products. `state` is updated in place."""
    q, k, update = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    count = q.shape[1]
    log_decay = gates.log_decay.T.unsqueeze(2)
    since_start = _decay(log_decay.cumsum(1))
    # between[i, j] is the decay from token j to token i. Each entry sums its own terms, since a
    # difference of running sums would lose the small ones after a strong decay.
    between = _decay(log_decay.expand(-1, -1, count).tril(-1).cumsum(1)).tril_()
    if gates.beta is not None:
        # Each update depends on the earlier ones: a unit triangular system. Decay factors out of
        # its inverse.
        beta = gates.beta.T.unsqueeze(2)
        system = torch.bmm(k, k.mT).mul_(beta)
        inverse = torch.linalg.solve_triangular(
            system, torch.diag_embed(beta.squeeze(2)), upper=False, unitriangular=True
        )
        error = torch.addcmul(update, torch.bmm(k, state), since_start, value=-1)
        update = torch.bmm(between * inverse, error)
    out = torch.bmm(q, state).mul_(since_start)
    out.baddbmm_(torch.bmm(q, k.mT).mul_(between), update)
    state.mul_(since_start[:, -1:]).baddbmm_((k * between[:, -1].unsqueeze(2)).mT, update)
    return out.transpose(0, 1)


def _channel_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """`_chunk` for the delta rule with a decay for each channel, which does not factor out."""
    assert gates.beta is not None
    qk, beta = torch.stack([q, k]).transpose(1, 2), gates.beta.T.unsqueeze(2)
    (scores, system), since_start, until_end = _decayed_scores(qk, gates.log_decay.transpose(0, 1))
    out, recalled = (qk * since_start) @ state
    update = torch.linalg.solve_triangular(
        system * beta, (v.transpose(0, 1) - recalled) * beta, upper=False, unitriangular=True
    )
    state.mul_(since_start[:, -1:].mT).baddbmm_((qk[1] * until_end).mT, update)
    return torch.baddbmm(out, scores, update).transpose(0, 1)


def _decayed_scores(qk: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each query and key of qk [2, heads, tokens, dim] times each earlier key, as decayed by then.

    Also returns the decay from the chunk's start to each token, and from there to its end.
    Blocks of tokens are joined in pairs. The decay between two tokens splits at the seam into two
    factors, neither above one, so nothing overflows however strong it is.
    """
    count = qk.shape[2]
    size = 1 << (count - 1).bit_length()
    qk, since = (F.pad(x, (0, 0, 0, size - count)) for x in (qk, log_decay))
    until = torch.zeros_like(since)
    scores = torch.diag_embed((qk * qk[1]).sum(3))
    for half in (1 << level for level in range(size.bit_length() - 1)):
        pairs = (size // half // 2, 2, half)
        (early, late), (since_early, since_late), (until_early, _) = (
            x.unflatten(-2, pairs).unbind(-3) for x in (qk, since, until)
        )
        block = (late * _decay(since_late.clone())) @ (early[1] * _decay(until_early.clone())).mT
        across = scores.unflatten(3, pairs).unflatten(2, pairs)[:, :, :, 1, :, :, 0]
        across.diagonal(dim1=2, dim2=4).copy_(block.movedim(2, -1))
        until_early += since_late[:, :, -1:]
        since_late += since_early[:, :, -1:]
    return scores[..., :count, :count], _decay(since[:, :count]), _decay(until[:, :count])
