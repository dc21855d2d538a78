"""The made-up steps on which a convolution or a scan is checked against torch.

Each has decodes beside a prefill with captures, and slots that hold NaN and must stay so.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.scan_buffers import PERIOD, buffer_parts
from warmturn.core.spec import Part, ScanInputs, StateClass, StateSpec
from warmturn.core.step import Capture, Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory, ScanBuffer
from warmturn.ops.reference import recurrent
from warmturn.ops.reference.recurrent import Gates

Conv = Callable[[Batch, Tensor, Tensor, Tensor, Tensor | None], Tensor]
Scan = Callable[[Batch, Tensor, Tensor, Tensor, Tensor, Gates], Tensor]
Flush = Callable[[ScanBuffer, Tensor], None]

_SLOTS = 7
_LIVE_SLOTS = [4, 0, 2]  # of the two decodes and the prefill
_CAPTURE_SLOTS = [5, 1]
_BUFFERED_TOKENS = 5
_ALIGNED_VALUES = 16  # as in the pool's slots, since Triton compiles anew for another alignment


class ConvShape(NamedTuple):
    width: int
    channels: int
    has_bias: bool
    dtype: torch.dtype  # of its input


class ScanShape(NamedTuple):
    state: tuple[int, ...]  # heads, key dim and value dim
    inputs: ScanInputs
    has_beta: bool
    has_buffer: bool


class _Noise:
    """Makes the same values in every trial, on any device."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device = device

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._device)


def try_conv(shape: ConvShape, device: torch.device, conv: Conv) -> list[Tensor]:
    """Return the outputs and the states of a mixed step, and then of one with only decodes."""
    noise = _Noise(device)
    states = torch.full((_SLOTS, shape.width - 1, shape.channels), torch.nan, device=device)
    for slot in _LIVE_SLOTS:
        states[slot] = noise(*states.shape[1:])
    taps = noise(shape.width, shape.channels)
    bias = noise(shape.channels) if shape.has_bias else None
    spans = _spans(prefill_tokens=20)
    outputs = []
    for step in (spans, spans[:2]):
        x = noise(sum(len(span.tokens) for span in step), shape.channels).to(shape.dtype)
        outputs.append(conv(Batch(step, Memory(1, {}, {}), device), states, x, taps, bias))
    return [*outputs, states]


def try_scan(
    shape: ScanShape, prefill_tokens: int, device: torch.device, scan: Scan
) -> list[Tensor]:
    """Return the outputs of a mixed step, and the true states after it."""
    noise = _Noise(device)
    buffer = _filled_slots(shape, noise, device)
    states = buffer.states
    memory = Memory(1, {}, {}, {states: buffer} if shape.has_buffer else {})
    tokens = prefill_tokens + 2
    heads, key_dim, value_dim = shape.state
    q, k = F.normalize(noise(2, tokens, shape.inputs.key_heads, key_dim), dim=-1)
    decays = (tokens, heads, key_dim) if shape.inputs.by_channel else (tokens, heads)
    # So weak a decay that the first state still shows after many tokens.
    log_decay = noise(*decays).abs() / -prefill_tokens
    gates = Gates(log_decay, noise(tokens, heads).sigmoid() if shape.has_beta else None)
    batch = Batch(_spans(prefill_tokens), memory, device)
    out = scan(batch, states, q, k, noise(tokens, heads, value_dim), gates)
    if shape.has_buffer:
        recurrent.flush_scan(buffer, batch.indices(_LIVE_SLOTS + _CAPTURE_SLOTS))
    # One by one, so that the prefill's large values hide no error in a decode's.
    return [out[:2], out[2:], *states]


def try_flush(shape: ScanShape, device: torch.device, flush: Flush) -> list[Tensor]:
    buffer = _filled_slots(shape, _Noise(device), device)
    flush(buffer, torch.tensor(_LIVE_SLOTS[:2], device=device))
    return [buffer.states, buffer.counts]


def _spans(prefill_tokens: int) -> list[Span]:
    """Return a decode that a buffer takes, one that flushes it, and a prefill with two captures."""
    no_pages = np.zeros((0, 1), np.int64)

    def span(start: int, tokens: int, slot: int, captures: tuple[Capture, ...] = ()) -> Span:
        return Span(start, np.zeros(tokens, np.int32), 0, slot, no_pages, no_pages, 0, captures)

    start = PERIOD + _BUFFERED_TOKENS
    end = start + prefill_tokens
    captures = tuple(map(Capture, (start + prefill_tokens // 4, end - 2), _CAPTURE_SLOTS))
    buffered, flushing, prefilling = _LIVE_SLOTS
    return [
        span(start, 1, buffered),
        span(PERIOD - 1, 1, flushing),
        span(start, prefill_tokens, prefilling, captures),
    ]


def _filled_slots(shape: ScanShape, noise: _Noise, device: torch.device) -> ScanBuffer:
    """Return slots with one scan's state and buffer. Every buffer claims to hold some tokens."""
    state = Part(0, "scan", StateClass.RECURRENT, shape.state, "float32", scan_inputs=shape.inputs)
    parts = [state, *buffer_parts(StateSpec((state,)))]
    sizes = [prod(part.shape) + -prod(part.shape) % _ALIGNED_VALUES for part in parts]
    slots = torch.full((_SLOTS, sum(sizes)), torch.nan, device=device)
    for slot in _LIVE_SLOTS:
        slots[slot] = noise(sum(sizes))
    states, keys, updates, decays, counts = (
        values[:, : prod(part.shape)].unflatten(1, part.shape)
        for part, values in zip(parts, slots.split(sizes, 1), strict=True)
    )
    decays.add_(3).sigmoid_()
    counts = counts.view(torch.int32).fill_(_BUFFERED_TOKENS)
    return ScanBuffer(states, keys, updates, decays, counts)
