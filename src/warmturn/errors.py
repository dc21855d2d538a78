"""The errors that warmturn raises on purpose."""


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
