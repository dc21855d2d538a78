"""Shares the queue, the running slots, the pages and each step's tokens equally between tenants.

Only tenants that have requests count, and what one does not need goes to the others. With one
tenant, nothing here has any effect.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from warmturn.cache import Lease
from warmturn.core.layout import Layout

# When tenants cannot all run at once, they take turns of this many steps. A request's turn doubles
# each time it is cut short, so that it ends even if its state is always evicted in between.
_TURN_STEPS = 32


def may_queue(queued: Mapping[str, int], tenant: str, count: int, max_queue: int) -> bool:
    """Whether a tenant may add `count` requests, given how many each tenant has waiting.

    One that is within its share may do so even if others have filled the queue. Their requests
    have been promised an answer, so they stay, and the queue is longer until they have run.
    """
    if sum(queued.values()) + count <= max_queue:
        return True
    own = queued.get(tenant, 0)
    share = max_queue // len({tenant, *queued})
    return own == 0 or own + count <= share


def by_tenant(leases: Iterable[Lease]) -> dict[str, list[Lease]]:
    groups = defaultdict(list)
    for lease in leases:
        groups[lease.tenant].append(lease)
    return dict(groups)


class Shares:
    """Chooses who runs next, and who gives way. `running` is always oldest first."""

    def __init__(self, layout: Layout, pages: int) -> None:
        self._layout, self._pages = layout, pages
        self._present: Counter[str] = Counter()  # each tenant's requests, waiting or running
        self._steps = 0
        self._admissions = 0
        self._last_admission: dict[str, int] = {}
        self._turn_steps: dict[Lease, int] = {}
        self._turn_ends: dict[Lease, int] = {}

    @property
    def contested(self) -> bool:
        return len(self._present) > 1

    def arrived(self, lease: Lease) -> None:
        self._present[lease.tenant] += 1
        self._turn_steps[lease] = _TURN_STEPS

    def admitted(self, lease: Lease) -> None:
        self._admissions += 1
        self._last_admission[lease.tenant] = self._admissions
        self._turn_ends[lease] = self._steps + self._turn_steps[lease]

    def stepped(self) -> None:
        self._steps += 1

    def displaced(self, lease: Lease) -> None:
        if self._turn_is_over(lease):
            self._turn_steps[lease] *= 2

    def left(self, lease: Lease) -> None:
        del self._turn_steps[lease]
        self._turn_ends.pop(lease, None)
        self._present[lease.tenant] -= 1
        if not self._present[lease.tenant]:
            del self._present[lease.tenant]

    def neediest(self, tenants: Collection[str], running: list[Lease]) -> str:
        """The tenant with the fewest running, and of those the one that has waited longest."""
        if len(tenants) == 1:
            return next(iter(tenants))
        counts = Counter(lease.tenant for lease in running)
        return min(tenants, key=lambda name: (counts[name], self._last_admission.get(name, 0)))

    def slot_giver(self, tenant: str, running: list[Lease]) -> Lease | None:
        """The request that must give its slot to `tenant`, when none is free."""
        groups = by_tenant(running)
        own = groups.pop(tenant, [])
        most = max(groups.values(), key=len, default=[])
        if len(most) > len(own) + 1:
            return most[-1]
        return None if own else self._overstayed(running)

    def is_owed_pages(self, lease: Lease, running: list[Lease]) -> bool:
        """Whether a waiting request is its tenant's only one, or fits in its tenant's share."""
        own = [each for each in running if each.tenant == lease.tenant]
        return not own or self._pages_of([*own, lease]) <= self._page_share

    def page_giver(self, lease: Lease, running: list[Lease]) -> Lease | None:
        """The request that must give its pages to a waiting one, when too few are free."""
        if not (self.contested and self.is_owed_pages(lease, running)):
            return None
        if giver := self.over_page_share(running):
            return giver
        has_running = any(each.tenant == lease.tenant for each in running)
        return None if has_running else self._overstayed(running)

    def over_page_share(self, running: list[Lease]) -> Lease | None:
        """The youngest request of the tenant furthest over its share, unless it is its only one."""
        groups = [group for group in by_tenant(running).values() if len(group) > 1]
        most = max(groups, key=self._pages_of, default=[])
        return most[-1] if self._pages_of(most) > self._page_share else None

    def step_order(self, ready: list[Lease], step_tokens: int) -> list[list[Lease]]:
        """Each tenant's requests. Those that need fewer tokens go first, and leave the rest."""
        groups = list(by_tenant(ready).values())
        if len(groups) > step_tokens:
            first = self._steps * step_tokens % len(groups)
            return (groups[first:] + groups[:first])[:step_tokens]
        return sorted(groups, key=lambda group: sum(each.length - each.position for each in group))

    @property
    def _page_share(self) -> float:
        return self._pages / len(self._present)

    def _pages_of(self, leases: list[Lease]) -> int:
        """At most this many: requests with one prefix share its pages."""
        layout = self._layout
        full = sum(layout.blocks(lease.length) for lease in leases) * layout.full_columns
        return full + len(leases) * layout.window_pages(1)

    def _overstayed(self, running: list[Lease]) -> Lease | None:
        return next(filter(self._turn_is_over, running), None)

    def _turn_is_over(self, lease: Lease) -> bool:
        return self._steps >= self._turn_ends[lease]
