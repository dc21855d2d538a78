"""A picture of the engine between two steps."""

from dataclasses import dataclass

from warmturn.cache import Ledger
from warmturn.spec import StateClass


@dataclass(frozen=True)
class Status:
    """`held` is one tenant's, if one was named. All else is the whole server's."""

    ledger: Ledger
    capacity: dict[str, int]  # bytes, by tier
    held: dict[tuple[str, StateClass], int]  # bytes, by tier and class
    running: int
    waiting: int
    leases: int
