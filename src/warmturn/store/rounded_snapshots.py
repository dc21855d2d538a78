"""Rounds a slot's recurrent state to the int8 of a snapshot, and widens it again.

A rounded part is its codes, and then a scale for each row of each matrix (see `Part.nbytes`).
Stored state depends on that. Copies between tiers move a snapshot's bytes, and never come here.
"""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from warmturn.core.layout import Layout
from warmturn.core.spec import SCALE_BYTES, Part, StateClass, scales_offset

_LARGEST_CODE = 127
_LEAST_SCALE = 2.0**-100  # so that a row of zeros is not divided by zero


def round_state(layout: Layout, slot: Tensor) -> Tensor:
    """Return the bytes of a snapshot of `slot`, which is left as it is."""
    snapshot = slot.new_zeros(layout.state_bytes)
    for part, live, stored in _paired_parts(layout, slot, snapshot):
        if not part.is_narrow:
            stored.copy_(live)
            continue
        rows, codes, scales = _views(part, live, stored)
        scales.copy_(rows.abs().amax(1, keepdim=True).div_(_LARGEST_CODE).clamp_(_LEAST_SCALE))
        # bfloat16 may round a scale down, but by too little for a code to exceed the largest.
        codes.copy_((rows / scales.float()).round_())
    return snapshot


def widen_state(layout: Layout, snapshot: Tensor, slot: Tensor) -> None:
    """Fill `slot` from the bytes of a snapshot."""
    for part, live, stored in _paired_parts(layout, slot, snapshot):
        if part.is_narrow:
            rows, codes, scales = _views(part, live, stored)
            rows.copy_(codes).mul_(scales.float())
        else:
            live.copy_(stored)


def _paired_parts(
    layout: Layout, slot: Tensor, snapshot: Tensor
) -> Iterator[tuple[Part, Tensor, Tensor]]:
    """Yield each part of a snapshot, with its bytes in the slot and those in the snapshot."""
    for live in layout.spec.of(StateClass.RECURRENT):
        start = layout.slot_offsets[live]
        part = live.in_snapshot
        offset = layout.state_offsets[part]
        yield part, slot[start : start + live.nbytes], snapshot[offset : offset + part.nbytes]


def _views(part: Part, live: Tensor, stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a rounded part's live values, its codes and its scales, with the same rows."""
    rows = prod(part.shape[:-1])
    codes = stored[: part.value_bytes].view(torch.int8)
    scales = stored[scales_offset(part.value_bytes) :][: rows * SCALE_BYTES].view(torch.bfloat16)
    return live.view(torch.float32).view(rows, -1), codes.view(rows, -1), scales.view(rows, 1)
