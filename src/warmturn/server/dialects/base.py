"""What an API dialect must provide, and the pieces that dialects share."""

import base64
import json
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from warmturn.api.caller import Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.results import Choice, Chunk, Result, Usage
from warmturn.api.service import Service
from warmturn.errors import ContextOverflowError, OverloadedError, RequestError, WarmturnError

Json = dict[str, Any]

_log = logging.getLogger(__name__)
_PACKED = "warmturn1."
_MAX_WARNINGS = 64
_MAX_MESSAGE = 2000  # characters of an error, which may quote the request


@dataclass(frozen=True)
class Site:
    """The served model, as dialects see it."""

    service: Service
    name: str
    _skipped: set[str] = field(default_factory=set)

    def skip_tool(self, kind: str) -> None:
        """Warn of a hosted tool once, since clients send it with every request."""
        kind = kind[:64]
        if kind not in self._skipped and len(self._skipped) < _MAX_WARNINGS:
            self._skipped.add(kind)
            _log.warning("Skipping tools of type %a: this server runs no tools itself", kind)


@dataclass(frozen=True)
class Refusal:
    """An error, before a dialect gives it a shape."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(error: Exception, healthy: bool) -> "Refusal":
        message = str(error)[:_MAX_MESSAGE]
        if isinstance(error, ContextOverflowError):
            return Refusal(400, message, code="context_length_exceeded")
        if isinstance(error, RequestError):
            return Refusal(400, message, error.param)
        if isinstance(error, OverloadedError):
            return Refusal(429 if healthy else 503, message, code="overloaded")
        if isinstance(error, HTTPException):
            code = "invalid_api_key" if error.status_code == 401 else None
            return Refusal(error.status_code, error.detail, None, code, error.headers or {})
        if isinstance(error, WarmturnError):
            return Refusal(500, message)
        return Refusal(500, "the server failed: its log has the cause")


class Exchange(ABC):
    """One request in one dialect. It is built from the body, and raises if that is invalid."""

    # Together these describe the body. A later one's field overrides an earlier one's.
    fields: ClassVar[tuple[type[BaseModel], ...]]
    takes_token_ids: ClassVar[bool] = False  # which may be far more than other JSON values
    streamed: bool
    needs_grammar: bool = False  # which `start` then waits to have compiled

    @abstractmethod
    def __init__(self, site: Site, data: Any) -> None: ...

    @abstractmethod
    def start(self, deliver: Deliver, caller: Caller) -> Generation: ...

    @abstractmethod
    def whole(self, result: Result) -> Json:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def opening(self) -> Iterable[str]:
        """The server-sent events that begin a stream."""

    @abstractmethod
    def events(self, chunk: Chunk) -> Iterable[str]:
        """The events for one chunk. The one with the usage ends the stream."""

    @abstractmethod
    def keep_alive(self) -> str:
        """An event that says nothing. A comment would not reset every client's idle timer."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> str:
        """The event that ends a stream early."""


def to_json(data: Any) -> str:
    # ASCII only, since some clients also split lines at Unicode's separators.
    return json.dumps(data, separators=(",", ":"))


def server_sent(data: Json, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {to_json(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def unsupported(param: str, what: str) -> RequestError:
    return RequestError(f"{what} is not supported", param)


def as_chunk(index: int, choice: Choice) -> Chunk:
    """A whole reply as a stream's one piece."""
    return Chunk(index, **vars(choice))


def explanation(usage: Usage) -> Json:
    """Our addition to every dialect's usage."""
    return {"cache_explanation": asdict(usage.cache)}


def pack(reasoning: str) -> str:
    """Reasoning for an opaque field, which clients send back. This hides nothing."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpack(opaque: str) -> str:
    """The reasoning in an opaque field, or nothing if another server wrote it."""
    if not opaque.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        return ""
