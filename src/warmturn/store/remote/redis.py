"""Valkey and Redis, through redis-py."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis

from warmturn.errors import ConfigError, UnavailableError
from warmturn.store.remote.client import TIMEOUT

log = logging.getLogger(__name__)

_LIFETIME = 24 * 3600  # seconds after its last use, so that a store without a limit does not fill


class RedisClient:
    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                re.sub("(?i)^valkey", "redis", url),
                socket_timeout=TIMEOUT,
                socket_connect_timeout=TIMEOUT,
            )
            self._redis.ping()
        except (ValueError, TypeError):
            raise ConfigError("the remote cache's URL has a bad port or option") from None
        except redis.AuthenticationError:
            raise ConfigError("the remote cache refused the user name or password") from None
        except (redis.RedisError, OSError) as error:
            # Its text names the host, which in a malformed URL may be part of the password.
            cause = "its certificate was refused" if "CERTIFICATE" in str(error) else "no answer"
            log.warning("the remote cache cannot be used yet: %s", cause)

    def present(self, keys: Sequence[str]) -> list[bool]:
        with _answered(), self._redis.pipeline(transaction=False) as batch:
            for key in keys:
                batch.expire(key, _LIFETIME)
            return [bool(found) for found in batch.execute()]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with _answered(), self._redis.pipeline(transaction=False) as batch:
            for key in keys:
                batch.get(key)
            return list(batch.execute())

    def put(self, key: str, value: bytes | memoryview) -> None:
        with _answered():
            self._redis.set(key, value, ex=_LIFETIME, nx=True)

    def delete(self, keys: Sequence[str]) -> None:
        with _answered():
            self._redis.delete(*keys)

    def close(self) -> None:
        self._redis.close()


@contextmanager
def _answered() -> Iterator[None]:
    """Errors give only their kind: their texts can quote an address or a command's arguments."""
    try:
        yield
    except (redis.ConnectionError, redis.TimeoutError, OSError) as error:
        raise UnavailableError(type(error).__name__) from None
    except redis.RedisError as error:
        raise OSError(f"the store refused a command: {type(error).__name__}") from None
