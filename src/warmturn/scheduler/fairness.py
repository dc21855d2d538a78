"""Shares the queue, the slots, the pages and each step's tokens equally between tenants.

Only tenants that have requests count, and what one does not need goes to the others. With one
tenant, nothing here has any effect.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from warmturn.core.layout import Layout
from warmturn.scheduler.sequence import Sequence

# When the tenants cannot all run at once, they get time slices of this many steps. A sequence's
# slice doubles each time that it runs out, so that the sequence finishes even if its state is
# always evicted while it waits.
_SLICE_STEPS = 32


def may_queue(queued: Mapping[str, int], tenant: str, count: int, max_queue: int) -> bool:
    """Whether a tenant may add `count` requests, given how many each tenant has waiting.

    A tenant within its share may do so even if others have filled the queue. Their requests have
    been accepted and cannot be dropped, so the queue is over its limit until they have run.
    """
    if sum(queued.values()) + count <= max_queue:
        return True
    own = queued.get(tenant, 0)
    share = max_queue // len({tenant, *queued})
    return own == 0 or own + count <= share


def by_tenant(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups = defaultdict(list)
    for sequence in sequences:
        groups[sequence.prompt.tenant].append(sequence)
    return dict(groups)


class FairShare:
    """Chooses whose sequence starts next, and whose is preempted for it.

    It owns the count of each tenant's sequences, and their time slices. Every `running` that is
    passed in has the oldest sequence first.
    """

    def __init__(self, layout: Layout, pages: int) -> None:
        self._layout = layout
        self._pages = pages
        self._sequences: Counter[str] = Counter()  # by tenant, waiting or running
        self._steps = 0
        self._admissions = 0
        self._last_admission: dict[str, int] = {}  # by tenant
        self._slice_steps: dict[Sequence, int] = {}
        self._slice_ends: dict[Sequence, int] = {}

    @property
    def is_contested(self) -> bool:
        return len(self._sequences) > 1

    def arrived(self, sequence: Sequence) -> None:
        self._sequences[sequence.prompt.tenant] += 1
        self._slice_steps[sequence] = _SLICE_STEPS

    def admitted(self, sequence: Sequence) -> None:
        self._admissions += 1
        self._last_admission[sequence.prompt.tenant] = self._admissions
        self._slice_ends[sequence] = self._steps + self._slice_steps[sequence]

    def stepped(self) -> None:
        self._steps += 1

    def displaced(self, sequence: Sequence) -> None:
        """A sequence is being preempted for another tenant's."""
        if self._slice_is_over(sequence):
            self._slice_steps[sequence] *= 2

    def left(self, sequence: Sequence) -> None:
        del self._slice_steps[sequence]
        self._slice_ends.pop(sequence, None)
        tenant = sequence.prompt.tenant
        self._sequences[tenant] -= 1
        if not self._sequences[tenant]:
            del self._sequences[tenant]

    def neediest(self, tenants: Collection[str], running: list[Sequence]) -> str:
        """Return the tenant with the fewest running, and of those the least recently admitted."""
        if len(tenants) == 1:
            return next(iter(tenants))
        counts = Counter(sequence.prompt.tenant for sequence in running)
        return min(tenants, key=lambda name: (counts[name], self._last_admission.get(name, 0)))

    def victim_for_slot(self, tenant: str, running: list[Sequence]) -> Sequence | None:
        """Return the sequence that must give its slot to `tenant`, when none is free."""
        groups = by_tenant(running)
        own = groups.pop(tenant, [])
        largest = max(groups.values(), key=len, default=[])
        if len(largest) > len(own) + 1:
            return largest[-1]
        return None if own else self._first_past_its_slice(running)

    def is_owed_pages(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Whether a waiting sequence would be its tenant's only running one, or fit its share."""
        own = by_tenant(running).get(sequence.prompt.tenant)
        return not own or self._pages_of([*own, sequence]) <= self._page_share

    def victim_for_pages(self, sequence: Sequence, running: list[Sequence]) -> Sequence | None:
        """Return the sequence that must give its pages to a waiting one, when too few are free."""
        if not self.is_contested or not self.is_owed_pages(sequence, running):
            return None
        if victim := self.over_page_share(running):
            return victim
        if sequence.prompt.tenant in by_tenant(running):
            return None
        return self._first_past_its_slice(running)

    def over_page_share(self, running: list[Sequence]) -> Sequence | None:
        """Return the youngest sequence of the tenant furthest over its share, if it has several."""
        groups = [group for group in by_tenant(running).values() if len(group) > 1]
        largest = max(groups, key=self._pages_of, default=[])
        return largest[-1] if self._pages_of(largest) > self._page_share else None

    def step_order(self, ready: list[Sequence], step_tokens: int) -> list[list[Sequence]]:
        """Group by tenant. Those that need fewer tokens go first, and leave the rest to others."""
        groups = list(by_tenant(ready).values())
        if len(groups) <= 1:
            return groups
        if len(groups) > step_tokens:
            # There is not even a token for each tenant, so they go round in rotation.
            first = self._steps * step_tokens % len(groups)
            return (groups[first:] + groups[:first])[:step_tokens]
        return sorted(groups, key=lambda group: sum(sequence.unplanned for sequence in group))

    @property
    def _page_share(self) -> float:
        return self._pages / len(self._sequences)

    def _pages_of(self, sequences: list[Sequence]) -> int:
        """Return an upper bound: sequences with a common prefix share its pages."""
        layout = self._layout
        blocks = sum(layout.blocks(sequence.length) for sequence in sequences)
        return blocks * layout.full_columns + len(sequences) * layout.window_pages(1)

    def _first_past_its_slice(self, running: list[Sequence]) -> Sequence | None:
        return next(filter(self._slice_is_over, running), None)

    def _slice_is_over(self, sequence: Sequence) -> bool:
        return self._steps >= self._slice_ends[sequence]
