"""What the prefix tree is made of. Each class says which component writes its fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import exp
from typing import TYPE_CHECKING

from warmturn.cache.index.tier_set import NO_TIERS, TierSet
from warmturn.cache.pages import Handles
from warmturn.core.commands import Record
from warmturn.core.request import Cause, Hints
from warmturn.core.spec import Tokens
from warmturn.core.transcript import Transcript

if TYPE_CHECKING:
    from hashlib import _Hash

# The time in which a fork's weight in `Point.popularity` falls to 1/e, in seconds.
FORK_MEMORY = 600.0


@dataclass(slots=True, eq=False)
class Node:
    """An unbranched run of tokens, from position `start` to `end`.

    `Tree` owns its shape, and `Residency` its state. When `Tree` splits a node, it divides the
    state between the two halves.
    """

    # Written by `Tree`.
    parent: Node | None
    root: bytes  # the key of its root
    start: int
    end: int
    tokens: Tokens

    # Written by `Residency`.
    # Its full KV on the device, from the block of `start`. Each page holds its block from the
    # block's first token. So where a child starts inside a block, a block table for a path through
    # that child uses the child's first page, and not the parent's last.
    pages: Handles
    # By tier: the position up to which the tier has its full KV, or `start` if it has none.
    kv_end: list[int]
    # By tier: how many of its children have any full KV there.
    children_with_kv: list[int]
    # The position up to which it has ever been computed.
    computed_end: int
    # Its full KV in the lower tiers, in order. After a split, the first may begin in an ancestor.
    kv_objects: list[StoredObject] = field(default_factory=list)
    # Positions that a lower tier could have resumed from, had it not failed, and how it failed.
    losses: dict[int, Cause] = field(default_factory=dict)
    # Its state was dropped because the next turn rewrote these tokens, and not for lack of room.
    abandoned: bool = False

    # Written by `Tree`.
    # By first token, or by all of an image's tags if the child begins with those.
    children: dict[int | bytes, Node] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)  # ascending, above `start`
    ref_count: int = 0  # the allocations whose paths end here
    visit: Visit | None = None  # the latest to pass through
    visited_child: Node | None = None  # the child that this visit went on to
    removed: bool = False  # it has left the tree, though a visit may still refer to it
    salt: str | None = None  # of a root, for KV events

    # Written by `Ranking`: for each ranking, the serial number of this node's current entry.
    rank_serials: dict[int, int] = field(default_factory=dict)
    # Written by `keys.py`: a position in the node, and the hash of the path up to there.
    running_hash: tuple[int, _Hash] | None = None

    def path(self) -> list[Node]:
        """Return the nodes from below the root down to this one."""
        nodes = []
        node = self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        nodes.reverse()
        return nodes

    def ancestor_at(self, position: int) -> Node:
        """Return this node or the ancestor with the token before `position`; for 0, the root."""
        node = self
        while node.start >= position and node.parent is not None:
            node = node.parent
        return node


@dataclass(slots=True, eq=False)
class Point:
    """A claim on the full KV before `position`, usually with the snapshot taken there.

    A tier in which the point has all the state that the model needs can resume from it, and there
    it is a resume point. A point without its snapshot only keeps the KV before it in the tier.

    Only points are ever evicted. Each tier keeps full KV exactly as far as its points reach.
    `Residency` writes all but the fork counts.
    """

    node: Node
    position: int
    # The tiers that keep the full KV before it.
    kv_tiers: TierSet = NO_TIERS
    # Those of them that also have its snapshot, if the model needs one, and so can resume here.
    resume_tiers: TierSet = NO_TIERS
    # Its snapshot on the device. The two are set and cleared together, and either may be empty.
    recurrent_pages: Handles | None = None
    window_pages: Handles | None = None
    # Its snapshot in the lower tiers.
    snapshot_objects: tuple[StoredObject, ...] = ()
    # The allocations whose latest point this is. While there is one, its KV stays on the device.
    pins: int = 0

    # How many prompts have diverged from an earlier one here, far from that one's end.
    forks: int = 0
    # The same count with older forks weighing less, as of the latest fork, and that fork's time.
    recent_forks: float = 0.0
    forked_at: float = 0.0

    def popularity(self, now: float) -> float:
        """Return about how many forks it has had in the last `FORK_MEMORY` seconds."""
        if not self.forks:
            return 0.0
        return self.recent_forks * exp((self.forked_at - now) / FORK_MEMORY)

    def count_fork(self, now: float) -> None:
        self.recent_forks = self.popularity(now) + 1
        self.forks += 1
        self.forked_at = now


@dataclass(slots=True, eq=False)
class StoredObject:
    """A range of full KV or a part of a snapshot, and its status in each local lower tier.

    `Transfers` writes it.
    """

    record: Record
    # For full KV, the node that has the token at `first`. For a snapshot, its point.
    owner: Node | Point
    # The position from which the tree uses the range. That is the record's start, unless the range
    # overlaps one that another server wrote.
    first: int
    wanted: TierSet = NO_TIERS  # the tiers that should have it
    present: TierSet = NO_TIERS  # the tiers that do
    writing: TierSet = NO_TIERS  # the tiers that it is being copied to
    readers: dict[int, int] = field(default_factory=dict)  # by tier: how many copies read it there
    # By tier: the bytes that it takes there. Until a write has ended, this is an estimate.
    sizes: dict[int, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Visit:
    """One request's passage through the tree. It outlives the request, for as long as a node does.

    Eviction judges a node by its latest visit, and a later prompt's miss is explained against it.
    `Sessions` writes every field.
    """

    node: Node  # where its path ends
    prompt_length: int
    last_active: float  # when it arrived, and once it has ended, when it ended
    anchors: frozenset[int] = frozenset()
    hints: Hints = field(default_factory=Hints)
    transcript: Transcript | None = None
    number: int = 0  # as in `Verdict`. Idle prefill has that of the request that it follows
    history_id: int | None = None  # the same for all turns of a history; None after a restart
    hit_position: int = 0
    reply_length: int = 0
    call_boundary: int | None = None  # where its reply has a snapshot, just before a tool call
    stop: str | None = None  # why its reply ended; None while it waits or runs

    edits: bool = False  # its prompt is an earlier history with changes
    continued: bool = False  # a later request has gone on from its end
    followed: bool = False  # a later request has continued or edited it
    # If it has no transcript: a later prompt that shares this many tokens is its next turn.
    next_turn_prefix: int = 0
    # The earlier visit whose reply this prompt replaces with another, and where the two diverge.
    # This may be a fork, so the old reply's state is kept until this history has a next turn.
    replaced: tuple[Visit, int] | None = None

    # For idle prefill: the ended visit whose next prompt this one computes in advance.
    idle_after: Visit | None = None
    # On that ended visit: the length of the prompt that idle prefill set out to compute.
    idle_prefill_length: int | None = None

    @property
    def is_active(self) -> bool:
        """Whether its request is still waiting or running."""
        return self.stop is None
