"""The cache's sizes and constants. Distances are in tokens and times in seconds."""

from dataclasses import dataclass

from warmturn.layout import Layout

MIB = 2**20


@dataclass(frozen=True)
class TierConfig:
    name: str
    capacity: int
    # Bytes a second, until copies have been timed.
    rate: float = 1e9
    # A durable tier outlives the process, so it is also written when nothing is short of room.
    durable: bool = False


@dataclass(frozen=True)
class CacheConfig:
    layout: Layout
    fingerprint: str
    pages: int
    lower: tuple[TierConfig, ...] = ()
    # The distance from the tip of the first snapshot inside a long message. It doubles from there.
    interval: int = 512
    # A prompt that parts from an earlier one within this distance of its end continues it.
    slack: int = 256
    # Points closer together than this serve as one.
    near: int = 16
    # How many tokens of evicted history to remember, to tell an eviction from a new prompt.
    ghost_tokens: int = 32_000_000
    # The most full KV in one stored object.
    object_bytes: int = 64 * MIB
    # How long a request waits for a lower tier, unless recomputing would take longer still.
    patience: float = 2.0
    # A finished turn is saved to the durable tier after this long, if the next has not come.
    save_delay: float = 1.0
    # Such saves spend a credit that refills at `save_rate` bytes a second, to spare the drive.
    save_rate: float = 16 * MIB
    save_burst: int = 4096 * MIB
    # Fill freed pages with NaN, so that a test notices any use of them.
    poison: bool = False

    @property
    def tier_names(self) -> tuple[str, ...]:
        return ("device", *(tier.name for tier in self.lower))
