"""The cache's sizes and constants. Distances are in tokens and times in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Self

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass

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
    # The depth at which attention has doubled the cost of a token.
    depth_scale: float = inf
    # How many real tokens one token stands for. Only a simulation has more than one.
    unit_tokens: int = 1
    # The distance from the tip of the first snapshot inside a long message. It doubles from there.
    interval: int = 512
    # A prompt that parts from an earlier one within this distance of its end continues it.
    slack: int = 256
    # Points closer together than this serve as one.
    near: int = 16
    # Memory for the tokens of evicted histories, which tell an eviction from a new prompt. By
    # default it is a five-hundredth of the tiers, from 16 to 512 MiB.
    ghost_bytes: int | None = None
    # The most full KV in one stored object.
    object_bytes: int = 64 * MIB
    # State this small is stored without weighing its cost, which is too small to measure well.
    small_bytes: int = MIB
    # How long a request waits for a lower tier, unless recomputing would take longer still.
    patience: float = 2.0
    # A finished turn is saved to the durable tier after this long, if the next has not come.
    save_delay: float = 1.0
    # Such saves spend a credit that refills at `save_rate` bytes a second, to spare the drive.
    save_rate: float = 16 * MIB
    save_burst: int = 4096 * MIB
    # How much of each class's bytes belongs to a drafter.
    drafter_share: Mapping[StateClass, float] = field(default_factory=dict)
    # A store that other servers share. The tree does not index it, and it has no budget here.
    remote: TierConfig | None = None
    # Fill freed pages with NaN, so that a test notices any use of them.
    poison: bool = False

    @property
    def tier_names(self) -> tuple[str, ...]:
        return ("device", *(tier.name for tier in self.lower))

    @property
    def durable_tiers(self) -> list[int]:
        return [tier for tier, lower in enumerate(self.lower, 1) if lower.durable]

    @property
    def remote_tier(self) -> int:
        return len(self.lower) + 1

    @property
    def sources(self) -> tuple[TierConfig, ...]:
        """The tiers that can be loaded from."""
        return (*self.lower, self.remote) if self.remote else self.lower

    @property
    def source_names(self) -> tuple[str, ...]:
        return ("device", *(tier.name for tier in self.sources))

    @property
    def ghost_room(self) -> int:
        tiers = self.pages * self.layout.page_bytes + sum(tier.capacity for tier in self.lower)
        default = min(max(16 * MIB, tiers // 500), 512 * MIB)
        return default if self.ghost_bytes is None else self.ghost_bytes

    def work(self, start: int, end: int) -> float:
        """The cost of computing positions `start` to `end`, in tokens at depth 0."""
        return (end - start) * (1 + (start + end) / 2 / self.depth_scale)

    def scaled(self, unit_tokens: int) -> Self:
        """The same cache, if each token stands for a block of `unit_tokens`."""
        return replace(
            self,
            unit_tokens=unit_tokens,
            depth_scale=self.depth_scale / unit_tokens,
            interval=max(1, self.interval // unit_tokens),
            slack=max(2, self.slack // unit_tokens),
            near=max(1, self.near // unit_tokens),
        )
