"""Runs the app under uvicorn, and shuts it down without losing the cache."""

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
from warmturn.server.app import create_app
from warmturn.server.connections import ACCEPT_BATCH, MAX_HEAD, ConnectionLimits, ConnectionManager
from warmturn.server.middleware import with_browser_rules, with_flood_delays
from warmturn.server.sites import AllowedSites
from warmturn.server.throttle import RefusalThrottle

log = logging.getLogger(__name__)

# After the engine fails, /health says so for this long, and then the server stops.
FAILURE_NOTICE_SECONDS = 3.0
_LISTEN_BACKLOG = 2048  # connections that the kernel holds until they are accepted
_DRAIN_POLL_SECONDS = 0.05  # how soon a drain notices a second signal


class Server(uvicorn.Server):
    """The HTTP server. It owns `service` from here on, and closes it when it stops.

    On a signal, it lets running requests finish for up to `drain_seconds`. It then closes the
    service, which ends the rest and saves the cache.
    """

    def __init__(
        self,
        service: Service,
        name: str,
        access: Access | None = None,
        drain_seconds: float = 0,
        sites: AllowedSites | None = None,
    ) -> None:
        self._access = access or Access()
        self._allowed_sites = sites or AllowedSites()
        self._app = create_app(service, name, self._access)
        self._refusal_throttle = RefusalThrottle(lambda: service.engine.has_requests)
        limits = ConnectionLimits.of_this_process()
        connections = ConnectionManager(limits.connections, self._access, self._refusal_throttle)
        config = uvicorn.Config(
            self._app,
            # The connection limits are written for h11 on asyncio's own loop, with no WebSockets.
            # So uvicorn must not pick others, even if they are installed.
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
        self._service = service
        self.drain_seconds = drain_seconds
        self._signalled_twice = False
        self._failed_at: float | None = None  # when the engine's failure was first seen

    def run_until_stopped(
        self, listener: socket.socket, ready: Callable[[], object] = lambda: None
    ) -> None:
        """Call `ready`, and serve until SIGINT, SIGTERM, `should_exit` or the engine's failure."""
        # Other sites are refused only on loopback with no keys. Keys already keep their pages out,
        # and a server beyond loopback is reached by host names that it cannot know.
        refuse_others = is_loopback(listener) and not self._access.keyed
        guarded = with_browser_rules(self._app, self._allowed_sites, refuse_others)
        self.config.app = with_flood_delays(guarded, self._refusal_throttle)
        # uvicorn handles signals only while it runs. These handlers stay until the service has
        # closed, so that a signal cannot interrupt the saving of the cache.
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[number] = signal.signal(number, self.handle_exit)
        try:
            ready()
            self.run([listener])
        finally:
            self._service.close()
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses `backlog` both for its batches of accepts and for the kernel's queue. The
        # batches must stay small, so the queue is lengthened here.
        for listener in sockets or ():
            listener.listen(_LISTEN_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        """Stop the server a little while after the engine fails. uvicorn calls this regularly."""
        if self._service.failure and self._failed_at is None:
            self._failed_at = time.monotonic()
        if self._failed_at and time.monotonic() - self._failed_at > FAILURE_NOTICE_SECONDS:
            self.should_exit = True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin the shutdown. If it has begun already, cut the drain short."""
        self._signalled_twice = self.should_exit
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
        """Wait for running requests. The port stays open, so /health and new requests get a 503."""
        log.info("draining for up to %g s: a second signal ends it", self.drain_seconds)
        loop = asyncio.get_running_loop()
        drained = loop.run_in_executor(None, self._service.drain, self.drain_seconds)
        while not (drained.done() or self._signalled_twice):
            await asyncio.wait([drained], timeout=_DRAIN_POLL_SECONDS)
