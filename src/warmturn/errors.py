"""The errors that warmturn raises on purpose."""

import errno

_PASSING = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETIMEDOUT, errno.ESTALE}


def is_passing(error: Exception) -> bool:
    """Whether a read failed for want of memory, file handles or a mount, and may work later."""
    if isinstance(error, OSError):
        return error.errno in _PASSING
    return isinstance(error, MemoryError | RuntimeError)  # torch's allocator raises the second


class WarmturnError(Exception):
    """The base of every error below."""


class ConfigError(WarmturnError, ValueError):
    """A setting is malformed, or cannot work with this model or machine."""


class ModelError(WarmturnError):
    """A checkpoint is missing, unreadable or of a kind that warmturn does not serve."""


class RequestError(WarmturnError, ValueError):
    """A request is invalid. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflowError(RequestError):
    """A prompt leaves no room for a reply."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")
        self.tokens, self.limit = tokens, limit


class OverloadedError(WarmturnError):
    """The request was not served, and may be sent again later."""


class UnavailableError(WarmturnError):
    """A store did not answer in time. To a request, that is a miss."""


class StaleHandleError(WarmturnError):
    """A page was used after it was freed. This is always a bug in warmturn."""
