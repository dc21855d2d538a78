"""The threads that parse, render and tokenise requests, and how clients share them."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from threading import Event
from typing import TypeVar

from starlette.exceptions import HTTPException

from warmturn.errors import RequestError, WarmturnError
from warmturn.server.pace import Pace

_Result = TypeVar("_Result")

# Bodies up to each size have threads of their own, so none queues behind far larger ones.
_SIZE_CLASSES = (64 << 10, 2 << 20)
# For one tenant, job and class. Tokenising releases the interpreter lock, so more cores help.
THREADS = min(8, max(2, (os.cpu_count() or 1) // 2))
_POLL_SECONDS = 0.05  # how soon work that waits for its pace notices that it need not

# Work for a request that is refused or abandoned helps nobody, so it is charged at this many times.
_WASTE_FACTOR = 2


class Job(Enum):
    """Each has its own threads and pace, so that none waits behind another."""

    PROMPT = auto()  # parses a request for a reply, and starts it unless it needs a grammar
    GRAMMAR = auto()  # starts a reply that needs one, which may take seconds to compile
    COUNT = auto()  # parses a request for a count of tokens, and counts them


class Meter:
    """The CPU time that one preparation spends with the interpreter lock, as far as is known."""

    def __init__(self) -> None:
        self._began = time.thread_time()
        self._excused = 0.0

    def excuse(self, work: Callable[[], _Result]) -> _Result:
        """Run work that is not charged if it succeeds.

        Preparing a prompt that is then served is mostly tokenising, which needs no lock, and it is
        what the server is for.
        """
        began = time.thread_time()
        result = work()
        self._excused += time.thread_time() - began
        return result

    def seconds(self) -> float:
        return time.thread_time() - self._began - self._excused


class Preparation:
    """With several tenants there are twice the threads that one may use, and they take turns."""

    def __init__(self, shared: bool, replying: Callable[[], bool]) -> None:
        threads = 2 * THREADS if shared else THREADS
        self._pools: dict[tuple[Job, int], ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(threads, "warmturn-prepare")
        )
        self._replying = replying
        self._shares: dict[tuple[str, Job, int], _Share] = defaultdict(_Share)

    async def run(
        self, tenant: str, job: Job, size: int, hung_up: Event, work: Callable[[Meter], _Result]
    ) -> _Result:
        """Do `work` for a body of `size` bytes, unless its client hangs up first."""
        size_class = sum(size > bound for bound in _SIZE_CLASSES)
        share = self._shares[tenant, job, size_class]
        async with share.threads:
            # Inside the semaphore, or a whole queue would start as soon as the debt was paid.
            await self._wait_for(share.pace, hung_up)
            return await asyncio.get_running_loop().run_in_executor(
                self._pools[job, size_class], self._metered, share.pace, hung_up, work
            )

    async def _wait_for(self, pace: Pace, hung_up: Event) -> None:
        """Wait on the event loop, since a thread that slept would be lost to other tenants."""
        due = time.monotonic() + pace.delay()
        while self._replying() and not hung_up.is_set():
            left = due - time.monotonic()
            if left <= 0:
                return
            await asyncio.sleep(min(left, _POLL_SECONDS))

    def _metered(self, pace: Pace, hung_up: Event, work: Callable[[Meter], _Result]) -> _Result:
        if hung_up.is_set():
            raise RequestError("the client closed the connection")
        meter = Meter()
        factor = 1
        try:
            return work(meter)
        except (WarmturnError, HTTPException) as refusal:
            factor = _WASTE_FACTOR
            # Its traceback holds the parsed body, and may sit in a reference cycle for a long time.
            refusal.__cause__ = refusal.__context__ = None
            raise refusal.with_traceback(None)  # noqa: B904
        finally:
            if self._replying():
                pace.charge(meter.seconds() * factor)


class _Share:
    def __init__(self) -> None:
        self.threads = asyncio.Semaphore(THREADS)
        self.pace = Pace()
