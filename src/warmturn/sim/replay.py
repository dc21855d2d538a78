"""Replays a trace on one worker, or on several behind a router."""

import random
from collections import Counter
from collections.abc import Callable
from itertools import count, zip_longest
from math import inf

from warmturn.cache.index.keys import root_key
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
    loops = [loop_for(trace, shape, each) for each in setup.machines()]
    router = _Router(loops, setup.routing)
    for turn, following in zip_longest(trace.turns, trace.turns[1:]):
        router.choose(turn).serve(turn, following.time if following else inf)
        progress()
    for loop in loops:
        loop.run_until(inf)
    served = {turn: each for loop in loops for turn, each in loop.served.items()}
    refused = sum((loop.refused for loop in loops), Counter[str]())
    caches, loads = [loop.cache for loop in loops], [loop.worked for loop in loops]
    return summarise(trace, setup, caches, served, refused, loads)


class _Router:
    def __init__(self, loops: list[Loop], routing: str) -> None:
        self._loops, self._routing = loops, routing
        self._turns, self._random = count(), random.Random(0)
        self._homes: dict[object, Loop] = {}

    def choose(self, turn: Turn) -> Loop:
        if len(self._loops) == 1 or self._routing == "round-robin":
            return self._next()
        if self._routing == "sticky":
            # Without a session id, the first two units stand for one, as a proxy would hash them.
            session = turn.salt, turn.hints.session or tuple(turn.units()[:2].tolist())
            return self._homes.get(session) or self._homes.setdefault(session, self._next())
        units = turn.units()[: turn.length]
        root = root_key(self._loops[0].cache.config.fingerprint, turn.salt)
        costs = [_cost(loop, turn.time, root, units) for loop in self._loops]
        least = min(costs)
        return self._loops[self._random.choice([i for i, c in enumerate(costs) if c == least])]

    def _next(self) -> Loop:
        return self._loops[next(self._turns) % len(self._loops)]


def _cost(loop: Loop, now: float, root: bytes, units: Tokens) -> float:
    """Dynamo's: the prefill that the request would need there, and the worker's other requests."""
    load = loop.load(now)  # this brings its cache up to `now` as well
    return load + PREFILL_WEIGHT * (len(units) - _credit(loop, root, units))


def _credit(loop: Loop, root: bytes, units: Tokens) -> float:
    """For the prefix of which a worker has the full KV."""
    tree = loop.cache.tree
    if root not in tree.roots:
        return 0.0
    node, matched = tree.match(tree.roots[root], 0, units)
    path, credit, covered = node.path(), 0.0, 0
    for tier, name in enumerate(loop.cache.config.tier_names):
        reach = max((each.reach[tier] for each in path if each.reach[tier] > each.start), default=0)
        if (reach := min(reach, matched)) > covered:
            credit, covered = credit + TIER_CREDITS[name] * (reach - covered), reach
    return credit
