"""What a tier below the device must implement.

A tier implements `Tier`, or `DurableTier` if its objects outlive the process. The cache decides
which of this model's objects the tier holds, and keeps those within the tier's budget. It counts
`Record.size` for each: the state, the tokens, and 256 bytes for a header and padding. For a packed
object, it counts the packed size in place of the state's.

`host.py` is the shortest example of a `Tier`, and `disk.py` is a `DurableTier`. "Add a tier" in
docs/architecture.md says how to wire one in.
"""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from warmturn.core.commands import Record
from warmturn.store.extents import Extents
from warmturn.store.packing.codecs import State


class Tier(Protocol):
    """Keeps objects under their records' keys.

    An object's state is a flat uint8 tensor, or `Extents` of several, or either of those `Packed`.
    The methods here, except `close`, are called on background threads. Reads may run beside each
    other and beside a write. The other calls come from one thread, in order.

    Only `buffer`, `write` and `read` may raise. The cache then counts a fault, and recomputes the
    state if it is needed. If `read` fails for a passing reason, the object stays, and the tier is
    not read for a while. Those errors are `UnavailableError`, and the ones that
    `errors.is_transient` accepts, such as `MemoryError` and any `RuntimeError`. Any other error
    from `read` has the object deleted as damaged.
    """

    def buffer(self, record: Record) -> Tensor | Extents:
        """Return `record.nbytes` of memory, which the caller fills and passes to `write`."""

    def write(self, record: Record, data: Any) -> None:
        """Keep an object, whole or not at all.

        `data` is what `buffer` returned, or else one tensor, raw or `Packed`, that may be on the
        device. Its memory may be reused once `write` returns, so copy it rather than keep it.
        """

    def discard(self, record: Record) -> None:
        """Clean up after a copy into this tier has failed, such as by freeing its buffer.

        If another server has written an object under the same key, that object must stay.
        """

    def read(self, record: Record) -> State:
        """Return an object as it was written, which the caller will not change.

        Raise an error such as `format.DamagedError` if the object is missing or damaged.
        """

    def delete(self, key: bytes) -> None:
        """Remove an object, if it is there."""

    def close(self) -> None:
        """Release the tier's resources at shutdown."""


@runtime_checkable
class DurableTier(Tier, Protocol):
    """A tier that outlives the process. Its `TierConfig` must say `durable=True`.

    It stores every field of an object's `Record` with the object, because the cache rebuilds its
    index from the records after a restart. It also checks what it reads against a checksum, since
    the cache cannot tell damaged bytes from sound ones. `format.py` does both.

    Other models' objects may share the tier's budget. The cache knows only their total size, so the
    tier itself must remove them when a write needs their room.
    """

    # `scan` sets these two.
    foreign_bytes: int  # of other models' objects, or 0 if the tier keeps none
    damaged: int  # how many unreadable objects it has removed

    def scan(self) -> dict[Record, float]:
        """Return this model's objects from earlier runs, with their ages in seconds.

        It is called once, at start, before any other method.
        """

    def packed_bytes(self, key: bytes) -> int | None:
        """Return the packed size of the state of an object from `scan`, or None if it is raw."""

    def vanished(self, record: Record) -> list[bytes]:
        """Return the keys of objects that something else has removed since the last call.

        It is called before `record` is written, on the same thread, so that the cache can fill any
        gap in the KV before it. A tier that nothing else changes returns an empty list.
        """
