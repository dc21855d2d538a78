"""A client for Mooncake Store, through Mooncake's own library."""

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
from warmturn.store.io_threads import IoThreads

log = logging.getLogger(__name__)

# The options that a URL's query may give, with their defaults.
_OPTIONS = {"segment": "0", "protocol": "tcp", "device": "", "host": "", "metadata": "P2PHANDSHAKE"}
_DEFAULT_MASTER_PORT = 50051
_BUFFER_BYTES = 256 << 20  # the local buffer through which Mooncake copies values
_THREADS = 8
_READ_BATCH = 4  # values read in one call: few enough that all threads' reads fit in the buffer
_SETUP_SECONDS = 20.0
_STATUS_NO_ROOM = -200


def open_client(url: str, timeout: float) -> "MooncakeClient":
    return MooncakeClient(url, timeout)


def check_url(url: str, timeout: float) -> None:
    _parse(url)


def _parse(url: str) -> tuple[tuple[str, int], dict[str, str], int]:
    """Return the master's address, the options, and the bytes that this client lends the store."""
    parts = urlsplit(url)
    options = _OPTIONS | dict(parse_qsl(parts.query))
    if "@" in url:
        raise ConfigError("Mooncake Store takes no user name or password: leave them out")
    if len(options) > len(_OPTIONS):
        raise ConfigError(f"a mooncake:// URL's options are {', '.join(_OPTIONS)}")
    try:
        master = (parts.hostname or "127.0.0.1", parts.port or _DEFAULT_MASTER_PORT)
    except ValueError:
        raise ConfigError(
            "the remote cache's URL has a bad port: write it as mooncake://HOST:PORT"
        ) from None
    return master, options, parse_size(options["segment"])


class MooncakeClient:
    """Implements `client.Client`. It owns the connection and the threads that make its calls.

    Mooncake's calls have no time limit of their own. So each runs on a worker thread, and the
    caller stops waiting for it after `timeout` seconds.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._master, self._options, self._segment_bytes = _parse(url)
        self._timeout = timeout
        self._workers = IoThreads("warmturn-mooncake", _THREADS)
        self._connect_lock = Lock()
        self._store: Any = None  # until the first successful connection
        os.environ.setdefault("MC_STORE_CLIENT_METRIC", "0")
        try:
            self._call(lambda store: None, _SETUP_SECONDS)  # any call connects first
        except UnavailableError as error:
            log.warning("the remote cache cannot be used yet: %s", error)

    def present(self, keys: Sequence[str]) -> list[bool]:
        statuses = self._call(lambda store: store.batch_is_exist(list(keys)))
        if len(statuses) != len(keys) or min(statuses) < 0:
            raise UnavailableError("the master did not answer")
        return [bool(status) for status in statuses]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for start in range(0, len(keys), _READ_BATCH):
            values += self._get_batch(list(keys[start : start + _READ_BATCH]))
        if None in values:
            # A read finds nothing both after an eviction and in an outage. Only the second makes
            # this call raise.
            self.present(keys)
        return values

    def put(self, key: str, value: bytes | memoryview) -> None:
        status = self._call(lambda store: store.put(key, value))
        if status == _STATUS_NO_ROOM:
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

    def _get_batch(self, keys: list[str]) -> list[bytes | None]:
        def read(store: Any) -> list[bytes | None]:
            return [bytes(buffer) if buffer else None for buffer in store.batch_get_buffer(keys)]

        values = self._call(read)
        if len(values) != len(keys):
            return [None] * len(keys)
        return [value or None for value in values]

    def _call(self, work: Callable[[Any], Any], timeout: float | None = None) -> Any:
        """Run `work` on a worker thread with the connected store, and return its result."""
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(self._connected_store()))
                except Exception as error:
                    future.set_exception(error)

        self._workers.submit(run)
        try:
            return future.result(self._timeout if timeout is None else timeout)
        except TimeoutError:
            future.cancel()
            raise UnavailableError("no answer in time") from None

    def _connected_store(self) -> Any:
        with self._connect_lock:
            if self._store is None:
                self._store = self._connect()
            return self._store

    def _connect(self) -> Any:
        # Mooncake's `setup` retries for a long time while it holds the GIL, so check first that
        # the master is alive. A hung master still accepts a connection, but only a live one
        # closes its side after this side is closed.
        try:
            with socket.create_connection(self._master, self._timeout) as probe:
                local_address = self._options["host"] or probe.getsockname()[0]
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
        except OSError as error:
            raise UnavailableError(f"the master does not answer: {error}") from None
        store = MooncakeDistributedStore()
        master_name, master_port = self._master
        status = store.setup(
            local_address,
            self._options["metadata"],
            self._segment_bytes,
            _BUFFER_BYTES,
            self._options["protocol"],
            self._options["device"],
            f"{master_name}:{master_port}",
        )
        if status:
            raise UnavailableError("the client could not join")
        return store
