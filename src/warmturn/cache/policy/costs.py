"""What computing and loading cost on this machine, learned from the work that it does."""

from warmturn.cache.config import CacheConfig

_WRITE = 2.0  # in reads of the same bytes
_MEMORY = 0.95  # the weight that earlier measurements keep at each new one


class Rate:
    """Seconds per unit of work, with each measurement weighted by its size."""

    def __init__(self, work: float, seconds: float) -> None:
        self._work, self._seconds = work, seconds
        self.cost = seconds / work

    def observe(self, work: float, seconds: float) -> None:
        self._work = self._work * _MEMORY + work
        self._seconds = self._seconds * _MEMORY + seconds
        self.cost = self._seconds / self._work


class Costs:
    def __init__(self, config: CacheConfig) -> None:
        self._config = config
        self.prefill = Rate(10, 0.01 * config.unit_tokens)
        # By tier: reading one byte.
        self.load = [Rate(1, 0), *(Rate(tier.rate * 0.1, 0.1) for tier in config.sources)]

    def compute(self, start: int, end: int) -> float:
        """Seconds to compute positions `start` to `end`."""
        return self._config.work(start, end) * self.prefill.cost

    def observe_prefill(self, ranges: list[tuple[int, int]], seconds: float) -> None:
        self.prefill.observe(sum(self._config.work(*span) for span in ranges), seconds)

    def keeps_window(self, position: int, tier: int) -> bool:
        """Whether writing a window to `tier` and reading it back is quicker than rebuilding it."""
        layout = self._config.layout
        size = layout.snapshot_bytes(position)
        if layout.replay_tokens is None or size <= self._config.small_bytes:
            return True
        rebuilding = self.compute(max(0, position - layout.replay_tokens), position)
        return self.write(size, tier) + size * self.load[tier].cost <= rebuilding

    def write(self, size: int, tier: int) -> float:
        """What writing is worth in seconds. It runs in the background, but takes bandwidth."""
        return 0.0 if size <= self._config.small_bytes else _WRITE * size * self.load[tier].cost

    def doubt_loads(self) -> None:
        """A load was passed over as too slow. Expect better in time, or it is never timed again."""
        for rate, tier in zip(self.load[1:], self._config.sources, strict=True):
            if rate.cost * tier.rate > 1:
                rate.observe(tier.rate * 0.1, 0.1)
