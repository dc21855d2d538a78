"""The tensors in which operators find their state."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

PartKey = tuple[int, str]  # a part's layer and name


@dataclass(frozen=True, eq=False)
class Memory:
    """Views of the device pool. Positions that nothing has written may hold anything, even NaN."""

    page_tokens: int
    # KV parts are [pages * page_tokens, *shape], and recurrent parts [slots, *shape]. Only the
    # first dimension may have gaps between its entries.
    tensors: Mapping[PartKey, Tensor]
    # Which column of its class's page table each KV part uses.
    columns: Mapping[PartKey, int]
