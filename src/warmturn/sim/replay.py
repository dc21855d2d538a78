"""Replays a trace on one worker, or on several behind a router."""

import random
from collections import Counter
from collections.abc import Callable
from itertools import cycle, zip_longest
from math import inf

from warmturn.core.routing import PREFILL_WEIGHT, TIER_CREDITS
from warmturn.core.spec import Tokens
from warmturn.sim.loops import Loop, loop_for
from warmturn.sim.machine import Shape
from warmturn.sim.result import Result, summarise
from warmturn.sim.setup import Setup
from warmturn.sim.traces.trace import Trace, Turn


def replay(
    trace: Trace, shape: Shape, setup: Setup, progress: Callable[[], object] = lambda: None
) -> Result:
    """`progress` is called for each request."""
    loops = [loop_for(trace, shape, worker) for worker in setup.machines()]
    router = _Router(loops, setup.routing)
    for turn, following in zip_longest(trace.turns, trace.turns[1:]):
        router.choose(turn).serve(turn, following.time if following else inf)
        progress()
    for loop in loops:
        loop.run_until(inf)
    served = {turn: result for loop in loops for turn, result in loop.served.items()}
    refused = sum((loop.refused for loop in loops), Counter[str]())
    caches = [loop.cache for loop in loops]
    loads = [loop.work_seconds for loop in loops]
    return summarise(trace, setup, caches, served, refused, loads)


class _Router:
    """Chooses each request's worker. It owns the rotation, and where sticky sessions live."""

    def __init__(self, loops: list[Loop], routing: str) -> None:
        self._loops = loops
        self._routing = routing
        self._rotation = cycle(loops)
        self._random = random.Random(0)
        self._homes: dict[object, Loop] = {}

    def choose(self, turn: Turn) -> Loop:
        if len(self._loops) == 1 or self._routing == "round-robin":
            return next(self._rotation)
        if self._routing == "sticky":
            # Without a session id, the first two units identify the session, as for a proxy.
            session = turn.salt, turn.hints.session or tuple(turn.units()[:2].tolist())
            if session not in self._homes:
                self._homes[session] = next(self._rotation)
            return self._homes[session]
        units = turn.units()[: turn.length]
        costs = [_cost(loop, turn, units) for loop in self._loops]
        least = min(costs)
        cheapest = [loop for loop, cost in zip(self._loops, costs, strict=True) if cost == least]
        return self._random.choice(cheapest)


def _cost(loop: Loop, turn: Turn, units: Tokens) -> float:
    """Dynamo's cost of a worker: the prefill that the request would need there, and its load."""
    load = loop.load(turn.time)  # this also brings its cache up to that time
    cache = loop.cache
    credit = 0.0
    covered = 0  # by faster tiers
    for name, length in zip(
        cache.config.tier_names, cache.kv_lengths(units, turn.salt), strict=True
    ):
        if length > covered:
            credit += TIER_CREDITS[name] * (length - covered)
            covered = length
    return load + PREFILL_WEIGHT * (len(units) - credit)
