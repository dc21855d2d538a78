"""What the cache asks of the store. Commands are carried out in order, before the next step."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from warmturn.core.spec import StateClass, Tokens
from warmturn.core.step import PageTable

DEVICE = 0  # tiers are numbered from the top
# What a lower tier may add to an object, besides its tokens, at the cost of the tier's budget.
OBJECT_OVERHEAD = 256


@dataclass(slots=True, eq=False)
class Record:
    """Describes an object in a lower tier: a range of full KV, a window or a recurrent snapshot."""

    key: bytes
    root: bytes  # the hash of the model, the tenant and the salt
    parent: bytes  # the full KV that holds the token before this range, or before this snapshot
    kind: StateClass
    start: int
    end: int
    tokens: Tokens  # full KV alone carries its tokens; the tree is rebuilt from them
    nbytes: int

    @property
    def size(self) -> int:
        return self.nbytes + self.tokens.nbytes + OBJECT_OVERHEAD


@dataclass(slots=True, eq=False)
class Copy:
    """Move an object between tiers, beside the step loop. The store answers with a `Copied`."""

    record: Record
    source: int
    target: int
    # The device's side: positions `first` to `last` of the object, in a table whose row 0 is the
    # block of `first`.
    pages: PageTable | None = None
    first: int = 0
    last: int = 0


class Fault(StrEnum):
    DAMAGED = "damaged"  # the source is missing or fails its checksum
    UNREAD = "unread"  # the source may be sound, but the machine lacked the means to read it
    UNWRITTEN = "unwritten"  # the target refused the object
    SLOW = "slow"  # the copy was revoked, or the store did not answer


class Copied(NamedTuple):
    copy: Copy
    seconds: float
    fault: Fault | None = None


@dataclass(slots=True, eq=False)
class Find:
    """Ask the remote tier for the objects of its deepest whole point on `tokens`, past `after`."""

    root: bytes
    tokens: Tokens
    after: int
    late: bool = False  # set once nothing waits for the answer


@dataclass(slots=True, eq=False)
class Survey:
    """Ask the remote tier which objects it lacks of the points at ascending `positions`."""

    root: bytes
    tokens: Tokens
    positions: list[int]


class Found(NamedTuple):
    question: Find | Survey
    records: list[Record] | None  # None if the store did not answer


class Vanished(NamedTuple):
    """The store has noticed, unasked, that a user or another server has removed these objects."""

    tier: int
    keys: list[bytes]


class Revoke(NamedTuple):
    """From here on, the copy must not touch its device pages. It is still answered."""

    copy: Copy


class Delete(NamedTuple):
    tier: int
    key: bytes


class ClonePages(NamedTuple):
    source: PageTable
    target: PageTable


class SaveState(NamedTuple):
    slot: int
    pages: PageTable


class RestoreState(NamedTuple):
    """Fill a slot from a snapshot, or with zeros if there is none."""

    slot: int
    pages: PageTable | None


class Poison(NamedTuple):
    """Fill freed pages with NaN. Only a cache in its checking mode asks for this."""

    pages: PageTable


Command = Copy | Find | Survey | Revoke | Delete | ClonePages | SaveState | RestoreState | Poison
Answer = Copied | Found | Vanished
