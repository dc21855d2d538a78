"""What an API dialect must implement, and the helpers that dialects share."""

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

from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.generation import Deliver, Generation
from warmturn.api.options import Fields
from warmturn.api.results import Choice, Chunk, Result, Usage
from warmturn.api.service import Service
from warmturn.api.surrogates import mend
from warmturn.chat.memo import NO_MEMO, Memo
from warmturn.errors import ContextOverflowError, OverloadedError, RequestError, WarmturnError

Json = dict[str, Any]

log = logging.getLogger(__name__)

_PACKED_PREFIX = "warmturn1."  # marks an opaque reasoning field as one that this server wrote
_MAX_ERROR_LENGTH = 2000  # characters of an error message, which may quote the request
# Tool types come from clients, so both their number and their length in the log are limited.
_MAX_SKIPPED_TOOL_TYPES = 64
_MAX_TOOL_TYPE_LENGTH = 64


@dataclass(frozen=True)
class ServedModel:
    """The model as dialects see it. It owns the set of tool types that have been warned about."""

    service: Service
    name: str  # what responses give as their `model`
    _skipped_tool_types: set[str] = field(default_factory=set)

    def memo(self, caller: Caller) -> Memo:
        """Return the work on earlier prompts that a request may reuse."""
        if caller is DEFAULT_CALLER:
            return NO_MEMO  # no caller was given, so the tenant and the salt are not known
        return self.service.memo(caller, caller.salt)

    def warn_of_skipped_tool(self, tool_type: str) -> None:
        """Log that a hosted tool, such as web search, is left out of the prompt.

        Each type is logged once, because clients send their tools with every request.
        """
        tool_type = tool_type[:_MAX_TOOL_TYPE_LENGTH]
        skipped = self._skipped_tool_types
        if tool_type not in skipped and len(skipped) < _MAX_SKIPPED_TOOL_TYPES:
            skipped.add(tool_type)
            log.warning("Skipping tools of type %a: this server runs no tools itself", tool_type)


@dataclass(frozen=True)
class ErrorInfo:
    """An error for a client, before a dialect formats it."""

    status: int  # HTTP
    message: str
    param: str | None = None  # the request field that is at fault
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def from_exception(error: Exception, healthy: bool) -> "ErrorInfo":
        """Describe an exception. An overload is a 429 if the server is `healthy`, or else a 503."""
        message = mend(str(error)[:_MAX_ERROR_LENGTH])
        if isinstance(error, ContextOverflowError):
            return ErrorInfo(400, message, code="context_length_exceeded")
        if isinstance(error, RequestError):
            return ErrorInfo(400, message, error.param)
        if isinstance(error, OverloadedError):
            return ErrorInfo(429 if healthy else 503, message, code="overloaded")
        if isinstance(error, HTTPException):
            code = "invalid_api_key" if error.status_code == 401 else None
            return ErrorInfo(error.status_code, error.detail, None, code, error.headers or {})
        if isinstance(error, WarmturnError):
            return ErrorInfo(500, message)
        return ErrorInfo(500, "the server failed: its log has the cause")


class Translator(ABC):
    """Translates one request from its dialect, and translates the reply back.

    An instance owns the validated request, and whatever its stream needs to remember. The server
    creates it and calls `start` on a worker thread. For a stream it then calls the `*_event` and
    `*_events` methods on the event loop, and otherwise `response_body` on a worker thread.
    """

    # The models whose fields make up the request body in /openapi.json. If two have the same
    # field, the later one wins.
    body_models: ClassVar[tuple[type[BaseModel], ...]]
    # Whether the body may hold token ids, which need a higher limit on the number of JSON values.
    takes_token_ids: ClassVar[bool] = False
    streamed: bool
    # Whether `start` will wait for a grammar to compile. Such requests start on separate threads.
    needs_grammar: bool = False

    @abstractmethod
    def __init__(self, model: ServedModel, data: Any, caller: Caller = DEFAULT_CALLER) -> None:
        """Validate `data`, the parsed JSON body, or raise RequestError."""

    @abstractmethod
    def start(self, deliver: Deliver, caller: Caller) -> Generation:
        """Start the generation, with `Service.chat` or `Service.complete`."""

    @abstractmethod
    def response_body(self, result: Result) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def opening_events(self) -> Iterable[str]:
        """Return the server-sent events that begin a stream."""

    @abstractmethod
    def chunk_events(self, chunk: Chunk) -> Iterable[str]:
        """Return the events for one chunk. If it has the usage, they also end the stream."""

    @abstractmethod
    def keep_alive_event(self) -> str:
        """Return an event with no content, to send while the stream is silent.

        An SSE comment would not do, because some clients' idle timers ignore comments.
        """

    @abstractmethod
    def error_event(self, error: ErrorInfo) -> str:
        """Return the event that ends a stream with an error."""


def to_json(data: Any) -> str:
    # The output stays ASCII, because some clients also split lines at Unicode's line separators.
    return json.dumps(data, separators=(",", ":"))


def sse_event(data: Json, named: bool = False) -> str:
    """Format a server-sent event. If `named`, it has an `event:` line with the data's `type`."""
    if named:
        return f"event: {data['type']}\ndata: {to_json(data)}\n\n"
    return f"data: {to_json(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def unsupported(param: str, what: str, advice: str = "leave it out") -> RequestError:
    """Return the error for a feature that the API has and this server lacks."""
    return RequestError(f"{what} is not supported: {advice}", param)


def refuse_if_asked(*fields: tuple[str, Any, str]) -> None:
    """Raise RequestError for the first field that asks for something which is not served.

    Each is the field's name, a value that is true if it asks, and what to do in its place.
    """
    for param, asks, advice in fields:
        if asks:
            raise unsupported(param, param, advice)


class TemplateFields(Fields):
    """vLLM's fields for the chat template that every dialect of conversations refuses."""

    chat_template: str = ""
    documents: Any = None

    def template_refusals(self) -> list[tuple[str, Any, str]]:
        """Return these fields in the form that `refuse_if_asked` takes."""
        return [
            ("chat_template", self.chat_template, "start the server with --chat-template"),
            ("documents", self.documents, "put their text in a message"),
        ]


def asks_for_format(response_format: Any) -> bool:
    """Return whether Chat Completions' field, sent to another API, asks for more than text."""
    return bool(response_format) and response_format != {"type": "text"}


def choice_as_chunk(index: int, choice: Choice) -> Chunk:
    """Return a whole reply as one chunk, so that the code for streams can format it too."""
    return Chunk(index, **vars(choice))


def cache_explanation(usage: Usage) -> Json:
    """Return the fields that warmturn adds to every dialect's usage."""
    explanation = asdict(usage.cache)
    if usage.cache.changed and usage.cache.changed.advice is None:
        del explanation["changed"]["advice"]
    fields: Json = {"cache_explanation": explanation}
    if usage.adaptations:
        fields["adaptations"] = list(usage.adaptations)
    if usage.approximations:
        fields["approximations"] = list(usage.approximations)
    return fields


def pack_reasoning(reasoning: str) -> str:
    """Encode reasoning for an opaque field, which clients send back. This is not encryption."""
    return _PACKED_PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack_reasoning(opaque: str) -> str:
    """Return the reasoning in an opaque field. It is empty if another server wrote the field."""
    if not opaque.startswith(_PACKED_PREFIX):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_PACKED_PREFIX), validate=True).decode()
    except ValueError:
        return ""
