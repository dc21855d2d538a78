"""What computing and loading cost on this machine, learned from the work that it does."""

from warmturn.cache.config import CacheConfig

_WRITE_COST = 2.0  # a write costs as much as this many reads of the same bytes
_DECAY = 0.95  # the weight that earlier measurements keep at each new one
_PRIOR_SECONDS = 0.1  # a tier's configured rate counts as one measurement of this length


class UnitCost:
    """Seconds for one unit of work, as a running mean in which larger measurements weigh more."""

    def __init__(self, work: float, seconds: float) -> None:
        self._work = work
        self._seconds = seconds
        self.seconds = seconds / work

    def observe(self, work: float, seconds: float) -> None:
        self._work = self._work * _DECAY + work
        self._seconds = self._seconds * _DECAY + seconds
        self.seconds = self._seconds / self._work


class Costs:
    """Owns the estimates of the time to prefill a token, and to load a byte from each tier."""

    def __init__(self, config: CacheConfig) -> None:
        self._config = config
        self.prefill = UnitCost(10, 0.01 * config.unit_tokens)
        self.load = [UnitCost(1, 0)]  # by tier; the device's is free
        for tier in config.sources:
            self.load.append(UnitCost(tier.rate * _PRIOR_SECONDS, _PRIOR_SECONDS))

    def compute(self, start: int, end: int) -> float:
        """Return the seconds to compute positions `start` to `end`."""
        return self._config.work(start, end) * self.prefill.seconds

    def write(self, size: int, tier: int) -> float:
        """Return a write's cost in seconds. It runs in the background, but takes bandwidth."""
        if size <= self._config.small_bytes:
            return 0.0
        return _WRITE_COST * size * self.load[tier].seconds

    def is_snapshot_worth_offloading(self, position: int, tier: int) -> bool:
        """Whether writing a snapshot to `tier` and reading it back beats rebuilding it by replay.

        Only window KV can be rebuilt, so a snapshot with recurrent state is always worth it.
        """
        layout = self._config.layout
        size = layout.snapshot_bytes(position)
        if layout.replay_tokens is None or size <= self._config.small_bytes:
            return True
        rebuilding = self.compute(max(0, position - layout.replay_tokens), position)
        return self.write(size, tier) + size * self.load[tier].seconds <= rebuilding

    def observe_prefill(self, ranges: list[tuple[int, int]], seconds: float) -> None:
        work = sum(self._config.work(start, end) for start, end in ranges)
        self.prefill.observe(work, seconds)

    def load_was_skipped(self) -> None:
        """Move slow tiers' estimates back towards their configured rates.

        A tier that looks too slow is never read, so without this it would never be timed again.
        """
        for cost, tier in zip(self.load[1:], self._config.sources, strict=True):
            if cost.seconds * tier.rate > 1:
                cost.observe(tier.rate * _PRIOR_SECONDS, _PRIOR_SECONDS)
