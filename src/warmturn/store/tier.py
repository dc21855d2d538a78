"""What the store needs of a tier below the device."""

from typing import Any, Protocol

from torch import Tensor

from warmturn.core.commands import Record
from warmturn.store.extents import Extents


class Tier(Protocol):
    """Objects are in host memory: a flat uint8 tensor, or `Extents` of several.

    Reads may run beside each other and a write. Writes and deletes come from one thread, in order.
    The cache keeps the tier within its budget.
    """

    def buffer(self, record: Record) -> Tensor | Extents:
        """Memory to fill and pass to `write`. If it is not written, `discard` follows."""

    def discard(self, record: Record) -> None:
        """Take back a buffer. An object that another server wrote under its key must stay."""

    def read(self, record: Record) -> Tensor | Extents:
        """Return an object that the caller will not change, or raise."""

    def write(self, record: Record, data: Any) -> None:
        """Keep an object whole or not at all. `data` is a tensor, or what `buffer` returned."""

    def delete(self, key: bytes) -> None: ...

    def close(self) -> None: ...
