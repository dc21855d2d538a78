"""With several ranks, each stores its own *part* of every object, under the object's one record.

All parts of an object have one size, so only what this file derives can tell them apart. Users'
cache folders and remote stores hold those values, so they must never change.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple


class Part(NamedTuple):
    rank: int = 0
    ranks: int = 1

    @property
    def all(self) -> list["Part"]:
        """This part and its siblings, by rank."""
        return [Part(rank, self.ranks) for rank in range(self.ranks)]

    @property
    def infix(self) -> str:
        """What follows the key in the name of its file."""
        return "" if self.ranks == 1 else f".rank{self.rank}of{self.ranks}"

    @property
    def seed(self) -> int:
        """The seed of its header's checksum, so that it counts as damaged in a sibling's place."""
        return 0 if self.ranks == 1 else self.ranks << 16 | self.rank

    def remote_key(self, key: bytes) -> bytes:
        """Return its key in a remote store, given the object's."""
        if self.ranks == 1:
            return key
        return hashlib.sha256(key + f"warmturn parts 1{self.infix}".encode()).digest()


WHOLE = Part()


def largest_packed(packed_bytes: Sequence[int | None]) -> int | None:
    """Return the largest of the parts' packed sizes, or None if any part is raw.

    The cache counts one rank's bytes, so it must count this for every rank to stay within budget.
    """
    return None if None in packed_bytes else max(filter(None, packed_bytes))
