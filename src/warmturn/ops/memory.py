"""The tensors in which operators read and write KV and recurrent state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from warmturn.core.scan_buffers import PART_NAMES

# A part is one tensor of a layer's state, such as its "k", "v", "conv" or "scan".
PartKey = tuple[int, str]  # (layer, name)


class ScanBuffer(NamedTuple):
    """A scan's state, and the tokens that are not in it yet. See `core/scan_buffers.py`.

    All five are views of the slots, so they have the same bytes between one slot and the next.
    """

    states: Tensor  # [slots, heads, key dim, value dim]
    keys: Tensor  # [slots, key heads, entries, key dim]
    updates: Tensor  # [slots, heads, entries, value dim]
    decays: Tensor  # [slots, heads, entries, key dim or 1]: the factors, not their logarithms
    counts: Tensor  # [slots, heads, groups of columns]: the entries in use, the same in each

    @property
    def by_channel(self) -> bool:
        """Whether each channel of a key has a decay of its own."""
        return self.decays.shape[3] > 1


def scan_buffers_in(tensors: Mapping[PartKey, Tensor]) -> dict[Tensor, ScanBuffer]:
    """Return `Memory.scan_buffers` for a device pool's tensors."""
    layers = [layer for layer, name in tensors if name == PART_NAMES[0]]
    buffers = [
        ScanBuffer(*(tensors[layer, name] for name in ("scan", *PART_NAMES))) for layer in layers
    ]
    return {buffer.states: buffer for buffer in buffers}


@dataclass(frozen=True, eq=False)
class Memory:
    """Views of the device pool, which owns the bytes. Unwritten positions may hold even NaN."""

    page_tokens: int
    # KV parts are [pages * page_tokens, *shape], and recurrent parts [slots, *shape]. Only the
    # first dimension may have gaps between its entries.
    tensors: Mapping[PartKey, Tensor]
    # For each KV part, the column of the block table (full or window) that lists its pages.
    columns: Mapping[PartKey, int]
    # With `use_replayssm`: the buffer of each scan's state, by that very tensor of `tensors`.
    scan_buffers: Mapping[Tensor, ScanBuffer] = field(default_factory=dict)
