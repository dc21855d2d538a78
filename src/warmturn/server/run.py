"""Runs the app, and shuts it down without losing the cache."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from warmturn.api.service import Service
from warmturn.server.access import Access
from warmturn.server.app import create_app

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """Takes over `service`, and closes it on the way out."""

    def __init__(
        self, service: Service, name: str, access: Access | None = None, drain_seconds: float = 0
    ) -> None:
        config = uvicorn.Config(
            create_app(service, name, access),
            log_config=None,
            access_log=False,
            lifespan="off",
            # Longer than clients keep an idle connection, so that they are the ones to close it.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._service, self.drain_seconds = service, drain_seconds
        self._hurried = False

    def run_until_stopped(
        self, listener: socket.socket, ready: Callable[[], object] = lambda: None
    ) -> None:
        """Serve until SIGINT, SIGTERM or `should_exit`."""
        # uvicorn's own handlers cover less: a signal must not cut the last flush short.
        on_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        previous = {number: signal.signal(number, self.handle_exit) for number in signals}
        try:
            ready()
            self.run([listener])
        finally:
            self._service.close()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.drain_seconds:
            await self._drain()
        log.info("stopping, and saving the cache")
        # uvicorn waits for the requests in flight, and closing the service is what ends them.
        await asyncio.gather(asyncio.to_thread(self._service.close), super().shutdown(sockets))

    async def _drain(self) -> None:
        """The port stays open meanwhile, so that health checks and new requests get a 503."""
        log.info("draining for up to %g s: a second signal ends it", self.drain_seconds)
        loop = asyncio.get_running_loop()
        drained = loop.run_in_executor(None, self._service.drain, self.drain_seconds)
        while not (drained.done() or self._hurried):
            await asyncio.wait([drained], timeout=0.05)
