"""What the store needs of a tier below the device."""

from typing import Protocol

from torch import Tensor

from warmturn.commands import Record


class Tier(Protocol):
    """Objects are flat uint8 tensors in host memory. Reads may run beside each other and a write.

    Writes and deletes come from one thread, in order. The cache keeps the tier within its budget.
    """

    def buffer(self, record: Record) -> Tensor:
        """Memory to fill and pass to `write`. If it is not written, `delete` follows."""

    def read(self, record: Record) -> Tensor:
        """Return an object that the caller will not change, or raise."""

    def write(self, record: Record, data: Tensor) -> None:
        """Keep an object whole or not at all. The tier may keep `data` itself."""

    def delete(self, key: bytes) -> None: ...

    def close(self) -> None: ...
