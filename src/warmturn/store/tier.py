"""What a tier below the device must implement.

To add a tier, implement `Tier`, and add it with its `TierConfig` in `engine/build.py:_open_tiers`.
The cache decides what the tier holds and keeps it within its budget, so a tier has no index, policy
or eviction of its own. `host.py` is the shortest example.
"""

from typing import Any, Protocol

from torch import Tensor

from warmturn.core.commands import Record
from warmturn.store.extents import Extents


class Tier(Protocol):
    """Keeps objects under their records' keys.

    An object's bytes are in host memory: a flat uint8 tensor, or `Extents` of several. All methods
    but `close` are called on background threads. Reads may run beside each other and beside a
    write. The other calls come from one thread, in order. Any method but `delete` and `discard` may
    raise, and the cache then counts a fault and recomputes the state.

    If the tier is `durable`, it must also list its objects at start, for `CacheManager.recover`.
    `DiskTier.scan` does that.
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
