"""Finds how much host RAM or disk a trace needs to reach a target hit rate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import sqrt

from warmturn.sim.result import Result
from warmturn.sim.setup import Setup

_TOLERANCE = 1.2  # a search ends when its bounds are within this factor of each other
_SEARCH_RANGE = 1024  # the ratio of the largest budget that is tried to the smallest


def search(base: Result, target: float, run: Callable[[Setup], Result]) -> list[Result]:
    """Bisect the host budget and then the disk budget, and return the result of every run.

    While one budget varies, the other stays as it is in `base`. Nothing is run if `base` already
    reaches the target, or if no cache could.
    """
    results: list[Result] = []
    if target > base.ceiling or base.hit_rate >= target:
        return results
    for field in ("host_cache", "disk_cache"):
        high = 2 * base.every_turn_bytes  # this holds everything, and is tried first
        low = max(high // _SEARCH_RANGE, getattr(base.setup, field), 1)
        size = high
        while high > low * _TOLERANCE:
            result = run(_with_budget(base.setup, field, size))
            results.append(result)
            if result.hit_rate >= target:
                high = size
            else:
                low = size
            size = int(sqrt(low * high)) + 1  # the midpoint on a log scale
    return results


def enough(results: Sequence[Result], target: float) -> list[Result]:
    """Return the runs that reach `target`, without those that a cheaper run makes redundant."""
    reaching = [result for result in results if result.hit_rate >= target]
    cheapest = []
    for result in reaching:
        if not any(_is_cheaper(other.setup, result.setup) for other in reaching):
            cheapest.append(result)
    return sorted(cheapest, key=lambda result: (result.setup.policy, _budgets(result.setup)))


def _is_cheaper(setup: Setup, other: Setup) -> bool:
    """Return whether `setup` differs from `other` only by less of some tier, and more of none."""
    if setup.policy != other.policy or setup.routing != other.routing:
        return False
    if setup.scheduling != other.scheduling:
        return False
    pairs = zip(_budgets(setup), _budgets(other), strict=True)
    none_larger = all(size <= other_size for size, other_size in pairs)
    return none_larger and _budgets(setup) != _budgets(other)


def _with_budget(setup: Setup, field: str, size: int) -> Setup:
    if field == "host_cache":
        return replace(setup, host_cache=size)
    return replace(setup, disk_cache=size)


def _budgets(setup: Setup) -> tuple[int, int, int]:
    return setup.device_cache, setup.host_cache, setup.disk_cache
