"""Fetches the engine's status, without waiting out a long step or piling up requests for it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future

from warmturn.engine.status import Status


class StatusPoller:
    """Owns each tenant's last known status, and at most one pending request for a newer one.

    The engine answers only between steps. The tenant None stands for the whole server.
    """

    def __init__(
        self, request_status: Callable[[str | None], Future[Status]], timeout: float = 3.0
    ) -> None:
        self._request_status = request_status
        self._timeout = timeout  # in seconds
        self._pending: dict[str | None, Future[Status]] = {}
        self._asked_at: dict[str | None, float] = {}  # on the monotonic clock
        self._last_known: dict[str | None, Status] = {}

    async def latest(self, tenant: str | None) -> Status | None:
        """Return a fresh status. If the engine is busy or has stopped, return the last, if any."""
        self._collect_answer(tenant)
        if tenant not in self._pending:
            self._pending[tenant] = self._request_status(tenant)
            self._asked_at[tenant] = time.monotonic()
        answer = asyncio.wrap_future(self._pending[tenant])
        answer.add_done_callback(_ignore_exception)
        await asyncio.wait([answer], timeout=self._timeout)
        self._collect_answer(tenant)
        return self._last_known.get(tenant)

    def silent_seconds(self, tenant: str | None) -> float:
        """Return how long the engine has left a request unanswered, or 0 if none is pending."""
        if tenant not in self._pending:
            return 0.0
        return time.monotonic() - self._asked_at[tenant]

    def _collect_answer(self, tenant: str | None) -> None:
        """If the pending request has ended, forget it, and keep its status if it has one."""
        future = self._pending.get(tenant)
        if future is None or not future.done():
            return
        del self._pending[tenant]
        if not future.cancelled() and not future.exception():
            self._last_known[tenant] = future.result()


def _ignore_exception(future: asyncio.Future[Status]) -> None:
    """Read a future's exception, or else asyncio would log that nobody had."""
    if not future.cancelled():
        future.exception()
