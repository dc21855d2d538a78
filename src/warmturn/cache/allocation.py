"""One request's hold on the cache, from its arrival to its end."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.pages import Handles, no_pages
from warmturn.cache.stats import Tally
from warmturn.core.commands import DEVICE, Copy, Fault, Record
from warmturn.core.layout import Layout
from warmturn.core.request import Cause, Handover, Reuse
from warmturn.core.spec import Tokens
from warmturn.core.transcript import Culprit


@dataclass(slots=True, eq=False)
class Hit:
    """The cheapest way to resume on a path."""

    path: list[Node]
    tiers: int  # the mask of tiers that may be read
    reach: list[int]  # by tier: how far full KV reaches on the path
    known: int  # how far the path has ever been computed
    position: int = 0  # full KV is reused up to here
    start: int = 0  # computing starts here: earlier than `position` if windows are rebuilt
    point: Point | None = None  # whose snapshot to use, unless that is the remote tier's
    snapshot_tier: int = DEVICE
    load_seconds: float = 0.0
    passed_over: int = 0  # a deeper hit lay here, in a tier too slow to be worth it

    @property
    def on_device(self) -> int:
        """How much of its full KV needs no load."""
        return min(self.position, self.reach[DEVICE])


@dataclass(slots=True, eq=False)
class Lease:
    visit: Visit
    buffer: Tokens
    length: int  # of the prompt and the reply so far
    node: Node  # the path to here holds the first `inserted` tokens
    inserted: int
    full: Handles
    window: Handles
    marks: tuple[int, ...] = ()
    # Up to here, tokens that the tree lacked stand in for those of an earlier prompt.
    replaces: int = 0
    parted: int = 0  # where it differs from that one
    culprit: Culprit | None = None
    forgotten: int = 0  # up to here it was computed before, though the tree no longer knows it
    store: bool = True  # without it, the lease leaves nothing in the tree
    # Where it left an earlier prompt, if that was far from that one's end.
    fork: int = 0
    tenant: str = ""
    turn: float = 0.0  # its place in the queue, as a time
    handover: Handover | None = None
    asking: bool = False  # it waits, until `deadline`, to hear what the remote tier has
    offer: list[Record] = field(default_factory=list)  # the objects of that tier's deepest point
    unanswered: bool = False  # that tier was too slow to say, or was not asked for that reason
    elsewhere: int = 0  # how much of the prompt other servers may have put there

    # These and its page tables are the sequence's state, while it is admitted.
    window_start: int = 0
    slot: int = -1
    position: int = 0  # tokens that the state has taken in
    hit: Hit | None = None
    pin: Point | None = None  # its latest point, which keeps the tree's copy of its KV
    captures: list[int] = field(default_factory=list)  # ascending

    # While its state is being loaded: the copies, and the pages of its recurrent snapshot.
    loads: set[Copy] = field(default_factory=set)
    snapshot: Handles | None = None
    deadline: float = 0.0
    fault: Fault | None = None
    # A load that would have reached this position failed, for this cause.
    lost: tuple[int, Cause] | None = None
    blocked_since: float | None = None  # it has been waiting for stores to free pages

    repeat: bool = False  # as in `Prompt`
    # Both are set when it first runs.
    tally: Tally | None = None
    reuse: Reuse | None = None
    furthest: int = 0  # the position that it had reached when it was last preempted

    @classmethod
    def of(cls, visit: Visit, tokens: Tokens, length: int, layout: Layout) -> Self:
        tables = no_pages(layout.full_columns), no_pages(layout.window_columns)
        return cls(visit, tokens, length, visit.node, min(length, visit.node.end), *tables)

    @property
    def tokens(self) -> Tokens:
        return self.buffer[: self.length]

    @property
    def ahead_of(self) -> Visit | None:
        return self.visit.ahead_of

    @property
    def reusable(self) -> int:
        """The deepest place where it could resume, since its last token must be computed."""
        # The tree lacks the tokens of a prompt that opted out, but the remote tier may have them.
        return min(self.inserted, self.length - 1) if self.store else self.length - 1

    @property
    def admitted(self) -> bool:
        return self.hit is not None

    def append(self, token: int) -> None:
        if self.length == len(self.buffer):
            self.buffer = np.concatenate((self.buffer, np.empty(self.length // 8 + 256, np.int32)))
        self.buffer[self.length] = token
        self.length += 1
