"""Files in a durable tier that the tree does not use."""

from warmturn.core.commands import Record


class Orphans:
    """Owns the list of one tier's objects that the tree has let go of, or never used.

    They are not deleted until their room is needed, because keeping them costs nothing, and another
    server that uses the same folder may rely on them.
    """

    def __init__(self) -> None:
        self.records: dict[bytes, Record] = {}  # by key, the oldest first
        self.sizes: dict[bytes, int] = {}  # in bytes, by key
        self.size = 0  # their sum
        # The bytes of other models' files. The tier deletes those by itself once it is full.
        self.foreign_bytes = 0

    def add(self, record: Record, size: int) -> None:
        self.records[record.key] = record
        self.sizes[record.key] = size
        self.size += size

    def remove(self, key: bytes) -> int | None:
        """Take an object off the list. Return its size, if it was on it."""
        if self.records.pop(key, None) is None:
            return None
        size = self.sizes.pop(key)
        self.size -= size
        return size
