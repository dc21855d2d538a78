"""The errors that warmturn raises on purpose."""

import errno

_TRANSIENT_ERRNOS = {
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.EAGAIN,
    errno.ETIMEDOUT,
    errno.ESTALE,
}


def is_transient(error: Exception) -> bool:
    """Return whether a read's failure is transient, and so says nothing about the file itself.

    That is so when the process is out of memory or file handles, or a network mount is down.
    """
    if isinstance(error, OSError):
        return error.errno in _TRANSIENT_ERRNOS
    # torch raises RuntimeError when it cannot allocate memory.
    return isinstance(error, MemoryError | RuntimeError)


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
        self.tokens = tokens
        self.limit = limit


class OverloadedError(WarmturnError):
    """The server did not take the request, and the client may send it again later."""


class UnavailableError(WarmturnError):
    """A store did not answer in time. A request sees this as a cache miss."""


class StaleHandleError(WarmturnError):
    """A page was used after it was freed. This is always a bug in warmturn."""


class RunnerError(WarmturnError):
    """The model or a sampler failed in the runner. The message is `describe` of that error."""


class CommandError(WarmturnError):
    """The runner could not carry out a command of the cache. The engine cannot go on."""


class RankError(CommandError):
    """A rank has died, hung or failed alone. The message names it. The engine cannot go on."""


def describe(error: Exception) -> str:
    """Return an error's type and message, as text that can cross a process boundary."""
    if isinstance(error, RunnerError):
        return str(error)
    return f"{type(error).__name__}: {error}"
