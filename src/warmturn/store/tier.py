"""What a tier below the device must implement.

A tier implements `Tier`, or `DurableTier` if its objects outlive the process. The cache decides
what it holds and keeps it within its budget, so it has no index, policy or eviction of its own.
`host.py` is the shortest example. "Add a tier" in docs/architecture.md says how to wire one in.
"""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from warmturn.core.commands import Record
from warmturn.store.extents import Extents


class Tier(Protocol):
    """Keeps objects under their records' keys.

    An object's bytes are in host memory: a flat uint8 tensor, or `Extents` of several. All methods
    but `close` are called on background threads. Reads may run beside each other and beside a
    write. The other calls come from one thread, in order.

    Only `buffer`, `write` and `read` may raise. The cache then counts a fault, and recomputes the
    state if it is needed. `UnavailableError` counts as a slow tier. From `read`, an error that
    `errors.is_transient` accepts pauses the tier, and any other has the object deleted as damaged.
    """

    def buffer(self, record: Record) -> Tensor | Extents:
        """Return `record.nbytes` of memory, which the caller fills and passes to `write`."""

    def write(self, record: Record, data: Any) -> None:
        """Keep an object, whole or not at all.

        `data` is what `buffer` returned, or a tensor that was read from another tier.
        """

    def discard(self, record: Record) -> None:
        """Clean up after a copy into this tier has failed, such as by freeing its buffer.

        If another server has written an object under the same key, that object must stay.
        """

    def read(self, record: Record) -> Tensor | Extents:
        """Return an object, which the caller will not change. Raise if it is missing or damaged."""

    def delete(self, key: bytes) -> None:
        """Remove an object, if it is there."""

    def close(self) -> None:
        """Release the tier's resources at shutdown."""


@runtime_checkable
class DurableTier(Tier, Protocol):
    """A tier that outlives the process. Its `TierConfig` must say `durable=True`."""

    # `scan` sets these two.
    foreign_bytes: int  # of other models' objects, which count against the same budget
    damaged: int  # the unreadable objects that it has removed

    def scan(self) -> dict[Record, float]:
        """At start, return this model's objects from earlier runs, with their ages in seconds."""
