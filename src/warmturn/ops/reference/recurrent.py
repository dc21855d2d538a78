"""The causal convolution and the linear scan. Both compute, and keep their state, in float32."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.scan_buffers import ENTRIES, PERIOD
from warmturn.core.step import Capture, Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import ScanBuffer

# A prefill goes through the scan in chunks of at most this many tokens.
CHUNK = 32
# A decay below exp(-30) becomes zero, because CPUs multiply denormal numbers slowly.
LEAST_LOG_DECAY = -30.0
# On a CPU, a state this large is cheaper to update in place than to gather and scatter in a batch.
_IN_PLACE_BYTES = 128 * 1024


class Gates(NamedTuple):
    """A scan's gates, [tokens, heads]. With `beta` it follows the delta rule, else Mamba-2's."""

    log_decay: Tensor
    beta: Tensor | None = None

    @property
    def by_channel(self) -> bool:
        """Whether each channel of a key has a decay of its own."""
        return self.log_decay.ndim == 3

    def of(self, rows: slice | Tensor) -> "Gates":
        """Return the gates of the given tokens."""
        return Gates(self.log_decay[rows], None if self.beta is None else self.beta[rows])


class _Decodes(NamedTuple):
    """Spans of one token that advance together. Slices update their state in place."""

    rows: slice | Tensor
    slots: slice | Tensor


def _is_buffered(span: Span) -> bool:
    """Return whether the span's token goes into the buffers. Any other span flushes them."""
    return len(span.tokens) == 1 and not span.captures and span.end % PERIOD != 0


def _plan_decodes(batch: Batch, in_place: bool, buffered: bool | None) -> list[_Decodes]:
    decodes = [
        (row, span.slot)
        for row, span in batch
        if len(span.tokens) == 1 and buffered in (None, _is_buffered(span))
    ]
    if in_place or len(decodes) < 2:
        return [_Decodes(slice(row, row + 1), slice(slot, slot + 1)) for row, slot in decodes]
    rows, slots = zip(*decodes, strict=True)
    return [_Decodes(batch.indices(rows), batch.indices(slots))]


def _decodes(batch: Batch, states: Tensor, buffered: bool | None = None) -> list[_Decodes]:
    """Return the batch's one-token spans: as one group, or singly if their states are large.

    `buffered` keeps only those that go into a scan's buffer, or only those that do not.
    """
    is_large = states.shape[1:].numel() * states.itemsize >= _IN_PLACE_BYTES
    return batch.shared(_plan_decodes, is_large and states.is_cpu, buffered)


def _written_slots(batch: Batch) -> Tensor:
    """Return the slots whose state a scan with a buffer writes."""
    own = [span.slot for span in batch.spans if not _is_buffered(span)]
    return batch.indices(own + [slot for span in batch.spans for _, slot in span.captures])


def causal_conv(
    batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
) -> Tensor:
    """Implement `Backend.conv`."""
    history = len(taps) - 1
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    for rows, slots in _decodes(batch, states):
        inputs = torch.cat([states[slots], x[rows].unsqueeze(1)], 1)
        states[slots] = inputs[:, 1:]
        out[rows] = (inputs * taps).sum(1)
    for row, span in batch:
        count = len(span.tokens)
        if count == 1:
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
    """Implement `Backend.scan` and `Backend.channel_scan`."""
    out = v.new_empty(v.shape)
    group = v.shape[1] // k.shape[1]
    scan_chunk = _channel_scan_chunk if gates.by_channel else _scan_chunk

    def inputs(rows: slice | Tensor) -> tuple[Tensor, Tensor, Tensor, Gates]:
        queries, keys = q[rows], k[rows]
        if group > 1:
            queries, keys = queries.repeat_interleave(group, 1), keys.repeat_interleave(group, 1)
        return queries, keys, v[rows], gates.of(rows)

    buffer = batch.memory.scan_buffers.get(states)
    if buffer is not None:
        flush_scan(buffer, batch.shared(_written_slots))
        for decodes in _decodes(batch, states, buffered=True):
            rows = decodes.rows
            out[rows] = _scan_into_buffer(buffer, decodes.slots, *inputs(rows))
    for rows, slots in _decodes(batch, states, buffered=None if buffer is None else False):
        state = states[slots]
        out[rows] = _scan_token(state, *inputs(rows))
        if isinstance(slots, Tensor):  # indexing by a tensor made a copy
            states[slots] = state
    for row, span in batch:
        if len(span.tokens) == 1:
            continue
        state = states[span.slot]
        first_row = row
        # A chunk ends at every capture, so that the capture is a plain copy of the state.
        for position, slot in (*span.captures, Capture(span.end, span.slot)):
            end_row = row + position - span.start
            for start in range(first_row, end_row, CHUNK):
                chunk = slice(start, min(start + CHUNK, end_row))
                out[chunk] = scan_chunk(state, *inputs(chunk))
            if slot != span.slot:
                states[slot] = state
            first_row = end_row
    return out


