"""Runs the app, and shuts it down without losing the cache."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from warmturn.api.service import Service
from warmturn.server.app import create_app


class Server(uvicorn.Server):
    """Takes over `service`, and closes it on the way out."""

    def __init__(self, service: Service, name: str) -> None:
        config = uvicorn.Config(
            create_app(service, name),
            log_config=None,
            access_log=False,
            lifespan="off",
            # Longer than clients keep an idle connection, so that they are the ones to close it.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._service = service

    def run_until_stopped(
        self, listener: socket.socket, ready: Callable[[], object] = lambda: None
    ) -> None:
        """Serve until SIGINT, SIGTERM or `should_exit`."""
        # uvicorn raises a signal again after it stops, which by default would kill the process.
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for the requests in flight, and closing the service is what ends them.
        await asyncio.gather(asyncio.to_thread(self._service.close), super().shutdown(sockets))
