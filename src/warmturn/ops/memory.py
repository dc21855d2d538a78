"""The tensors in which operators read and write KV and recurrent state."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

# A part is one tensor of a layer's state, such as its "k", "v", "conv" or "scan".
PartKey = tuple[int, str]  # (layer, name)


@dataclass(frozen=True, eq=False)
class Memory:
    """Views of the device pool, which owns the bytes. Unwritten positions may hold even NaN."""

    page_tokens: int
    # KV parts are [pages * page_tokens, *shape], and recurrent parts [slots, *shape]. Only the
    # first dimension may have gaps between its entries.
    tensors: Mapping[PartKey, Tensor]
    # For each KV part, the column of the block table (full or window) that lists its pages.
    columns: Mapping[PartKey, int]
