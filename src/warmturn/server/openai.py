"""What OpenAI's dialects have in common: errors, usage and the reply's envelope."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from warmturn.api.options import Fields
from warmturn.api.results import Chunk, Logprob, Result, Usage
from warmturn.errors import ContextOverflowError, OverloadedError, RequestError, WarmturnError
from warmturn.server.exchange import server_sent

Json = dict[str, Any]


class _StreamOptions(Fields):
    include_usage: bool = False


class Streaming(Fields):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class OpenAIExchange(ABC):
    """A reply made of choices. A dialect says what one choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, streaming: Streaming) -> None:
        self.streamed = streaming.stream
        self._include_usage = streaming.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def choice(self, chunk: Chunk) -> Json:
        """A choice's own fields, for a piece of a stream or for a whole reply."""

    def whole(self, result: Result) -> Json:
        choices = [
            self._choice(Chunk(index, choice.text, choice.logprobs, choice.finish_reason))
            for index, choice in enumerate(result.choices)
        ]
        usage = _usage(result.usage)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    def opening(self) -> Iterator[str]:
        return iter(())

    def events(self, chunk: Chunk) -> Iterator[str]:
        yield self.event([self._choice(chunk)])
        if chunk.usage:
            if self._include_usage:
                yield self.event([], _usage(chunk.usage))
            yield "data: [DONE]\n\n"

    def failure(self, error: WarmturnError) -> Iterator[str]:
        yield server_sent(_describe(error, healthy=False)[1])

    def event(self, choices: list[Json], usage: Json | None = None) -> str:
        data = {**self._head, "object": self.chunk_object, "choices": choices}
        return server_sent({**data, "usage": usage} if self._include_usage else data)

    def _choice(self, chunk: Chunk) -> Json:
        return {"index": chunk.index, **self.choice(chunk), "finish_reason": chunk.finish_reason}


def unsupported(param: str, what: str) -> RequestError:
    return RequestError(f"{what} is not supported", param)


def finite(logprob: Logprob) -> float:
    """JSON has no infinity. OpenAI writes this number for a very unlikely token."""
    return max(logprob.logprob, -9999.0)


def error_response(error: Exception, healthy: bool) -> JSONResponse:
    status, body = _describe(error, healthy)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status in (429, 503):
        headers["Retry-After"] = "1"
    return JSONResponse(body, status, headers)


def _describe(error: Exception, healthy: bool) -> tuple[int, Json]:
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, ContextOverflowError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, RequestError):
        status, param = 400, error.param
    elif isinstance(error, OverloadedError):
        status, code = 429 if healthy else 503, "overloaded"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif not isinstance(error, WarmturnError):
        message = "the server failed: its log has the cause"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
