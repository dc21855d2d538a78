"""A picture of the engine between two steps."""

from copy import deepcopy
from dataclasses import dataclass

from warmturn.cache.census import bytes_held
from warmturn.core.ledger import Ledger
from warmturn.core.spec import StateClass
from warmturn.scheduler import Scheduler


@dataclass(frozen=True)
class Status:
    """`held` is one tenant's, if one was named. All else is the whole server's."""

    ledger: Ledger
    capacity: dict[str, int]  # bytes, by tier
    held: dict[tuple[str, StateClass], int]  # bytes, by tier and class
    running: int
    waiting: int
    leases: int
    tiers: tuple[str, ...]  # those with a capacity, and then the remote one


def capacities(scheduler: Scheduler) -> dict[str, int]:
    config, slots = scheduler.cache.config, scheduler.config.capacity.slots
    device = config.pages * config.layout.page_bytes + slots * config.layout.slot_bytes
    return {"device": device} | {tier.name: tier.capacity for tier in config.lower}


def status_of(scheduler: Scheduler, tenant: str | None) -> Status:
    cache = scheduler.cache
    return Status(
        ledger=deepcopy(cache.ledger),
        capacity=capacities(scheduler),
        held=bytes_held(cache, tenant),
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        leases=len(scheduler.waiting) + len(cache.admission.admitted),
        tiers=cache.config.source_names,
    )
