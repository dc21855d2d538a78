"""One sequence's hold on the cache, from its arrival until it is released."""

from bisect import insort
from dataclasses import dataclass
from enum import Enum, auto

from warmturn.cache.block_tables import BlockTables
from warmturn.cache.index.nodes import Point, Visit
from warmturn.cache.index.tree import Tree
from warmturn.cache.lookup import Hit, Query
from warmturn.cache.sessions.sessions import Link
from warmturn.cache.stats import RequestStats
from warmturn.cache.tiers.remote import LookupStatus, RemoteLookup
from warmturn.cache.tiers.residency import Residency
from warmturn.core.commands import Copy, Fault
from warmturn.core.request import Loss, Prompt, Reuse
from warmturn.core.tokens import TokenBuffer


class Purpose(Enum):
    REQUEST = auto()
    IDLE = auto()  # the engine's own work: idle prefill, or the health probe
    PREFETCH = auto()  # it only loads a hit to the device, and never runs


class Phase(Enum):
    """An allocation goes from QUEUED to READY, through LOADING if its hit is in a lower tier.

    A preemption or a failed load takes it back to QUEUED.
    """

    QUEUED = auto()  # it holds a path in the tree, but no pages
    LOADING = auto()  # it has its pages, and its hit is being copied into them
    READY = auto()  # the model can run it


@dataclass(slots=True, eq=False)
class PendingLoad:
    """The copies that bring one hit to the device."""

    copies: dict[int, Copy]  # by id: those that have not ended yet
    deadline: float
    fault: Fault | None = None  # that of the first copy to fail


class Allocation:
    """Owns a sequence's path in the tree, its hit, pages and position, and its miss's explanation.

    Only the methods of this class write its fields, and only the cache calls them, apart from
    `use_chunk` and `use_backup`. The scheduler, the engine and the simulator read them.
    """

    def __init__(
        self,
        purpose: Purpose,
        prompt: Prompt,
        tokens: TokenBuffer,
        visit: Visit,
        link: Link,
        tables: BlockTables,
    ) -> None:
        self.purpose = purpose
        self.prompt = prompt
        self.tokens = tokens  # the sequence's: it grows as the reply does
        self.visit = visit

        # Its path in the tree ends at `node`, and holds the first `inserted` tokens.
        self.node = visit.node
        self.inserted = min(tokens.length, visit.node.end)

        # Its state on the device. While it is QUEUED, it has none.
        self.phase = Phase.QUEUED
        self.hit: Hit | None = None
        self.load: PendingLoad | None = None  # while it is LOADING
        self.tables = tables
        self.slot: int | None = None  # which the scheduler has lent it; a prefetch has none
        self.position = 0  # how many tokens its state covers
        self.pin: Point | None = None  # its latest point, whose KV cannot be evicted
        self.captures: list[int] = []  # the positions where it will take snapshots, ascending
        self.furthest = 0  # the highest position at which it has been suspended
        # If its prompt is scored: the first position whose logits that still needs.
        self.unscored: int | None = 0 if prompt.scored and tokens.length > 1 else None
        self.boundary_point: Point | None = None  # the one that it added at a call boundary

        # What explains its miss.
        self.link = link
        self.remote = RemoteLookup()
        self.loss: Loss | None = None  # a hit that it had to do without
        self.stats: RequestStats | None = None  # once a request has first been READY

    @property
    def awaits_remote_lookup(self) -> bool:
        return self.remote.status is LookupStatus.PENDING

    @property
    def reuse(self) -> Reuse | None:
        """Where its prompt's state came from, or None if it has never been ready to run."""
        return self.stats.reuse if self.stats else None

    @property
    def reusable(self) -> int:
        """The deepest position at which it could resume. Its last token is always computed."""
        if self.unscored is not None:
            return self.unscored
        if not self.prompt.cacheable:
            # The tree lacks this prompt's own tokens, but the remote tier may have them.
            return self.tokens.length - 1
        return min(self.inserted, self.tokens.length - 1)

    def query(self) -> Query:
        records = self.remote.records
        tagged = self.tokens.ids if self.prompt.images else None
        return Query(self.node, self.inserted, self.reusable, records, self.prompt.blend, tagged)

    def extend_path(self, tree: Tree, position: int) -> None:
        """Add its tokens up to `position` to the tree."""
        tokens = self.tokens.ids
        node, matched = tree.match(self.node, self.inserted, tokens[self.inserted : position])
        node = tree.extend(node, matched, tokens[matched:position])
        tree.retain(node)
        tree.release(self.node)
        self.node = node
        self.inserted = position

    def move_pin(self, residency: Residency, point: Point | None) -> None:
        residency.move_pin(self.pin, point)
        self.pin = point

    def move_fork(self, position: int) -> None:
        self.link = self.link._replace(fork=position)

    def admit(self, hit: Hit, slot: int | None, captures: list[int]) -> None:
        """It has its pages. `begin_load` or `become_ready` comes next."""
        self.hit = hit
        self.slot = slot
        self.position = hit.compute_from
        self.captures = captures

    def begin_load(self, copies: list[Copy], deadline: float) -> None:
        self.phase = Phase.LOADING
        self.load = PendingLoad({copy.id: copy for copy in copies}, deadline)

    def copy_ended(self, copy_id: int, fault: Fault | None) -> PendingLoad:
        """One of its load's copies has ended. Return the load."""
        assert self.load is not None
        del self.load.copies[copy_id]
        if self.load.fault is None:
            self.load.fault = fault
        return self.load

    def become_ready(self) -> None:
        self.phase = Phase.READY
        self.load = None

    def begin_stats(self, stats: RequestStats) -> None:
        self.stats = stats
        stats.begin(self.prompt)

    def use_chunk(self, index: int, chunk: "Allocation") -> None:
        """Its next span takes KV from this chunk of its prompt."""
        assert self.stats is not None and chunk.reuse is not None
        self.stats.use_chunk(index, chunk.reuse)

    def use_backup(self, slot: int) -> None:
        """It is about to end, and a later step has overwritten its slot. This one has its state."""
        self.slot = slot

    def add_capture(self, position: int) -> None:
        if position not in self.captures:
            insort(self.captures, position)

    def remove_capture(self, position: int) -> None:
        self.captures.remove(position)

    def advance(self, position: int) -> None:
        """The model has computed its tokens up to `position`."""
        if self.stats:
            self.stats.computed(self.position, position)
        self.position = position
        if self.unscored is not None:
            is_scored = position >= len(self.prompt.tokens) - 1
            self.unscored = None if is_scored else max(self.unscored, position)

    def set_boundary_point(self, point: Point | None) -> None:
        self.boundary_point = point

    def note_loss(self, loss: Loss) -> None:
        self.loss = loss

    def return_to_queue(self) -> None:
        """Its pages have been released. `position` still says how far it had come."""
        if self.phase is Phase.READY:
            self.furthest = max(self.furthest, self.position)
        self.phase = Phase.QUEUED
        self.hit = None
        self.load = None
        self.slot = None
