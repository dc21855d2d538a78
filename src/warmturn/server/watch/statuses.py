"""Asks the engine for its status, without hanging on a long step or piling up questions."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from warmturn.engine.status import Status


class Statuses:
    def __init__(self, ask: Callable[[str | None], Future[Status]], patience: float = 3.0) -> None:
        self._ask, self._patience = ask, patience
        self._asked: dict[str | None, Future[Status]] = {}
        self._known: dict[str | None, Status] = {}

    async def latest(self, tenant: str | None) -> Status | None:
        """A fresh status, or the last one if the engine is busy or has stopped."""
        self._collect(tenant)
        if tenant not in self._asked:
            self._asked[tenant] = self._ask(tenant)
        answer = asyncio.wrap_future(self._asked[tenant])
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())  # retrieved
        await asyncio.wait([answer], timeout=self._patience)
        self._collect(tenant)
        return self._known.get(tenant)

    def _collect(self, tenant: str | None) -> None:
        if (future := self._asked.get(tenant)) and future.done():
            del self._asked[tenant]
            if not future.cancelled() and not future.exception():
                self._known[tenant] = future.result()
