"""What OpenAI's dialects have in common: errors, usage and the reply's envelope."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

from warmturn.api.options import Fields
from warmturn.api.results import Chunk, Logprob, Result, Usage
from warmturn.server.dialects.base import (
    Exchange,
    Json,
    Refusal,
    as_chunk,
    explanation,
    new_id,
    server_sent,
)


class _StreamOptions(Fields):
    include_usage: bool = False


class Streaming(Fields):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class OpenAIExchange(Exchange):
    """A reply made of choices. A dialect says what one choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, streaming: Streaming) -> None:
        self.streamed = streaming.stream
        self._include_usage = streaming.stream_options.include_usage
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._finished: set[int] = set()

    @abstractmethod
    def choice(self, chunk: Chunk) -> Json:
        """A choice's own fields, for a piece of a stream or for a whole reply."""

    def whole(self, result: Result) -> Json:
        choices = [self._choice(as_chunk(*numbered)) for numbered in enumerate(result.choices)]
        usage = _usage(result.usage)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    def opening(self) -> Iterator[str]:
        return iter(())

    def events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.finish_reason:
            self._finished.add(chunk.index)
        yield self.event([self._choice(chunk)])
        if chunk.usage:
            if self._include_usage:
                yield self.event([], _usage(chunk.usage))
            yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        # Clients take the first choice without looking, so the event needs one.
        index = next(index for index in count() if index not in self._finished)
        return self.event([self._choice(Chunk(index, ""))])

    def failure(self, refusal: Refusal) -> str:
        return server_sent(error_body(refusal))

    def event(self, choices: list[Json], usage: Json | None = None) -> str:
        data = {**self._head, "object": self.chunk_object, "choices": choices}
        return server_sent({**data, "usage": usage} if self._include_usage else data)

    def _choice(self, chunk: Chunk) -> Json:
        return {"index": chunk.index, **self.choice(chunk), "finish_reason": chunk.finish_reason}


def finite(logprob: Logprob) -> float:
    """JSON has no infinity. OpenAI writes this number for a very unlikely token."""
    return max(logprob.logprob, -9999.0)


def error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if refusal.status == 429 else kind
    details = {"param": refusal.param, "code": refusal.code}
    return {"error": {"message": refusal.message, "type": kind, **details}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        **explanation(usage),
    }