def _scan_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """Advance several sequences by one token each, and return their outputs.

    `state` is [sequences, heads, key dim, value dim], and is updated in place.
    """
    state.mul_(gates.log_decay.exp().reshape(*state.shape[:2], -1, 1))
    k = k.unsqueeze(2)
    update = v.unsqueeze(2)
    if gates.beta is not None:
        update = (update - k @ state).mul_(gates.beta[..., None, None])
    state.addcmul_(k.mT, update)
    return (q.unsqueeze(2) @ state).squeeze(2)


def flush_scan(buffer: ScanBuffer, slots: Tensor) -> None:
    """Implement `Backend.flush_scan`."""
    if not len(slots):
        return
    since_start, keys, updates = _buffered_terms(buffer, slots)
    buffer.states[slots] = buffer.states[slots].mul_(since_start.mT).add_(keys.mT @ updates)
    buffer.counts.index_fill_(0, slots, 0)


def _buffered_terms(buffer: ScanBuffer, slots: slice | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (d, k, u), such that each head's true state is `d.T * S + k.T @ u`."""
    entries = torch.arange(ENTRIES, device=buffer.counts.device)[:, None]
    in_use = entries < buffer.counts[slots, :, :1, None]
    # The decay from before each entry, and at last from after all of them, until now.
    decays = F.pad(buffer.decays[slots].where(in_use, 1.0), (0, 0, 0, 1), value=1.0)
    until_now = decays.flip(2).cumprod(2).flip(2)
    group = buffer.updates.shape[1] // buffer.keys.shape[1]
    keys = buffer.keys[slots].repeat_interleave(group, 1).where(in_use, 0.0)
    updates = buffer.updates[slots].where(in_use, 0.0)
    return until_now[:, :, :1], keys * until_now[:, :, 1:], updates


def _scan_into_buffer(
    buffer: ScanBuffer, slots: slice | Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
) -> Tensor:
    """Do what `_scan_token` does, but add the tokens to the buffers and only read the state."""
    since_start, keys, updates = _buffered_terms(buffer, slots)
    decay = gates.log_decay.exp().reshape(*v.shape[:2], -1)
    probes = torch.stack([q, k], 2) * decay[:, :, None]
    read = (probes * since_start) @ buffer.states[slots] + probes @ keys.mT @ updates
    out, recalled = read.unbind(2)
    update = v if gates.beta is None else (v - recalled) * gates.beta[..., None]

    slot_numbers = torch.arange(len(buffer.counts), device=v.device)[slots]
    entries = buffer.counts[slots, 0, 0].long().clamp_(0, ENTRIES - 1)
    group = v.shape[1] // buffer.keys.shape[1]
    buffer.keys[slot_numbers, :, entries] = k[:, ::group]
    buffer.updates[slot_numbers, :, entries] = update
    buffer.decays[slot_numbers, :, entries] = decay
    buffer.counts[slots] = (entries + 1).int()[:, None, None]
    return out + (q * k).sum(2, keepdim=True) * update


def _decay(log_decay: Tensor) -> Tensor:
    """Exponentiate in place, with zero for anything below `LEAST_LOG_DECAY`."""
    return torch.threshold_(log_decay, LEAST_LOG_DECAY, -torch.inf).exp_()


def _scan_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """Advance one sequence by several tokens, using matrix products, and return their outputs.

    `state` is [heads, key dim, value dim], and is updated in place.
    """
    q, k = q.transpose(0, 1), k.transpose(0, 1)
    update = v.transpose(0, 1)
    count = q.shape[1]
    log_decay = gates.log_decay.T.unsqueeze(2)
    since_start = _decay(log_decay.cumsum(1))
    # between[i, j] is the decay from token j to token i. Each entry sums its own terms, since a
    # difference of running sums would lose the small ones after a strong decay.
    between = _decay(log_decay.expand(-1, -1, count).tril(-1).cumsum(1)).tril_()
    if gates.beta is not None:
        # Each update depends on the earlier ones, which makes a unit triangular system. It is
        # inverted without the decay, which factors out and is applied to the inverse.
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


def _channel_scan_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """Do what `_scan_chunk` does, for the delta rule with a decay for each channel of the key.

    Such a decay does not factor out of the triangular system, so the system includes it.
    """
    assert gates.beta is not None
    qk = torch.stack([q, k]).transpose(1, 2)
    beta = gates.beta.T.unsqueeze(2)
    (scores, system), since_start, until_end = _decayed_scores(qk, gates.log_decay.transpose(0, 1))
    # What the queries and the keys read from the state as it was at the chunk's start.
    out, recalled = (qk * since_start) @ state
    update = torch.linalg.solve_triangular(
        system * beta, (v.transpose(0, 1) - recalled) * beta, upper=False, unitriangular=True
    )
    state.mul_(since_start[:, -1:].mT).baddbmm_((qk[1] * until_end).mT, update)
    return torch.baddbmm(out, scores, update).transpose(0, 1)


def _decayed_scores(qk: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the dot product of each query and key with each earlier key, decayed up to its token.

    `qk` is [2, heads, tokens, dim]: the queries, then the keys. The other two results are the decay
    from the chunk's start to each token, and from each token to the chunk's end.

    Blocks of tokens are joined in pairs, doubling in size. The decay from a token in the early
    block to one in the late block splits at their boundary into two factors. Neither is above one,
    so nothing overflows however strong the decay is.
    """
    count = qk.shape[2]
    levels = (count - 1).bit_length()
    size = 2**levels
    padding = (0, 0, 0, size - count)
    qk = F.pad(qk, padding)
    # The log decay since the start of each token's block, and until the end of that block.
    since = F.pad(log_decay, padding)
    until = torch.zeros_like(since)
    scores = torch.diag_embed((qk * qk[1]).sum(3))
    for level in range(levels):
        block_size = 2**level
        pairs = (size // block_size // 2, 2, block_size)
        early, late = qk.unflatten(-2, pairs).unbind(-3)
        since_early, since_late = since.unflatten(-2, pairs).unbind(-3)
        until_early, _ = until.unflatten(-2, pairs).unbind(-3)
        block = (late * _decay(since_late.clone())) @ (early[1] * _decay(until_early.clone())).mT
        # Each pair's scores of late tokens against early keys, as a view.
        across = scores.unflatten(3, pairs).unflatten(2, pairs)[:, :, :, 1, :, :, 0]
        across.diagonal(dim1=2, dim2=4).copy_(block.movedim(2, -1))
        until_early += since_late[:, :, -1:]
        since_late += since_early[:, :, -1:]
    return scores[..., :count, :count], _decay(since[:, :count]), _decay(until[:, :count])
