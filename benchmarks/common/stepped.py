"""A step loop that a benchmark drives by hand, in its own process."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from warmturn.core.commands import Answer
from warmturn.core.request import Outcome, Prompt, Request, Sampling, Token
from warmturn.core.spec import Tokens
from warmturn.engine.build import build_loop
from warmturn.errors import WarmturnError
from warmturn.models import Model
from warmturn.settings import Settings

NEVER = 10**6  # seconds


class SteppedEngine:
    """A step loop that is driven by hand. It is also the listener of its own requests."""

    calls_tools = False
    at_call_boundary = False

    def __init__(self, model: Model, folder: Path, **fields: Any) -> None:
        """`fields` are those of `Settings`. A host budget is its own tier, even on a CPU."""
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        context = min(16384, model.context_length)
        settings = Settings(device_cache=2**31, cache_dir=folder, max_context=context, **fields)
        self.loop = build_loop(
            model, settings, self._answers.put, separate_host=True, save_delay=NEVER
        )
        self.cache = self.loop.cache
        self._token_times: list[float] = []
        self.outcome: Outcome | WarmturnError | None = None

    def scored(self, tokens: Sequence[Token]) -> None:
        """Never called, since no request here asks for its prompt's log probabilities."""

    def token(self, token: Token) -> bool:
        self._token_times.append(time.perf_counter())
        return False

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        self.outcome = outcome

    def ask(self, tokens: Tokens, new: int) -> tuple[float, float]:
        """Return the seconds to the first token, and the mean seconds for each later one."""
        self._token_times = []
        self.outcome = None
        started = time.perf_counter()
        self.loop.add(Request(Prompt(tokens), Sampling(max_tokens=new, temperature=0), self))
        while self.outcome is None:
            self._receive_answers(wait=not self.loop.step())
        first, last = self._token_times[0], self._token_times[-1]
        return first - started, (last - first) / max(1, new - 1)

    def finish_copies(self) -> None:
        while self.loop.step() or self.cache.busy:
            self._receive_answers(wait=True)

    def bytes_written(self) -> int:
        moved = self.cache.ledger.moved
        return sum(size for (_, _, target), size in moved.items() if target == "disk")

    def empty_disk(self) -> None:
        """Drop all that the disk has, so that the next save writes it again.

        The cache has no call for this, so this reaches into its parts.
        """
        disk = self.cache.config.tier_names.index("disk")
        for point in self._points(disk):
            self.cache._residency.drop(point, disk)
        self.finish_copies()
        # Files that were dropped stay as orphans, which a save would reuse without writing.
        while self.cache._transfers.occupancy.delete_orphan(disk):
            pass
        self.finish_copies()

    def push_down(self, name: str) -> None:
        """Move all state into the tier of this name, and out of the faster ones."""
        target = (*self.cache.config.tier_names, "remote").index(name)
        for tier in range(target):
            for point in self._points(tier):
                if name != "remote":  # which is sent each turn's state as the turn ends
                    self.cache._residency.offload(point, target)
                self.cache._residency.drop(point, tier)
            self.finish_copies()

    def _points(self, tier: int) -> list[Any]:
        points = (point for node in self.cache._tree for point in node.points)
        return [point for point in points if tier in point.kv_tiers]

    def _receive_answers(self, wait: bool) -> None:
        while wait or not self._answers.empty():
            self.cache.answered(self._answers.get(), time.monotonic())
            wait = False


def empty_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.state"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
