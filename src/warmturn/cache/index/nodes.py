"""What the prefix tree is made of. Sets of tiers are bit masks."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import exp
from typing import TYPE_CHECKING

from warmturn.cache.pages import Handles
from warmturn.core.commands import Record
from warmturn.core.request import Cause, Hints
from warmturn.core.spec import Tokens
from warmturn.core.transcript import Transcript

if TYPE_CHECKING:
    from hashlib import _Hash

    from warmturn.cache.policy.session_model import History

FORK_MEMORY = 600.0


@dataclass(slots=True, eq=False, weakref_slot=True)
class Visit:
    """One request's passage through the tree: all that eviction knows about a session."""

    node: Node  # where it ends
    length: int  # of its prompt
    time: float  # when it came, then when it ended
    anchors: frozenset[int] = frozenset()
    hints: Hints = field(default_factory=Hints)
    reply: int = 0  # tokens
    resumed: int = 0  # where its hit ended
    # Why its reply ended. None while it waits or runs.
    stop: str | None = None
    # A later request went on from its end.
    continued: bool = False
    followed: bool = False  # a later request has continued or edited it
    edits: bool = False  # it is an earlier history, changed
    history_id: int = 0  # the same for the turns of one history
    # Since when its history has had turns that the durable tier lacks.
    unsaved_since: float | None = None
    watched: bool = False  # for prefetching
    history: History | None = None
    # For idle prefill: the visit whose next prompt this one foresees.
    ahead_of: Visit | None = None
    foreseen: int = 0  # the length of the history that idle prefill set out to compute after it
    transcript: Transcript | None = None
    # Without a transcript: how much of the prompt a later one must share to be its next turn.
    settled: int = 0
    # The visit whose reply this prompt has exchanged for another, and where. That may be a fork, so
    # the reply is kept until this history goes on.
    replaced: tuple[Visit, int] | None = None


@dataclass(slots=True, eq=False)
class Blob:
    """An object of the lower tiers, and where it stands in each."""

    record: Record
    # The node that holds the token at `first` of a range of full KV, or a snapshot's point.
    owner: Node | Point
    # The tree uses the range from here. That is its start, unless it overlaps one that another
    # server wrote.
    first: int
    wanted: int = 0
    present: int = 0
    writing: int = 0
    readers: dict[int, int] = field(default_factory=dict)  # copies that read it, by tier


@dataclass(slots=True, eq=False)
class Point:
    """A claim on the full KV before `position`, with the snapshot that resumes there.

    Points are all that is ever evicted: a tier keeps KV just as far as its points reach.
    """

    node: Node
    position: int
    # The tiers that keep the KV before it, and those of them that have its snapshot too.
    held: int = 0
    whole: int = 0
    # Its snapshot, on the device and below.
    state: Handles | None = None
    window: Handles | None = None
    blobs: tuple[Blob, ...] = ()
    pins: int = 0
    # How many prompts have left an earlier one here, far from that one's end.
    forks: int = 0
    # The same count, fading with time, as it stood at the last of them.
    recent_forks: float = 0.0
    forked_at: float = 0.0

    def popularity(self, now: float) -> float:
        """About how many forks it has had in the last `FORK_MEMORY` seconds."""
        return self.recent_forks and self.recent_forks * exp((self.forked_at - now) / FORK_MEMORY)

    def count_fork(self, now: float) -> None:
        self.forks += 1
        self.recent_forks, self.forked_at = self.popularity(now) + 1, now


@dataclass(slots=True, eq=False)
class Node:
    """An unbranched run of tokens, from `start` to `end`."""

    parent: Node | None
    root: bytes
    start: int
    end: int
    tokens: Tokens
    # Its device pages, from the block of `start`. Each holds its block from the block's first
    # token, so on a path a child's first page stands in for its parent's last.
    pages: Handles
    # By tier: how far full KV reaches (`start` if there is none), and how many children have any.
    reach: list[int]
    branches: list[int]
    # How far it has ever been computed.
    known: int
    children: dict[int, Node] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)  # ascending, above `start`
    # Stored full KV, in order. A split may leave the first one beginning in an ancestor.
    extents: list[Blob] = field(default_factory=list)
    # Positions that could have been resumed from a lower tier, had the tier not failed, and how.
    losses: dict[int, Cause] = field(default_factory=dict)
    abandoned: bool = False  # its state was given up since the next turn rewrote it, not for room
    visit: Visit | None = None  # the latest to pass through
    onward: Node | None = None  # the child that it went on to
    ranks: dict[int, int] = field(default_factory=dict)  # its entry in each of eviction's orders
    removed: bool = False  # from the tree. A visit may still point to it
    leases: int = 0  # requests that end here
    chain: tuple[int, _Hash] | None = None  # the running hash at some position
    salt: str | None = None  # of a root, for events

    def path(self) -> list[Node]:
        """The nodes from below the root down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        nodes.reverse()
        return nodes

    def holder(self, position: int) -> Node:
        """The node on the way here that holds the token before `position`; for 0, the root."""
        node = self
        while node.start >= position and node.parent is not None:
            node = node.parent
        return node
