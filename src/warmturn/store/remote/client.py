"""The interface to a key-value store, and a circuit breaker so that an outage delays no request."""

import logging
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

from warmturn.errors import ConfigError, UnavailableError

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT = 2.0  # seconds, for one call


class Client(Protocol):
    """A connection to a key-value store.

    It is thread-safe. A call raises UnavailableError if the store does not answer in time.
    """

    def present(self, keys: Sequence[str]) -> list[bool]:
        """Return whether each key has a value. This counts as a use for the store's eviction."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return each key's value, or None for a key that has none."""

    def put(self, key: str, value: bytes | memoryview) -> None:
        """Set a key's value, unless it already has one."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None: ...


def connect(url: str) -> "CircuitBreaker":
    """Return a client for the store at `url`. No error quotes the URL: it may hold a password."""
    return CircuitBreaker(_module_for(url).open_client(url, TIMEOUT))


def check_url(url: str) -> None:
    """Raise what `connect` would, but log nothing, and add no memory to a Mooncake Store."""
    _module_for(url).check_url(url, TIMEOUT)


def _module_for(url: str) -> Any:
    """Return the module with the URL's kind of client. It has `open_client` and `check_url`."""
    try:
        scheme = urlsplit(url).scheme
    except ValueError:
        raise ConfigError(
            "the remote cache's URL is malformed: write one such as redis://HOST:6379"
        ) from None
    # Each client is imported only when it is used, since its library is an optional extra.
    try:
        if scheme in ("redis", "rediss", "valkey", "valkeys"):
            return import_module("warmturn.store.remote.redis")
        if scheme == "mooncake":
            return import_module("warmturn.store.remote.mooncake")
    except ImportError as error:
        extra = "mooncake" if scheme == "mooncake" else "redis"
        raise ConfigError(
            f"{scheme}:// needs warmturn's {extra} extra: pip install 'warmturn[{extra}]' ({error})"
        ) from None
    raise ConfigError("the remote cache's URL must begin with redis://, rediss:// or mooncake://")


class CircuitBreaker:
    """Implements `Client` around another client, and owns the time of the next retry.

    After a failure, calls fail at once for `retry_seconds` instead of waiting for a timeout. Then
    one call is let through to try the store again.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self.retry_seconds = 5.0  # seconds
        self._retry_at: float | None = None  # None while the store is healthy

    def present(self, keys: Sequence[str]) -> list[bool]:
        if not keys:
            return []
        return self._call(lambda: self._client.present(keys))

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call(lambda: self._client.get(keys))

    def put(self, key: str, value: bytes | memoryview) -> None:
        self._call(lambda: self._client.put(key, value))

    def delete(self, keys: Sequence[str]) -> None:
        self._call(lambda: self._client.delete(keys))

    def close(self) -> None:
        self._client.close()

    def _call(self, work: Callable[[], T]) -> T:
        retry_at = self._retry_at
        if retry_at is not None:
            if time.monotonic() < retry_at:
                raise UnavailableError("the remote cache is resting after a failure")
            # This call is the retry. Other threads go on failing at once while it runs.
            self._retry_at = time.monotonic() + self.retry_seconds
        try:
            result = work()
        except UnavailableError as error:
            if self._retry_at is None:
                log.warning("the remote cache is unavailable, and counts as a miss: %s", error)
            self._retry_at = time.monotonic() + self.retry_seconds
            raise
        if retry_at is not None:
            self._retry_at = None
            log.info("the remote cache is back")
        return result
