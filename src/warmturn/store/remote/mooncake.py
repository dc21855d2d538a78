"""Mooncake Store, through its own client."""

import logging
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from threading import Lock
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from mooncake.store import MooncakeDistributedStore

from warmturn.errors import ConfigError, UnavailableError
from warmturn.settings import parse_size
from warmturn.store.remote.client import TIMEOUT
from warmturn.store.workers import Workers

log = logging.getLogger(__name__)

_OPTIONS = {"segment": "0", "protocol": "tcp", "device": "", "host": "", "metadata": "P2PHANDSHAKE"}
_BUFFER_BYTES = 256 << 20  # through which values are copied
_THREADS = 8
_BATCH = 4  # values read at once, so that all threads fit in the buffer
_SETUP_SECONDS = 20.0
_NO_ROOM = -200


class MooncakeClient:
    """Its calls have no time limit of their own, so they run on threads that can be left behind."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._options = _OPTIONS | dict(parse_qsl(parts.query))
        if "@" in url:
            raise ConfigError("Mooncake Store takes no user name or password")
        if len(self._options) > len(_OPTIONS):
            raise ConfigError(f"a mooncake:// URL's options are {', '.join(_OPTIONS)}")
        try:
            self._master = parts.hostname or "127.0.0.1", parts.port or 50051
        except ValueError:
            raise ConfigError("the remote cache's URL has a bad port") from None
        self._segment = parse_size(self._options["segment"])
        self._workers, self._lock = Workers("warmturn-mooncake", _THREADS), Lock()
        self._store: Any = None
        os.environ.setdefault("MC_STORE_CLIENT_METRIC", "0")
        try:
            self._call(lambda store: None, _SETUP_SECONDS)
        except UnavailableError as error:
            log.warning("the remote cache cannot be used yet: %s", error)

    def present(self, keys: Sequence[str]) -> list[bool]:
        found = self._call(lambda store: store.batch_is_exist(list(keys)))
        if len(found) != len(keys) or min(found) < 0:
            raise UnavailableError("the master did not answer")
        return [bool(each) for each in found]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for at in range(0, len(keys), _BATCH):
            values += self._get(list(keys[at : at + _BATCH]))
        if None in values:
            self.present(keys)  # tells an outage from an eviction
        return values

    def put(self, key: str, value: bytes | memoryview) -> None:
        status = self._call(lambda store: store.put(key, value))
        if status == _NO_ROOM:
            raise OSError("the store has no room")
        if status:
            raise UnavailableError(f"a write failed with code {status}")

    def delete(self, keys: Sequence[str]) -> None:
        self._call(lambda store: [store.remove(key, True) for key in keys])

    def close(self) -> None:
        if self._store:
            with suppress(UnavailableError):
                self._call(lambda store: store.close())
        self._workers.close(timeout=0.1)

    def _get(self, keys: list[str]) -> list[bytes | None]:
        found = self._call(lambda store: [b and bytes(b) for b in store.batch_get_buffer(keys)])
        return [each or None for each in found] if len(found) == len(keys) else [None] * len(keys)

    def _call(self, work: Callable[[Any], Any], seconds: float = TIMEOUT) -> Any:
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(self._joined()))
                except Exception as error:
                    future.set_exception(error)

        self._workers.submit(run)
        try:
            return future.result(seconds)
        except TimeoutError:
            future.cancel()
            raise UnavailableError("no answer in time") from None

    def _joined(self) -> Any:
        with self._lock:
            if self._store is None:
                # Joining retries for long without letting go of the interpreter, so look first.
                # A hung master still accepts a connection, but only a live one closes it in turn.
                try:
                    with socket.create_connection(self._master, TIMEOUT) as probe:
                        host = self._options["host"] or probe.getsockname()[0]
                        probe.shutdown(socket.SHUT_WR)
                        probe.recv(1)
                except OSError as error:
                    raise UnavailableError(f"the master does not answer: {error}") from None
                store, it = MooncakeDistributedStore(), self._options
                sizes, master = (self._segment, _BUFFER_BYTES), "{}:{}".format(*self._master)
                if store.setup(host, it["metadata"], *sizes, it["protocol"], it["device"], master):
                    raise UnavailableError("the client could not join")
                self._store = store
            return self._store
