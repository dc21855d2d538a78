"""What a durable tier keeps only because it has the room."""

from warmturn.cache.index.nodes import Point
from warmturn.core.commands import Record


class Surplus:
    """It has been written already, so keeping it costs nothing. It goes before anything else does.

    The cache can only guess that nobody will ask for a point again, and other servers that share
    the folder may rely on files that this one has no use for.
    """

    def __init__(self) -> None:
        # Thinned or abandoned, the oldest first.
        self.points: dict[Point, None] = {}
        # Other models' files, which the tier removes by itself once it is full.
        self.foreign_bytes = 0
        # Objects that the tree has let go of or never used, by key, the oldest first.
        self.strays: dict[bytes, Record] = {}
        self.stray_bytes = 0

    def add_stray(self, record: Record) -> None:
        self.strays[record.key] = record
        self.stray_bytes += record.size

    def take_stray(self, key: bytes) -> bool:
        """Stop counting an object here. Return whether it was a stray."""
        record = self.strays.pop(key, None)
        if record is not None:
            self.stray_bytes -= record.size
        return record is not None
