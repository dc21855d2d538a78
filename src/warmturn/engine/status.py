"""A picture of the engine between two steps."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field

from warmturn.core.ledger import Ledger
from warmturn.core.spec import StateClass
from warmturn.scheduler import Scheduler


@dataclass(frozen=True)
class Status:
    """If a tenant was named, `held` is that tenant's. All else is the whole server's."""

    ledger: Ledger
    capacity: dict[str, int]  # bytes, by tier
    held: dict[tuple[str, StateClass], int]  # bytes, by tier and class
    running: int
    waiting: int
    allocations: int  # the allocations in the cache, prefetches included
    tiers: tuple[str, ...]  # those with a capacity, and then the remote one
    drafter_fraction: Mapping[StateClass, float] = field(default_factory=dict)  # of each class

    def held_for_drafter(self, tier: str) -> float:
        """Return the bytes in a tier that are the draft network's state."""
        shares = self.drafter_fraction.items()
        return sum(fraction * self.held.get((tier, kind), 0) for kind, fraction in shares)


def capacities(scheduler: Scheduler) -> dict[str, int]:
    """Return each local tier's size in bytes, over all ranks."""
    config = scheduler.cache.config
    sizes = {"device": scheduler.config.capacity.device_bytes(config.layout)}
    sizes.update((tier.name, tier.capacity) for tier in config.lower if not tier.on_device)
    return {name: size * config.ranks for name, size in sizes.items()}


def status_of(scheduler: Scheduler, tenant: str | None) -> Status:
    cache = scheduler.cache
    return Status(
        ledger=deepcopy(cache.ledger),
        capacity=capacities(scheduler),
        held=cache.bytes_held(tenant),
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        allocations=len(scheduler.waiting) + cache.admitted_count,
        tiers=cache.config.source_names,
        drafter_fraction=cache.config.drafter_fraction,
    )
