"""A policy that knows the future. The simulator uses it to show what better guesses could gain."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Protocol

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.keys import root_key
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.index.tree import Tree
from warmturn.cache.pages import PagePool
from warmturn.cache.policy.base import ExpectedReturn
from warmturn.cache.policy.value import ValuePolicy
from warmturn.core.request import Prompt


class PlannedRequest(Protocol):
    """A request that is known to come."""

    @property
    def time(self) -> float: ...

    def prompt(self) -> Prompt: ...


class _Future(NamedTuple):
    """The later requests on one prompt's path, as ascending positions with arrival times."""

    passing: list[tuple[int, float]]  # the first request to match at least this far
    landing: list[tuple[int, float]]  # the first request whose match ends exactly here


class OraclePolicy(ValuePolicy):
    """Scores as the default policy does, but with the real time until each point's next use."""

    def __init__(self, config: CacheConfig, requests: Sequence[PlannedRequest]) -> None:
        """The `requests` must all arrive, in this order."""
        super().__init__(config)
        self._coming = _futures(config, requests)
        self._futures: dict[Visit, _Future] = {}

    def request_arrived(
        self, visit: Visit, previous: Visit | None, matched: int, same_session: Visit | None
    ) -> list[Visit]:
        self._futures[visit] = self._coming.pop()
        return []

    def request_ended(self, visit: Visit) -> None:
        pass

    def use_rate(self, point: Point, following: int | None, now: float) -> tuple[float, float]:
        wait = max(self._next_use(point, following) - now, 1e-3)
        return 1 / wait, now + max(1.0, wait / 4)

    def expected_uses(self, point: Point, following: int | None, now: float) -> float:
        return 1.0 if self._next_use(point, following) < inf else 0.0

    def return_chance(self, point: Point, seconds: float, now: float) -> float:
        return 1.0 if self._next_use(point, None) < now + seconds else 0.0

    def expected_return(self, visit: Visit, now: float) -> ExpectedReturn | None:
        return None

    def _next_use(self, point: Point, following: int | None) -> float:
        visit = point.node.visit
        assert visit is not None
        future = self._futures[visit]
        if following is not None:
            times = [time for end, time in future.landing if point.position <= end < following]
        elif visit.is_active:
            return visit.last_active
        else:
            times = [time for end, time in future.passing if point.position <= end]
        return min(times, default=inf)


def _futures(config: CacheConfig, requests: Sequence[PlannedRequest]) -> list[_Future]:
    """Return each request's future, the last request's first."""
    # A forward pass finds how much of each prompt was sent before. Prompts are made one at a time,
    # since all of them may not fit in memory.
    tree = Tree(config, PagePool(0))
    matches = []
    for request in requests:
        prompt = request.prompt()
        matches.append(_insert(tree, prompt, len(prompt.tokens) - 1)[1])

    # In a backward pass, each node's latest visit is the next request to use it.
    tree = Tree(config, PagePool(0))
    futures = []
    landings: dict[Node, tuple[int, float]] = {}
    for request, matched in zip(reversed(requests), reversed(matches), strict=True):
        prompt = request.prompt()
        leaf, shared = _insert(tree, prompt, len(prompt.tokens))
        future = _Future([], [])
        for node in leaf.path():
            if node.visit is not None:
                future.passing.append((min(node.end, shared), node.visit.last_active))
            if node in landings:
                future.landing.append(landings[node])
        futures.append(future)
        tree.record_visit(Visit(leaf, leaf.end, request.time))
        if matched:
            # A node that ends there keeps its end through later splits.
            landings[tree.split_at(leaf, matched)] = (matched, request.time)
    return futures


def _insert(tree: Tree, prompt: Prompt, length: int) -> tuple[Node, int]:
    """Add a prompt's first `length` tokens. Return their node, and how many were there before."""
    tokens = prompt.tokens[:length]
    node, matched = tree.match(tree.root(root_key("", prompt.salt)), 0, tokens)
    return tree.extend(node, matched, tokens[matched:]), matched
