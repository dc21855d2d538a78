"""A key-value store, and the circuit breaker that keeps its outages short for requests."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar
from urllib.parse import urlsplit

from warmturn.errors import ConfigError, UnavailableError

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT = 2.0  # seconds, for one call


class Client(Protocol):
    """Thread-safe. A call raises UnavailableError if the store does not answer in time."""

    def present(self, keys: Sequence[str]) -> list[bool]:
        """Also tells the store that these keys are in use."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put(self, key: str, value: bytes | memoryview) -> None:
        """A key that has a value keeps it."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None: ...


def connect(url: str) -> "Guarded":
    """No error repeats the URL, which may hold a password."""
    try:
        scheme = urlsplit(url).scheme
    except ValueError:
        raise ConfigError("the remote cache's URL is malformed") from None
    try:
        if scheme in ("redis", "rediss", "valkey", "valkeys"):
            from warmturn.store.remote.redis import RedisClient

            return Guarded(RedisClient(url))
        if scheme == "mooncake":
            from warmturn.store.remote.mooncake import MooncakeClient

            return Guarded(MooncakeClient(url))
    except ImportError as error:
        extra = "mooncake" if scheme == "mooncake" else "redis"
        raise ConfigError(f"{scheme}:// needs warmturn's {extra} extra: {error}") from None
    raise ConfigError("the remote cache's URL must begin with redis://, rediss:// or mooncake://")


class Guarded:
    """After a failure, calls fail at once for a while. Then one of them tries the store again."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.rest = 5.0  # seconds
        self._retry_at: float | None = None

    def present(self, keys: Sequence[str]) -> list[bool]:
        return self._call(lambda: self._client.present(keys)) if keys else []

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call(lambda: self._client.get(keys))

    def put(self, key: str, value: bytes | memoryview) -> None:
        self._call(lambda: self._client.put(key, value))

    def delete(self, keys: Sequence[str]) -> None:
        self._call(lambda: self._client.delete(keys))

    def close(self) -> None:
        self._client.close()

    def _call(self, work: Callable[[], T]) -> T:
        if (retry_at := self._retry_at) is not None:
            if time.monotonic() < retry_at:
                raise UnavailableError("the remote cache is resting after a failure")
            self._retry_at = time.monotonic() + self.rest
        try:
            result = work()
        except UnavailableError as error:
            if self._retry_at is None:
                log.warning("the remote cache is unavailable, and counts as a miss: %s", error)
            self._retry_at = time.monotonic() + self.rest
            raise
        if retry_at is not None:
            self._retry_at = None
            log.info("the remote cache is back")
        return result
