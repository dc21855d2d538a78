"""A client for Valkey and Redis, through redis-py."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis

from warmturn.errors import ConfigError, UnavailableError

log = logging.getLogger(__name__)

# A key expires this long after its last use, so that a store with no memory limit does not fill up.
_EXPIRY_SECONDS = 24 * 3600


def open_client(url: str, timeout: float) -> "RedisClient":
    return RedisClient(url, timeout)


def check_url(url: str, timeout: float) -> None:
    connection, _ = _connect(url, timeout)
    connection.close()


def _connect(url: str, timeout: float) -> tuple[Any, str | None]:
    """Return redis-py's client, and the reason why the server cannot be used yet, if it cannot."""
    try:
        connection = redis.Redis.from_url(
            re.sub("(?i)^valkey", "redis", url),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
        )
        connection.ping()
    except (ValueError, TypeError):
        raise ConfigError(
            "the remote cache's URL has a bad port or option: write it as "
            "redis://USER:PASSWORD@HOST:PORT, and percent-encode any / ? or # in the password"
        ) from None
    except redis.AuthenticationError:
        raise ConfigError(
            "the remote cache refused the user name or password: correct them in its URL"
        ) from None
    except (redis.RedisError, OSError) as error:
        # The error is not passed on, since it names the server's address. In a malformed URL,
        # that may be part of the password.
        is_certificate = "CERTIFICATE" in str(error)
        return connection, "its certificate was refused" if is_certificate else "no answer"
    return connection, None


class RedisClient:
    """Implements `client.Client`. It owns a pool of connections to one server."""

    def __init__(self, url: str, timeout: float) -> None:
        self._redis, outage = _connect(url, timeout)
        if outage:
            log.warning("the remote cache cannot be used yet: %s", outage)

    def present(self, keys: Sequence[str]) -> list[bool]:
        with _translating_errors(), self._redis.pipeline(transaction=False) as batch:
            for key in keys:
                # This renews the key and says whether it exists, in one command.
                batch.expire(key, _EXPIRY_SECONDS)
            return [bool(found) for found in batch.execute()]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with _translating_errors(), self._redis.pipeline(transaction=False) as batch:
            for key in keys:
                batch.get(key)
            return list(batch.execute())

    def put(self, key: str, value: bytes | memoryview) -> None:
        with _translating_errors():
            self._redis.set(key, value, ex=_EXPIRY_SECONDS, nx=True)

    def delete(self, keys: Sequence[str]) -> None:
        with _translating_errors():
            self._redis.delete(*keys)

    def close(self) -> None:
        self._redis.close()


@contextmanager
def _translating_errors() -> Iterator[None]:
    """Turn redis-py's errors into warmturn's.

    Only an error's type is kept, since its text can quote an address or a command's arguments.
    """
    try:
        yield
    except (redis.ConnectionError, redis.TimeoutError, OSError) as error:
        raise UnavailableError(type(error).__name__) from None
    except redis.RedisError as error:
        raise OSError(f"the store refused a command: {type(error).__name__}") from None
