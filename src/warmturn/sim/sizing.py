"""Answers "how much RAM and disk do I need for this hit rate?"."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import sqrt

from warmturn.sim.result import Result
from warmturn.sim.setup import Setup

_CLOSE = 1.2  # a search ends when its bounds are within this factor
_RANGE = 1024  # from the budget that holds everything down to the least that is tried


def search(base: Result, target: float, run: Callable[[Setup], Result]) -> list[Result]:
    """Bisect the host budget, then the disk's, each with the other as it is in `base`."""
    results: list[Result] = []
    if target > base.ceiling or base.hit_rate >= target:
        return results
    for tier in ("host_cache", "disk_cache"):
        size = high = 2 * base.every_turn_bytes
        low = max(high // _RANGE, getattr(base.setup, tier), 1)
        while high > low * _CLOSE:
            results.append(run(_with(base.setup, tier, size)))
            low, high = (low, size) if results[-1].hit_rate >= target else (size, high)
            size = int(sqrt(low * high)) + 1
    return results


def enough(results: Sequence[Result], target: float) -> list[Result]:
    """Those that reach `target`, unless another does with the same policy and less of each tier."""
    reaching = [result for result in results if result.hit_rate >= target]

    def beats(one: Setup, other: Setup) -> bool:
        smaller = all(a <= b for a, b in zip(_budgets(one), _budgets(other), strict=True))
        alike = (one.policy, one.routing) == (other.policy, other.routing)
        return alike and smaller and _budgets(one) != _budgets(other)

    least = [r for r in reaching if not any(beats(other.setup, r.setup) for other in reaching)]
    return sorted(least, key=lambda result: (result.setup.policy, _budgets(result.setup)))


def _with(setup: Setup, tier: str, size: int) -> Setup:
    if tier == "host_cache":
        return replace(setup, host_cache=size)
    return replace(setup, disk_cache=size)


def _budgets(setup: Setup) -> tuple[int, int, int]:
    return setup.device_cache, setup.host_cache, setup.disk_cache
