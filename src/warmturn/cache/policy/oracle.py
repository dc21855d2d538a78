"""A policy that knows the future, to show how much a better guess could gain."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Protocol

from warmturn.cache import CacheConfig
from warmturn.cache.index.keys import root_key
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.base import Due
from warmturn.cache.policy.value import ValuePolicy
from warmturn.core.request import Prompt


class PlannedRequest(Protocol):
    """A request that is known to come."""

    @property
    def time(self) -> float: ...

    def prompt(self) -> Prompt: ...


class _Future(NamedTuple):
    """Later requests on one prompt's path, as ascending positions with arrival times."""

    passing: list[tuple[int, float]]  # the first to come at least this far
    landing: list[tuple[int, float]]  # the first whose known prefix ends just here


class Oracle(ValuePolicy):
    """Ranks as the default does, with the real time to each point's next use."""

    def __init__(self, config: CacheConfig, turns: Sequence[PlannedRequest]) -> None:
        super().__init__(config)
        self._coming = _futures(config, turns)
        self._futures: dict[Visit, _Future] = {}

    def arrive(
        self, visit: Visit, previous: Visit | None, matched: int, last: Visit | None
    ) -> list[Visit]:
        self._futures[visit] = self._coming.pop()
        return []

    def finish(self, visit: Visit) -> None:
        pass

    def demand(self, point: Point, following: int | None, now: float) -> tuple[float, float]:
        wait = max(self._next_use(point, following) - now, 1e-3)
        return 1 / wait, now + max(1.0, wait / 4)

    def chance(self, point: Point, following: int | None, now: float) -> float:
        return float(self._next_use(point, following) < inf)

    def due(self, visit: Visit, now: float) -> Due | None:
        return None

    def _next_use(self, point: Point, following: int | None) -> float:
        visit = point.node.visit
        assert visit is not None
        if visit.stop is None and following is None:
            return visit.time
        future = self._futures[visit]
        uses = future.passing if following is None else future.landing
        end = following or inf
        return min((time for at, time in uses if point.position <= at < end), default=inf)


def _futures(config: CacheConfig, turns: Sequence[PlannedRequest]) -> list[_Future]:
    """Each request's future, the last request's first."""
    tree = Tree(config, PagePool(0))
    prompts = (turn.prompt() for turn in turns)  # one at a time, since all may not fit in memory
    known = [_insert(tree, prompt, len(prompt.tokens) - 1)[1] for prompt in prompts]
    tree, futures = Tree(config, PagePool(0)), []
    landed: dict[Node, tuple[int, float]] = {}
    for turn, matched in zip(turns[::-1], known[::-1], strict=True):
        prompt, time = turn.prompt(), turn.time
        node, shared = _insert(tree, prompt, len(prompt.tokens))
        future = _Future([], [])
        for step in node.path():
            if step.visit is not None:
                future.passing.append((min(step.end, shared), step.visit.time))
            if step in landed:
                future.landing.append(landed[step])
        futures.append(future)
        tree.pass_through(Visit(node, node.end, time))
        if matched:
            # A node that ends there keeps its end through later splits.
            end = tree.extend(node.holder(matched), matched, prompt.tokens[:0])
            landed[end] = (matched, time)
    return futures


def _insert(tree: Tree, prompt: Prompt, length: int) -> tuple[Node, int]:
    tokens = prompt.tokens[:length]
    node, matched = tree.match(tree.root(root_key("", prompt.salt)), 0, tokens)
    return tree.extend(node, matched, tokens[matched:]), matched
