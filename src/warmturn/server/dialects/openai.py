"""What Chat Completions and Completions share, and the error format of all OpenAI's APIs."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

from warmturn.api.options import Fields
from warmturn.api.results import Chunk, Logprob, Result, Usage
from warmturn.server.dialects.base import (
    ErrorInfo,
    Json,
    Translator,
    cache_explanation,
    choice_as_chunk,
    new_id,
    sse_event,
)

_LOWEST_LOGPROB = -9999.0  # what OpenAI reports for a very unlikely token


class _StreamOptions(Fields):
    include_usage: bool = False


class Streaming(Fields):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class ChoicesTranslator(Translator):
    """The base of the APIs that answer with a list of choices. A subclass formats one choice.

    It owns the fields that every event repeats, and the set of choices that have finished.
    """

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # the `object` field of a response that is not streamed
    chunk_object: ClassVar[str]  # the `object` field of a streamed event

    def __init__(self, model_name: str, streaming: Streaming) -> None:
        self.streamed = streaming.stream
        self._include_usage = streaming.stream_options.include_usage
        self._envelope = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": model_name,
        }
        self._finished_choices: set[int] = set()

    @abstractmethod
    def choice_fields(self, chunk: Chunk) -> Json:
        """Return a choice's fields, apart from its index and its finish reason.

        If the response is not streamed, `chunk` is the whole reply.
        """

    def response_body(self, result: Result) -> Json:
        choices = [
            self._choice(choice_as_chunk(index, choice))
            for index, choice in enumerate(result.choices)
        ]
        return {
            **self._envelope,
            "object": self.response_object,
            "choices": choices,
            "usage": _usage(result.usage),
        }

    def opening_events(self) -> Iterator[str]:
        return iter(())

    def chunk_events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.finish_reason:
            self._finished_choices.add(chunk.index)
        yield self.event([self._choice(chunk)])
        if chunk.usage:
            if self._include_usage:
                yield self.event([], _usage(chunk.usage))
            yield "data: [DONE]\n\n"

    def keep_alive_event(self) -> str:
        # Clients read `choices[0]` without checking that it exists. So the event has an empty
        # piece of the first choice that is still running.
        index = next(index for index in count() if index not in self._finished_choices)
        return self.event([self._choice(Chunk(index, ""))])

    def error_event(self, error: ErrorInfo) -> str:
        return sse_event(error_body(error))

    def event(self, choices: list[Json], usage: Json | None = None) -> str:
        """Format one event of the stream."""
        data: Json = {**self._envelope, "object": self.chunk_object, "choices": choices}
        if self._include_usage:
            data["usage"] = usage
        return sse_event(data)

    def _choice(self, chunk: Chunk) -> Json:
        fields = self.choice_fields(chunk)
        return {"index": chunk.index, **fields, "finish_reason": chunk.finish_reason}


def finite_logprob(token: Logprob) -> float:
    """Return a token's log probability with a floor, because JSON has no infinity."""
    return max(token.logprob, _LOWEST_LOGPROB)


def error_body(error: ErrorInfo) -> Json:
    if error.status == 429:
        error_type = "rate_limit_error"
    elif error.status >= 500:
        error_type = "server_error"
    else:
        error_type = "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": error_type,
            "param": error.param,
            "code": error.code,
        }
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        **cache_explanation(usage),
    }
