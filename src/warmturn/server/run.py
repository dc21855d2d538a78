"""Runs the app, and shuts it down without losing the cache."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from warmturn.api.service import Service
from warmturn.server.access import Access
from warmturn.server.address import is_loopback
from warmturn.server.app import create_app, face_browsers, slow_floods
from warmturn.server.connections import ACCEPT_BATCH, MAX_HEAD, Capacity, Connections
from warmturn.server.pace import Refusals
from warmturn.server.sites import Sites

log = logging.getLogger(__name__)

# After the engine fails, /health says so for this long, and then the server stops.
FAILURE_NOTICE_SECONDS = 3.0
_BACKLOG = 2048  # connections that the kernel holds until they are accepted


class Server(uvicorn.Server):
    """Takes over `service`, and closes it on the way out."""

    def __init__(
        self,
        service: Service,
        name: str,
        access: Access | None = None,
        drain_seconds: float = 0,
        sites: Sites | None = None,
    ) -> None:
        self._access = access or Access()
        self._sites = sites or Sites()
        self._app = create_app(service, name, self._access)
        self._refusals = Refusals(lambda: service.engine.has_requests)
        capacity = Capacity.of_this_process()
        connections = Connections(capacity.connections, self._access, self._refusals)
        config = uvicorn.Config(
            self._app,
            # The limits on connections are written for these, whatever else is installed.
            http=connections.protocol(),
            loop="asyncio",
            ws="none",
            h11_max_incomplete_event_size=MAX_HEAD,
            backlog=ACCEPT_BATCH,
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
        self._failed_at: float | None = None

    def run_until_stopped(
        self, listener: socket.socket, ready: Callable[[], object] = lambda: None
    ) -> None:
        """Serve until SIGINT, SIGTERM, `should_exit` or the engine's failure."""
        # A page has no key, and a server beyond loopback is reached by names that it cannot know.
        refuse_others = is_loopback(listener) and not self._access.keyed
        guarded = face_browsers(self._app, self._sites, refuse_others)
        self.config.app = slow_floods(guarded, self._refusals)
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

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio takes one number for its batches of accepts and for the kernel's queue.
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        if self._service.failure and self._failed_at is None:
            self._failed_at = time.monotonic()
        if self._failed_at and time.monotonic() - self._failed_at > FAILURE_NOTICE_SECONDS:
            self.should_exit = True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.failure:
            log.error("stopping, since the engine has failed")
        else:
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
