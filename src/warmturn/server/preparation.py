"""The worker threads that prepare requests for the engine: they parse, render and tokenise.

The threads are split by kind of job and by size of body, and each tenant's use of them is limited,
so that one client's heavy requests do not hold up another's light ones.
"""

import asyncio
import os
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from threading import Event
from typing import TypeVar

from starlette.exceptions import HTTPException

from warmturn.errors import RequestError, WarmturnError
from warmturn.server.throttle import CpuThrottle

_Result = TypeVar("_Result")

# The largest body in each size class but the last, in bytes. Each class has its own threads, so no
# body queues behind far larger ones.
_SIZE_CLASS_LIMITS = (64 << 10, 2 << 20)
# The threads that one tenant may use for one kind of job in one size class. Tokenising releases
# the GIL, so more cores help.
THREADS = min(8, max(2, (os.cpu_count() or 1) // 2))
# How often a throttled job checks whether its client has gone, or the server has become idle.
_POLL_SECONDS = 0.05
# Work on a request that is refused or abandoned helps nobody, so its charge is multiplied by this.
_WASTE_FACTOR = 2


class Job(Enum):
    """A kind of work. Each kind has its own threads and throttles, so none waits behind another."""

    PROMPT = auto()  # parse a request, and start its generation unless it needs a grammar
    GRAMMAR = auto()  # start a generation that needs a grammar, which may take seconds to compile
    COUNT = auto()  # parse a request that only counts, tokenises or detokenises, and answer it


class CpuMeter:
    """Measures one job's CPU time on its thread, as an estimate of how long it held the GIL.

    It owns the job's start time, and the total of the time that is not to be charged.
    """

    def __init__(self) -> None:
        self._began = time.thread_time()
        self._uncharged_seconds = 0.0

    def run_uncharged(self, work: Callable[[], _Result]) -> _Result:
        """Run `work`, and leave its time out of the charge unless it raises.

        This is for preparing a prompt that is then served. That is mostly tokenising, which does
        not hold the GIL, and it is what the server is for.
        """
        began = time.thread_time()
        result = work()
        self._uncharged_seconds += time.thread_time() - began
        return result

    def seconds(self) -> float:
        """Return the CPU time to charge so far."""
        return time.thread_time() - self._began - self._uncharged_seconds


class _TenantLimits:
    """Owns one tenant's thread limit and throttle, for one kind of job in one size class."""

    def __init__(self) -> None:
        self.threads = asyncio.Semaphore(THREADS)
        self.throttle = CpuThrottle()


class PreparationThreads:
    """Owns a thread pool for each kind of job and size class, and each tenant's limits on them.

    With several tenants, a pool has twice the threads that one tenant may use, so tenants take
    turns. Jobs are throttled only while `generating()` is true: otherwise they slow nobody down.
    """

    def __init__(self, multi_tenant: bool, generating: Callable[[], bool]) -> None:
        pool_size = 2 * THREADS if multi_tenant else THREADS
        self._pools: dict[tuple[Job, int], ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(pool_size, "warmturn-prepare")
        )
        self._generating = generating
        self._limits: dict[tuple[str, Job, int], _TenantLimits] = defaultdict(_TenantLimits)

    async def run(
        self,
        tenant: str,
        job: Job,
        body_size: int,
        hung_up: Event,
        work: Callable[[CpuMeter], _Result],
    ) -> _Result:
        """Run `work` on a thread and return its result. If the client hangs up first, raise."""
        size_class = bisect_left(_SIZE_CLASS_LIMITS, body_size)
        limits = self._limits[tenant, job, size_class]
        async with limits.threads:
            # The wait is inside the semaphore. Outside it, every queued job would wait out the
            # same delay, and the whole queue would then run with no further throttling.
            await self._wait_for_throttle(limits.throttle, hung_up)
            return await asyncio.get_running_loop().run_in_executor(
                self._pools[job, size_class], self._run_and_charge, limits.throttle, hung_up, work
            )

    async def _wait_for_throttle(self, throttle: CpuThrottle, hung_up: Event) -> None:
        """Wait on the event loop, because a thread that slept would be lost to other tenants."""
        deadline = time.monotonic() + throttle.delay()
        while self._generating() and not hung_up.is_set():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return
            await asyncio.sleep(min(remaining, _POLL_SECONDS))

    def _run_and_charge(
        self, throttle: CpuThrottle, hung_up: Event, work: Callable[[CpuMeter], _Result]
    ) -> _Result:
        if hung_up.is_set():
            raise RequestError("the client closed the connection")
        meter = CpuMeter()
        factor = 1
        try:
            return work(meter)
        except (WarmturnError, HTTPException) as error:
            factor = _WASTE_FACTOR
            # Drop the tracebacks. Their frames hold the parsed body, and the error may sit in a
            # reference cycle for a long time.
            error.__cause__ = None
            error.__context__ = None
            raise error.with_traceback(None)  # noqa: B904
        finally:
            if self._generating():
                throttle.charge(meter.seconds() * factor)
