"""Stored objects in a store that must be told a value's size in order to look for it: LMCache.

An object is one value, whose key ends with the size of its state. It is always raw, since a reader
could not know a packed size.
"""

from warmturn.core.commands import Record
from warmturn.store import format
from warmturn.store.parts import WHOLE, Part
from warmturn.store.remote.client import Client
from warmturn.store.remote.objects import Objects, name

_ANY_SIZE = 2**63


def state_bytes_of(key: str) -> int:
    """Return the bytes of state in the value of a key. That is 0 for one of the catalog's flags."""
    return int(key.rpartition("/")[2])


class WholeObjects(Objects):
    def __init__(self, client: Client, part: Part = WHOLE) -> None:
        super().__init__(client, piece_bytes=_ANY_SIZE, versions=[format.RAW], part=part)

    def read_stored(self, record: Record) -> format.Bytes:
        """Read an object. If it is damaged, read the copy that a server has written since.

        LMCache cannot delete, so every server meets the damaged one first.
        """
        try:
            return super().read_stored(record)
        except format.DamagedError:
            if self.has_all_pieces([record]) == [False]:
                raise
        return super().read_stored(record)

    def _names(self, key: bytes, nbytes: int, version: int) -> list[str]:
        return [name(key, nbytes, version)]
