"""Files in a durable tier that the tree does not use."""

from warmturn.core.commands import Record


class Orphans:
    """Owns the list of one tier's objects that the tree has let go of, or never used.

    They are not deleted until their room is needed, because keeping them costs nothing, and another
    server that uses the same folder may rely on them.
    """

    def __init__(self) -> None:
        self.records: dict[bytes, Record] = {}  # by key, the oldest first
        self.size = 0  # bytes
        # The bytes of other models' files. The tier deletes those by itself once it is full.
        self.foreign_bytes = 0

    def add(self, record: Record) -> None:
        self.records[record.key] = record
        self.size += record.size

    def remove(self, key: bytes) -> bool:
        """Take an object off the list. Return whether it was on it."""
        record = self.records.pop(key, None)
        if record is None:
            return False
        self.size -= record.size
        return True
