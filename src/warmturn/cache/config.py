"""The cache's sizes and constants. Distances are in tokens, and times in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Self

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.settings import parse_pack

MIB = 2**20
_OBJECTS_IN_POOL = 32


@dataclass(frozen=True)
class TierConfig:
    """All that the cache knows about a tier below the device. `store.tier.Tier` holds the bytes."""

    name: str
    capacity: int  # bytes
    # Bytes a second. This is only a first guess: the cache times its loads.
    rate: float = 1e9
    # A durable tier outlives the process. It is written after each turn, and not only on eviction.
    durable: bool = False
    # The tier keeps packed objects in the device's own pages, and so has no capacity of its own.
    on_device: bool = False
    # Whether objects are written packed. With None, `tiers/packing.py` decides by measurement.
    pack: bool | None = False
    # The raw bytes a second that loads can unpack. This too is only a first guess.
    unpack_rate: float = 1e9

    @property
    def is_in_use(self) -> bool:
        """Whether a local tier can hold anything."""
        return self.pack is not False if self.on_device else self.capacity > 0

    def packing(self, setting: str, unpack_rate: float) -> Self:
        """Return the same tier, which packs as the `pack` setting says."""
        chosen = parse_pack(setting)
        pack = None if chosen is None else self.memory_name in chosen
        return replace(self, pack=pack, unpack_rate=unpack_rate)

    @property
    def memory_name(self) -> str:
        """The name of the memory that it lies in."""
        return "device" if self.on_device else self.name


@dataclass(frozen=True)
class CacheConfig:
    layout: Layout
    fingerprint: str  # of the model
    pages: int  # on the device
    # The local tiers below the device, the fastest first.
    lower: tuple[TierConfig, ...] = ()
    # The depth at which attention has doubled the cost of computing a token.
    depth_scale: float = inf
    # How many real tokens each token here represents. It is above 1 in the simulator and plug-ins.
    unit_tokens: int = 1
    # Inside a long message, the first snapshot is this far from the prompt's end. Each further one
    # is twice as far.
    interval: int = 512
    # A prompt that diverges from an earlier one within this distance of its end is its next turn.
    slack: int = 256
    # Two resume points closer together than this are not worth having both.
    near: int = 16
    # Memory for ghosts: the tokens of evicted histories, which tell an eviction from a new prompt.
    # By default it is a five-hundredth of all the tiers, from 16 to 512 MiB.
    ghost_bytes: int | None = None
    # How many of the clients' session ids are remembered.
    session_ids: int = 16384
    # The most full KV in one stored object.
    object_bytes: int = 64 * MIB
    # State up to this size is always offloaded, since its cost is too small to measure well.
    small_bytes: int = MIB
    # How long a request waits for a lower tier. It waits longer if recomputing would take longer.
    patience: float = 2.0
    # A finished turn is written to the durable tier after this long, if the next turn has not come.
    save_delay: float = 1.0
    # To spare the drive, such writes are limited by a token bucket: bytes a second, and its size.
    save_rate: float = 16 * MIB
    save_burst: int = 4096 * MIB
    # The fraction of each class's bytes that belongs to a draft network.
    drafter_fraction: Mapping[StateClass, float] = field(default_factory=dict)
    # A store that other servers use too. The tree does not index it, and it has no budget here.
    remote: TierConfig | None = None
    # Whether tokens may be images' tags. In a trace or a plug-in they are hashes of any value.
    has_image_tags: bool = False
    # Keep track of changes to resume points, for `CacheManager.take_events`.
    report_events: bool = False
    # Fill freed pages with NaN, so that a test notices any use of them.
    poison: bool = False
    # The layout and the sizes here are one rank's. The bytes that the cache reports are sums.
    ranks: int = 1

    @property
    def tier_names(self) -> tuple[str, ...]:
        """The names of the device and the local lower tiers, by tier number."""
        return ("device", *(tier.name for tier in self.lower))

    @property
    def durable_tiers(self) -> list[int]:
        return [tier for tier, lower in enumerate(self.lower, 1) if lower.durable]

    @property
    def packed_tier(self) -> int | None:
        """The tier that keeps idle state packed on the device. It is the first of `lower`."""
        return 1 if self.lower and self.lower[0].on_device else None

    @property
    def off_device_tiers(self) -> list[int]:
        """The local tiers that have memory of their own, the fastest first."""
        return [tier for tier, lower in enumerate(self.lower, 1) if not lower.on_device]

    @property
    def remote_tier(self) -> int:
        """The number after the last local tier's. It is the remote tier's, if there is one."""
        return len(self.lower) + 1

    @property
    def sources(self) -> tuple[TierConfig, ...]:
        """The tiers that can be loaded from: the lower ones, and the remote one."""
        return (*self.lower, self.remote) if self.remote else self.lower

    @property
    def source_names(self) -> tuple[str, ...]:
        """Like `tier_names`, with the remote tier too."""
        return ("device", *(tier.name for tier in self.sources))

    @property
    def memory_names(self) -> tuple[str, ...]:
        """Like `source_names`, but the packed tier is named for the memory that it lies in."""
        return ("device", *(tier.memory_name for tier in self.sources))

    @property
    def object_tokens(self) -> int:
        """The most tokens of full KV in one stored object."""
        size = self.object_bytes
        if self.packed_tier:
            # Packing an object takes free pages for a second copy of it.
            size = min(size, self.pages * self.layout.page_bytes // _OBJECTS_IN_POOL)
        return max(1, size // max(1, self.layout.token_bytes[StateClass.FULL]))

    @property
    def ghost_budget(self) -> int:
        if self.ghost_bytes is not None:
            return self.ghost_bytes
        total = self.pages * self.layout.page_bytes + sum(tier.capacity for tier in self.lower)
        return min(max(16 * MIB, total // 500), 512 * MIB)

    def work(self, start: int, end: int) -> float:
        """The cost of computing positions `start` to `end`, counted in tokens at depth 0."""
        return (end - start) * (1 + (start + end) / 2 / self.depth_scale)

    def scaled(self, unit_tokens: int) -> Self:
        """Return the same cache for prompts in which each token represents `unit_tokens`."""
        return replace(
            self,
            unit_tokens=unit_tokens,
            depth_scale=self.depth_scale / unit_tokens,
            interval=max(1, self.interval // unit_tokens),
            slack=max(2, self.slack // unit_tokens),
            near=max(1, self.near // unit_tokens),
        )
