"""What the cache asks the runner to do with state, and the answers that it gets back.

The cache only decides. It queues these commands, and `store/executor.py` carries them out in order,
before the next forward pass. They are plain data, and an answer names its command by id, so both
can cross a process boundary.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count
from typing import NamedTuple

from warmturn.core.spec import PageTable, StateClass, Tokens

# Tiers are numbered from the fastest down: the device, the packed tier inside the device's memory,
# host RAM, disk and the remote store, leaving out those that are not in use.
DEVICE = 0
# The most bytes that a lower tier may add to an object for its header and padding. They count
# against the tier's budget.
OBJECT_OVERHEAD = 256

_next_id = count().__next__


@dataclass(slots=True, eq=False)
class Record:
    """Describes a stored object: a range of full KV, or one class's part of a snapshot."""

    key: bytes
    root: bytes  # the hash of the model, the tenant and the salt
    parent: bytes  # the key of the full KV that holds the token before this range or snapshot
    kind: StateClass
    start: int
    end: int
    tokens: Tokens  # only full KV has any; after a restart, the tree is rebuilt from them
    nbytes: int  # of the state alone

    @property
    def size(self) -> int:
        """The bytes that the object takes from a tier's budget, if it is raw."""
        return self.size_as(None)

    def size_as(self, packed_bytes: int | None) -> int:
        """The same, if its state is packed to `packed_bytes`. None means that it is raw."""
        state_bytes = self.nbytes if packed_bytes is None else packed_bytes
        return state_bytes + self.tokens.nbytes + OBJECT_OVERHEAD


@dataclass(slots=True, eq=False)
class Copy:
    """Copy an object from one tier to another, in the background. The answer is a `Copied`."""

    record: Record
    source: int
    target: int
    # If either tier is the device: the pages there that hold positions `first` to `last` of the
    # object. Row 0 of the table is the block of `first`.
    pages: PageTable | None = None
    first: int = 0
    last: int = 0
    # Whether a lower tier is to keep the object packed. It keeps it raw if that is no larger.
    pack: bool = False
    # If the target is the packed tier, which lies in the device's pool: the pages to fill, in
    # order. They have room for the raw object, and the cache takes back those that stay empty.
    room: PageTable | None = None
    id: int = field(default_factory=_next_id)


class Revoke(NamedTuple):
    """Stop a copy from touching its device pages from now on. The copy is still answered."""

    copy_id: int


@dataclass(slots=True, eq=False)
class Find:
    """Ask the remote tier for the objects of its deepest resume point on `tokens`, past `after`.

    The answer is a `Found`.
    """

    root: bytes
    tokens: Tokens
    after: int
    id: int = field(default_factory=_next_id)


class CancelFind(NamedTuple):
    """Nothing waits for this `Find` any more, so it need not be answered."""

    find_id: int


@dataclass(slots=True, eq=False)
class Survey:
    """Ask the remote tier which objects it lacks for the resume points at `positions` (ascending).

    The answer is a `Found`.
    """

    root: bytes
    tokens: Tokens
    positions: list[int]
    id: int = field(default_factory=_next_id)


class Delete(NamedTuple):
    """Remove an object from a lower tier."""

    tier: int
    key: bytes


class ClonePages(NamedTuple):
    """Copy device pages, so that a sequence can write to a page that it shared."""

    source: PageTable
    target: PageTable


class SaveState(NamedTuple):
    """Copy the recurrent state in a slot to a snapshot's pages."""

    slot: int
    pages: PageTable


class RestoreState(NamedTuple):
    """Fill a slot from a snapshot's pages, or with zeros if there is no snapshot."""

    slot: int
    pages: PageTable | None


class Poison(NamedTuple):
    """Fill freed pages with NaN. Only tests turn this on, with `CacheConfig.poison`."""

    pages: PageTable


Command = (
    Copy
    | Revoke
    | Find
    | CancelFind
    | Survey
    | Delete
    | ClonePages
    | SaveState
    | RestoreState
    | Poison
)


class Fault(StrEnum):
    """Why a copy failed."""

    DAMAGED = "damaged"  # the source is missing or fails its checksum
    UNREAD = "unread"  # the source may be sound, but a local tier cannot read it just now
    UNWRITTEN = "unwritten"  # the target refused the object
    SLOW = "slow"  # the copy was revoked, or the remote store did not answer


class Copied(NamedTuple):
    """A copy has ended, successfully unless there is a `fault`."""

    copy_id: int
    seconds: float
    fault: Fault | None = None
    # If the object is packed: the bytes that its state takes in the target tier, or for a copy to
    # the device, in the source tier. That is always less than `Record.nbytes`.
    packed_bytes: int | None = None
    # With several ranks, that is the largest part's. This is the sum of the parts as they moved.
    moved_bytes: int | None = None


class Found(NamedTuple):
    """The answer to a `Find` or a `Survey`."""

    query_id: int
    records: list[Record] | None  # None if the remote store did not answer


class Vanished(NamedTuple):
    """A user or another server has removed these objects. No command asks for this answer."""

    tier: int
    keys: list[bytes]


Answer = Copied | Found | Vanished
